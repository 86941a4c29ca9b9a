import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { describe } from "node:test";

import { postgresChangesFilter } from "@supabase/supabase-js";

import { SUBSCRIBED, createTable, gists, publish } from "./support/feed.js";
import { MEMBER, project, range } from "./support/project.js";
import { sign } from "./support/token.js";

const TODOS = "id int primary key, owner uuid, task text";
const OWNED = { policy: "owner = auth.uid()" };

describe("Postgres Changes", () => {
  const scenario = project();

  scenario("a row written on SUBSCRIBED arrives", async ({ database, feed }) => {
    const table = await createTable(database, TODOS);
    const ann = feed([{ table }]);
    await ann.user.hasToken();

    ann.channel.subscribe(() => database.query(`insert into ${table} values (1)`));

    await ann.until("the row", () => ann.changes.length > 0);
    assert.deepEqual(gists(await ann.settled()), ["INSERT 1"]);
    assert.deepEqual(ann.notices, [SUBSCRIBED]);
  });

  scenario("each kind of change reaches both protocols", async ({ database, feed }) => {
    const table = await createTable(database, "id int primary key, task text");
    const feeds = [
      await feed([{ table }]).join(),
      await feed([{ table }], { vsn: "1.0.0" }).join(),
    ];

    await database.query(`insert into ${table} values (1, 'wash')`);
    await database.query(`update ${table} set task = 'dry'`);
    await database.query(`delete from ${table}`);

    for (const ann of feeds) {
      const changes = await ann.settled();
      const expected = [
        { eventType: "INSERT", new: { id: 1, task: "wash" }, old: {} },
        { eventType: "UPDATE", new: { id: 1, task: "dry" }, old: { id: 1 } },
        { eventType: "DELETE", new: {}, old: { id: 1 } },
      ].map((change, index) => {
        const commit_timestamp = new Date(changes[index].commit_timestamp).toISOString();
        return { schema: "public", table, commit_timestamp, errors: null, ...change };
      });
      assert.deepEqual(changes, expected);
    }
  });

  scenario("values reach the app as JavaScript has them", async ({ database, feed }) => {
    const table = await createTable(
      database,
      `id bigint primary key, price numeric, done boolean, due timestamp, tags text[],
       data jsonb, bytes bytea, note text, nothing int`,
    );
    const ann = await feed([{ table }]).join();

    await database.query(
      `insert into ${table} values (7, 1.50, true, '2024-02-29 13:14:15.12', '{a,"b,c",NULL}',
                                    '{"n": [1]}', '\\x01ff', $1, null)`,
      'caf\u00e9 "\u{1f514}"\n',
    );

    assert.deepEqual((await ann.settled())[0].new, {
      id: 7,
      price: 1.5,
      done: true,
      due: "2024-02-29T13:14:15.12",
      tags: ["a", "b,c", null],
      data: { n: [1] },
      bytes: "01ff",
      note: 'caf\u00e9 "\u{1f514}"\n',
      nothing: null,
    });
  });

  scenario("each binding of a channel gets its own", async ({ database, feed }) => {
    const table = await createTable(database, "id int primary key, list int, task text");
    const awkward = ' a,"b" (c)\\ ';
    const ann = await feed([
      { table, event: "UPDATE" },
      { table, filter: "list=eq.5" },
      { table, filter: postgresChangesFilter().in("task", [awkward, "x"]).not("id", "gt", 2) },
      { table, event: "INSERT", select: ["list"] },
    ]).join();

    await database.query(
      `insert into ${table} values (1, 5, 'a'), (2, 6, $1), (3, 6, $1)`,
      awkward,
    );
    await database.query(`update ${table} set list = 5 where id = 3`);

    await ann.settled();
    assert.deepEqual(ann.byBinding.slice(0, 3).map(gists), [
      ["UPDATE 3"],
      ["INSERT 1", "UPDATE 3"],
      ["INSERT 2"],
    ]);
    assert.deepEqual(ann.byBinding[3][0].new, { id: 1, list: 5 });
  });

  scenario("a row that changes hands shows each owner their own", async ({ database, feed }) => {
    const table = await createTable(database, TODOS, OWNED);
    const subs = [randomUUID(), randomUUID()];
    const [ann, bob] = await Promise.all(
      subs.map((sub) => feed([{ table }], { claims: { sub } }).join()),
    );

    await database.query("begin");
    await database.query(`insert into ${table} values (1, $1, 'a secret')`, subs[0]);
    await database.query(`update ${table} set owner = $1, task = 'scrubbed'`, subs[1]);
    await database.query("commit");

    const tasks = async (feed) => (await feed.settled()).map((change) => change.new.task);
    assert.deepEqual(await tasks(ann), ["a secret"]);
    assert.deepEqual(await tasks(bob), ["scrubbed"]);
  });

  scenario(
    "signing in as another user changes what arrives",
    async ({ server, database, feed }) => {
      const table = await createTable(database, TODOS, OWNED);
      const [before, after] = [randomUUID(), randomUUID()];
      const ann = await feed([{ table }], { claims: { sub: before } }).join();

      await ann.user.setToken(sign(server.jwtSecret, undefined, { sub: after }));
      await ann.until("the new subscription", () => ann.notices.length === 2);
      await database.query(`insert into ${table} values (1, $1), (2, $2)`, before, after);

      assert.deepEqual(gists(await ann.settled()), ["INSERT 2"]);
      assert.deepEqual(ann.statuses, ["SUBSCRIBED"]);
    },
  );

  scenario("renewing the token loses and repeats nothing", async ({ server, database, feed }) => {
    const table = await createTable(database, TODOS, OWNED);
    const sub = randomUUID();
    const ann = await feed([{ table }], { claims: { sub } }).join();

    for (const id of range(1, 200)) {
      if (id % 20 === 0)
        await ann.user.setToken(sign(server.jwtSecret, undefined, { sub, iat: id }));
      await database.query(`insert into ${table} values ($1, $2)`, id, sub);
    }

    const ids = (await ann.settled()).map((change) => change.new.id);
    assert.deepEqual(ids, range(1, 200));
    assert.deepEqual(ann.statuses, ["SUBSCRIBED"]);
  });

  scenario("a private channel carries changes beside broadcasts", async (tools) => {
    const { topic, database, feed, join } = tools;
    const [table, sub] = [await createTable(database, TODOS), randomUUID()];
    await database.permit(sub, topic, MEMBER);
    const ann = await feed([{ table }], {
      claims: { sub },
      config: { topic, private: true },
    }).join();
    const bob = await join(MEMBER);

    await bob.send("said", { n: 1 });
    await database.query(`insert into ${table} values (1)`);

    assert.deepEqual(await ann.hears(1), [{ n: 1 }]);
    assert.deepEqual(gists(await ann.settled()), ["INSERT 1"]);
  });

  scenario("a forgotten table is named, and starts once published", async ({ database, feed }) => {
    const table = await createTable(database, TODOS, { isPublished: false });
    const ann = await feed([{ table }]).join();
    await ann.settled();
    assert.match(ann.notices[0], new RegExp(`^Unable to subscribe.*table: ${table}`));

    await publish(database, table);
    await ann.until("the subscription", () => ann.notices.length === 3);
    await database.query(`insert into ${table} values (1)`);

    assert.deepEqual(gists(await ann.settled()), ["INSERT 1"]);
    assert.deepEqual(ann.notices.slice(1), [SUBSCRIBED, SUBSCRIBED]);
  });

  scenario("with wait, a bad filter refuses the join", async ({ database, feed }) => {
    const table = await createTable(database, TODOS);
    const config = { postgres_changes_options: { wait: true } };

    const reason = await feed([{ table, filter: "owner=eq.undefined" }], { config }).refusal();

    assert.match(reason, /^RealtimeDisabledForConfiguration: .*22P02.*type uuid: "undefined"/);
  });

  scenario("a policy that raises makes only that user's app rejoin", async ({ database, feed }) => {
    const policy = "owner = (auth.jwt() ->> 'team')::uuid";
    const [table, team] = [await createTable(database, TODOS, { policy }), randomUUID()];
    const ann = await feed([{ table }], { claims: { team } }).join();
    const bob = await feed([{ table }], { claims: { team: "null" } }).join();

    await database.query(`insert into ${table} values (1, $1, 'a secret')`, team);

    await bob.recovers();
    assert.match(bob.notices[1], /^Changes .* missed: .*\(SQLSTATE 22P02\)/);
    assert.deepEqual(await bob.settled(), []);
    assert.deepEqual(gists(await ann.settled()), ["INSERT 1"]);
    assert.deepEqual(ann.statuses, ["SUBSCRIBED"]);
  });

  scenario("after a broken connection, changes go on from the rejoin", async (tools) => {
    const { database, feed } = tools;
    const [table, link] = [await createTable(database, TODOS), await tools.link()];
    const ann = await feed([{ table }], { url: link.url }).join();

    link.cut();
    await database.query(`insert into ${table} values (1)`);
    link.mend();
    await ann.recovers();
    await database.query(`insert into ${table} values (2)`);

    assert.deepEqual(gists(await ann.settled()), ["INSERT 2"]);
  });

  scenario("leaving ends the subscription", async ({ database, feed }) => {
    const table = await createTable(database, TODOS);
    const ann = await feed([{ table }]).join();
    const isListed = "exists (select from realtime.subscription where entity = $1::regclass)";
    await database.becomesTrue(isListed, table);

    assert.equal(await ann.channel.unsubscribe(), "ok");

    await database.becomesTrue(`not ${isListed}`, table);
  });
});
