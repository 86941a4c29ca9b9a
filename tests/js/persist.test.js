import assert from "node:assert/strict";
import { describe } from "node:test";

import { post } from "./support/post.js";
import { MEMBER, READ, numbers, project } from "./support/project.js";

const ARCHIVIST = [...MEMBER, "write persistence"];
const REPLAY = { broadcast: { replay: { since: 0 } } };
const LONGEST_TTL = 259_200;

describe("persist", () => {
  const scenario = project();

  scenario("a send is heard once and replayed, under the id of its ack", async (tools) => {
    const { topic, database, join, listen } = tools;
    const [ann, bob] = [await join(ARCHIVIST), await listen()];

    assert.equal(await ann.send("said", { n: 1 }, { persist: true }), "ok");

    const { id } = ann.lastResponse;
    const rows = await database.stored(topic);
    assert.deepEqual(
      rows.map(({ id, ttl }) => ({ id, ttl })),
      [{ id, ttl: LONGEST_TTL }],
    );
    const late = await join(READ, REPLAY);
    await database.flushTo(ann, bob, late);
    const message = { type: "broadcast", event: "said", payload: { n: 1 } };
    assert.deepEqual(bob.messages, [{ ...message, meta: { id } }]);
    assert.deepEqual(late.messages, [{ ...message, meta: { id, replayed: true } }]);
    assert.deepEqual(ann.messages, []);
  });

  scenario("bytes are stored untouched", async ({ join }) => {
    const ann = await join(ARCHIVIST);
    const bytes = Uint8Array.of(0, 255, 128).buffer;

    assert.equal(await ann.send("blob", bytes, { persist: true }), "ok");

    assert.deepEqual(await (await join(READ, REPLAY)).hears(1), [bytes]);
  });

  scenario("a message is not replayed after its ttl", async ({ topic, database, join }) => {
    const ann = await join(ARCHIVIST);

    for (const ttl of [1, 3600])
      assert.equal(await ann.send("said", { n: ttl }, { persist: { ttl } }), "ok");

    const rows = await database.stored(topic);
    assert.deepEqual(
      rows.map(({ ttl }) => ttl),
      [1, 3600],
    );
    await database.becomesTrue(
      "(select expires_at < now() at time zone 'utc' from realtime.messages where id = $1)",
      rows[0].id,
    );
    const late = await join(READ, REPLAY);
    await ann.flushTo(late);
    assert.deepEqual(numbers(late), [3600]);
  });

  scenario("without its own permission, a message is only delivered", async (tools) => {
    const { topic, database, join } = tools;
    const [ann, bob] = [await join(MEMBER), await join(READ)];

    assert.equal(await ann.send("said", { n: 1 }, { persist: true }), "persistence_unauthorized");
    assert.deepEqual(await ann.channel.httpSend("said", { n: 2 }, { persist: true }), {
      success: true,
    });

    assert.deepEqual(await bob.hears(2), [{ n: 1 }, { n: 2 }]);
    assert.deepEqual(await database.stored(topic), []);
  });

  scenario("its permission does not let a reader send", async (tools) => {
    const { topic, database, join, listen } = tools;
    const [ann, bob] = [await join([...READ, "write persistence"]), await listen()];

    assert.equal(await ann.send("said", { n: 1 }, { persist: true }), "unauthorized");
    await assert.rejects(ann.channel.httpSend("said", { n: 2 }, { persist: true }), {
      message: "Unauthorized",
    });

    await database.flushTo(bob);
    assert.deepEqual([bob.messages, await database.stored(topic)], [[], []]);
  });

  scenario("a bad ttl neither sends nor stores", async ({ topic, database, join }) => {
    const [ann, bob] = [await join(ARCHIVIST), await join(READ)];
    const message = `persist ttl must be a positive integer of seconds from 1 to ${LONGEST_TTL}`;

    for (const ttl of [0, -1, 1.5, LONGEST_TTL + 1, "soon"]) {
      const options = { persist: { ttl } };
      assert.equal(await ann.send("said", { ttl }, options), "persistence_invalid_ttl");
      await assert.rejects(ann.channel.httpSend("said", { ttl }, options), { message });
    }

    await ann.flushTo(bob);
    assert.deepEqual([bob.messages, await database.stored(topic)], [[], []]);
  });

  scenario("a message that Postgres cannot store is still delivered", async (tools) => {
    const { topic, database, join } = tools;
    const [ann, bob] = [await join(ARCHIVIST), await join(READ)];
    const payload = { text: "jsonb has no \u0000" };

    assert.equal(await ann.send("said", payload, { persist: true }), "persistence_failed");

    assert.deepEqual(await bob.hears(1), [payload]);
    assert.deepEqual(await database.stored(topic), []);
  });

  scenario("httpSend() is heard once and replayed", async ({ topic, database, join, listen }) => {
    const [{ channel }, bob] = [await join(ARCHIVIST), await listen()];
    const bytes = Uint8Array.of(0, 255, 128).buffer;

    await channel.httpSend("said", { n: 1 }, { persist: true });
    await channel.httpSend("blob", bytes, { persist: { ttl: 3600 } });

    const rows = await database.stored(topic);
    assert.deepEqual(
      rows.map(({ ttl }) => ttl),
      [LONGEST_TTL, 3600],
    );
    const late = await join(READ, REPLAY);
    await database.flushTo(bob, late);
    for (const room of [bob, late]) assert.deepEqual(room.payloads, [{ n: 1 }, bytes]);
    assert.deepEqual(
      late.messages.map(({ meta }) => meta),
      rows.map(({ id }) => ({ id, replayed: true })),
    );
  });

  scenario("public messages and batches are not stored", async (tools) => {
    const { server, topic, database, token, join } = tools;
    const bob = await join(READ);
    const ann = await token(ARCHIVIST);
    const messages = [{ topic, event: "said", payload: { n: 2 }, private: true, persist: true }];

    assert.deepEqual(await post(server, `/${topic}/events/said?persist=true`, ann, { n: 1 }), [
      422,
      { errors: { persist: ["can only be used on private channels"] } },
    ]);
    assert.deepEqual(await post(server, "?persist=true", ann, { messages }), [202]);

    assert.deepEqual(await bob.hears(1), [{ n: 2 }]);
    assert.deepEqual(await database.stored(topic), []);
  });
});
