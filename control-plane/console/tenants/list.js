// Finds a tenant.

import { href, remember } from "../address.js";
import { h } from "../ui/dom.js";
import { segments } from "../ui/forms.js";
import { icon } from "../ui/icons.js";
import { empty, pageHead } from "../ui/parts.js";
import { TenantTable, USAGE_COLUMNS } from "./table.js";

/** @import { Visit } from "../address.js" */

const PAGE_SIZE = 25;

/** A search waits this long for the next key. */
const TYPING_MS = 150;

/** @param {Visit} visit */
export function showTenants({ main, query, signal }) {
  const filter = { search: query.get("search") ?? "", active: query.has("active") ? "true" : "" };
  const create = () =>
    h("a", { class: "button primary", href: href("new-tenant") }, icon("plus"), "New tenant");

  function whenEmpty() {
    if (filter.search.trim()) {
      const advice = `No ${filter.active && "active "}tenant has “${filter.search.trim()}” in its id or name.`;
      return empty("search", "Nothing found", advice);
    }
    return filter.active
      ? empty(
          "tenants",
          "No tenant is active",
          "A tenant is active while it has clients or a worker.",
        )
      : empty(
          "tenants",
          "No tenants yet",
          "A tenant is one project, with its own keys and limits.",
          create(),
        );
  }

  const tenants = new TenantTable({
    label: "Tenants",
    columns: USAGE_COLUMNS,
    pageSize: PAGE_SIZE,
    filter,
    page: Number(query.get("page")?.match(/^[1-9]\d{0,8}$/) ?? 1),
    whenEmpty,
    onTurn: (page) => remember({ ...filter, page: page > 1 ? `${page}` : "" }),
    signal,
  });
  /** @param {Partial<typeof filter>} change */
  const narrow = (change) => tenants.setFilter(Object.assign(filter, change));

  let typing = 0;
  const search = h("input", {
    type: "search",
    value: filter.search,
    placeholder: "Search by id or name",
    maxlength: 200,
    spellcheck: "false",
    "aria-label": "Search tenants",
    "aria-keyshortcuts": "/",
    oninput() {
      clearTimeout(typing);
      typing = setTimeout(() => narrow({ search: search.value }), TYPING_MS);
    },
  });
  /** @param {KeyboardEvent} event */
  const focusOnSlash = (event) => {
    if (event.key !== "/" || event.target === search) return;
    event.preventDefault();
    search.select();
    search.focus();
  };
  addEventListener("keydown", focusOnSlash, { signal });

  /** @type {[string, string][]} */
  const choices = [
    ["", "All"],
    ["true", "Active"],
  ];
  main.append(
    pageHead("Tenants", {
      below: "Each is one project, with its own keys, limits and database.",
      actions: create(),
    }),
    h(
      "div",
      { class: "card" },
      h(
        "div",
        { class: "card-head" },
        h(
          "div",
          { class: "search" },
          icon("search"),
          search,
          h("kbd", { "aria-hidden": "true" }, "/"),
        ),
        segments("Show", choices, filter.active, (active) => narrow({ active })),
      ),
      tenants.element,
    ),
  );
}
