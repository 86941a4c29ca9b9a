import assert from "node:assert/strict";
import { describe } from "node:test";

import { MEMBER, READ, WRITE, project } from "./support/project.js";

const present = (key) => ({ presence: { key } });

/** A channel handles its frames in order, so an answer to a later one shows the token's effect. */
async function renew(room, token) {
  await room.user.setToken(token);
  assert.equal(await room.channel.untrack(), "ok");
}

const closes = (room) => room.until("the end", () => room.statuses.includes("CLOSED"));

describe("a new token on a private channel", () => {
  const scenario = project();

  scenario("with the same permissions changes nothing", async ({ token, join }) => {
    const [ann, bob] = [await join(MEMBER), await join(MEMBER)];

    await bob.user.setToken(await token(MEMBER));
    await ann.send("said", { n: 1 });
    assert.equal(await bob.send("said", { n: 2 }), "ok");

    assert.deepEqual([await bob.hears(1), await ann.hears(1)], [[{ n: 1 }], [{ n: 2 }]]);
    assert.deepEqual([bob.statuses, bob.notices], [["SUBSCRIBED"], []]);
  });

  scenario("that may read nothing ends it", async ({ topic, token, join }) => {
    const ann = await join(MEMBER, present("ann"));
    const bob = await join(MEMBER, present("bob"));
    await bob.channel.track({ n: 1 });
    await ann.sees({ bob: [{ n: 1 }] });

    await bob.user.setToken(await token(WRITE));

    await closes(bob);
    assert.deepEqual(bob.notices, [
      `You do not have permissions to read from this Channel topic: ${topic}`,
    ]);
    await ann.sees({});
    await ann.send("said", { n: 2 });
    await bob.user.room("open").join();
    assert.equal(bob.user.broadcastFrames, 0);
  });

  for (const kept of READ) {
    scenario(`that may only ${kept} ends it`, async ({ topic, token, join }) => {
      const bob = await join(READ, present("bob"));

      await bob.user.setToken(await token([kept]));

      await closes(bob);
      assert.deepEqual(bob.notices, [
        `You no longer have permission to read from this Channel topic: ${topic}`,
      ]);
    });
  }

  scenario("loses and gains the right to send", async ({ token, join }) => {
    const [ann, bob] = [await join(MEMBER), await join(MEMBER)];
    assert.equal(await bob.send("said", { n: 1 }), "ok");

    await bob.user.setToken(await token(READ));
    assert.equal(await bob.send("said", { n: 2 }), "error");
    await bob.user.setToken(await token(MEMBER));
    assert.equal(await bob.send("said", { n: 3 }), "ok");

    assert.deepEqual(await ann.hears(2), [{ n: 1 }, { n: 3 }]);
    assert.deepEqual(bob.statuses, ["SUBSCRIBED"]);
  });

  scenario("gains broadcasts from then on", async ({ token, join }) => {
    const ann = await join(MEMBER);
    const bob = await join(["read presence"], present("bob"));
    await ann.send("said", { n: 1 });

    await renew(bob, await token(READ));

    await ann.send("said", { n: 2 });
    assert.deepEqual(await bob.hears(1), [{ n: 2 }]);
    assert.deepEqual(bob.statuses, ["SUBSCRIBED"]);
  });

  scenario("gains presence, with those who were there", async ({ token, join }) => {
    const ann = await join(MEMBER, present("ann"));
    await ann.channel.track({ n: 1 });
    const bob = await join(["read broadcast"], present("bob"));

    await renew(bob, await token(READ));

    await bob.sees({ ann: [{ n: 1 }] });
    await ann.channel.track({ n: 2 });
    await bob.sees({ ann: [{ n: 2 }] });
    assert.deepEqual(bob.statuses, ["SUBSCRIBED"]);
  });
});
