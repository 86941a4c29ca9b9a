import assert from "node:assert/strict";
import { test } from "node:test";

import { Cluster } from "./support/cluster.js";
import { User } from "./support/user.js";

test("a client is told when another node dies, and rejoins", { timeout: 120_000 }, async (t) => {
  const cluster = new Cluster();
  const users = [];
  const enter = (node, key) => {
    users.push(new User(node));
    return users.at(-1).room("room", { presence: { key } }).join();
  };
  try {
    await cluster.start();
    const [doomed, survivor] = await Promise.all([cluster.addNode("a"), cluster.addNode("b")]);
    const ann = await enter(doomed, "ann");
    const bob = await enter(survivor, "bob");
    await ann.channel.track({ on: "a" });
    await ann.send("said", { from: "ann" });
    await bob.sees({ ann: [{ on: "a" }] });
    await bob.hears(1);

    await doomed.kill();

    await bob.recovers();
    await bob.sees({});
    assert.match(bob.notices.join(), /missed/);
    assert.equal(bob.user.sockets, 1);
    const cat = await enter(survivor, "cat");
    await cat.send("said", { from: "cat" });
    assert.deepEqual(await bob.hears(2), [{ from: "ann" }, { from: "cat" }]);
  } catch (failure) {
    t.diagnostic(`The cluster's logs:\n${cluster.log}`);
    throw failure;
  } finally {
    await Promise.all(users.map((user) => user.close()));
    await cluster.stop();
  }
});
