// Windows of the system's Chromium. Each fails its test if its page raises an error, breaks its
// content security policy, or loads anything from a host that is not loopback.

import assert from "node:assert/strict";
import { join } from "node:path";

import axe from "axe-core";
import { chromium } from "playwright-core";

import { until } from "../../js/support/wait.js";

/** As a payload or a name, it must show letter for letter. */
export const MARKUP = `<img src=x onerror=alert(1)><b>"&amp;'`;

const CONSOLE = join(import.meta.dirname, "../../../control-plane/console");

export class Browser {
  #browser;
  #faults = [];

  async start() {
    const executablePath = process.env.BELFRY_TEST_CHROMIUM;
    assert.ok(executablePath, "Set BELFRY_TEST_CHROMIUM to the path of chromium, or use tests/run");
    this.#browser = await chromium.launch({ executablePath, args: ["--disable-gpu"] });
  }

  /** A window that shares no storage with the others. `options` are a Playwright context's. */
  async open(url, options = {}) {
    const context = await this.#browser.newContext({
      viewport: { width: 1280, height: 800 },
      ...options,
    });
    if (process.env.BELFRY_TEST_CONSOLE_FROM_DISK) {
      await context.route("**/console/**", (route) =>
        route.fulfill({ path: join(CONSOLE, route.request().url().split("/console/")[1]) }),
      );
    }
    const page = await context.newPage();
    page.on("pageerror", (error) => this.#faults.push(error.stack));
    page.on("dialog", (dialog) => this.#faults.push(`A script ran: ${dialog.message()}`));
    page.on("console", (message) => {
      if (/Content Security Policy|Trusted/i.test(message.text()))
        this.#faults.push(message.text());
    });
    page.on("request", (request) => {
      const { protocol, hostname } = new URL(request.url());
      if (protocol !== "data:" && hostname !== "127.0.0.1") this.#faults.push(request.url());
    });
    await page.goto(url);
    return page;
  }

  async closeWindows() {
    await Promise.all(this.#browser.contexts().map((context) => context.close()));
    assert.deepEqual(this.#faults.splice(0), []);
  }

  stop() {
    return this.#browser?.close();
  }
}

/** Waits until the texts of what `locator` finds equal the strings, or match the patterns. */
export async function shows(locator, ...expected) {
  let seen;
  const fits = (text, index) => expected[index].test?.(text) ?? expected[index] === text;
  const check = async () => {
    seen = (await locator.allInnerTexts()).map((text) => text.replace(/\s+/g, " ").trim());
    return seen.length === expected.length && seen.every(fits);
  };
  await until(`${locator} to show ${expected.join(" | ")}`, check, () => seen);
}

/** Types into the fields with these labels. A boolean ticks a box. */
export async function fill(scope, values) {
  for (const [label, value] of Object.entries(values)) {
    const control = scope.getByLabel(label, { exact: true }).and(scope.locator("input, textarea"));
    await (typeof value === "boolean" ? control.setChecked(value) : control.fill(value));
  }
}

export function press(scope, name) {
  return scope.getByRole("button", { name, exact: true }).click();
}

/** In both themes and a phone's width: axe finds nothing, and the page does not scroll sideways. */
export async function assertPresentable(page) {
  await page.evaluate(axe.source);
  const wide = page.viewportSize();
  for (const [colorScheme, viewport] of [
    ["dark", { width: 360, height: 740 }],
    ["light", wide],
  ]) {
    await page.emulateMedia({ colorScheme });
    await page.setViewportSize(viewport);
    const faults = await page.evaluate(async () => {
      const { violations } = await window.axe.run({ resultTypes: ["violations"] });
      const { scrollWidth, clientWidth } = document.documentElement;
      const found = violations.flatMap(({ nodes }) =>
        nodes.map((it) => `${it.html} ${it.failureSummary}`),
      );
      return scrollWidth > clientWidth ? [...found, `The page is ${scrollWidth} wide`] : found;
    });
    assert.deepEqual(faults, [], `${colorScheme}, ${viewport.width} wide`);
  }
}
