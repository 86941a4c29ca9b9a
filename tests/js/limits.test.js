import assert from "node:assert/strict";
import { describe } from "node:test";

import { scenario } from "./support/scenario.js";

describe("a limit interrupts a channel, which then recovers", { concurrency: true }, () => {
  scenario(
    "events per second",
    { timings: { rate_tick: 400 }, tenant: { max_events_per_second: 10 } },
    async ({ join }) => {
      const ann = await join("room");
      const bob = await join("room");

      // A burst stays in the rate for twelve ticks, so Ann's first rejoin meets the limit too.
      await Promise.all(Array.from({ length: 200 }, () => ann.send("noise", {})));
      await ann.until("the interruption", async () => {
        if (ann.notices.length === 0) await ann.send("noise", {});
        return ann.notices.length > 0;
      });
      await ann.reportsError(/^Too many messages per second$/);
      await ann.recovers();
      await ann.flushTo(bob);

      assert.deepEqual(ann.notices, ["Too many messages per second"]);
      assert.ok(ann.user.received("phx_reply").some(({ status }) => status === "error"));
      assert.equal(ann.user.sockets, 1);
      assert.deepEqual(bob.statuses, ["SUBSCRIBED"], "A listener is not stopped");
    },
  );

  scenario(
    "six tracks in one window, where the default allows five",
    { tenant: { max_client_presence_events_per_window: null } },
    async ({ join }) => {
      const ann = await join("room", { presence: { key: "ann" } });
      const bob = await join("room", { presence: { key: "bob" } });
      for (const n of [1, 2, 3, 4, 5]) assert.equal(await ann.channel.track({ n }), "ok");
      await bob.sees({ ann: [{ n: 5 }] });

      // This one is never answered.
      ann.channel.track({ n: 6 });

      await ann.recovers();
      assert.deepEqual(ann.notices, ["Client presence rate limit exceeded"]);
      await bob.sees({});
      await bob.flushTo(ann);
      await ann.flushTo(bob);
      assert.equal(ann.user.sockets, 1);
    },
  );
});
