import assert from "node:assert/strict";
import { describe } from "node:test";

import { scenario } from "./support/scenario.js";

// The minute of silence that closes a socket, shortened. The gap between the two is how long a busy
// machine may take over a pong.
const timings = { ping_after: 500, silence: 3000 };

describe("silent clients", { concurrency: true }, () => {
  scenario(
    "a hidden tab that only answers pings keeps its socket",
    { timings },
    async ({ join }) => {
      const heartbeatIntervalMs = timings.silence + 500;
      const tab = await join("room", { broadcast: { self: true } }, { heartbeatIntervalMs });
      const { heartbeats } = tab.user;

      await tab.until("two heartbeats", () => heartbeats.length >= 4);
      await tab.flushTo(tab);

      assert.deepEqual(heartbeats.slice(0, 4), ["sent", "ok", "sent", "ok"]);
      assert.ok(tab.user.pings > 0);
      assert.deepEqual(tab.statuses, ["SUBSCRIBED"]);
      assert.deepEqual(tab.user.closes, []);
    },
  );

  scenario("a peer whose packets vanish loses its entry", { timings }, async ({ join, link }) => {
    const network = await link();
    const watcher = await join("room", { presence: { key: "watcher" } });
    const peer = await join("room", { presence: { key: "peer" } }, { url: network.url });
    await watcher.channel.track({});
    await peer.channel.track({});
    await watcher.sees({ watcher: [{}], peer: [{}] });

    network.blackHole();
    const vanishedAt = performance.now();
    await watcher.sees({ watcher: [{}] });

    const waited = performance.now() - vanishedAt;
    assert.ok(waited < 2 * timings.silence, `The entry stayed for ${waited} ms`);
    assert.deepEqual(peer.user.closes, [], "No close got through");
    assert.deepEqual(watcher.statuses, ["SUBSCRIBED"]);
  });
});
