// Creates or edits a tenant. The API judges the values, and only what was changed is sent.

import { href } from "../address.js";
import { api } from "../api.js";
import { ACCESS, DATABASE, IDENTITY, KEYS, LIMITS } from "../settings.js";
import { h } from "../ui/dom.js";
import { Invalid, field, form } from "../ui/forms.js";
import { pageHead, toast } from "../ui/parts.js";
import { changesWriteOnly, requireNoConflict } from "./conflicts.js";
import { Entry, KeyEntry, changesOf } from "./entry.js";
import { byField } from "./faults.js";
import { askToDelete, askToRemoveDatabase, tellLeftSlots, withSlotsInDoubt } from "./removal.js";

/** @import { Visit } from "../address.js" */
/** @import { TaggedTenant } from "../api.js" */
/** @import { Content } from "../ui/dom.js" */

/** The settings that say which database a tenant has. */
const PLACE = ["db_host", "db_port", "db_name"];

const ID_TAKEN = "A tenant has this id already.";

/**
 * @param {Visit} visit
 * @param {TaggedTenant & { keysSet: Record<string, boolean> }} [found] Absent for a new one
 */
export function showTenantForm({ main, signal }, found) {
  const { tenant, keysSet } = found ?? {};
  const stored = tenant?.extensions.at(0)?.settings;
  const [identity, access, limits] = [IDENTITY, ACCESS, LIMITS].map((settings) =>
    settings.map((setting) => new Entry(setting, tenant)),
  );
  const keys = KEYS.map((setting) => new KeyEntry(setting, keysSet?.[setting.name]));
  const [own, id] = [[identity, keys, access, limits].flat(), identity[0].control];
  const database = DATABASE.map((setting) => new Entry(setting, stored));
  const hasDatabase = h("input", { type: "checkbox", checked: Boolean(stored) });
  const databaseFields = grid(database);
  hasDatabase.onchange = () => (databaseFields.hidden = !hasDatabase.checked);
  databaseFields.hidden = !stored;
  id.toggleAttribute("readonly", Boolean(tenant));

  function changedFields() {
    const fields = changesOf(own);
    if (!hasDatabase.checked) return stored ? { ...fields, extensions: [] } : fields;
    // The API takes no settings at all for no change, and would not say what a new database lacks.
    const lacking = stored ? {} : { db_host: null };
    return { ...fields, database_settings: { ...lacking, ...changesOf(database) } };
  }

  /** @param {Record<string, unknown>} fields @param {string} [tag] */
  function write(fields, tag) {
    return api.saveTenant(id.value.trim(), fields, tag).catch((error) => {
      if (error.status !== 412) throw byField(error, [...own, ...database]);
      if (!tag) throw new Invalid([id, ID_TAKEN]);
      throw new Error(
        changesWriteOnly(fields)
          ? "Nothing was saved. The tenant was changed elsewhere since you opened the form, and its " +
              "keys or password may be newer than yours. Reload the page."
          : "Nothing was saved, since the tenant has just been changed. Save again.",
      );
    });
  }

  /** A leader of an older release ignores the write's condition. */
  async function requireFreeId() {
    const wanted = id.value.trim();
    // Any other id is no tenant's, and may not be one piece of a path.
    if (!/^[\w-]+$/.test(wanted)) return;
    const known = await api.tenant(wanted).catch((error) => {
      if (error.status !== 404) throw error;
    });
    if (known) throw new Invalid([id, ID_TAKEN]);
  }

  async function create() {
    const fields = changedFields();
    await requireFreeId();
    const { external_id } = (await write(fields)).tenant;
    toast(`${external_id} is created`);
    if (!signal.aborted) location.hash = href(`tenants/${external_id}`);
  }

  /** @param {TaggedTenant} opened */
  async function save({ tenant: opened, tag }) {
    const fields = changedFields();
    if ("extensions" in fields && !(await askToRemoveDatabase(opened))) return;
    const latest = await api.taggedTenant(opened.external_id).catch((error) => {
      throw error.status === 404 ? new Invalid([id, "This tenant has been deleted."]) : error;
    });
    requireNoConflict(fields, opened, latest.tenant);
    const { dropSlots } = await write(fields, changesWriteOnly(fields) ? tag : latest.tag).catch(
      (error) => {
        const mayMove =
          "extensions" in fields || PLACE.some((name) => name in Object(fields.database_settings));
        throw mayMove ? withSlotsInDoubt(error, latest.tenant) : error;
      },
    );
    const done = `${opened.external_id} is saved`;
    if (dropSlots) await tellLeftSlots(done, latest.tenant, dropSlots);
    else toast(done);
    if (!signal.aborted) location.hash = back;
  }

  /** A save that is under way cannot be called back. @param {Event} event */
  function stayIfBusy(event) {
    if (editor.ariaBusy) event.preventDefault();
  }

  const back = href(tenant ? `tenants/${tenant.external_id}` : "tenants");
  const editor = form(
    () => (found ? save(found) : create()),
    part("Identity", "The id cannot be changed later.", grid(identity)),
    part(
      "Keys",
      "They verify clients' tokens, and a secret, a key set or its address is needed. Removing one ends the tokens that it signed.",
      grid(keys, "single"),
    ),
    part("Access", "Who may connect, and what a join gets.", grid(access, "single")),
    part(
      "Limits",
      "Summed over all nodes. Each copy of a broadcast counts as an event.",
      grid(limits),
    ),
    part("Database", "For private channels, broadcasts from SQL and Postgres Changes.", [
      field("This tenant has a database", hasDatabase),
      databaseFields,
    ]),
    h(
      "div",
      { class: "form-actions" },
      tenant &&
        h(
          "button",
          { type: "button", class: "risky", onclick: () => askToDelete(tenant) },
          "Delete tenant",
        ),
      h("a", { class: "button", href: back, onclick: stayIfBusy }, "Cancel"),
      h("button", { class: "primary" }, tenant ? "Save" : "Create tenant"),
    ),
  );
  const above = h("a", { href: back }, tenant?.external_id ?? "Tenants");
  main.classList.add("slim");
  main.append(pageHead(tenant ? `Edit ${tenant.external_id}` : "New tenant", { above }), editor);
  if (!tenant) id.focus();
}

/** @param {Entry[]} entries */
function grid(entries, kind = "") {
  return h(
    "div",
    { class: `fields ${kind}` },
    entries.map(({ element }) => element),
  );
}

/** @param {string} title @param {string} about @param {Content} fields */
function part(title, about, fields) {
  const head = h("div", {}, h("h2", {}, title), h("p", { class: "muted" }, about));
  return h(
    "section",
    { class: "card form-part", "aria-label": title },
    head,
    h("div", { class: "stack" }, fields),
  );
}
