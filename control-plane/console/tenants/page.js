// One tenant: its rates against its limits, where it is placed, and its database.

import { href } from "../address.js";
import { api } from "../api.js";
import { sparkline } from "../ui/chart.js";
import { h, update } from "../ui/dom.js";
import { amount } from "../ui/format.js";
import { icon } from "../ui/icons.js";
import { badge, card, loading, meter, notice, pageHead, toneOf } from "../ui/parts.js";
import { poll } from "../ui/poll.js";
import { doctorCards } from "./doctor.js";
import { routesCell, status, workerCell } from "./table.js";

/** @import { Visit } from "../address.js" */
/** @import { Tenant, Usage } from "../api.js" */
/** @import { Content } from "../ui/dom.js" */
/** @typedef {{ at: number, usage: Usage }} Reading */

/** Each with its label, and what clients meet at its limit. */
const MEASURES = /** @type {const} */ ([
  ["connections", "Connections", "New clients are refused."],
  ["events_per_second", "Events a second", "Channels that get a broadcast are interrupted."],
  ["joins_per_second", "Joins a second", "Joins are refused."],
  [
    "presence_events_per_second",
    "Presence events a second",
    "Channels that track are interrupted.",
  ],
]);

const HISTORY_MS = 5 * 60_000;

/** Longer than this between two readings, the tab was hidden or the server away. */
const GAP_MS = 10_000;

/** @param {Visit} visit @param {Tenant} tenant */
export function showTenant({ main, signal }, tenant) {
  const { external_id: id, name } = tenant;
  const [state, trouble, warnings] = [h("span"), h("div"), h("div", { class: "stack" })];
  const gauges = h("section", { class: "gauges", "aria-label": "Usage" }, loading());
  const placed = h("dl", { class: "facts" });
  const edit = href(`tenants/${id}/edit`);
  const { findings, slots } = doctorCards(tenant, signal);
  main.append(
    pageHead(id, {
      above: h("a", { href: href("tenants") }, "Tenants"),
      beside: state,
      below: name !== id && name,
      actions: [
        h("a", { class: "button", href: edit }, "Edit"),
        h(
          "a",
          { class: "button primary", href: href("inspector", { tenant: id }) },
          icon("inspector"),
          "Inspect",
        ),
      ],
    }),
    trouble,
    warnings,
    gauges,
    h(
      "div",
      { class: "columns wide-first" },
      h("div", { class: "stack" }, findings, slots),
      h(
        "div",
        { class: "stack" },
        card("Placement", null, placed),
        card("Details", null, details(tenant)),
      ),
    ),
  );

  /** @type {Reading[]} */
  let readings = [];
  poll({
    signal,
    trouble,
    load: () => Promise.all([api.usage(id), api.placement(id)]),
    show([usage, placement]) {
      const now = Date.now();
      readings = [...readings.filter(({ at }) => now - at < HISTORY_MS), { at: now, usage }];
      update(state, status({ suspend: tenant.suspend, usage, placement }));
      update(
        gauges,
        MEASURES.map(([measure, label]) => gaugeCard(measure, label, readings)),
      );
      update(
        warnings,
        MEASURES.filter(([measure]) => toneOf(usage[measure]) === "bad").map(([, label, effect]) =>
          notice("warn", [
            `${label}: the limit is reached. ${effect} `,
            h("a", { href: edit }, "Raise it"),
          ]),
        ),
      );
      update(
        placed,
        fact("Connect worker", workerCell(placement.connect)),
        fact("Changes worker", workerCell(placement.changes)),
        fact("Clients on", routesCell(placement.routes, Infinity)),
      );
    },
  });
}

/** @param {keyof Usage} measure @param {string} label @param {Reading[]} readings */
function gaugeCard(measure, label, readings) {
  const { at: now, usage } = readings[readings.length - 1];
  const gauge = usage[measure];
  const points = readings.map(({ at, usage }) => ({ at, value: usage[measure].used }));
  const top = Math.max(1, ...points.map(({ value }) => value));
  return h(
    "div",
    { class: "card padded", role: "group", "aria-label": label },
    h("h2", {}, label),
    h(
      "div",
      { class: "reading" },
      h("p", {}, h("strong", {}, amount(gauge.used)), ` of ${amount(gauge.limit)}`),
      sparkline({ points, gap: GAP_MS, from: points[0].at - 1, to: now }, top),
    ),
    meter(gauge),
  );
}

/** @param {Tenant} tenant */
function details({ extensions, private_only, inserted_at }) {
  const database = extensions.at(0)?.settings;
  return h(
    "dl",
    { class: "facts" },
    database && [
      fact("Database", `${database.db_host}:${database.db_port}/${database.db_name}`),
      fact("Region", `${database.region}`),
      fact("Publication", `${database.publication}`),
    ],
    fact("Channels", private_only ? badge("info", "Private only") : "Public and private"),
    fact("Created", `${inserted_at.slice(0, 16).replace("T", " ")} UTC`),
  );
}

/** @param {string} term @param {Content} value */
function fact(term, value) {
  return h("div", {}, h("dt", {}, term), h("dd", {}, value));
}
