// The cluster's page, on a member and nodes that are separate processes.

import assert from "node:assert/strict";
import { describe, test } from "node:test";

import { Cluster } from "../js/support/cluster.js";
import { assertPresentable, press, shows } from "./support/browser.js";
import { goTo, useBrowser } from "./support/suite.js";

describe("the cluster's page", () => {
  const cluster = new Cluster();
  const { browser, connect } = useBrowser(cluster);
  const open = () => browser.open(`${cluster.adminUrl}/#token=${cluster.adminToken}`);

  test("follows nodes as they join, take clients, drain and die", async () => {
    const page = await open();
    const [nodes, members, placement] = ["Nodes", "Members", "Placement"].map((name) =>
      page.getByRole("region", { name, exact: true }),
    );
    await shows(nodes, /No node has joined .*belfry data-plane/);
    await shows(members.getByRole("listitem"), /^Seat 1 127\S+ Leader$/);
    await shows(placement, /No tenant is active/);

    const [a, b] = await Promise.all([cluster.addNode("a", "west"), cluster.addNode("b", "east")]);
    const [ann, bob] = await Promise.all([a, a].map((at) => connect({}, at).room("room").join()));
    const rows = nodes.locator("tbody tr");
    await shows(rows, "east", /^b \S+ Up \d+% 0 0 0 Drain$/, "west", /^a \S+ Up \d+% 2 1 0 Drain$/);
    await shows(placement.locator("tbody tr"), "shop 2 Not running Not running a");
    await placement.getByLabel("Node").selectOption("b");
    await shows(placement, /No tenant is active/);

    // Two connections are drawn at 800. A window that opens later has the leader's history too.
    const chart = page.getByRole("figure").filter({ hasText: "Connections" });
    await chart.locator(".line[d*=' 800L']").waitFor({ state: "attached" });
    const inspector = await open();
    await inspector.locator(".chart .line[d*=' 800L']").first().waitFor({ state: "attached" });
    await chart.locator("svg").hover();
    await shows(chart.locator("figcaption"), /^Connections \d\d:\d\d:\d\d \d$/);
    await assertPresentable(page);

    await goTo(inspector, "inspector?tenant=shop&channel=room");
    await inspector.getByText("More options").click();
    await inspector.getByLabel("Node").selectOption("b");
    await press(inspector, "Join");
    await inspector.getByText("Through the node b").waitFor();
    await press(inspector, "Send");
    await ann.user.until(
      "the console's broadcast",
      () => ann.payloads.length && bob.payloads.length,
    );

    // A refresh leaves the focus where it is.
    const drain = nodes.getByRole("button", { name: "Drain a" });
    await drain.focus();
    await bob.user.close();
    await shows(rows.last(), /Up \d+% 1 1 0/);
    await page.keyboard.press("Enter");
    await shows(page.getByRole("dialog"), /^Drain a\? .* 1 connection, /);
    await page.keyboard.press("Escape");
    await page.getByRole("dialog").waitFor({ state: "detached" });
    await page.keyboard.press("Enter");
    await press(page.getByRole("dialog"), "Drain");
    await shows(rows.last(), /^a \S+ Draining/);
    await ann.user.until("the drained socket to close", () => ann.user.closes.length);
    assert.equal(ann.user.closes[0].code, 1012);

    await b.kill();
    await shows(rows.nth(1), /^b Down/);
    await shows(page.locator(".page-head .badge"), "No node is up");
    await shows(inspector.locator(".watch .notice"), /The node is down/);

    await cluster.stop();
    await shows(page.getByRole("alert").first(), /Belfry does not answer.*Trying again/);
    await shows(page.locator(".page-head .badge"), "State unknown");
    await shows(members.locator(".badge"), "Unknown");
    await shows(rows.nth(1), /^b Down/);
  });
});
