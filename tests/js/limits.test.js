import assert from "node:assert/strict";
import { describe } from "node:test";

import { scenario } from "./support/scenario.js";

describe("a limit interrupts a channel, which then recovers", { concurrency: true }, () => {
  scenario(
    "events per second",
    { timings: { rate_tick: 100 }, tenant: { max_events_per_second: 10 } },
    async ({ join }) => {
      const ann = await join("room", { broadcast: { ack: true } });
      const bob = await join("room");

      // Ann keeps the rate over its limit until one of Bob's rejoins has met it.
      await bob.until("a refused rejoin", async () => {
        await Promise.all([1, 2, 3, 4, 5].map(() => ann.send("noise", {})));
        return bob.errors.includes("Too many messages per second");
      });
      await bob.recovers();
      await ann.flushTo(bob);

      assert.deepEqual(bob.notices, ["Too many messages per second"]);
      assert.equal(bob.user.sockets, 1);
      assert.deepEqual(ann.statuses, ["SUBSCRIBED"], "A sender is not stopped");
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
