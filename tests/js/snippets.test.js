// The programs that a newcomer pastes first, run as they are written.

import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { readFile, symlink, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { describe } from "node:test";
import { promisify } from "node:util";

import { scenario } from "./support/scenario.js";
import { until } from "./support/wait.js";

const GREETINGS = [
  "ann hears { from: 'bob' }",
  "ann sees bob",
  "bob hears { from: 'ann' }",
  "bob sees ann",
];

/** Runs `program` in the server's working directory. It must exit 0, and its lines come sorted. */
async function linesPrintedBy(program, server) {
  const cwd = server.directory;
  await symlink(join(import.meta.dirname, "node_modules"), join(cwd, "node_modules"));
  await writeFile(join(cwd, "try.mjs"), program);
  const options = { cwd, env: {}, timeout: 30_000 };
  const { stdout } = await promisify(execFile)(process.execPath, ["try.mjs"], options);
  return stdout.trimEnd().split("\n").sort();
}

describe("a first program", () => {
  scenario("from belfry dev has two clients greet each other", async ({ server }) => {
    // The welcome ends with an empty line, after the call that ends the program.
    const [program] = await until(
      "the snippet",
      () => server.stdout.match(/^import \{ createClient \}.*process\.exit.*\n\n$/ms),
      () => server.stdout,
    );

    assert.deepEqual(await linesPrintedBy(program, server), GREETINGS);
  });

  scenario(
    "from the README shows the row that a policy allows",
    { postgres: true },
    async ({ server }) => {
      const readme = await readFile(new URL("../../README.md", import.meta.url), "utf8");
      const block = readme.match(/^```js\n(.*?)^```$/ms);
      assert.ok(block, "README.md has no js block");

      const lines = await linesPrintedBy(block[1], server);

      assert.deepEqual(lines, ["INSERT { id: 2, task: 'ring the bell', shared: true }"]);
    },
  );
});
