// What `belfry doctor` finds in a tenant's database, and how far its slots lag.

import { href } from "../address.js";
import { api } from "../api.js";
import { h, update } from "../ui/dom.js";
import { bytes, clock, counted } from "../ui/format.js";
import { badge, card, empty, failure, loading, remark, table } from "../ui/parts.js";

/** @import { Finding, Slot, Tenant } from "../api.js" */

/** A check costs the database a connection and some queries, so it is far rarer than a poll. */
const RECHECK_MS = 30_000;

/** @param {Tenant} tenant @param {AbortSignal} signal */
export function doctorCards({ external_id: id, extensions }, signal) {
  if (extensions.length === 0) {
    const advice = "Private channels, broadcasts from SQL and Postgres Changes need one.";
    const add = h("a", { class: "button", href: href(`tenants/${id}/edit`) }, "Add a database");
    return { findings: card("Doctor", null, empty("database", "No database", advice, add)) };
  }

  const [findings, slots] = [
    h("div", {}, loading("Checking the database…")),
    h("div", {}, loading()),
  ];
  const checkedAt = h("span", { class: "muted" });
  const again = h("button", { class: "small", onclick: check }, "Check again");

  async function check() {
    if (again.ariaBusy) return;
    again.ariaBusy = "true";
    try {
      const diagnosis = await api.doctor(id);
      update(findings, findingList(diagnosis.findings));
      update(slots, slotTable(diagnosis.slots));
    } catch (error) {
      update(findings, h("div", { class: "padded" }, failure(error)));
      update(slots, h("p", { class: "padded muted" }, "Unknown until a check succeeds."));
    }
    update(checkedAt, `Checked at ${clock(Date.now())}`);
    again.ariaBusy = null;
  }

  check();
  const timer = setInterval(() => document.hidden || check(), RECHECK_MS);
  signal.addEventListener("abort", () => clearInterval(timer));
  return {
    findings: card("Doctor", [checkedAt, again], findings),
    slots: card("Replication slots", null, slots),
  };
}

/** @param {Finding[]} findings */
function findingList(findings) {
  const { fault: faults = [], advice = [] } = Object.groupBy(findings, ({ severity }) => severity);
  /** @type {(tone: "bad" | "warn", label: string) => (finding: Finding) => Element} */
  const item = (tone, label) => (finding) =>
    remark(tone, [h("strong", {}, label), h("code", { class: "muted" }, finding.code)], finding);
  const message =
    advice.length > 0
      ? `Only ${counted(advice.length, "piece")} of advice.`
      : "The database is ready for every feature.";
  return h(
    "ul",
    { class: "remarks" },
    faults.length === 0 && remark("good", h("strong", {}, "No faults"), { message, fix: null }),
    faults.map(item("bad", "Fault")),
    advice.map(item("warn", "Advice")),
  );
}

/** @param {Slot[]} slots */
function slotTable(slots) {
  if (slots.length === 0) {
    return h(
      "p",
      { class: "padded muted" },
      "None was found. A worker makes its slot when a client needs it.",
    );
  }
  const rows = slots.map(({ name, active, lag_bytes, retained_bytes }) =>
    h(
      "tr",
      {},
      h("th", { scope: "row" }, h("code", {}, name)),
      h("td", {}, active ? badge("good", "Streaming") : badge("warn", "No reader")),
      [lag_bytes, retained_bytes].map((count) => h("td", {}, bytes(count))),
    ),
  );
  return table("Slots", ["Slot", "State", "Lag", "WAL held"], h("tbody", {}, rows));
}
