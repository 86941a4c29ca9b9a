import assert from "node:assert/strict";
import { describe } from "node:test";

import { scenario } from "./support/scenario.js";

/** Two clients that see each other. */
async function meet(join) {
  const ann = await join("room", { presence: { key: "ann" } });
  const bob = await join("room", { presence: { key: "bob" } }, { vsn: "1.0.0" });
  await ann.channel.track({ visit: 1 });
  await bob.channel.track({ visit: 1 });
  for (const room of [ann, bob]) await room.sees({ ann: [{ visit: 1 }], bob: [{ visit: 1 }] });
  return [ann, bob];
}

/** Both channels come back by themselves and work. Only Ann tracks again, so Bob's entry goes. */
async function meetAgain(ann, bob) {
  await ann.recovers();
  await bob.recovers();
  await ann.channel.track({ visit: 2 });
  await ann.send("said", { from: "ann" });
  await bob.send("said", { from: "bob" });

  assert.deepEqual(await bob.hears(1), [{ from: "ann" }]);
  assert.deepEqual(await ann.hears(1), [{ from: "bob" }]);
  for (const room of [ann, bob]) await room.sees({ ann: [{ visit: 2 }] });
}

describe("clients come back by themselves", { concurrency: true }, () => {
  scenario("after a restart", async ({ server, join }) => {
    const [ann, bob] = await meet(join);

    await server.restart("SIGTERM");

    await meetAgain(ann, bob);
    assert.deepEqual(ann.user.closes, [{ code: 1012, reason: "Server is restarting" }]);
  });

  scenario("after a crash", async ({ server, join }) => {
    const [ann, bob] = await meet(join);

    await server.restart("SIGKILL");

    await meetAgain(ann, bob);
  });

  scenario("after their tenant is reloaded", async ({ server, join }) => {
    const [ann, bob] = await meet(join);

    await server.admin("POST", `/api/tenants/${server.tenant}/reload`);

    await meetAgain(ann, bob);
    for (const room of [ann, bob]) {
      assert.deepEqual(room.notices, ["Server requested disconnect"]);
      assert.deepEqual(room.user.closes, [{ code: 1012, reason: "Server requested disconnect" }]);
    }
  });
});
