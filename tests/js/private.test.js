import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { describe } from "node:test";

import { MEMBER, READ, WRITE, project, unauthorized } from "./support/project.js";

const present = (key) => ({ presence: { key } });
const presenceFrames = ({ user }) => [
  ...user.received("presence_state"),
  ...user.received("presence_diff"),
];

describe("private channels", () => {
  const scenario = project();

  scenario("members hear each other, and the checks leave no rows", async (tools) => {
    const { topic, database, join } = tools;
    const [ann, bob] = [await join(MEMBER), await join(MEMBER, {}, { vsn: "1.0.0" })];

    assert.equal(await ann.send("said", { n: 1 }), "ok");
    assert.equal(await bob.send("said", { n: 2 }), "ok");

    assert.deepEqual(await bob.hears(1), [{ n: 1 }]);
    assert.deepEqual(await ann.hears(1), [{ n: 2 }]);
    assert.deepEqual(await database.stored(topic), []);
  });

  scenario("an outsider is refused and hears nothing", async ({ topic, token, room, join }) => {
    const ann = await join(MEMBER);
    const outsider = room(await token([]));

    assert.equal(await outsider.refusal(), unauthorized(topic));

    await ann.send("said", { n: 1 });
    await outsider.user.room("open").join();
    assert.equal(outsider.user.broadcastFrames, 0);
    assert.equal(outsider.user.sockets, 1);
  });

  scenario("the anonymous key is refused", async ({ server, topic, room }) => {
    assert.equal(await room(server.anonKey).refusal(), unauthorized(topic));
  });

  scenario("permission to write is not enough to join", async ({ topic, token, room }) => {
    assert.equal(await room(await token(WRITE)).refusal(), unauthorized(topic));
  });

  scenario("a member of one topic is an outsider to another", async ({ join }) => {
    const { user } = await join(MEMBER);

    assert.equal(await user.room("other", { private: true }).refusal(), unauthorized("other"));
  });

  scenario("a refused user gets in by a retry once permitted", async (tools) => {
    const { topic, database, token, room } = tools;
    const sub = randomUUID();
    const bob = room(await token([], { sub }));
    assert.equal(await bob.refusal(), unauthorized(topic));

    await database.permit(sub, topic, MEMBER);

    await bob.until("a retry to succeed", () => bob.statuses.includes("SUBSCRIBED"));
  });

  scenario("a read-only member can neither send nor track", async ({ join }) => {
    const ann = await join(MEMBER, present("ann"));
    const bob = await join(READ, present("bob"));

    assert.equal(await bob.send("said", { n: 1 }), "error");
    assert.deepEqual(bob.lastResponse, { error: "unauthorized" });
    assert.equal(await bob.channel.track({ n: 2 }), "error");
    assert.equal(await bob.channel.untrack(), "ok");

    await ann.channel.track({ n: 3 });
    await ann.send("said", { n: 4 });
    for (const room of [ann, bob]) await room.sees({ ann: [{ n: 3 }] });
    assert.deepEqual(await bob.hears(1), [{ n: 4 }]);
    assert.deepEqual(ann.messages, []);
    assert.deepEqual(bob.statuses, ["SUBSCRIBED"]);
  });

  scenario("a refused send without ack gets no reply", async ({ join }) => {
    const ann = await join(MEMBER, { broadcast: { self: true } });
    const bob = await join(READ, { broadcast: { ack: false } });

    await bob.send("said", { n: 1 });
    assert.equal(await bob.channel.untrack(), "ok");

    await ann.flushTo(ann, bob);
    assert.deepEqual(ann.messages, []);
    assert.deepEqual(
      bob.user.received("phx_reply").filter(({ status }) => status !== "ok"),
      [],
    );
  });

  scenario("sending and tracking are permitted apart", async ({ join }) => {
    const sender = await join([...READ, "write broadcast"], present("sender"));
    const tracker = await join([...READ, "write presence"], present("tracker"));

    assert.equal(await sender.channel.track({ n: 1 }), "error");
    assert.equal(await tracker.send("said", { n: 2 }), "error");
    assert.equal(await sender.send("said", { n: 3 }), "ok");
    assert.equal(await tracker.channel.track({ n: 4 }), "ok");

    await sender.sees({ tracker: [{ n: 4 }] });
    assert.deepEqual(await tracker.hears(1), [{ n: 3 }]);
    assert.deepEqual(sender.messages, []);
  });

  scenario("a broadcast-only reader is told of nobody", async ({ join }) => {
    const ann = await join(MEMBER, present("ann"));
    await ann.channel.track({ n: 1 });
    const bob = await join(["read broadcast", "write presence"], present("bob"));

    assert.equal(await bob.channel.track({ n: 2 }), "ok");

    await ann.sees({ ann: [{ n: 1 }], bob: [{ n: 2 }] });
    await ann.flushTo(bob);
    assert.deepEqual(presenceFrames(bob), []);
  });

  scenario("a presence-only reader hears no broadcast", async ({ join }) => {
    const ann = await join(MEMBER, present("ann"));
    const bob = await join(["read presence"], present("bob"));

    assert.equal(await ann.send("said", { n: 1 }), "ok");
    await ann.channel.track({ n: 2 });

    await bob.sees({ ann: [{ n: 2 }] });
    assert.equal(bob.user.broadcastFrames, 0);
  });

  scenario("a presence-only reader needs presence enabled to join", async (tools) => {
    const { topic, token, room } = tools;
    assert.equal(await room(await token(["read presence"])).refusal(), unauthorized(topic));
  });

  scenario("reading presence is checked at a first track, if not before", async ({ join }) => {
    const ann = await join(MEMBER, present("ann"));
    const [reader, other] = [await join(MEMBER), await join(["read broadcast", ...WRITE])];

    for (const room of [reader, other]) assert.equal(await room.channel.track({ n: 1 }), "ok");
    await ann.channel.track({ n: 2 });

    await reader.until("Ann's arrival", () =>
      presenceFrames(reader).some(({ joins }) => joins?.ann),
    );
    await ann.flushTo(other);
    assert.deepEqual(presenceFrames(other), []);
  });

  scenario("the public channel of the same name is apart", async ({ join }) => {
    const config = { broadcast: { self: true } };
    const ann = await join(MEMBER, { ...config, ...present("ann") });
    const bob = await join([], { ...config, ...present("bob"), private: false });

    for (const [n, room] of [ann, bob].entries()) {
      await room.send("said", { n });
      await room.channel.track({ n });
    }

    for (const room of [ann, bob]) await room.flushTo(room);
    await ann.sees({ ann: [{ n: 0 }] });
    await bob.sees({ bob: [{ n: 1 }] });
    assert.deepEqual([ann.payloads, bob.payloads], [[{ n: 0 }], [{ n: 1 }]]);
  });

  scenario("a private-only tenant serves private channels alone", async ({ server, join }) => {
    await server.configure({ private_only: true });
    const [ann, bob] = [await join(MEMBER), await join(MEMBER)];

    assert.match(await ann.user.room("open").refusal(), /^PrivateOnly: /);

    await ann.send("said", { n: 1 });
    assert.deepEqual(await bob.hears(1), [{ n: 1 }]);
  });
});
