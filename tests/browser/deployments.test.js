// The console where it is not `belfry dev`: at scale, without a leader, and on a public port.

import assert from "node:assert/strict";
import { createHash } from "node:crypto";
import { once } from "node:events";
import { mkdtemp, rm } from "node:fs/promises";
import { createServer } from "node:net";
import { tmpdir } from "node:os";
import { join as joinPath } from "node:path";
import { after, describe, test } from "node:test";

import { Cluster, SECRETS } from "../js/support/cluster.js";
import { inSeconds, sign } from "../js/support/token.js";
import { fill, press, shows } from "./support/browser.js";
import { join, lines, state } from "./support/inspector.js";
import { goTo, useBrowser } from "./support/suite.js";

const ANY_PORT = "127.0.0.1:0";

describe("the console", async () => {
  const cluster = new Cluster();
  const { browser } = useBrowser(cluster);
  const directory = await mkdtemp(joinPath(tmpdir(), "belfry-browser-"));
  after(() => rm(directory, { recursive: true }));

  /** Restores a backup with copies of the one tenant, which is far quicker than creating each. */
  async function fillTo(total) {
    const headers = { authorization: `Bearer ${cluster.adminToken}` };
    const backup = await fetch(`${cluster.adminUrl}/api/cluster/backup`, { headers });
    const [first, shop] = (await backup.text()).split("\n");
    const rows = Array.from({ length: total }, (_, n) =>
      n ? shop.replaceAll('"shop"', `"t-${n}"`) : shop,
    );
    const header = { ...JSON.parse(first), cluster_id: null, tenants: total };
    const fields = [header.format, header.key_fingerprint, header.cluster_id, header.deleted];
    const sha256 = createHash("sha256")
      .update(Buffer.alloc(8))
      .update(JSON.stringify(fields))
      .update(rows.join(""))
      .digest("hex");
    const body = [JSON.stringify({ ...header, sha256 }), ...rows].join("\n");
    const restore = await fetch(`${cluster.adminUrl}/api/cluster/restore`, {
      method: "POST",
      headers,
      body,
    });
    assert.equal(restore.status, 200, await restore.text());
  }

  test("searches and pages 100,000 tenants, and fetches only what it shows", async () => {
    await fillTo(100_000);
    const page = await goTo(
      await browser.open(`${cluster.adminUrl}/#token=${cluster.adminToken}`),
      "tenants",
    );
    const [range, names] = [page.locator(".pager > span"), page.locator("tbody th a")];
    await shows(range, "1–25 of 100,000");
    await press(page, "Last");
    await shows(range, "99,976–100,000 of 100,000");
    await shows(names.last(), "t-99999");
    await fill(page, { "Search tenants": "t-777" });
    await shows(range, "1–25 of 111");
    await shows(names.first(), "t-777");

    const sizes = await page.evaluate(() =>
      performance
        .getEntriesByType("resource")
        .filter(({ name }) => name.includes("/api/"))
        .map((it) => it.decodedBodySize),
    );
    assert.ok(Math.max(...sizes) > 1_000 && Math.max(...sizes) < 20_000, `${sizes}`);
  });

  test("says what it means when the members have no leader", async (context) => {
    const silent = [createServer(), createServer()].map((it) => it.listen(0, "127.0.0.1"));
    context.after(() => silent.forEach((it) => it.close()));
    await Promise.all(silent.map((it) => once(it, "listening")));
    const member = cluster.spawn("control-plane", {
      id: "1",
      "data-dir": joinPath(directory, "alone"),
      listen: ANY_PORT,
      "admin-listen": ANY_PORT,
      peers: silent.map((it, index) => `${index + 1}=127.0.0.1:${it.address().port}`).join(),
      timings: "leader_wait=200",
    });
    const [, admin] = await member.logs(/admin=(\S+)\n/);
    const page = await browser.open(`http://${admin}/#token=${cluster.adminToken}`);
    await shows(page.locator(".page-head .badge"), "No leader");
    await shows(page.locator(".notice.warn"), /Bring a majority of the members back/);
    await goTo(page, "tenants");
    await shows(page.getByRole("alert"), /no leader with a quorum/);
  });

  test("under standalone takes the service role's key, and not the anon key", async () => {
    const server = cluster.spawn("standalone", {
      "data-dir": joinPath(directory, "standalone"),
      host: "127.0.0.1",
      port: "0",
      "seed-self-host": "false",
    });
    const [, address] = await server.logs(/Belfry is ready address=(\S+) /);
    const key = (role) => sign(SECRETS.API_JWT_SECRET, inSeconds(600), { role });
    const page = await browser.open(`http://${address}/#token=${key("anon")}`);
    await shows(page.getByRole("alert"), /not an admin token/);

    await fill(page, { "Admin token": key("service_role") });
    await press(page, "Sign in");
    await goTo(page, "tenants");
    await shows(page.locator(".empty strong"), "No tenants yet");
    await page.locator(".empty").getByRole("link", { name: "New tenant" }).click();
    await fill(page, { Id: "shop", "JWT secret": "secret" });
    await press(page, "Create tenant");
    await page.getByRole("link", { name: "Inspect", exact: true }).click();
    await join(page, { Channel: "room" });
    await shows(state(page), "Joined");
    await press(page, "Send");
    await shows(lines(page, "broadcast"), /the console/);
  });
});
