import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { describe } from "node:test";

import { MEMBER, READ, project, unauthorized } from "./support/project.js";

const SUB = randomUUID();

/** A condition, and the claims or headers of a user who meets it. */
const SETTINGS = {
  "every claim": {
    condition: `auth.jwt() -> 'app' = '{"teams": ["o''clock", "caf\u00e9 \\\\"]}'`,
    claims: { app: { teams: ["o'clock", "caf\u00e9 \\"] } },
  },
  "the sub claim": {
    condition: `current_setting('request.jwt.claim.sub') = '${SUB}'`,
    claims: { sub: SUB },
  },
  "a missing sub claim as empty": {
    condition: "current_setting('request.jwt.claim.sub') = ''",
    claims: { sub: undefined },
  },
  "the role claim, and run as that role": {
    condition: "current_setting('request.jwt.claim.role') = 'anon' and current_user = 'anon'",
    claims: { role: "anon" },
  },
  "the upgrade's x- headers alone, in lower case": {
    condition: `current_setting('request.headers')::jsonb = '{"x-team": "Red"}'`,
    headers: { "X-Team": "Red", Cookie: "a=b" },
  },
};

describe("policies on realtime.messages", () => {
  const scenario = project();

  for (const [name, { condition, claims, headers }] of Object.entries(SETTINGS)) {
    scenario(`see ${name}`, async ({ topic, database, token, room }) => {
      await database.allowIf(topic, condition);

      const ann = await room(await token([], claims), {}, { headers }).join();

      assert.equal(await ann.send("said", { n: 1 }), "ok");
      assert.equal(await room(await token([])).refusal(), unauthorized(topic));
    });
  }

  scenario("tell one token's sockets apart by their headers", async (tools) => {
    const { topic, database, token, room } = tools;
    await database.allowIf(topic, "current_setting('request.headers')::jsonb ->> 'x-team' = 'red'");
    const shared = await token([]);
    const [red, blue] = ["red", "blue"].map((team) =>
      room(shared, {}, { headers: { "x-team": team } }),
    );

    const [, reason] = await Promise.all([red.join(), blue.refusal()]);

    assert.equal(reason, unauthorized(topic));
  });

  scenario("see the topic as it was written", async ({ database, join }) => {
    const topic = `it's "caf\u00e9"; \\ $1 %`;
    await database.allowIf(topic, "realtime.topic() = topic");
    const { user } = await join(MEMBER);

    const ann = await user.room(topic, { private: true }).join();

    assert.deepEqual(ann.statuses, ["SUBSCRIBED"]);
  });

  scenario("are asked about a row with nothing in it", async ({ topic, database, join }) => {
    await database.allowIf(topic, "event is null and payload is null and private is false");

    const ann = await join([]);

    assert.equal(await ann.send("said", { n: 1 }), "ok");
  });

  scenario("do not bind a role that bypasses them", async ({ token, room }) => {
    const service = await room(await token([], { role: "service_role" })).join();

    assert.equal(await service.send("said", { n: 1 }), "ok");
  });

  for (const role of ["postgres", "none", "no_such_role", ""]) {
    scenario(`cannot admit the role "${role}"`, async ({ topic, database, token, room, join }) => {
      await database.allowIf(topic, "true");

      assert.equal(await room(await token([], { role })).refusal(), unauthorized(topic));

      assert.equal(await (await join([])).send("said", { n: 1 }), "ok");
    });
  }

  scenario("cannot admit a role once it is a superuser", async (tools) => {
    const { topic, database, token, room } = tools;
    await database.allowIf(topic, "true");
    await database.query("create role staff in role authenticated");
    await room(await token([], { role: "staff" })).join();

    await database.query("alter role staff superuser");

    assert.equal(await room(await token([], { role: "staff" })).refusal(), unauthorized(topic));
  });

  scenario("refuse only the join for which they raise", async (tools) => {
    const { topic, database, token, room } = tools;
    await database.allowIf(topic, "(auth.jwt() ->> 'level')::int > 0");

    assert.equal(await room(await token([], { level: "high" })).refusal(), unauthorized(topic));

    const ann = await room(await token([], { level: 1 })).join();
    assert.equal(await ann.send("said", { n: 1 }), "ok");
  });

  scenario("are asked again after raising on a send", async ({ topic, database, join }) => {
    const [ann, bob] = [await join(READ), await join(READ)];
    await database.query("create table divisor as select 0 as value");
    await database.allowIf(topic, "(select 1 / value = 1 from public.divisor)");

    assert.equal(await ann.send("said", { n: 1 }), "error");
    assert.deepEqual(ann.lastResponse, { error: "rls_policy_error" });
    await database.query("update divisor set value = 1");
    assert.equal(await ann.send("said", { n: 2 }), "ok");

    assert.deepEqual(await bob.hears(1), [{ n: 2 }]);
  });

  scenario("are not asked again for each message", async ({ topic, database, join }) => {
    await database.query("create sequence asked; grant usage on sequence asked to authenticated");
    await database.allowIf(topic, "nextval('public.asked') > 0");
    const [ann, bob] = [await join([]), await join([])];
    const payloads = Array.from({ length: 100 }, (_, n) => ({ n }));

    for (const payload of payloads) assert.equal(await ann.send("said", payload), "ok");

    assert.deepEqual(await bob.hears(payloads.length), payloads);
    // Joins and reviews of access ask too.
    const [{ count }] = await database.query("select last_value::int as count from asked");
    assert.ok(count > 1 && count < payloads.length, `asked ${count} times`);
  });
});
