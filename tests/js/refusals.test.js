import assert from "node:assert/strict";
import { describe } from "node:test";

import { scenario } from "./support/scenario.js";
import { sign } from "./support/token.js";

describe("a refused join tells the app why", { concurrency: true }, () => {
  scenario("a private channel with no database, which spares the socket", async ({ connect }) => {
    const ann = connect();

    const reason = await ann.room("secret", { private: true }).refusal();

    assert.match(reason, /^UnableToConnectToProject: /);
    await ann.room("open").join();
    assert.equal(ann.sockets, 1);
  });

  scenario("a Postgres Changes binding without a database", async ({ connect }) => {
    const room = connect().room("todos");
    room.channel.on("postgres_changes", { event: "*", schema: "public", table: "todos" }, () => {});

    assert.match(await room.refusal(), /^UnableToConnectToProject: /);
  });

  scenario("a public channel of a private-only tenant", async ({ server, connect }) => {
    await server.configure({ private_only: true });

    const reason = await connect().room("open").refusal();

    assert.equal(reason, "PrivateOnly: This project only allows private channels");
  });

  scenario("a token signed by someone else", async ({ connect }) => {
    const ann = connect({ token: sign("another secret") });

    const reason = await ann.room("room").refusal();

    assert.equal(reason, "JwtSignatureError: Failed to validate JWT signature");
  });

  scenario("one channel too many, until another is left", async ({ server, join }) => {
    await server.configure({ max_channels_per_client: 1 });
    const first = await join("first");
    const second = first.user.room("second");

    assert.equal(await second.refusal(), "ChannelRateLimitReached: Too many channels");

    await first.channel.unsubscribe();
    await second.until("a retry to succeed", () => second.statuses.includes("SUBSCRIBED"));
  });
});
