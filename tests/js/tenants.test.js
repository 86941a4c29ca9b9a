import assert from "node:assert/strict";

import { scenario } from "./support/scenario.js";
import { sign } from "./support/token.js";

scenario("tenants share nothing under one channel name", async ({ server, join }) => {
  const secret = "the secret of the other tenant, long enough";
  await server.configure({ jwt_secret: secret }, "other");
  const config = (key) => ({ broadcast: { self: true, ack: true }, presence: { key } });
  const ann = await join("room", config("ann"));
  const bob = await join("room", config("bob"), {
    headers: { host: "other.test" },
    key: sign(secret),
  });

  for (const [from, room] of Object.entries({ ann, bob })) {
    await room.channel.track({});
    await room.send("said", { from });
  }

  for (const [from, room] of Object.entries({ ann, bob })) {
    await room.flushTo(room);
    await room.sees({ [from]: [{}] });
    assert.deepEqual(room.payloads, [{ from }]);
  }
});
