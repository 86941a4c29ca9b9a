// Finding, creating, editing and watching tenants.

import assert from "node:assert/strict";
import { describe, test } from "node:test";

import { extensionsFor } from "../js/support/database.js";
import { sign } from "../js/support/token.js";
import { until } from "../js/support/wait.js";
import { MARKUP, assertPresentable, fill, press, shows } from "./support/browser.js";
import { hurry } from "./support/hurry.js";
import { goTo, useDev } from "./support/suite.js";

describe("tenants", () => {
  const { server, connect, link, open } = useDev({ postgres: true });
  const heading = (page) => page.getByRole("heading", { level: 1 });
  const faults = (page) => page.locator(".fault:not(:empty)");

  async function stored(id) {
    const [origin, token] = (await link()).split("#token=");
    const headers = { authorization: `Bearer ${token}` };
    return (await (await fetch(`${origin}api/tenants/${id}`, { headers })).json()).data;
  }

  test("are searched and paged, and the address keeps the place", async () => {
    const ids = Array.from({ length: 60 }, (_, index) => `page-${String(index).padStart(2, "0")}`);
    await Promise.all(ids.map((id) => server.configure({ jwt_secret: "secret" }, id)));
    await server.configure({ name: MARKUP, suspend: true }, "page-07");
    const page = await open("tenants");
    const [range, names] = [page.locator(".pager > span"), page.locator("tbody th a")];
    await shows(range, "1–25 of 61");

    await page.keyboard.press("/");
    await page.keyboard.type("PAGE-");
    await page.waitForURL(/search=PAGE-$/);
    await shows(names, ...ids.slice(0, 25));
    await press(page, "Last");
    await shows(names, ...ids.slice(50));
    await press(page, "Previous");
    await shows(range, "26–50 of 60");
    await page.reload();
    await shows(names, ...ids.slice(25, 50));
    await goTo(page, "tenants?page=99");
    await shows(range, "51–61 of 61");

    await fill(page, { "Search tenants": "onerror" });
    await shows(page.locator("tbody tr"), `page-07 ${MARKUP} Suspended None 0 / 200 0 / 100`);
    await assertPresentable(page);
    await fill(page, { "Search tenants": `${MARKUP}!` });
    await shows(page.locator(".empty p"), `No tenant has “${MARKUP}!” in its id or name.`);
  });

  test("a new one is judged by the API, field by field, and replaces no other", async () => {
    const page = await open("new-tenant");
    await fill(page, { Id: "no good", Name: MARKUP, "Events a second": "many" });
    await fill(page, { "This tenant has a database": true, Host: "127.0.0.1", Port: "99999" });
    await press(page, "Create tenant");
    await shows(
      faults(page),
      /^Id must be a host label/,
      "Give a secret, a key set or its address.",
      "Events a second is invalid.",
      "Port is invalid.",
      ...["Database name", "Region", "User", "Password"].map((label) => `${label} can't be blank.`),
    );
    await assertPresentable(page);

    await fill(page, { Id: "DEV", "JWT secret": "secret", "Events a second": "5,000" });
    await fill(page, { "This tenant has a database": false });
    await press(page, "Create tenant");
    await shows(faults(page), "A tenant has this id already.");

    await fill(page, { Id: "shop", Name: "x".repeat(5_000) });
    await press(page, "Create tenant");
    await shows(faults(page), "Name is too large.");
    assert.equal(await stored("shop"), undefined);

    await fill(page, { Name: MARKUP, Id: " Shop " });
    await page.keyboard.press("Enter");
    await shows(heading(page), "shop");
    await shows(page.locator(".page-head p"), MARKUP);
    await shows(page.getByRole("region", { name: "Doctor" }), /No database/);
    const { name, max_events_per_second, max_concurrent_users } = await stored("shop");
    assert.deepEqual([name, max_events_per_second, max_concurrent_users], [MARKUP, 5000, 200]);
  });

  test("an edit sends only what changed, and keeps settings that the form does not show", async () => {
    const [{ settings }] = extensionsFor(server.dbUrl, { db_name: "none", own: [1] });
    const extensions = [{ type: "postgres", settings }];
    await server.configure({ jwt_secret: "secret", extensions }, "bank");
    const page = await open("tenants/bank/edit");
    await fill(page, { Connections: "7", "Private channels only": true });
    await server.configure({ max_joins_per_second: 9 }, "bank");
    await press(page, "Save");
    await shows(heading(page), "bank");
    const { max_concurrent_users, private_only, max_joins_per_second } = await stored("bank");
    assert.deepEqual([max_concurrent_users, private_only, max_joins_per_second], [7, true, 9]);

    await page.getByRole("link", { name: "Edit" }).click();
    await fill(page, { Connections: "", Region: "us", User: "other" });
    await press(page, "Save");
    await shows(
      faults(page),
      "Password must be given again when the host, the port, the user or TLS changes.",
    );
    await fill(page, { Password: settings.db_password });
    await press(page, "Save");
    await shows(heading(page), "bank");
    const edited = await stored("bank");
    const { region, own, ssl_enforced } = edited.extensions[0].settings;
    assert.deepEqual(
      [edited.max_concurrent_users, region, own, ssl_enforced],
      [200, "us", [1], false],
    );

    await goTo(page, "tenants/bank/edit");
    await press(page, "Delete tenant");
    await press(page.getByRole("dialog"), "Cancel");
    await page.getByRole("dialog").waitFor({ state: "detached" });
    assert.ok(await stored("bank"));

    // The request is held on its way, as a slow database would hold its answer.
    const held = [];
    await page.route("**/api/tenants/bank", (route) =>
      route.request().method() === "DELETE" ? held.push(route) : route.continue(),
    );
    await press(page, "Delete tenant");
    const dialog = page.getByRole("dialog");
    await press(dialog, "Delete");
    await until(
      "the request",
      () => held.length,
      () => held,
    );
    assert.ok(await dialog.getByRole("button", { name: "Cancel" }).isDisabled());
    await page.keyboard.press("Escape");
    await page.keyboard.press("Escape");
    assert.ok(await dialog.isVisible());
    await held[0].continue();
    // Its database does not exist, so nothing could be dropped there.
    await press(dialog, "Close");
    await shows(heading(page), "Tenants");
    assert.equal(await stored("bank"), undefined);
  });

  test("two windows' edits both hold, unless one would undo the other", async () => {
    await server.configure(
      { jwt_secret: "secret", extensions: extensionsFor(server.dbUrl) },
      "mill",
    );
    const [one, other, late] = await Promise.all([1, 2, 3].map(() => open("tenants/mill/edit")));
    await fill(one, { Publication: "first" });
    await fill(other, { Connections: "7", "Pool size": "3" });
    await fill(late, { Publication: "second", "Joins a second": "8" });
    for (const page of [one, other]) {
      await press(page, "Save");
      await shows(heading(page), "mill");
    }
    await press(late, "Save");
    await shows(late.getByRole("alert"), /^Nothing was saved\. .*elsewhere.*: “Publication”\./);
    const { extensions, max_concurrent_users, max_joins_per_second } = await stored("mill");
    const { publication, db_pool } = extensions[0].settings;
    assert.deepEqual(
      [publication, db_pool, max_concurrent_users, max_joins_per_second],
      ["first", 3, 7, 100],
    );

    await late.reload();
    await fill(late, { "This tenant has a database": false });
    await press(late, "Save");
    await shows(
      late.getByRole("dialog"),
      /^Remove the database from mill\? The settings and the password/,
    );
    await press(late.getByRole("dialog"), "Cancel");
    await late.locator("form:not([aria-busy])").waitFor();
    assert.deepEqual((await stored("mill")).extensions, extensions);
    await press(late, "Save");
    await press(late.getByRole("dialog"), "Remove and save");
    await shows(heading(late), "mill");
    assert.deepEqual((await stored("mill")).extensions, []);
  });

  test("a form that was opened before a key was rotated changes no key", async () => {
    await server.configure({ jwt_secret: "old", jwt_secret_next: "next" }, "forge");
    const page = await open("tenants/forge/edit");
    await fill(page, { "Remove “JWT secret”": true });
    await server.configure({ jwt_secret: "next", jwt_secret_next: "later" }, "forge");
    await press(page, "Save");
    await shows(page.getByRole("alert"), /^Nothing was saved\. .*keys or password may be newer/);

    await fill(page, { "Remove “JWT secret”": false, Name: "The forge" });
    await press(page, "Save");
    await shows(page.locator(".page-head p"), "The forge");
    await goTo(page, "tenants/forge/edit");
    const keys = page.getByRole("region", { name: "Keys" }).locator(".badge");
    await shows(keys, "Set", "Set", "Not set", "Not set");
  });

  test("an error keeps a user's name, and a repeated deletion doubts the slots", async () => {
    const [extension] = extensionsFor(server.dbUrl);
    extension.settings.db_user = "db_user";
    await server.configure({ jwt_secret: "secret", extensions: [extension] }, "yard");
    const page = await open("tenants/yard");
    await shows(page.getByRole("alert"), /for user "db_user"/);

    await page.route("**/api/tenants/yard", (route) =>
      route.request().method() === "DELETE"
        ? route.fulfill({ status: 204, headers: { "x-repeated": "true" } })
        : route.continue(),
    );
    await goTo(page, "tenants/yard/edit");
    await press(page, "Delete tenant");
    await press(page.getByRole("dialog"), "Delete");
    await shows(page.getByRole("dialog"), /^yard is deleted, but its slots may remain/);
  });

  test("under a leader of an older release, no tenant is replaced and each page says why", async () => {
    const page = await open("new-tenant");
    await page.route("**/api/tenants", (route) => {
      const headers = route.request().headers();
      delete headers["if-none-match"];
      return route.continue({ headers });
    });
    await fill(page, { Id: "dev", "JWT secret": "another" });
    await press(page, "Create tenant");
    await shows(faults(page), "A tenant has this id already.");

    const data = { leader: 1, members: [], nodes: [] };
    await page.route("**/api/cluster", (route) => route.fulfill({ json: { data } }));
    await page.route("**/keys", (route) => route.fulfill({ status: 404 }));
    for (const place of ["cluster", "tenants/dev", "tenants/dev/edit"]) {
      await goTo(page, place);
      await page.reload();
      await shows(heading(page), "Upgrade under way");
      await shows(page.getByRole("alert"), /Finish the upgrade/);
    }
  });

  test("the form shows which keys are set, and a slip removes no key and lifts no limit", async () => {
    const page = await open("tenants/dev/edit");
    const keys = page.getByRole("region", { name: "Keys" }).locator(".badge");
    await shows(keys, "Set", "Not set", "Not set", "Not set");
    const [calls, window] = ["A channel's presence calls in a window", "That window, in ms"];
    for (const [label, slip, fault] of [
      ["JWT secret", " ", "can't be blank"],
      [calls, "-5", "must be greater than 0"],
      [window, "0", "must be greater than 0"],
    ]) {
      await fill(page, { [label]: slip });
      await press(page, "Save");
      await shows(faults(page), `${label} ${fault}.`);
      await fill(page, { [label]: "" });
    }

    for (const set of ['{"keys": []}', '{"keys": [{"kty": "RSA", "kid": "k"}]}']) {
      await fill(page, { "Key set": set });
      await press(page, "Save");
      await shows(faults(page), /^Key set has no usable key/);
    }
    await assertPresentable(page);

    await fill(page, { "Key set": "", "Next JWT secret": "the next secret" });
    await press(page, "Save");
    await shows(heading(page), "dev");
    await connect().room("room").join();
    const next = connect({ key: sign("the next secret") });
    await next.room("room").join();

    await goTo(page, "tenants/dev/edit");
    await shows(keys, "Set", "Set", "Not set", "Not set");
    await fill(page, { "Remove “Next JWT secret”": true });
    await press(page, "Save");
    await next.until("its socket to close", () => next.closes.length);
  });

  test("an open page sees its tenant suspended and deleted", async () => {
    await server.configure({ jwt_secret: "secret" }, "farm");
    const page = await goTo(await hurry(await open()), "tenants/farm");
    await shows(page.locator(".page-head .badge"), "Idle");
    await server.configure({ suspend: true, name: "The farm" }, "farm");
    await shows(page.locator(".page-head .badge"), "Suspended");
    await shows(page.locator(".page-head p"), "The farm");
    await server.admin("DELETE", "/api/tenants/farm");
    await shows(heading(page), "farm has been deleted");
  });

  test("a page lists live topics with their presence, and revokes a user", async () => {
    const token = sign(server.jwtSecret, undefined, { sub: "ann" });
    const ann = await connect({ token })
      .room(`a/${MARKUP}`, { presence: { key: MARKUP, identify: true } })
      .join();
    await ann.channel.track({ mood: "busy" });
    const bob = connect();
    const others = [`a/${MARKUP}`, ...Array.from({ length: 10 }, (_, index) => `b-${index}`)];
    await Promise.all(others.map((topic) => bob.room(topic).join()));

    const page = await open("tenants/dev");
    const [topics, revoked] = ["Live topics", "Revoked users"].map((name) =>
      page.getByRole("region", { name }),
    );
    const rows = topics.locator("tbody tr");
    await shows(rows.first(), `a/${MARKUP} Public 2 Show`);
    await press(topics, "Next");
    await shows(rows, "b-9 Public 1 Show");
    await fill(page, { "Topics that start with": "a/" });
    await shows(rows, /^a\//);
    await press(topics, "Show");
    await shows(topics.getByRole("listitem"), `${MARKUP} {"mood":"busy"} User ann Revoke`);

    await press(topics, "Revoke ann");
    await press(page.getByRole("dialog"), "Revoke");
    await ann.user.until("her socket to close", () => ann.user.closes.length);
    await shows(revoked.locator("strong"), "ann");
    await fill(page, { "User id": " cat " });
    await press(revoked, "Revoke");
    await press(page.getByRole("dialog"), "Revoke");
    await revoked.getByRole("button", { name: "End the revocation of cat" }).waitFor();
    await assertPresentable(page);

    await ann.user.close();
    assert.match(`${await connect({ token }).room("room").refusal()}`, /revoked/);
    await press(revoked, "End the revocation of ann");
    await press(page.getByRole("dialog"), "End it");
    await shows(revoked.locator("strong"), "cat");
    await connect({ token }).room("room").join();
  });

  test("rates are shown live against limits, and one window sees another's edit", async () => {
    await server.configure({ max_concurrent_users: 2, max_events_per_second: 900 });
    const [watcher, editor] = await Promise.all([open("tenants/dev"), open("tenants/dev/edit")]);
    const gauge = (name) => watcher.getByRole("group", { name, exact: true }).locator("p");
    await shows(gauge("Connections"), "0 of 2");

    const token = sign(server.jwtSecret);
    const [ann] = await Promise.all([1, 2].map(() => connect({ token }).room("room").join()));
    const sending = setInterval(() => ann.send("said", {}), 50);
    await shows(gauge("Events a second"), /^[1-9][\d.]* of 900$/).finally(() =>
      clearInterval(sending),
    );
    await shows(gauge("Connections"), "2 of 2");
    await shows(watcher.locator(".notice.warn"), /^Connections: the limit is reached/);
    await shows(watcher.getByRole("region", { name: "Placement" }), /Clients on dev$/);
    await assertPresentable(watcher);

    await fill(editor, { Connections: "100" });
    await press(editor, "Save");
    await shows(gauge("Connections"), "2 of 100");
    await shows(watcher.locator(".notice.warn"));
  });
});
