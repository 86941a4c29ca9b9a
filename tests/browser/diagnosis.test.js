// "Why is nothing arriving?", answered in the console, and cured by the fix that it shows.

import assert from "node:assert/strict";
import { describe, test } from "node:test";

import { extensionsFor } from "../js/support/database.js";
import { until } from "../js/support/wait.js";
import { MARKUP, assertPresentable, fill, press, shows } from "./support/browser.js";
import { choose, inspect, join, lines, state, track } from "./support/inspector.js";
import { useDev } from "./support/suite.js";

describe("a tenant's database", () => {
  const { server, sql, open } = useDev({ postgres: true });
  const tools = (page) => page.getByRole("region", { name: "Tools" });
  const verdict = (page) => tools(page).locator(".notice");
  const fixIn = (scope) => scope.locator(".remark.bad pre").first().innerText();

  test("doctor names a fault with its fix, and shows the slots", async () => {
    const page = await open("tenants/dev");
    const [doctor, slots, placement] = ["Doctor", "Replication slots", "Placement"].map((name) =>
      page.getByRole("region", { name }),
    );
    await shows(doctor.locator(".remark").first(), /^No table can be followed/);
    await shows(doctor.locator(".remark.good"));

    await sql(`
      create table "<b>keyless</b>" (id int);
      alter publication supabase_realtime add table "<b>keyless</b>"`);
    await inspect(open, { Channel: "all", Table: "*" });
    await press(doctor, "Check again");
    const fault = doctor.locator(".remark.bad").filter({ hasText: "primary_key" });
    await shows(fault, /^Fault primary_key .*"<b>keyless<\/b>"/);
    await shows(
      slots.getByRole("row", { name: "belfry_changes" }),
      /Streaming [\d.,]+ \w?B [\d.,]+ \w?B$/,
    );
    await shows(placement, /Changes worker dev/);
    await assertPresentable(page);

    await sql(await fault.locator("pre").innerText());
    await press(doctor, "Check again");
    await shows(doctor.locator(".remark.good"), /^No faults/);

    await sql(`
      alter table "<b>keyless</b>" enable row level security;
      create policy team on "<b>keyless</b>" using (id = current_setting('app.team')::int)`);
    await press(doctor, "Check again");
    await shows(doctor.locator(".remark.bad"), /^Fault policy_fails .* SQLSTATE 42704/);
    await shows(doctor.locator(".remark.bad .fix code").last(), "current_setting(name, true)");
    assert.doesNotMatch(await doctor.innerText(), /`|No faults/);
    await sql(`alter table "<b>keyless</b>" disable row level security`);
  });

  test("explain finds the step that stops a change", async () => {
    await sql(`
      create table notes (id int primary key, owner text);
      insert into notes values (1, 'ann');
      alter table notes enable row level security;
      create policy "<b>own</b>" on notes to authenticated using (owner = auth.jwt() ->> 'sub')`);
    const page = await inspect(open, { Channel: "notes", "User id": "ann", Table: "notes" });
    await press(page.getByRole("alert"), "Why?");
    await shows(verdict(page), "The change does not arrive.");
    await shows(page.locator(".remark.bad"), /^Publication .*not in the publication/);
    await assertPresentable(page);

    await sql(await fixIn(page));
    await fill(page, { Row: " id = 1 \n" });
    await press(page, "A change");
    await shows(verdict(page), "The change arrives.");
    await shows(page.locator(".remark.good").filter({ hasText: "admits" }), /"<b>own<\/b>" admits/);
    await shows(lines(page, "system").first(), "ok Subscribed to PostgreSQL");
    await shows(page.locator(".watch .notice"));
    await sql("insert into notes values (2, 'ann')");
    await shows(lines(page, "change"), /^INSERT public\.notes/);

    await fill(page, { "User id": "bob" });
    await shows(verdict(page), /^The form has changed/);
    await press(page, "A change");
    await shows(page.locator(".remark.bad"), /No policy admits this user/);
  });

  test("explain without a row is not green, and has a verdict for each table of *", async () => {
    await sql(`
      create table lists (id int primary key, owner text); insert into lists values (1, 'ann');
      alter table lists enable row level security;
      create policy own on lists to authenticated using (owner = auth.jwt() ->> 'sub');
      create table lobbies (id int primary key);
      alter publication supabase_realtime set table lists, lobbies`);
    const page = await open("inspector?tenant=dev&sub=bob&table=lists");
    await choose(page, "Tool", "Explain");
    await press(page, "A change");
    const unsure = tools(page).locator(".notice.warn");
    await shows(unsure, "It depends on the row. This user can select 0 rows.");

    await fill(page, { Table: "*" });
    await press(page, "A change");
    await shows(unsure, "Of 2 tables, changes arrive from 1; it depends on the row in 1.");
    const tables = page.locator(".verdict-of-table > summary");
    await shows(tables, /^public\.lists ?Depends on the row$/, /^public\.lobbies ?Arrives$/);
    await tables.first().click();
    await shows(page.locator(".verdict-of-table[open] > p"), /can select 0 rows/);
    await assertPresentable(page);

    await fill(page, { Table: "lobbies", Channel: "closed", Private: true });
    await press(page, "A change");
    await shows(verdict(page), "This user cannot join the channel.");
  });

  test("explain finds why a private channel is refused", async () => {
    const page = await open("inspector?tenant=dev&private=true&sub=ann");
    await join(page, { Channel: MARKUP });
    await shows(state(page), "Refused");
    await fill(page, { Channel: "another", "User id": "bob" });
    await press(page.getByRole("alert"), "Why?");
    await shows(verdict(page), "This user cannot join the channel.");
    await shows(page.locator(".asked"), `For the private channel ${MARKUP}, as authenticated ann.`);
    await fill(page, { Channel: MARKUP, "User id": "ann" });

    await sql(await fixIn(page));
    await press(page, "Private channel");
    await shows(verdict(page), /^This user can join the channel, but may not/);
    await press(page, "Join");
    await shows(state(page), "Joined");
    await shows(page.locator(".notice, .remark"));

    await track(page, {});
    await press(page.getByRole("alert"), "Why?");
    await shows(verdict(page).last(), "This user may not track presence on this channel.");
    await choose(page, "Tool", "Send");
    await press(page, "Send");
    await press(page.getByRole("alert"), "Why?");
    await shows(verdict(page).last(), "This user may not send broadcasts on this channel.");
    await sql(await fixIn(page));
    await press(page, "Join");
    await shows(page.locator(".notice, .remark"));
    await shows(state(page), "Joined");
    await choose(page, "Tool", "Send");
    await press(page, "Send");
    await shows(lines(page, "broadcast"), /the console/);
  });

  test("doctor runs again by itself only when the tenant has changed", async () => {
    const extensions = extensionsFor(server.dbUrl, { db_password: "wrong" });
    await server.configure({ jwt_secret: "secret", extensions }, "watched");
    const page = await open("tenants");
    await page.clock.install();
    let checks = 0;
    page.on("request", (request) => (checks += Number(request.url().endsWith("/doctor"))));
    const pending = new Set();
    page.on("request", (request) => pending.add(request));
    page.on("requestfinished", (request) => pending.delete(request));
    page.on("requestfailed", (request) => pending.delete(request));
    // A request that is under way would time out.
    async function skipAhead() {
      const urls = () => [...pending].map((request) => request.url());
      await until("the page's requests to end", () => pending.size === 0, urls);
      await page.clock.fastForward(30_000);
    }
    await page.getByRole("link", { name: "watched" }).click();
    await shows(page.locator(".remark.bad"), /credentials/);
    for (let round = 0; round < 2; round++) {
      const watched = page.waitForResponse(/tenants\/watched$/);
      await skipAhead();
      await (await watched).finished();
    }
    assert.equal(checks, 1);

    await server.configure({ jwt_secret: "secret", extensions, suspend: true }, "watched");
    await skipAhead();
    await shows(page.locator(".remark.warn"), /suspended/);
    assert.equal(checks, 2);
  });

  test("doctor says why it cannot use a database", async () => {
    const extensions = extensionsFor(server.dbUrl, { db_password: "wrong" });
    await server.configure({ jwt_secret: "secret", extensions }, "locked");
    const page = await open("tenants/locked");
    const fix = page.locator(".remark.bad .fix");
    await shows(fix, "Fix: Correct the tenant's database user and database password.");
    await shows(page.getByRole("region", { name: "Replication slots" }), /Unknown/);
    await fix.getByRole("link").last().click();
    await page.getByLabel("Password", { exact: true }).waitFor();
  });
});
