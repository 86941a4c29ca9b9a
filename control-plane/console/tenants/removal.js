// Deleting a tenant or taking its database away, and the slots that may be left behind.

import { href } from "../address.js";
import { ApiError, api } from "../api.js";
import { h } from "../ui/dom.js";
import { confirm, showDialog } from "../ui/forms.js";
import { copyable, toast } from "../ui/parts.js";
import { addressOf } from "./database.js";

/** @import { Tenant, Written } from "../api.js" */

const SLOTS = "Its replication slots are dropped if the database can be reached. Its tables stay.";

/** @param {Tenant} tenant */
export async function askToDelete(tenant) {
  const { external_id: id } = tenant;
  /** @type {Written} */
  let written = { dropSlots: null, isRepeat: false };
  const isDeleted = await confirm({
    question: `Delete ${id}?`,
    consequence: [
      "Its sockets close, and its keys and settings are lost. ",
      addressOf(tenant) && SLOTS,
    ],
    verb: "Delete",
    async action() {
      // Its database may have been changed since the form was opened.
      const latest = await api.tenant(id).catch((error) => {
        if (error.status !== 404) throw error;
      });
      tenant = latest ?? tenant;
      written = await api.deleteTenant(id).catch((error) => {
        throw withSlotsInDoubt(error, tenant);
      });
      // An earlier try may have deleted it.
      written.isRepeat ||= !latest;
    },
  });
  if (!isDeleted) return;
  const isInDoubt = written.isRepeat && addressOf(tenant);
  if (written.dropSlots || isInDoubt)
    await tellLeftSlots(`${id} is deleted`, tenant, written.dropSlots);
  else toast(`${id} is deleted`);
  location.hash = href("tenants");
}

/** @param {Tenant} tenant */
export function askToRemoveDatabase(tenant) {
  return confirm({
    question: `Remove the database from ${tenant.external_id}?`,
    consequence: [
      `The settings and the password for ${addressOf(tenant)} are lost. `,
      `Private channels, broadcasts from SQL and Postgres Changes stop. ${SLOTS}`,
    ],
    verb: "Remove and save",
  });
}

/** @param {Tenant} before */
function doubtAbout(before) {
  return (
    `Any replication slots that it had in ${addressOf(before)} may remain, and hold WAL. ` +
    "Look for them in pg_replication_slots there."
  );
}

/** For a write that would drop slots, and may have applied despite `error`. @param {unknown} error @param {Tenant} before */
export function withSlotsInDoubt(error, before) {
  const mayHaveApplied = error instanceof ApiError && (error.status === 0 || error.status >= 500);
  if (!mayHaveApplied || !addressOf(before)) return error;
  return new Error(`${error.message.replace(/\.$/, "")}. ${doubtAbout(before)}`);
}

/** @param {string} done @param {Tenant} before @param {string | null} sql Null if it is not known whether any remain */
export function tellLeftSlots(done, before, sql) {
  const title = `${done}, but its slots ${sql ? "remain" : "may remain"}`;
  const remaining =
    `Any replication slots that it had in ${addressOf(before)} were not dropped, and hold WAL. ` +
    "If it has left that server, run this there:";
  const dialog = h("dialog", { "aria-label": title });
  dialog.append(
    h(
      "div",
      { class: "stack" },
      h("h2", {}, title),
      h("p", { class: "muted" }, sql ? remaining : doubtAbout(before)),
      sql && copyable(sql),
      h("div", { class: "row end" }, h("button", { onclick: () => dialog.close() }, "Close")),
    ),
  );
  return showDialog(dialog);
}
