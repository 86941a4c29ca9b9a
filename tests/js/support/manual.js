// The README and the pages under docs/, by their paths in the repository.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { join } from "node:path";

export const ROOT = join(import.meta.dirname, "../../..");

export const page = (path) => readFileSync(join(ROOT, path), "utf8");

/** The page's fenced blocks in one language, of which it must have some. */
export function blocks(path, language) {
  const found = [...page(path).matchAll(new RegExp(`^\`{3}${language}\n(.*?)^\`{3}$`, "gms"))];
  assert.ok(found.length > 0, `${path} has no ${language} block`);
  return found.map(([, text]) => text);
}
