import assert from "node:assert/strict";
import { describe } from "node:test";

import { scenario } from "./support/scenario.js";

const ACK = { broadcast: { ack: true } };
const SMALL_PAYLOADS = { tenant: { max_payload_size_in_kb: 1 } };
const OVERSIZED = { text: "x".repeat(2000) };

const numbers = (count) => Array.from({ length: count }, (_, index) => index);

function errorReplies(user) {
  const errors = user.received("phx_reply").filter(({ status }) => status === "error");
  return errors.map(({ response }) => response);
}

for (const vsn of ["1.0.0", "2.0.0"]) {
  describe(`broadcast in protocol ${vsn}`, { concurrency: true }, () => {
    scenario("reaches the others in a channel, and not the sender", async ({ join }) => {
      const ann = await join("room", {}, { vsn });
      const bob = await join("room", {}, { vsn });
      const payload = { text: 'naïve "🔔"\n', list: [1, -2.5, null, true], nested: { empty: {} } };

      await ann.send("said", payload);
      await ann.flushTo(bob);
      await bob.flushTo(ann);

      assert.deepEqual(bob.messages, [{ type: "broadcast", event: "said", payload }]);
      assert.deepEqual(ann.messages, []);
    });

    scenario("comes back to a sender with self, ahead of the ack", async ({ join }) => {
      const ann = await join("room", { broadcast: { self: true, ack: true } }, { vsn });

      assert.equal(await ann.send("said", { n: 1 }), "ok");

      assert.deepEqual(ann.payloads, [{ n: 1 }]);
    });

    scenario("stays in its channel, and stops when that is left", async ({ join }) => {
      const annRed = await join("red", ACK, { vsn });
      const annBlue = await annRed.user.room("blue", ACK).join();
      const bobRed = await join("red", {}, { vsn });
      const bobBlue = await bobRed.user.room("blue").join();

      await annRed.send("said", { n: 1 });
      await bobRed.hears(1);
      assert.equal(await bobRed.channel.unsubscribe(), "ok");
      // The client calls a leave done before the server has answered.
      await bobRed.until("phx_close", () => bobRed.user.received("phx_close").length > 0);
      const framesBefore = bobRed.user.broadcastFrames;
      await annRed.send("said", { n: 2 });
      await annBlue.flushTo(bobBlue);

      assert.deepEqual(bobRed.payloads, [{ n: 1 }]);
      assert.deepEqual(bobBlue.payloads, []);
      assert.equal(bobRed.user.broadcastFrames - framesBefore, 1, "Only the marker is sent");
    });

    scenario("keeps each sender's order", async ({ join }) => {
      const [ann, bob, cat] = await Promise.all(numbers(3).map(() => join("room", {}, { vsn })));

      for (const n of numbers(300)) {
        await ann.send("ann", { n });
        await bob.send("bob", { n });
      }
      await ann.flushTo(cat);
      await bob.flushTo(cat);

      for (const sender of ["ann", "bob"]) {
        const heard = cat.messages.filter(({ event }) => event === sender);
        assert.deepEqual(
          heard.map(({ payload }) => payload.n),
          numbers(300),
        );
      }
    });

    scenario(
      "over the size limit gets an error code with ack",
      SMALL_PAYLOADS,
      async ({ join }) => {
        const ann = await join("room", ACK, { vsn });
        const bob = await join("room", {}, { vsn });

        assert.equal(await ann.send("said", OVERSIZED), "error");
        await ann.flushTo(bob);

        assert.deepEqual(errorReplies(ann.user), [{ error: "payload_size_exceeded" }]);
        assert.deepEqual(bob.messages, []);
        assert.deepEqual(ann.statuses, ["SUBSCRIBED"]);
      },
    );

    scenario("over the size limit gets no reply without ack", SMALL_PAYLOADS, async ({ join }) => {
      const ann = await join("room", { broadcast: { self: true } }, { vsn });

      await ann.send("said", OVERSIZED);
      await ann.flushTo(ann);

      assert.deepEqual(errorReplies(ann.user), []);
      assert.deepEqual(ann.messages, []);
    });

    scenario("that is no object gets an error code with ack", async ({ join }) => {
      const ann = await join("room", ACK, { vsn });
      const bob = await join("room", {}, { vsn });

      // `send` always makes an object, so this goes in one level below it.
      const { topic } = ann.channel;
      ann.user.supabase.realtime.push({ topic, event: "broadcast", payload: [1], ref: "own" });
      await ann.flushTo(bob);

      assert.deepEqual(errorReplies(ann.user), [{ error: "invalid_payload" }]);
      assert.deepEqual(bob.messages, []);
    });
  });
}
