import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { describe } from "node:test";

import { scenario } from "./support/scenario.js";

const V1 = { vsn: "1.0.0" };
const V2 = { vsn: "2.0.0" };

describe("wire formats", { concurrency: true }, () => {
  scenario("JSON crosses between the protocols in both directions", async ({ join }) => {
    const older = await join("room", {}, V1);
    const newer = await join("room", {}, V2);
    const payload = { text: 'naïve "🔔"\n', list: [1, null, { deep: true }] };

    await older.send("up", payload);
    await newer.send("down", payload);
    await older.hears(1);
    await newer.hears(1);

    assert.deepEqual(newer.messages, [{ type: "broadcast", event: "up", payload }]);
    assert.deepEqual(older.messages, [{ type: "broadcast", event: "down", payload }]);
  });

  scenario("bytes arrive unchanged, from none to a megabyte", async ({ join }) => {
    const ann = await join("room", { broadcast: { ack: true } }, V2);
    const bob = await join("room", {}, V2);
    // One size for each of the ways in which a WebSocket frame gives its length.
    const sent = [0, 50, 1000, 1_000_000].map((size) => new Uint8Array(randomBytes(size)).buffer);

    for (const bytes of sent) assert.equal(await ann.send("blob", bytes), "ok");

    assert.deepEqual(await bob.hears(sent.length), sent);
  });

  scenario("bytes skip a 1.0.0 client, which stays joined", async ({ join }) => {
    const ann = await join("room", {}, V2);
    const newer = await join("room", {}, V2);
    const older = await join("room", {}, V1);
    const bytes = Uint8Array.of(0, 255, 128).buffer;

    await ann.send("blob", bytes);
    await ann.flushTo(newer, older);

    assert.deepEqual(newer.payloads, [bytes]);
    assert.deepEqual(older.payloads, []);
    assert.deepEqual(older.statuses, ["SUBSCRIBED"]);
  });

  scenario("extra keys of a 1.0.0 broadcast reach both protocols", async ({ join }) => {
    const ann = await join("room", {}, V1);
    const listeners = [await join("room", {}, V1), await join("room", {}, V2)];
    const message = { type: "broadcast", event: "moved", x: 1, y: 2 };

    await ann.channel.send(message);
    await ann.flushTo(...listeners);

    for (const room of listeners) assert.deepEqual(room.messages, [message]);
  });

  scenario("presence is shared between the protocols", async ({ join }) => {
    const older = await join("room", { presence: { key: "older" } }, V1);
    await older.channel.track(V1);
    const newer = await join("room", { presence: { key: "newer" } }, V2);
    await newer.channel.track(V2);

    await older.sees({ older: [V1], newer: [V2] });
    await newer.sees({ older: [V1], newer: [V2] });
  });
});
