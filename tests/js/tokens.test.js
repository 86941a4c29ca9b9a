import assert from "node:assert/strict";
import { describe } from "node:test";

import { scenario } from "./support/scenario.js";
import { inSeconds, sign } from "./support/token.js";

const ACK = { broadcast: { ack: true } };
const REFUSED_AS_EXPIRED = /^InvalidJWTToken: Token has expired \d+ seconds ago$/;

/** Joins with a token that has three seconds left. */
async function joinBriefly(server, join, options) {
  const exp = inSeconds(3);
  const room = await join("room", {}, { ...options, token: sign(server.jwtSecret, exp) });
  return { room, hasExpired: () => Date.now() >= exp * 1000 };
}

describe("tokens", { concurrency: true }, () => {
  scenario("an expired channel hears nothing until renewed", async ({ server, join }) => {
    const ann = await join("room", ACK);
    const { room: bob, hasExpired } = await joinBriefly(server, join);
    await ann.send("said", { when: "before" });

    await bob.until("the expiry", () => bob.notices.length > 0);
    assert.ok(hasExpired(), "The channel was interrupted early");
    await ann.send("said", { when: "expired" });
    await bob.reportsError(REFUSED_AS_EXPIRED);
    await ann.send("said", { when: "refused" });
    await bob.user.setToken(sign(server.jwtSecret));
    await bob.recovers();
    await ann.send("said", { when: "renewed" });

    assert.deepEqual(await bob.hears(2), [{ when: "before" }, { when: "renewed" }]);
    assert.match(bob.notices.join(), /^Token has expired \d+ seconds ago$/);
    assert.equal(bob.user.sockets, 1);
  });

  scenario("waking with a stale token", async ({ server, join, link }) => {
    const ann = await join("room");
    const network = await link();
    const { room: bob, hasExpired } = await joinBriefly(server, join, { url: network.url });

    network.cut();
    await bob.until("the token to expire", hasExpired);
    network.mend();
    await bob.reportsError(REFUSED_AS_EXPIRED);
    await bob.user.setToken(sign(server.jwtSecret));

    await bob.recovers();
    await ann.flushTo(bob);
    assert.equal(bob.user.sockets, 2, "The socket outlives the refusal");
  });

  scenario("renewal in time loses and doubles nothing", async ({ server, join }) => {
    const ann = await join("room", ACK);
    const { room: bob, hasExpired } = await joinBriefly(server, join);

    const sent = [];
    await bob.until("the first token to expire", async () => {
      const payload = { n: sent.length };
      sent.push(payload);
      await Promise.all([ann.send("said", payload), bob.user.setToken(sign(server.jwtSecret))]);
      return hasExpired();
    });
    await ann.flushTo(bob);

    assert.deepEqual(bob.payloads, sent);
    assert.deepEqual(bob.statuses, ["SUBSCRIBED"]);
  });

  scenario("renewal with someone else's signature ends the channel", async ({ join }) => {
    const bob = await join("room");

    await bob.user.setToken(sign("another secret"));

    await bob.until("the channel to close", () => bob.statuses.length > 1);
    assert.deepEqual(bob.statuses, ["SUBSCRIBED", "CLOSED"]);
    assert.deepEqual(bob.notices, ["Failed to validate JWT signature"]);
  });
});
