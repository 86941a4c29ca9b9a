import assert from "node:assert/strict";
import { test } from "node:test";

import { Cluster } from "./support/cluster.js";
import { Database, createDatabase, extensionsFor } from "./support/database.js";
import { STREAM_READY } from "./support/project.js";
import { Server } from "./support/server.js";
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

test("a trigger's change reaches a client on another node", { timeout: 120_000 }, async (t) => {
  const lender = new Server({}, { postgres: true });
  const cluster = new Cluster();
  const opened = [];
  const keep = (resource) => opened[opened.push(resource) - 1];
  try {
    await lender.start();
    const url = await createDatabase(lender.dbUrl, "shop");
    await cluster.start({ extensions: extensionsFor(url) });
    const [, away] = await Promise.all([cluster.addNode("a", "eu"), cluster.addNode("b", "us")]);
    const database = keep(await Database.open(url));
    await database.becomesMigrated();
    await database.allowIf("orders", "true");
    await database.query(`
      create table orders (id int primary key);
      create function announce() returns trigger language plpgsql as $$ begin
        perform realtime.broadcast_changes('orders', tg_op, tg_op, tg_table_name, tg_table_schema, new, old);
        return null;
      end $$;
      create trigger announce after insert on orders for each row execute function announce()`);
    const config = { private: true, broadcast: { replication_ready: true } };
    const bob = await keep(new User(away)).room("orders", config).join();
    await bob.until("the stream", () => bob.notices.includes(STREAM_READY));

    await database.query("insert into orders values (7)");

    const [{ operation, table, record }] = await bob.hears(1);
    assert.deepEqual([operation, table, record], ["INSERT", "orders", { id: 7 }]);
  } catch (failure) {
    t.diagnostic(`The cluster's logs:\n${cluster.log}`);
    throw failure;
  } finally {
    await Promise.all(opened.map((resource) => resource.close()));
    await cluster.stop();
    await lender.stop();
  }
});
