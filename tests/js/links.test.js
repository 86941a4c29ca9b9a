import assert from "node:assert/strict";
import { existsSync, readdirSync } from "node:fs";
import { dirname, join } from "node:path";
import { test } from "node:test";

import { ROOT, page } from "./support/manual.js";

const DOCS = readdirSync(join(ROOT, "docs"))
  .filter((name) => name.endsWith(".md"))
  .map((name) => `docs/${name}`);

const prose = (path) => page(path).replace(/^```.*?^```$/gms, "");
const captures = (text, pattern) => [...text.matchAll(pattern)].map(([, it]) => it);
const linksIn = (path) => captures(prose(path), /(?:\]\(|src=")(?!https?:)([^)"]+)/g);

/** As GitHub makes them of headings. */
const anchorsIn = (path) =>
  captures(prose(path), /^#+ (.*)$/gm).map((heading) =>
    heading
      .toLowerCase()
      .replace(/[^\w -]/g, "")
      .replaceAll(" ", "-"),
  );

function leadsSomewhere(from, link) {
  const [file, anchor] = link.split("#");
  const target = file ? join(dirname(from), file) : from;
  return existsSync(join(ROOT, target)) && (!anchor || anchorsIn(target).includes(anchor));
}

test("every relative link of the manual leads to a file, and to its heading", () => {
  for (const path of ["README.md", "examples/README.md", ...DOCS]) {
    const broken = linksIn(path).filter((link) => !leadsSomewhere(path, link));
    assert.deepEqual(broken, [], `${path} has broken links: ${broken.join(", ")}`);
  }
});

test("the files and folders that the architecture page names exist", () => {
  const bases = [".", "data-plane", "control-plane/src"];
  const named = captures(prose("docs/architecture.md"), /`([\w./-]+(?:\/|\.rs|\.sql))`/g);
  const exists = (path) => bases.some((base) => existsSync(join(ROOT, base, path)));
  assert.ok(named.length > 0);
  assert.deepEqual(
    named.filter((path) => !exists(path)),
    [],
  );
});

test("the README links to every page", () => {
  const linked = linksIn("README.md");
  assert.deepEqual(
    DOCS.filter((path) => !linked.includes(path)),
    [],
  );
});
