// One tenant: its rates against its limits, where it is placed, its topics and its database.

import { href } from "../address.js";
import { api } from "../api.js";
import { sparkline } from "../ui/chart.js";
import { h, update } from "../ui/dom.js";
import { amount, utc } from "../ui/format.js";
import { icon } from "../ui/icons.js";
import {
  badge,
  card,
  loading,
  meter,
  missing,
  notice,
  pageHead,
  toneOf,
  unknown,
} from "../ui/parts.js";
import { poll } from "../ui/poll.js";
import { DatabasePanel, addressOf } from "./database.js";
import { revocationsCard } from "./revocations.js";
import { routesCell, status, workerCell } from "./table.js";
import { topicsCard } from "./topics.js";

/** @import { Visit } from "../address.js" */
/** @import { Measure, Placement, Tenant, Usage } from "../api.js" */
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

/** @param {Visit} visit @param {string} id */
export function showTenant(visit, id) {
  const gone = new AbortController();
  const [main, signal] = [visit.main, AbortSignal.any([visit.signal, gone.signal])];
  const [state, name, trouble, warnings] = [
    h("span"),
    h("span"),
    h("div"),
    h("div", { class: "stack" }),
  ];
  const gauges = h("section", { class: "gauges", "aria-label": "Usage" }, loading());
  const [placed, details] = [h("dl", { class: "facts" }), h("dl", { class: "facts" })];
  const edit = href(`tenants/${id}/edit`);
  const database = new DatabasePanel(signal, showState);
  const revocations = revocationsCard(id, signal);
  const topics = topicsCard(id, revocations.revoke, signal);
  main.append(
    pageHead(id, {
      above: h("a", { href: href("tenants") }, "Tenants"),
      beside: state,
      below: name,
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
    database.warning,
    warnings,
    gauges,
    h(
      "div",
      { class: "columns wide-first" },
      h("div", { class: "stack" }, topics.element, database.cards),
      h(
        "div",
        { class: "stack" },
        card("Placement", null, placed),
        card("Details", null, details),
        revocations.element,
      ),
    ),
  );

  /** Absent while it cannot be read. @type {{ tenant: Tenant, usage: Usage, placement: Placement } | undefined} */
  let latest;
  /** @type {Reading[]} */
  let readings = [];
  let hasExisted = false;

  function showState() {
    if (!latest) return update(state, badge("warn", "State unknown"));
    const { tenant, usage, placement } = latest;
    const own = status({ suspend: tenant.suspend, usage, placement });
    update(state, tenant.suspend ? own : (database.badge ?? own));
  }

  /** @param {Usage | undefined} usage */
  function showUsage(usage) {
    if (!usage?.complete) {
      update(
        gauges,
        MEASURES.map(([, label]) => unknownGauge(label)),
      );
      return update(
        warnings,
        usage && notice("warn", "A node that holds its clients is not reporting."),
      );
    }
    const now = Date.now();
    readings = [...readings.filter(({ at }) => now - at < HISTORY_MS), { at: now, usage }];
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
  }

  poll({
    signal,
    trouble,
    async load() {
      // In turn, since a browser has few connections, and each may wait for a leader.
      const tenant = await api.tenant(id);
      const [usage, placement] = await Promise.all([api.usage(id), api.placement(id)]);
      return { tenant, usage, placement };
    },
    show(loaded) {
      const { tenant, usage, placement } = loaded;
      if (latest && latest.tenant.suspend !== tenant.suspend) topics.refresh();
      latest = loaded;
      hasExisted = true;
      database.show(tenant);
      showState();
      showUsage(usage);
      update(name, tenant.name !== id && tenant.name);
      update(placed, placementFacts(placement));
      update(details, detailFacts(tenant));
    },
    fail(error) {
      if (error.status === 404) {
        gone.abort();
        const title = hasExisted ? `${id} has been deleted` : "No such tenant";
        return main.replaceChildren(...missing(title, href("tenants"), "Find a tenant"));
      }
      if (latest) topics.showUnknown(error);
      latest = undefined;
      database.showUnknown();
      showState();
      showUsage(undefined);
      update(placed, placementFacts(undefined));
    },
  });
}

/** @param {string} label */
function unknownGauge(label) {
  const reading = h("div", { class: "reading" }, h("p", {}, h("strong", {}, "Unknown")));
  return h(
    "div",
    { class: "card padded", role: "group", "aria-label": label },
    h("h2", {}, label),
    reading,
  );
}

/** @param {Measure} measure @param {string} label @param {Reading[]} readings */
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

/** @param {Placement | undefined} placement */
function placementFacts(placement) {
  return [
    fact("Connect worker", placement ? workerCell(placement.connect) : unknown()),
    fact("Changes worker", placement ? workerCell(placement.changes) : unknown()),
    fact("Clients on", placement ? routesCell(placement.routes, Infinity) : unknown()),
  ];
}

/** @param {Tenant} tenant */
function detailFacts(tenant) {
  const database = tenant.extensions.at(0)?.settings;
  return [
    database && [
      fact("Database", addressOf(tenant)),
      fact("Region", `${database.region}`),
      fact("Publication", `${database.publication}`),
    ],
    fact("Channels", tenant.private_only ? badge("info", "Private only") : "Public and private"),
    fact("Created", utc(tenant.inserted_at)),
  ];
}

/** @param {string} term @param {Content} value */
function fact(term, value) {
  return h("div", {}, h("dt", {}, term), h("dd", {}, value));
}
