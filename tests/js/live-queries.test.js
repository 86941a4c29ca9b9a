import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { randomUUID } from "node:crypto";
import { mkdtemp, rm, symlink, writeFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { describe, test } from "node:test";
import { isDeepStrictEqual, promisify } from "node:util";

import { SUBSCRIBED, createTable, gists, publish } from "./support/feed.js";
import { blocks } from "./support/manual.js";
import { project } from "./support/project.js";
import { sign } from "./support/token.js";

const [EXAMPLE] = blocks("docs/live-queries.md", "ts");

/** Resolves with the module's exports. It rejects with a type error in `stdout`. */
async function compile(source) {
  const cwd = await mkdtemp(join(tmpdir(), "belfry-ts-"));
  try {
    await symlink(join(import.meta.dirname, "node_modules"), join(cwd, "node_modules"));
    await writeFile(join(cwd, "example.mts"), source);
    const flags = ["--strict", "--skipLibCheck", "--module", "nodenext"];
    await promisify(execFile)("node_modules/.bin/tsc", [...flags, "example.mts"], { cwd });
    return await import(join(cwd, "example.mjs"));
  } finally {
    await rm(cwd, { recursive: true });
  }
}

test("the manual's live query type-checks against supabase-js", async () => {
  await compile(EXAMPLE);
  await assert.rejects(compile(EXAMPLE.replace("it.new.id", "it.new.key")), { stdout: /'key'/ });
});

describe("live queries", () => {
  const scenario = project();

  scenario("the manual's list stays equal to its query", async (tools) => {
    const { server, database, feed } = tools;
    const [ann, bob, link] = [randomUUID(), randomUUID(), await tools.link()];
    await database.query(`
      create table todos (id int primary key, owner uuid, task text, done boolean default false);
      alter table todos enable row level security, replica identity full;
      create policy own on todos using (owner = auth.uid())`);
    await publish(database, "todos");
    await database.query("insert into todos values (1, $1), (2, $1), (3, $2), (4, $2)", ann, bob);
    const { followTodos } = await compile(EXAMPLE);
    const { user } = feed([], { claims: { sub: ann }, url: link.url });
    await user.hasToken();

    let shown;
    const todos = new Map();
    const shows = (...ids) =>
      user.until(
        `the rows ${ids}`,
        () => isDeepStrictEqual(shown, ids),
        () => ({ shown }),
      );
    followTodos(user.supabase, todos, () => (shown = [...todos.keys()].sort()));
    await shows(1, 2);

    await database.query("update todos set done = true where id = 1");
    await shows(2);
    await database.query("update todos set owner = $1 where id = 3", ann);
    await shows(2, 3);
    await database.query("update todos set id = 5 where id = 2");
    await shows(3, 5);

    link.cut();
    await database.query("delete from todos where id = 3");
    link.mend();
    await shows(5);

    await user.setToken(sign(server.jwtSecret, undefined, { sub: bob }));
    await shows(4);
    await user.setToken(sign(server.jwtSecret));
    await shows();
  });

  scenario("a snapshot over the limit reaches the app as an error", async ({ database, feed }) => {
    const table = await createTable(database, "id int primary key");
    await database.query(`insert into ${table} select generate_series(1, 10001)`);
    const whole = await feed([{ table, snapshot: true }]).join();
    const part = await feed([{ table, snapshot: true, filter: "id=gt.1" }]).join();

    await whole.until("the error", () => whole.notices.some((it) => /over 10000 rows/.test(it)));
    await part.until("the marker", () => part.notices.includes("Snapshot complete"));

    assert.deepEqual(await whole.settled(), []);
    assert.equal(part.changes.length, 10_000);
    assert.deepEqual(part.notices, [SUBSCRIBED, "Snapshot complete"]);
  });

  scenario("big numbers keep every digit", async ({ database, feed }) => {
    const table = await createTable(database, "id int8 primary key, sum numeric, ids int8[]");
    const ann = await feed([{ table, numbers: "text" }]).join();
    const row = {
      id: "9007199254740993",
      sum: "0.10000000000000000000010",
      ids: ["-9007199254740993"],
    };

    await database.query(`insert into ${table} values ($1, $2, $3)`, row.id, row.sum, row.ids);

    assert.deepEqual((await ann.settled())[0].new, row);
  });

  scenario("a filter reaches into JSON and arrays", async ({ database, feed }) => {
    const table = await createTable(database, "id int primary key, data jsonb, tags text[]");
    const ann = await feed([{ table, filter: "or=(data->>team.eq.7,tags.cs.{a,b})" }]).join();

    await database.query(
      `insert into ${table} values (1, '{"team": 7}', null), (2, '{}', '{a}'), (3, null, '{b,a}')`,
    );

    assert.deepEqual(gists(await ann.settled()), ["INSERT 1", "INSERT 3"]);
  });
});
