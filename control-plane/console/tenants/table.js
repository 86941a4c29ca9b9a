// A live table of tenants, of which the browser holds one page.

import { href } from "../address.js";
import { api } from "../api.js";
import { h, update } from "../ui/dom.js";
import { amount, counted, whole } from "../ui/format.js";
import { badge, loading, meter, table, toneOf, unknown } from "../ui/parts.js";
import { poll } from "../ui/poll.js";

/** @import { FoundTenant, Gauge, PlacedWorker, TenantPage } from "../api.js" */
/** @import { Content } from "../ui/dom.js" */
/** @typedef {[heading: string, cell: (tenant: FoundTenant) => Content]} Column */

const MAX_ROUTES_SHOWN = 6;

/** @type {Column[]} */
export const USAGE_COLUMNS = [
  ["Status", status],
  ["Database", databaseCell],
  ["Connections", ({ usage }) => (usage.complete ? gaugeCell(usage.connections) : unknown())],
  [
    "Events a second",
    ({ usage }) => (usage.complete ? gaugeCell(usage.events_per_second) : unknown()),
  ],
];

/** @type {Column[]} */
export const PLACEMENT_COLUMNS = [
  ["Connections", ({ usage }) => (usage.complete ? whole(usage.connections.used) : unknown())],
  ["Connect worker", ({ placement }) => workerCell(placement.connect)],
  ["Changes worker", ({ placement }) => workerCell(placement.changes)],
  ["Clients on", ({ placement }) => routesCell(placement.routes)],
];

/**
 * @typedef {object} Plan
 * @property {string} label
 * @property {Column[]} columns
 * @property {number} pageSize
 * @property {Record<string, string>} filter As the API's query. What is empty is left out
 * @property {number} [page] From 1
 * @property {() => Content} whenEmpty
 * @property {(page: number) => void} [onTurn] Told of each change of page or filter
 * @property {AbortSignal} signal
 */

export class TenantTable {
  #plan;
  #filter;
  #page;
  #refresh;
  /** @type {TenantPage | undefined} */
  #last;
  #body = h("div", {}, loading());

  /** @param {Plan} plan */
  constructor(plan) {
    const trouble = h("div", { class: "padded" });
    this.element = h("div", {}, trouble, this.#body);
    this.#plan = plan;
    this.#filter = plan.filter;
    this.#page = plan.page ?? 1;
    const { signal } = plan;
    this.#refresh = poll({
      load: () => this.#load(),
      show: (found) => this.#show((this.#last = found), plan.columns),
      fail: () => this.#showUnknown(),
      trouble,
      signal,
    });
  }

  /** @param {Record<string, string>} filter */
  setFilter(filter) {
    this.#filter = filter;
    this.#turnTo(1);
  }

  /** @param {number} page */
  #turnTo(page) {
    if (this.#plan.signal.aborted) return;
    this.#page = page;
    this.#plan.onTurn?.(page);
    this.#refresh();
  }

  #load() {
    const { pageSize } = this.#plan;
    const filter = Object.fromEntries(Object.entries(this.#filter).filter(([, value]) => value));
    return api.findTenants({
      ...filter,
      limit: `${pageSize}`,
      offset: `${(this.#page - 1) * pageSize}`,
    });
  }

  /** The tenants that were listed stay, as links. */
  #showUnknown() {
    if (!this.#last?.total) return update(this.#body);
    this.#show(
      this.#last,
      this.#plan.columns.map(([heading]) => [heading, unknown]),
    );
  }

  /** @param {TenantPage} found @param {Column[]} columns */
  #show({ total, tenants }, columns) {
    const { label, pageSize, whenEmpty } = this.#plan;
    if (total === 0) return update(this.#body, whenEmpty());
    const last = Math.ceil(total / pageSize);
    if (this.#page > last) return this.#turnTo(last);

    const rows = tenants.map((tenant) => {
      const { external_id: id, name } = tenant;
      const link = h("a", { href: href(`tenants/${id}`) }, id);
      const head = h("th", { scope: "row" }, link, name !== id && h("small", {}, name));
      return h(
        "tr",
        { "data-key": id },
        head,
        columns.map(([, cell]) => h("td", {}, cell(tenant))),
      );
    });
    const headings = ["Tenant", ...columns.map(([heading]) => heading)];
    const skipped = (this.#page - 1) * pageSize;
    const range =
      last === 1
        ? counted(total, "tenant")
        : `${whole(skipped + 1)}–${whole(skipped + tenants.length)} of ${whole(total)}`;
    update(
      this.#body,
      table(label, headings, h("tbody", {}, rows)),
      h(
        "div",
        { class: "pager" },
        h("span", { class: "muted" }, range),
        last > 1 && this.#buttons(last),
      ),
    );
  }

  /** @param {number} last */
  #buttons(last) {
    const targets = { First: 1, Previous: this.#page - 1, Next: this.#page + 1, Last: last };
    const buttons = Object.entries(targets).map(([label, page]) => {
      const leadsNowhere = page < 1 || page > last || page === this.#page;
      // Not `disabled`, which would take the focus away on the last page.
      const onclick = () => void (leadsNowhere || this.#turnTo(page));
      return h("button", { class: "small", "aria-disabled": `${leadsNowhere}`, onclick }, label);
    });
    return h("div", { class: "row" }, buttons);
  }
}

/** @param {Pick<FoundTenant, "suspend" | "usage" | "placement">} tenant */
export function status({ suspend, usage, placement }) {
  const { complete, ...gauges } = usage;
  const tones = Object.values(gauges).map(toneOf);
  if (suspend) return badge("bad", "Suspended");
  if (!complete) return badge("warn", "State unknown");
  if (tones.includes("bad")) return badge("bad", "At a limit");
  if (tones.includes("warn")) return badge("warn", "Near a limit");
  const isActive = placement.routes.length > 0 || placement.connect || placement.changes;
  // Not green: that it is in use says nothing of its database.
  return isActive ? badge("info", "Active") : badge("plain", "Idle");
}

/** @param {PlacedWorker | null} worker */
export function workerCell(worker) {
  if (!worker) return absent("Not running");
  const node = h("span", { class: "chip", title: `Epoch ${worker.epoch}` }, worker.node);
  return h("div", { class: "row" }, node, !worker.ready && badge("warn", "Starting"));
}

/** @param {string[]} nodes */
export function routesCell(nodes, most = MAX_ROUTES_SHOWN) {
  if (nodes.length === 0) return absent("No node");
  const chips = nodes.slice(0, most).map((node) => h("span", { class: "chip" }, node));
  return h(
    "div",
    { class: "row tight" },
    chips,
    nodes.length > most && absent(`and ${nodes.length - most} more`),
  );
}

/** @param {FoundTenant} tenant */
function databaseCell({ database, region }) {
  if (!database) return absent("None");
  return [h("div", { class: "clipped", title: database }, database), h("small", {}, region)];
}

/** @param {Gauge} gauge */
function gaugeCell(gauge) {
  const figures = h("span", {}, amount(gauge.used), absent(` / ${amount(gauge.limit)}`));
  return h("div", { class: "gauge" }, figures, meter(gauge));
}

/** @param {string} text */
function absent(text) {
  return h("span", { class: "muted" }, text);
}
