// "Why is nothing arriving?", answered in the console, and cured by the fix that it shows.

import { describe, test } from "node:test";

import { extensionsFor } from "../js/support/database.js";
import { MARKUP, assertPresentable, fill, press, shows } from "./support/browser.js";
import { inspect, join, lines, state } from "./support/inspector.js";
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
    await shows(doctor.locator(".remark").first(), /^No faults/);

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
    await shows(fault);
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
    await press(page, "A change");
    await shows(page.locator(".remark.bad"), /No policy admits this user/);
  });

  test("explain finds why a private channel is refused", async () => {
    const page = await open("inspector?tenant=dev&private=true&sub=ann");
    await join(page, { Channel: MARKUP });
    await shows(state(page), "Refused");
    await press(page.getByRole("alert"), "Why?");
    await shows(verdict(page), "This user cannot join the private channel.");

    await sql(await fixIn(page));
    await press(page, "Private channel");
    await shows(verdict(page), "This user can join the private channel.");
    await press(page, "Join");
    await shows(state(page), "Joined");
  });

  test("doctor says why it cannot use a database", async () => {
    const extensions = extensionsFor(server.dbUrl, { db_password: "wrong" });
    await server.configure({ jwt_secret: "secret", extensions }, "locked");
    const page = await open("tenants/locked");
    await shows(page.locator(".remark.bad"), /password.* Fix: /);
  });
});
