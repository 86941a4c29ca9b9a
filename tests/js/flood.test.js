import assert from "node:assert/strict";

import { scenario } from "./support/scenario.js";

// No reply can overtake what is in the link's receive buffer, which the kernel grows to megabytes
// and Node.js cannot cap. One heartbeat interval must be ample time to read that.
const BYTES_PER_SECOND = 4_000_000;
const HEARTBEAT_MS = 2000;

// Bytes cost the server so little that it outruns the reader even on a busy machine. The backlog
// takes longer than a heartbeat interval to read, and does not fill an outbox.
const BLOB = new ArrayBuffer(250_000);
const BLOBS_IN_BACKLOG = 48;

const ROWS = 100_000;
const BATCH = 10_000;

/** The client sends one message a request, so this calls the batch route itself. */
async function publishRows(server, first) {
  const messages = Array.from({ length: BATCH }, (_, index) => {
    return { topic: "room", event: "row", payload: { n: first + index } };
  });
  const response = await fetch(`${server.url}/realtime/v1/api/broadcast`, {
    method: "POST",
    headers: { apikey: server.anonKey, "content-type": "application/json" },
    body: JSON.stringify({ messages }),
  });
  assert.equal(response.status, 202, await response.text());
}

scenario("heartbeats keep a slow reader connected in a flood", async (world) => {
  const network = await world.link();
  network.throttle(BYTES_PER_SECOND);
  const reader = await world.join(
    "room",
    {},
    { url: network.url, heartbeatIntervalMs: HEARTBEAT_MS },
  );
  const publisher = world.connect().room("room").channel;
  let blobs = 0;
  let blobsAtHeartbeat = 0;
  let overtakes = 0;
  reader.user.supabase.realtime.onHeartbeat((status) => {
    if (status === "sent") blobsAtHeartbeat = blobs;
    const overtaken = blobsAtHeartbeat - reader.messages.length;
    if (status === "ok" && overtaken > BLOBS_IN_BACKLOG / 4) overtakes += 1;
  });

  await reader.until("two replies that overtake the backlog", async () => {
    assert.deepEqual(reader.errors, []);
    for (const wanted = reader.messages.length + BLOBS_IN_BACKLOG; blobs < wanted; blobs += 1) {
      await publisher.httpSend("blob", BLOB);
    }
    return overtakes >= 2;
  });
  for (let first = 0; first < ROWS; first += BATCH) await publishRows(world.server, first);
  const rows = (await reader.hears(blobs + ROWS)).slice(blobs);

  const misplaced = rows.findIndex(({ n }, index) => n !== index);
  assert.equal(misplaced, -1, `Row ${misplaced} is ${JSON.stringify(rows[misplaced])}`);
  assert.deepEqual(reader.statuses, ["SUBSCRIBED"]);
  assert.equal(reader.user.sockets, 1);
});
