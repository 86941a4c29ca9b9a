// What `belfry doctor` finds in a tenant's database, and how far its slots lag.

import { href } from "../address.js";
import { api } from "../api.js";
import { askDoctor } from "../diagnosis/answers.js";
import { remark } from "../diagnosis/remark.js";
import { h, update } from "../ui/dom.js";
import { bytes, clock, counted } from "../ui/format.js";
import { badge, card, empty, failure, loading, table } from "../ui/parts.js";

/** @import { Slot, Tenant } from "../api.js" */
/** @import { Diagnosis } from "../diagnosis/answers.js" */

const SEVERITIES = /** @type {const} */ ({ fault: ["bad", "Fault"], advice: ["warn", "Advice"] });

/** A check runs every policy, so only the control plane is asked this often. */
const WATCH_MS = 30_000;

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
      const diagnosis = await askDoctor(id);
      update(findings, findingList(diagnosis, id));
      update(slots, diagnosis.slots_known ? slotTable(diagnosis.slots) : unknownSlots());
    } catch (error) {
      update(findings, h("div", { class: "padded" }, failure(error)));
      update(slots, unknownSlots());
    }
    update(checkedAt, `Checked at ${clock(Date.now())}`);
    again.ariaBusy = null;
  }

  /** @type {string | undefined} */
  let known;
  async function checkIfChanged() {
    // The page's own poll tells of a failure.
    const state = await readState(id).catch(() => known);
    if (known && state !== known) check();
    known = state;
  }

  check();
  checkIfChanged();
  const timer = setInterval(() => document.hidden || checkIfChanged(), WATCH_MS);
  signal.addEventListener("abort", () => clearInterval(timer));
  return {
    findings: card("Doctor", [checkedAt, again], findings),
    slots: card("Replication slots", null, slots),
  };
}

/** The tenant's settings, and whether its workers are ready. @param {string} id */
async function readState(id) {
  const [tenant, { connect, changes }] = await Promise.all([api.tenant(id), api.placement(id)]);
  return JSON.stringify([tenant, connect?.ready, changes?.ready]);
}

/** @param {Diagnosis} diagnosis @param {string} id */
function findingList({ verdict, summary, findings }, id) {
  const items = findings.map(({ severity, code, message, fix }) => {
    const [tone, label] = SEVERITIES[severity];
    const title = [h("strong", {}, label), h("code", { class: "muted" }, code)];
    return remark(tone, title, { name: code, message, fix }, id);
  });
  if (verdict !== "faults") {
    const isReady = verdict === "ready";
    const advice = findings.length > 0 && `Only ${counted(findings.length, "piece")} of advice.`;
    const message = isReady ? advice || "The database is ready for every feature." : "";
    const title = h("strong", {}, summary.replace(/\.$/, ""));
    items.unshift(
      remark(isReady ? "good" : "warn", title, { name: verdict, message, fix: null }, id),
    );
  }
  return h("ul", { class: "remarks" }, items);
}

function unknownSlots() {
  return h("p", { class: "padded muted" }, "Unknown until the database can be checked.");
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
