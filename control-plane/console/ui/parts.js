// The pieces that pages are made of.

import { h, svg } from "./dom.js";
import { icon } from "./icons.js";
import { errorProse } from "./prose.js";

/** @import { Gauge } from "../api.js" */
/** @import { Content } from "./dom.js" */
/** @import { IconName } from "./icons.js" */
/** @typedef {"good" | "warn" | "bad" | "info"} Tone */

/** The share of a limit from which it is shown as near. */
const NEAR_LIMIT = 0.8;
const TOAST_MS = 4_000;

export function brand() {
  return h("span", { class: "brand" }, h("img", { src: "console/icon.svg", alt: "" }), "Belfry");
}

/**
 * Also names the tab.
 * @param {string} title
 * @param {{ above?: Content, beside?: Content, below?: Content, actions?: Content }} parts
 */
export function pageHead(title, { above, beside, below, actions } = {}) {
  document.title = `${title} · Belfry`;
  return h(
    "div",
    { class: "page-head" },
    h(
      "div",
      {},
      above && h("div", { class: "crumbs" }, above),
      h("div", { class: "row" }, h("h1", {}, title), beside),
      below && h("p", { class: "muted" }, below),
    ),
    actions && h("div", { class: "row" }, actions),
  );
}

/** @param {string} title @param {Content} aside @param {Content[]} body */
export function card(title, aside, ...body) {
  const head = h(
    "div",
    { class: "card-head" },
    h("h2", {}, title),
    h("div", { class: "row" }, aside),
  );
  return h("section", { class: "card", "aria-label": title }, head, body);
}

/** @param {string} label @param {string[]} headings @param {Content} bodies */
export function table(label, headings, bodies) {
  const head = h(
    "tr",
    {},
    headings.map((text) => h("th", { scope: "col" }, text)),
  );
  // Focusable, so that a keyboard can scroll it.
  const frame = { class: "scroller", tabindex: 0, role: "group", "aria-label": label };
  const element = h("table", {}, h("thead", {}, head), bodies);
  // In a narrow window each row becomes a block, whose cells carry their headings.
  element
    .querySelectorAll("td")
    .forEach((cell) => (cell.dataset.heading = headings[cell.cellIndex]));
  return h("div", frame, element);
}

/** @param {Tone | "plain"} tone @param {string} text */
export function badge(tone, text) {
  return h("span", { class: `badge ${tone}` }, text);
}

/** @param {Tone} tone @param {Content} text @param {Content} [aside] */
export function notice(tone, text, aside) {
  const role = tone === "bad" ? "alert" : "status";
  return h("div", { class: `notice ${tone}`, role }, icon(tone), h("p", {}, text), aside);
}

/** @param {unknown} error */
export function messageOf(error) {
  return error instanceof Error ? error.message : String(error);
}

/** @param {unknown} error @param {Content} [aside] */
export function failure(error, aside) {
  return notice("bad", errorProse(messageOf(error)), aside && h("span", {}, aside));
}

/** @param {IconName} picture @param {string} title @param {Content} advice @param {Content} [action] */
export function empty(picture, title, advice, action) {
  return h(
    "div",
    { class: "empty" },
    icon(picture),
    h("strong", {}, title),
    h("p", {}, advice),
    action,
  );
}

/** A whole page. @param {string} title @param {string} address @param {string} action */
export function missing(title, address, action) {
  const link = h("a", { class: "button", href: address }, action);
  const body = empty("search", "Nothing is at this address", "It may have been deleted.", link);
  return [pageHead(title), h("div", { class: "card" }, body)];
}

/** In place of a figure or a state. */
export function unknown() {
  return h("span", { class: "muted" }, "Unknown");
}

/** In place of a card's contents. @param {Content} cause */
export function unknownBecause(cause) {
  return h("p", { class: "padded muted" }, "Unknown. ", cause);
}

export function loading(text = "Loading…") {
  return h("p", { class: "loading", role: "status" }, text);
}

/** @param {Gauge} gauge @returns {Tone} */
export function toneOf({ used, limit }) {
  if (used > 0 && used >= limit) return "bad";
  return used > limit * NEAR_LIMIT ? "warn" : "info";
}

/** A bar beside figures that say the same. @param {Gauge} gauge */
export function meter(gauge) {
  const share = gauge.used > 0 ? Math.min(gauge.used / gauge.limit, 1) : 0;
  const attributes = { class: `meter ${toneOf(gauge)}`, "aria-hidden": "true" };
  return svg("svg", attributes, svg("rect", { width: `${share * 100}%`, height: "100%" }));
}

/** @param {string} text */
export function copyable(text) {
  /** @param {{ currentTarget: Element }} event */
  const onclick = async ({ currentTarget }) => {
    // Selected too, since a page that is not on HTTPS or loopback has no clipboard.
    getSelection()?.selectAllChildren(currentTarget.previousSibling ?? currentTarget);
    await navigator.clipboard?.writeText(text).then(() => toast("Copied"));
  };
  const copy = h(
    "button",
    { type: "button", class: "quiet square", "aria-label": "Copy", onclick },
    icon("copy"),
  );
  return h("div", { class: "copyable" }, h("pre", {}, text), copy);
}

/** It outlasts a change of page. @param {string} text */
export function toast(text) {
  const element = h("div", { class: "toast" }, icon("good"), text);
  document.getElementById("toasts")?.replaceChildren(element);
  setTimeout(() => element.remove(), TOAST_MS);
}
