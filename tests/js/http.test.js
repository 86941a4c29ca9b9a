import assert from "node:assert/strict";
import { describe } from "node:test";

import { scenario } from "./support/scenario.js";
import { sign } from "./support/token.js";

describe("broadcast over HTTP", { concurrency: true }, () => {
  scenario("send() before joining reaches both protocols", async ({ connect, join }) => {
    const listeners = [await join("room"), await join("room", {}, { vsn: "1.0.0" })];
    const ann = connect();

    assert.equal(await ann.room("room").send("said", { n: 1 }), "ok");

    for (const room of listeners) {
      await room.hears(1);
      assert.deepEqual(room.messages, [{ type: "broadcast", event: "said", payload: { n: 1 } }]);
    }
    assert.equal(ann.sockets, 0);
  });

  scenario("httpSend() carries JSON to all, and bytes to 2.0.0", async ({ connect, join }) => {
    const newer = await join("room");
    const older = await join("room", {}, { vsn: "1.0.0" });
    const { channel } = connect().room("room");
    const bytes = Uint8Array.of(0, 255, 128).buffer;

    assert.deepEqual(await channel.httpSend("blob", bytes), { success: true });
    assert.deepEqual(await channel.httpSend("said", { n: 1 }), { success: true });

    assert.deepEqual(await newer.hears(2), [bytes, { n: 1 }]);
    assert.deepEqual(await older.hears(1), [{ n: 1 }]);
  });

  scenario("httpSend() takes names that need escaping in a URL", async ({ connect, join }) => {
    const [topic, event] = ["team/7: café?", "50% a/b"];
    const bob = await join(topic);

    await connect().room(topic).channel.httpSend(event, { n: 1 });

    await bob.hears(1);
    assert.deepEqual(bob.messages, [{ type: "broadcast", event, payload: { n: 1 } }]);
  });

  scenario("a token signed by someone else sends nothing", async ({ connect, join }) => {
    const bob = await join("room", { broadcast: { self: true } });
    const stranger = connect({ key: sign("another secret") }).room("room");

    assert.equal(await stranger.send("said", { n: 1 }), "error");
    await assert.rejects(stranger.channel.httpSend("said", { n: 2 }), { message: "Unauthorized" });

    await bob.flushTo(bob);
    assert.deepEqual(bob.messages, []);
  });

  scenario("an oversized payload sends nothing", async ({ server, connect, join }) => {
    await server.configure({ max_payload_size_in_kb: 1 });
    const bob = await join("room", { broadcast: { self: true } });
    const ann = connect().room("room");
    const payload = { text: "x".repeat(2000) };

    assert.equal(await ann.send("said", payload), "error");
    await assert.rejects(ann.channel.httpSend("said", payload), /Unprocessable/);

    await bob.flushTo(bob);
    assert.deepEqual(bob.messages, []);
  });

  scenario("a private message never reaches the public channel", async ({ connect, join }) => {
    const bob = await join("room", { broadcast: { self: true } });
    const ann = connect().room("room", { private: true });

    assert.equal(await ann.send("said", { n: 1 }), "error");
    await assert.rejects(ann.channel.httpSend("said", { n: 2 }), /Tenant database unavailable/);

    await bob.flushTo(bob);
    assert.deepEqual(bob.messages, []);
  });
});
