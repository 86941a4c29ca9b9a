// The inspector on a cluster, through a member that does not lead, and behind a reverse proxy.

import assert from "node:assert/strict";
import { mkdtemp, rm } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join as joinPath } from "node:path";
import { after, before, describe, test } from "node:test";

import { Cluster, freeAddresses } from "../js/support/cluster.js";
import { until } from "../js/support/wait.js";
import { press, shows } from "./support/browser.js";
import { choose, join, lines, present, state, track } from "./support/inspector.js";
import { ReverseProxy } from "./support/proxy.js";
import { goTo, useBrowser } from "./support/suite.js";

describe("the inspector on a cluster", async () => {
  const cluster = new Cluster();
  const { browser, connect } = useBrowser(cluster);
  const directory = await mkdtemp(joinPath(tmpdir(), "belfry-browser-"));
  after(() => rm(directory, { recursive: true }));
  const trouble = (page) => page.locator(".watch .notice");
  let followerUrl, nodes;

  async function addFollower() {
    const headers = { authorization: `Bearer ${cluster.adminToken}` };
    const status = await fetch(`${cluster.adminUrl}/api/cluster`, { headers });
    const [leader] = (await status.json()).data.members;
    const [address] = await freeAddresses(1);
    const member = cluster.spawn("control-plane", {
      id: "2",
      "data-dir": directory,
      listen: address,
      "admin-listen": "127.0.0.1:0",
      peers: `1=${leader.address},2=${address}`,
    });
    const [, admin] = await member.logs(/admin=(\S+)\n/);
    const added = await fetch(`${cluster.adminUrl}/api/cluster/members/2`, {
      method: "PUT",
      headers: { ...headers, "content-type": "application/json" },
      body: JSON.stringify({ address }),
    });
    assert.equal(added.status, 204, await added.text());
    return `http://${admin}/`;
  }

  before(async () => {
    const [a, b] = await Promise.all([cluster.addNode("a", "west"), cluster.addNode("b", "east")]);
    [followerUrl, nodes] = [await addFollower(), { a, b }];
  });

  async function open(url) {
    const page = await browser.open(`${url}#token=${cluster.adminToken}`);
    return goTo(page, "inspector?tenant=shop&channel=room&sub=ops");
  }

  async function behindProxy(context) {
    const proxy = new ReverseProxy();
    context.after(() => proxy.stop());
    return { proxy, page: await open(await proxy.start(followerUrl)) };
  }

  test("works under a proxy's path, and tracks again after a cut", async (context) => {
    const { proxy, page } = await behindProxy(context);
    await join(page, {});
    await shows(state(page), "Joined");
    await press(page, "Send");
    await shows(lines(page, "broadcast"), /the console/);
    await track(page, { mood: "calm" });
    await shows(present(page), 'ops {"mood":"calm"}');

    proxy.cut();
    await shows(lines(page, "system"), /^joined/, /^rejoining The socket closed/, /^joined/);
    await shows(present(page), 'ops {"mood":"calm"}');
    await press(page, "Untrack");
    await shows(present(page), "Nobody is tracked.");
    await press(page, "Clear");
    proxy.cut();
    await shows(lines(page, "system"), /^joined/, /^rejoining/);
    // A track would have gone ahead of this.
    await choose(page, "Tool", "Send");
    await press(page, "Send");
    await shows(lines(page, "broadcast"), /the console/);
    await choose(page, "Tool", "Presence");
    await shows(present(page), "Nobody is tracked.");

    await choose(page, "Tool", "Explain");
    await press(page, "Private channel");
    await shows(page.locator(".remark.bad"), /has no database/);
    assert.deepEqual(proxy.strays, []);
  });

  test("names a proxy that passes no WebSocket, and gives up on a mute one", async (context) => {
    const { proxy, page } = await behindProxy(context);
    proxy.sockets = "strip";
    await join(page, {});
    await shows(trouble(page), /let it pass WebSockets/);

    await page.clock.install();
    proxy.sockets = "pass";
    await join(page, {});
    await shows(state(page), "Joined");
    Object.assign(proxy, { sockets: "hold", upgrades: 0 });
    proxy.cut();
    await shows(state(page), "Rejoining…");
    for (let tries = 1; tries <= 7; tries++) {
      await page.clock.fastForward(10_000);
      await until(
        "the next try",
        () => proxy.upgrades >= tries,
        () => proxy.upgrades,
      );
      await page.clock.fastForward(15_000);
    }
    await shows(state(page), "Refused");
    await shows(trouble(page), "Gave up after 7 tries. The server has not answered the join.");
  });

  test("moves to another node when its own dies, with its presence", async () => {
    const page = await open(followerUrl);
    await join(page, {});
    await shows(lines(page, "system"), /^joined Through the node [ab]$/);
    const own = (await lines(page, "system").innerText()).at(-1);
    const other = own === "a" ? "b" : "a";
    const ann = await connect({}, nodes[other])
      .room("room", { presence: { key: "ann" } })
      .join();
    const sees = (mood) =>
      ann.user.until(`the console to be ${mood}`, () =>
        ann.roster.ops?.some((it) => it.mood === mood),
      );
    await track(page, { mood: "calm" });
    await sees("calm");
    await ann.send("far", { n: 1 });
    await shows(lines(page, "broadcast"), 'far {"n":1}');

    const refs = () => ann.channel.presenceState().ops?.map((it) => it.presence_ref) ?? [];
    const [first] = refs();
    await nodes[own].kill();
    await shows(lines(page, "system").first(), `joined Through the node ${other}`);
    await ann.user.until("the console to track again", () => refs().some((ref) => ref !== first));
    await sees("calm");
  });
});
