import assert from "node:assert/strict";
import { describe } from "node:test";

import { post } from "./support/post.js";
import { MEMBER, READ, numbers, project, range } from "./support/project.js";

const SELF = { broadcast: { self: true } };
const UNAUTHORIZED = [403, { message: "Unauthorized" }];
const POLICY_ERROR = [422, { message: "RLS policy error" }];

const single = (topic) => `/${topic}/events/said?private=true`;
const message = (topic, n, fields) => ({
  topic,
  event: "said",
  payload: { n },
  private: true,
  ...fields,
});

describe("private broadcasts over HTTP", () => {
  const scenario = project();

  scenario("a writer's reach the private channel alone, in order", async (tools) => {
    const { token, room, join } = tools;
    const bob = await join(READ);
    const passerby = await join([], { ...SELF, private: false });
    const ann = room(await token(["write broadcast"]));
    await ann.user.hasToken();
    const bytes = Uint8Array.of(0, 255, 128).buffer;

    assert.equal(await ann.send("said", { n: 1 }), "ok");
    assert.deepEqual(await ann.channel.httpSend("said", { n: 2 }), { success: true });
    assert.deepEqual(await ann.channel.httpSend("blob", bytes), { success: true });

    assert.deepEqual(await bob.hears(3), [{ n: 1 }, { n: 2 }, bytes]);
    await passerby.flushTo(passerby);
    assert.deepEqual(passerby.messages, []);
    assert.equal(ann.user.sockets, 0);
  });

  scenario("a reader's are dropped, and only httpSend() says so", async ({ token, room, join }) => {
    const bob = await join(MEMBER, SELF);
    const ann = room(await token([...READ, "write presence"]));
    await ann.user.hasToken();

    assert.equal(await ann.send("said", { n: 1 }), "ok");
    await assert.rejects(ann.channel.httpSend("said", { n: 2 }), { message: "Unauthorized" });

    await bob.flushTo(bob);
    assert.deepEqual(bob.messages, []);
  });

  scenario("a batch keeps its order and drops what is refused", async (tools) => {
    const { server, topic, database, token, join } = tools;
    const other = `${topic}:other`;
    await database.allowIf(other, "auth.jwt() ->> 'sub' is null");
    const bob = await join(MEMBER, SELF);
    const passerby = await join([], { private: false });
    const { user } = await join([], { private: false });
    await user.setToken(await token([], { sub: undefined }));
    const elsewhere = await user.room(other, { private: true, ...SELF }).join();
    const messages = range(1, 20).flatMap((n) => [
      message(topic, n, { id: `id-${n}` }),
      message(other, n),
      message(topic, -n, { private: false }),
    ]);

    assert.deepEqual(await post(server, "", await token(MEMBER), { messages }), [202]);

    await passerby.hears(20);
    for (const room of [bob, elsewhere]) await room.flushTo(room);
    assert.deepEqual(numbers(bob), range(1, 20));
    assert.deepEqual(bob.messages[0].meta, { id: "id-1" });
    assert.deepEqual(
      numbers(passerby),
      range(1, 20).map((n) => -n),
    );
    assert.deepEqual(elsewhere.messages, []);
  });

  scenario("each request is checked afresh, with all its headers", async (tools) => {
    const { server, topic, database, token, join } = tools;
    await database.allowIf(topic, "current_setting('request.headers')::jsonb ->> 'team' = 'red'");
    const bob = await join(READ);
    const ann = await token([]);
    const send = (n, Team) => post(server, single(topic), ann, { n }, { Team });

    assert.deepEqual(await send(1, "red"), [202]);
    assert.deepEqual(await send(2, "blue"), UNAUTHORIZED);
    assert.deepEqual(await send(3, "red"), [202]);

    assert.deepEqual(await bob.hears(2), [{ n: 1 }, { n: 3 }]);
  });

  scenario("a policy that raises fails a whole request", async (tools) => {
    const { server, topic, database, token, join } = tools;
    await database.allowIf(topic, "(auth.jwt() ->> 'level')::int > 0");
    const bob = await join(MEMBER, SELF);
    const passerby = await join([], { ...SELF, private: false });
    const ann = await token([], { level: "high" });
    const messages = [message(topic, 2, { private: false }), message(topic, 3)];

    assert.deepEqual(await post(server, single(topic), ann, { n: 1 }), POLICY_ERROR);
    assert.deepEqual(await post(server, "", ann, { messages }), POLICY_ERROR);

    for (const room of [bob, passerby]) await room.flushTo(room);
    assert.deepEqual([bob.messages, passerby.messages], [[], []]);
  });

  scenario("the server's own role cannot be borrowed", async ({ server, topic, token, join }) => {
    const bob = await join(READ);
    const send = async (role) => post(server, single(topic), await token([], { role }), { role });

    for (const role of ["none", "postgres"]) assert.deepEqual(await send(role), POLICY_ERROR);
    assert.deepEqual(await send("service_role"), [202]);

    assert.deepEqual(await bob.hears(1), [{ role: "service_role" }]);
  });
});
