// The inspector, beside another window of itself and stock clients.

import assert from "node:assert/strict";
import { describe, test } from "node:test";

import { inSeconds, sign } from "../js/support/token.js";
import { MARKUP, assertPresentable, fill, press, shows } from "./support/browser.js";
import { choose, inspect, join, lines, present, state, track } from "./support/inspector.js";
import { goTo, useDev } from "./support/suite.js";

describe("the inspector", () => {
  const { server, connect, open, sql } = useDev({ postgres: true });
  const alert = (page) => page.getByRole("alert");

  test("two windows hear and see each other, with markup as text", async () => {
    const [ann, bob] = await Promise.all([
      inspect(open, { Channel: MARKUP, "User id": MARKUP }),
      inspect(open, { Channel: MARKUP, "User id": "bob" }),
    ]);
    await shows(ann.locator(".watch h2"), MARKUP);

    const payload = `{"text":${JSON.stringify(MARKUP)},"id":9007199254740993}`;
    await fill(ann, { Event: MARKUP, Payload: payload });
    await ann.keyboard.press("Control+Enter");
    await shows(lines(bob, "broadcast"), `${MARKUP} ${payload}`);
    await lines(bob, "broadcast").click();
    await shows(bob.locator(".feed pre"), /"text": "<img .*"id": 9007199254740993/);

    await Promise.all([ann, bob].map((page) => choose(page, "Tool", "Presence")));
    for (const mood of ["calm", MARKUP]) {
      await fill(ann, { State: JSON.stringify({ mood }) });
      await press(ann, "Track");
      await shows(present(bob), `${MARKUP} ${JSON.stringify({ mood })}`);
      await ann.locator("form[aria-busy]").waitFor({ state: "detached" });
    }
    await assertPresentable(bob);
    await press(ann, "Untrack");
    await shows(present(bob), "Nobody is tracked.");
    const diffs = ["left", "changed", "joined"].map((verb) => `diff ${MARKUP} ${verb}`);
    await shows(lines(bob, "presence"), ...diffs, "state Nobody");

    await press(ann, "Track");
    await shows(present(bob), /mood/);
    await ann.getByRole("link", { name: "Cluster" }).click();
    await shows(present(bob), "Nobody is tracked.");
  });

  test("talks with supabase-js, and shows raw bytes and odd shapes", async () => {
    const page = await inspect(open, { Channel: "room" });
    const ann = await connect().room("room").join();
    await press(page, "Send");
    await ann.user.until("the console's broadcast", () => ann.payloads.length);
    assert.deepEqual(ann.payloads, [{ from: "the console" }]);
    await shows(lines(page, "broadcast"), /the console/);

    await press(page, "Clear");
    await ann.send("json", { n: 1 });
    await ann.send("raw", new Uint8Array([0, 255, 16]).buffer);
    await ann.channel.send({ type: "broadcast", event: { toString: 1 } });
    await shows(
      lines(page, "broadcast"),
      '{"toString":1}',
      'raw "3 B of raw bytes: 00 ff 10"',
      'json {"n":1}',
    );

    await fill(page, { Payload: "{oops" });
    await press(page, "Send");
    await shows(page.locator(".fault:not(:empty)"), /^This is not JSON/);
    await press(page, "Leave");
    await press(page, "Send");
    await shows(alert(page), "Join a channel first.");
  });

  test("keeps the last of a flood, and holds still while paused", async () => {
    const page = await inspect(open, { Channel: "flood" });
    const ann = await connect().room("flood").join();
    const tally = page.locator(".watch .pager");
    await shows(tally, "2 messages");
    await press(page, "Pause");
    for (let n = 1; n <= 3000; n++) ann.send("tick", { n });
    await shows(tally, /^3,002 messages, .* Paused$/);
    await shows(lines(page, "broadcast"));

    await press(page, "Resume");
    await shows(lines(page, "broadcast").first(), 'tick {"n":3000}');
    assert.equal(await lines(page, "broadcast").count(), 200);
    await choose(page, "Kind", "System");
    await shows(page.locator(".feed .line"), "joined Through the node dev");
  });

  test("says why it cannot join, and rejoins after a close", async () => {
    const page = await open("inspector?tenant=none");
    await press(page, "Join");
    await shows(page.locator(".fault:not(:empty)"), "Name the channel.");
    await join(page, { Channel: "room" });
    await shows(alert(page), "No tenant has the id “none”.");

    await page.getByText("More options").click();
    await join(page, { Tenant: "dev", "A user's own token": sign("another secret") });
    await shows(alert(page), "Failed to validate JWT signature");
    const token = sign(server.jwtSecret);
    await join(page, { "A user's own token": token });
    await shows(state(page), "Joined");
    assert.ok(!page.url().includes(token));

    await server.configure({ suspend: true });
    await shows(page.locator(".watch .notice"), "Realtime was disabled for this tenant");
    await server.configure({ suspend: false });
    await shows(state(page), "Joined");
  });

  test("joins a private channel as the role, the user and the claims given", async () => {
    await sql(`create policy team on realtime.messages for select to authenticated
      using (auth.jwt() ->> 'sub' = 'ann' and auth.jwt() ->> 'team' = realtime.topic())`);

    const page = await open("inspector?tenant=dev&channel=red&private=true");
    await page.getByText("More options").click();
    await join(page, {
      "User id": "ann",
      "More claims": '{"team": "blue"}',
    });
    await shows(alert(page), /^Unauthorized: You do not have permissions/);
    await join(page, { "More claims": '{"team": "red"}' });
    await shows(state(page), "Joined");
    await press(page, "Send");
    await shows(alert(page), "The server refused it: unauthorized Why?");

    await server.configure({ suspend: true });
    await shows(state(page), "Rejoining…");
    await sql("drop policy team on realtime.messages");
    await server.configure({ suspend: false });
    await shows(state(page), "Refused");
    await shows(page.locator(".watch .notice"), /^Unauthorized.* Why\?$/);
  });

  test("tracks as a pasted token's user, and stops rejoining once that has expired", async () => {
    const page = await open("inspector?tenant=dev&channel=keys&sub=typed");
    await page.getByText("More options").click();
    await join(page, { "More claims": '{"sub": 7}' });
    await shows(state(page), "Joined");
    await track(page, {});
    await shows(present(page), "7 {}");

    const pasted = (seconds) => sign(server.jwtSecret, inSeconds(seconds), { sub: "zoë>>>?" });
    await join(page, { "A user's own token": pasted(600) });
    await shows(state(page), "Joined");
    await track(page, {});
    await shows(present(page), "zoë>>>? {}");

    await join(page, { "A user's own token": pasted(2) });
    await shows(state(page), "Refused");
    await shows(alert(page), /Token has expired/);
  });

  test("keeps its form while another page is shown", async () => {
    const page = await inspect(open, { Channel: "kept" });
    await page.getByText("More options").click();
    const typed = {
      Channel: "edited",
      Table: "notes",
      "More claims": '{"team": 7}',
      "A user's own token": "a.b.c",
      Payload: "[1]",
    };
    await fill(page, { ...typed, Private: true });
    await page.getByLabel("Node").selectOption("dev");
    const value = (label) =>
      page.getByLabel(label, { exact: true }).and(page.locator(".field *")).inputValue();
    const visit = async (name) => {
      await page.getByRole("navigation").getByRole("link", { name }).click();
      await shows(page.locator("h1"), name);
    };

    for (const comeBack of [() => page.goBack(), () => visit("Inspector")]) {
      await visit("Cluster");
      await comeBack();
      await shows(page.locator("h1"), "Inspector");
      for (const [label, text] of Object.entries({ ...typed, Node: "dev" }))
        assert.equal(await value(label), text);
      assert.ok(await page.getByLabel("Private", { exact: true }).isChecked());
      assert.ok(await page.getByLabel("Role", { exact: true }).isDisabled());
    }
    const stored = await page.evaluate(() => JSON.stringify([sessionStorage, localStorage]));
    assert.ok(!`${stored} ${page.url()}`.includes("a.b.c"));

    await visit("Cluster");
    await goTo(page, "inspector?tenant=dev&channel=linked");
    await shows(page.locator("h1"), "Inspector");
    assert.deepEqual([await value("Channel"), await value("Table")], ["linked", ""]);
  });

  test("two inspectors each get the changes that their user may see", async () => {
    await sql(`
      create table notes (id bigint primary key, owner text, body text);
      alter table notes enable row level security;
      create policy own on notes to authenticated using (owner = auth.jwt() ->> 'sub');
      alter publication supabase_realtime add table notes`);
    const [ann, bob] = await Promise.all(
      ["ann", "bob"].map((user) =>
        inspect(open, { Channel: "notes", "User id": user, Table: "notes" }),
      ),
    );
    for (const page of [ann, bob]) {
      await shows(lines(page, "system").first(), "ok Subscribed to PostgreSQL");
    }
    await sql("insert into notes values (1, 'ann', $1), (2, 'bob', 'hello')", MARKUP);
    await shows(lines(bob, "change"), /^INSERT public\.notes .*"body":"hello"/);
    await shows(lines(ann, "change"), /^INSERT public\.notes .*"body":"<img src=x onerror/);

    await bob.getByText("More options").click();
    await join(bob, {
      Filter: "id=gt.1",
      "Start with a snapshot": true,
      "Tell of rows that leave": true,
    });
    await shows(lines(bob, "system").first(), "ok Snapshot complete");
    await sql("update notes set owner = 'cat' where id = 2");
    await shows(lines(bob, "change"), 'DELETE public.notes {"id":2}', /^INSERT .*hello/);

    await join(ann, { Filter: "nothing=eq.1" });
    await shows(alert(ann), /invalid column for filter/);
    await shows(state(ann), "Joined");
    const notice = lines(ann, "system").first();
    await shows(notice, /^error Unable to subscribe .{200,} invalid column for filter nothing$/);
    assert.ok(await notice.evaluate((line) => line.scrollWidth <= line.clientWidth));
  });
});
