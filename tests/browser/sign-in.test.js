// Getting into the console and around it.

import assert from "node:assert/strict";
import { readFile } from "node:fs/promises";
import { join } from "node:path";
import { describe, test } from "node:test";

import { inSeconds, sign } from "../js/support/token.js";
import { MARKUP, assertPresentable, fill, press, shows } from "./support/browser.js";
import { goTo, useDev } from "./support/suite.js";

describe("signing in", () => {
  const { server, browser, link, open } = useDev();
  const heading = (page) => page.getByRole("heading", { level: 1 });

  test("the link of belfry dev signs in one tab, and leaves no token in the address", async () => {
    const page = await open();
    await shows(heading(page), "Cluster");
    assert.equal(new URL(page.url()).hash, "#/cluster");
    await page.reload();
    await shows(heading(page), "Cluster");

    const otherTab = await page.context().newPage();
    await otherTab.goto(page.url());
    await shows(heading(otherTab), "Sign in to the console");

    await press(page, "Sign out");
    await page.reload();
    await shows(heading(page), "Sign in to the console");
  });

  test("a wrong token is explained, and a right one leads where the user was going", async () => {
    const [origin, token] = (await link()).split("#token=");
    const page = await browser.open(`${origin}#/tenants/dev`);
    for (const [wrong, complaint] of [
      [server.anonKey, /not an admin token/],
      ["été", /not a token/],
    ]) {
      await fill(page, { "Admin token": wrong });
      await page.keyboard.press("Enter");
      await shows(page.getByRole("alert"), complaint);
    }
    await assertPresentable(page);

    await fill(page, { "Admin token": ` "Bearer ${token}" ` });
    await page.keyboard.press("Enter");
    await shows(heading(page), "dev");
  });

  test("a link or a session whose token is refused ends at the sign-in, with the reason", async () => {
    const page = await browser.open(`${await link()}x`);
    await shows(page.getByRole("alert"), /not an admin token/);

    await page.goto(await link());
    await goTo(page);
    await page.evaluate(() => sessionStorage.setItem("belfry.token", "expired"));
    await shows(page.getByRole("alert"), /no longer accepted/);
    await press(page.getByRole("dialog"), "Sign out");
    await shows(heading(page), "Sign in to the console");
    await shows(page.getByRole("dialog"));
  });

  test("a token that expires is asked for again over the page, whose form is kept", async () => {
    const secrets = JSON.parse(
      await readFile(join(server.directory, ".belfry/secrets.json"), "utf8"),
    );
    const tokenFor = (seconds) =>
      sign(secrets.api_jwt_secret, inSeconds(seconds), { role: "supabase_admin" });
    for (const [place, label, action, outcome] of [
      ["tenants/dev/edit", "Name", "Save", (page) => shows(page.locator(".page-head p"), "kept")],
      [
        "inspector?tenant=dev",
        "Channel",
        "Join",
        (page) => shows(page.locator(".watch > .card-head"), /kept.*Joined/),
      ],
    ]) {
      const page = await open(place);
      await fill(page, { [label]: "kept" });
      // In one step, or a request of the page's own could bring up the dialog first.
      await page.getByRole("button", { name: action, exact: true }).evaluate((button, token) => {
        sessionStorage.setItem("belfry.token", token);
        button.click();
      }, tokenFor(-120));
      const dialog = page.getByRole("dialog", { name: "Sign in again" });
      await dialog.waitFor();
      await page.keyboard.press("Escape");
      await fill(page, { "Admin token": server.anonKey });
      await press(dialog, "Sign in");
      await shows(dialog.getByRole("alert").last(), /not an admin token/);
      assert.equal(
        await page.getByRole("textbox", { name: label, exact: true }).inputValue(),
        "kept",
      );

      await fill(page, { "Admin token": tokenFor(600) });
      await press(dialog, "Sign in");
      await outcome(page);
    }
  });

  test("an address that leads nowhere says so", async () => {
    const page = await open("tenants/none");
    await shows(heading(page), "No such tenant");
    await goTo(page, MARKUP);
    await shows(heading(page), "No such page");
  });

  test("the theme follows the system until it is switched", async () => {
    const page = await open("cluster", { colorScheme: "dark" });
    const isDark = () =>
      page.evaluate(() => getComputedStyle(document.body).backgroundColor.match(/\d+/)[0] < 128);
    assert.equal(await isDark(), true);
    await press(page, "Switch between light and dark");
    await page.reload();
    await goTo(page);
    assert.equal(await isDark(), false);
  });

  test("the browser itself refuses markup and other origins", async () => {
    const page = await open();
    // A page of its own, whose breaches do not fail the test.
    const probe = await page.context().newPage();
    await probe.goto(page.url());
    const parsing = probe.evaluate((markup) => (document.body.innerHTML = markup), MARKUP);
    await assert.rejects(parsing, /TrustedHTML/);
    const ping = probe.evaluate((url) => fetch(`${url}/api/ping`), server.url);
    await assert.rejects(ping, /Failed to fetch/);
  });
});
