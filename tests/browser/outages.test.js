// What the console says while a database, a node or a member is dead or frozen. The tests run in
// turn on one cluster, and each leaves it worse off.

import assert from "node:assert/strict";
import { describe, test } from "node:test";

import { Cluster } from "../js/support/cluster.js";
import { extensionsFor } from "../js/support/database.js";
import { Server } from "../js/support/server.js";
import { assertPresentable, press, shows } from "./support/browser.js";
import { hurry } from "./support/hurry.js";
import { goTo, useBrowser } from "./support/suite.js";

const UNKNOWN_COUNTS = Array(4).fill("Unknown");

/** No node is declared down within the tests, so that a dead one stays unknown. */
const TIMINGS = "node_down=600000,heartbeat=250,leader_wait=500";

describe("in an outage", () => {
  const cluster = new Cluster({ members: 3, timings: TIMINGS });
  const { browser, connect } = useBrowser(cluster);
  const open = async (place, { adminUrl } = cluster.members[0]) =>
    goTo(await hurry(await browser.open(`${adminUrl}/#token=${cluster.adminToken}`)), place);
  const region = (page, name) => page.getByRole("region", { name, exact: true });
  const state = (page) => page.locator(".page-head .badge");
  const counts = (page) => region(page, "Usage").locator("strong");

  async function admin(method, path, body) {
    const headers = { authorization: `Bearer ${cluster.adminToken}` };
    const response = await fetch(`${cluster.adminUrl}/api/${path}`, {
      method,
      headers,
      body: JSON.stringify(body),
    });
    assert.ok(response.ok, `${method} ${path}: ${response.status}`);
    return (await response.json()).data;
  }

  let node;

  test("a stopped database has unknown slots, which remain when its tenant is deleted", async () => {
    const host = new Server({}, { postgres: true });
    [node] = await Promise.all([cluster.addNode("a"), host.start()]);
    const address = new URL(host.dbUrl).host;
    const page = await open("tenants");
    try {
      await admin("PUT", "tenants/shop", { tenant: { extensions: extensionsFor(host.dbUrl) } });
      await connect({}, node).room("room").join();
      await shows(page.locator("tbody td").nth(1), `${address}/postgres eu`);
      await goTo(page, "tenants/shop");
      await shows(state(page), "Active");
      await shows(region(page, "Doctor").locator(".remark").first(), /./);
    } finally {
      await host.stop();
    }

    await page.reload();
    await shows(state(page), "State unknown");
    await shows(region(page, "Replication slots"), /^Replication slots Unknown/);
    await shows(page.getByRole("alert"), /^The check of its database fails: /);
    assert.doesNotMatch(await page.getByRole("alert").innerText(), /`|db_host/);
    await assertPresentable(page);

    await admin("PUT", "tenants/bank", {
      tenant: { jwt_secret: "s", extensions: extensionsFor(host.dbUrl) },
    });
    await goTo(page, "tenants/bank/edit");
    await press(page, "Delete tenant");
    await press(page.getByRole("dialog"), "Delete");
    const dialog = page.getByRole("dialog", { name: "bank is deleted, but its slots remain" });
    await shows(dialog.locator("p"), new RegExp(`in ${address}/postgres were not dropped`));
    await shows(
      dialog.locator("pre"),
      /^select pg_drop_replication_slot.*'belfry_changes_bank_\w+'\);$/,
    );
    await assertPresentable(page);
    await press(dialog, "Close");
    await shows(page.locator("tbody th a"), "shop");
    await admin("PUT", "tenants/shop", { tenant: { extensions: [] } });
  });

  test("the clients of a node that has just died are not counted as none", async () => {
    const doomed = await cluster.addNode("b");
    await connect({}, doomed).room("room").join();
    const [tenant, list] = await Promise.all([open("tenants/shop"), open("tenants")]);
    await shows(counts(tenant).first(), "1");
    await shows(region(tenant, "Placement"), /Clients on.* b$/);

    await doomed.kill();
    await Promise.all([
      shows(counts(tenant), ...UNKNOWN_COUNTS),
      shows(list.locator("tbody tr"), "shop State unknown None Unknown Unknown"),
    ]);
    await cluster.addNode("b");
    await shows(counts(tenant).first(), /^\d+$/);
  });

  test("a frozen member is given up on, a dead one is down, and without a majority counts are unknown", async () => {
    const { leader: id } = await admin("GET", "cluster");
    const leader = cluster.members[id - 1];
    const [first, survivor] = cluster.members.filter((member) => member !== leader);
    await connect({}, node).room("room").join();
    const [page, stuck] = await Promise.all([open("cluster", survivor), open("tenants", first)]);
    const seat = ({ id }) =>
      region(page, "Members")
        .getByRole("listitem")
        .nth(id - 1)
        .locator(".badge");
    await shows(state(page), "Serving");
    await shows(stuck.locator("tbody .badge"), "Active");

    // `shows` waits half as long as a request may take.
    first.signal("SIGSTOP");
    await shows(seat(first), "Down");
    await shows(stuck.getByRole("alert"), /^Belfry does not answer/);
    await shows(stuck.locator("tbody tr"), "shop Unknown Unknown Unknown Unknown");
    await stuck.close();
    first.signal("SIGCONT");
    await shows(state(page), "Serving");

    await first.kill();
    await shows(seat(first), "Down");
    await shows(state(page), "Degraded");
    await shows(
      page.locator(".notice.warn"),
      `The cluster is degraded: member ${first.id} is down.`,
    );
    await assertPresentable(page);

    const before = await open("tenants/shop", survivor);
    await shows(counts(before).first(), "1");
    await leader.kill();
    const after = await open("tenants/shop", survivor);
    await shows(state(page), "No leader");
    await shows(
      region(page, "Nodes").getByRole("row", { name: /^a / }),
      "a Unknown Unknown Unknown – –",
    );
    await shows(page.locator(".chart figcaption strong"), "–", "–");
    for (const tenant of [before, after]) {
      await shows(counts(tenant), ...UNKNOWN_COUNTS);
      await shows(state(tenant), "State unknown");
      await shows(region(tenant, "Live topics"), /Unknown\. .*no leader/);
    }
    await assertPresentable(after);
  });
});
