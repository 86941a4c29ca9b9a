import assert from "node:assert/strict";
import { describe } from "node:test";

import { tracked } from "./support/room.js";
import { scenario } from "./support/scenario.js";

const as = (key) => ({ presence: { key } });

/** The join and leave callbacks that fired, as [event, key, what was tracked]. */
function comingsAndGoings(room) {
  return room.presenceEvents
    .filter(({ event }) => event !== "sync")
    .map(({ event, key, newPresences, leftPresences }) => {
      return [event, key, tracked(newPresences ?? leftPresences)];
    });
}

/** Replays the frames, since the client forgives a doubled join and an unknown leave. */
function assertDiffsAddUp(user) {
  const refs = (state) => Object.values(state).flatMap(({ metas }) => metas.map((m) => m.phx_ref));
  const known = new Set(user.received("presence_state").flatMap(refs));
  for (const diff of user.received("presence_diff")) {
    const seen = JSON.stringify(diff);
    for (const ref of refs(diff.joins)) assert.ok(!known.has(ref), `A known ref joins: ${seen}`);
    for (const ref of refs(diff.leaves)) assert.ok(known.delete(ref), `A new ref leaves: ${seen}`);
    for (const ref of refs(diff.joins)) known.add(ref);
  }
}

describe("presence", { concurrency: true }, () => {
  scenario("track and untrack fire join, leave and sync", async ({ join }) => {
    const watcher = await join("room", as("watcher"));
    const ann = await join("room", as("ann"));

    assert.equal(await ann.channel.track({ mood: "ok" }), "ok");
    await watcher.sees({ ann: [{ mood: "ok" }] });
    await ann.sees({ ann: [{ mood: "ok" }] });
    assert.equal(await ann.channel.untrack(), "ok");
    await watcher.sees({});

    assert.deepEqual(
      watcher.presenceEvents.map(({ event }) => event),
      ["sync", "join", "sync", "leave", "sync"],
    );
    assert.deepEqual(comingsAndGoings(watcher), [
      ["join", "ann", [{ mood: "ok" }]],
      ["leave", "ann", [{ mood: "ok" }]],
    ]);
  });

  scenario("a later joiner gets everyone in its first sync", async ({ join }) => {
    const everyone = { ann: [{ n: 1 }], bob: [{ n: 2 }] };
    const ann = await join("room", as("ann"));
    const bob = await join("room", as("bob"));
    await ann.channel.track({ n: 1 });
    await bob.channel.track({ n: 2 });
    await ann.sees(everyone);

    const late = await join("room", as("late"));

    await late.sees(everyone);
    assert.deepEqual(
      late.presenceEvents.map(({ event }) => event),
      ["join", "join", "sync"],
    );
  });

  scenario("a new payload replaces the old, and an equal one is no news", async ({ join }) => {
    const watcher = await join("room", as("watcher"));
    const ann = await join("room", as("ann"));

    await ann.channel.track({ mood: "ok", typing: true });
    await watcher.sees({ ann: [{ mood: "ok", typing: true }] });
    assert.equal(await ann.channel.track({ mood: "ok", typing: true }), "ok");
    await ann.flushTo(watcher);
    await ann.channel.track({ mood: "busy" });
    await watcher.sees({ ann: [{ mood: "busy" }] });

    assert.deepEqual(comingsAndGoings(watcher), [
      ["join", "ann", [{ mood: "ok", typing: true }]],
      ["join", "ann", [{ mood: "busy" }]],
      ["leave", "ann", [{ mood: "ok", typing: true }]],
    ]);
  });

  scenario("clients that share a key have an entry each, oldest first", async ({ join }) => {
    const phone = await join("room", as("ann"));
    const laptop = await join("room", as("ann"));

    await phone.channel.track({ on: "phone" });
    await laptop.sees({ ann: [{ on: "phone" }] });
    await laptop.channel.track({ on: "laptop" });
    await laptop.sees({ ann: [{ on: "phone" }, { on: "laptop" }] });
    const late = await join("room", as("late"));
    await late.sees({ ann: [{ on: "phone" }, { on: "laptop" }] });
    await phone.channel.unsubscribe();

    await late.sees({ ann: [{ on: "laptop" }] });
  });

  scenario("clients without a key are given one each", async ({ join }) => {
    const rooms = [await join("room", as("")), await join("room", as(""))];

    for (const room of rooms) await room.channel.track({});

    await rooms[0].until("two keys", () => Object.keys(rooms[0].roster).length === 2);
    for (const key of Object.keys(rooms[0].roster)) assert.match(key, /^[\da-f-]{36}$/);
  });

  scenario("a burst of tracks and a close leave no ghost", async ({ join }) => {
    const watcher = await join("room", as("watcher"));
    const stayer = await join("room", as("shared"));
    const leaver = await join("room", as("shared"));
    await stayer.channel.track({ stays: true });

    for (const n of [1, 2, 3]) leaver.channel.track({ n });
    await leaver.user.close();
    // A change after the close, so that the roster from before the burst cannot pass for the end.
    await stayer.channel.track({ stays: "still" });

    await watcher.sees({ shared: [{ stays: "still" }] });
    const late = await join("room", as("late"));
    await late.sees({ shared: [{ stays: "still" }] });
    await stayer.flushTo(watcher);
    assert.deepEqual(watcher.roster, late.roster);
    assertDiffsAddUp(watcher.user);
  });

  scenario("a crowd agrees on who is there, also after half have gone", async ({ join }) => {
    const seats = Array.from({ length: 60 }, (_, seat) => seat);
    const rosterOf = (some) => Object.fromEntries(some.map((seat) => [`user-${seat}`, [{ seat }]]));

    const rooms = await Promise.all(
      seats.map(async (seat) => {
        const room = await join("hall", as(`user-${seat}`));
        assert.equal(await room.channel.track({ seat }), "ok");
        return room;
      }),
    );
    for (const room of rooms) await room.sees(rosterOf(seats));
    await Promise.all(rooms.slice(30).map((room) => room.user.close()));

    for (const room of rooms.slice(0, 30)) {
      await room.sees(rosterOf(seats.slice(0, 30)));
      assertDiffsAddUp(room.user);
    }
  });
});
