// Deleting a tenant or taking its database away, and the slots that may be left behind.

import { href } from "../address.js";
import { api } from "../api.js";
import { h } from "../ui/dom.js";
import { confirm, showDialog } from "../ui/forms.js";
import { copyable, toast } from "../ui/parts.js";
import { addressOf } from "./database.js";

/** @import { Tenant } from "../api.js" */

const SLOTS = "Its replication slots are dropped if the database can be reached. Its tables stay.";

/** @param {Tenant} tenant */
export async function askToDelete(tenant) {
  const { external_id: id } = tenant;
  /** @type {string | null} */
  let dropSlots = null;
  const isDeleted = await confirm({
    question: `Delete ${id}?`,
    consequence: [
      "Its sockets close, and its keys and settings are lost. ",
      addressOf(tenant) && SLOTS,
    ],
    verb: "Delete",
    async action() {
      // Its database may have been changed since the form was opened.
      tenant = await api
        .tenant(id)
        .catch((error) => (error.status === 404 ? tenant : Promise.reject(error)));
      dropSlots = await api.deleteTenant(id);
    },
  });
  if (!isDeleted) return;
  if (dropSlots) await tellLeftSlots(`${id} is deleted`, tenant, dropSlots);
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

/** @param {string} done @param {Tenant} before @param {string} sql */
export function tellLeftSlots(done, before, sql) {
  const title = `${done}, but its slots remain`;
  const dialog = h("dialog", { "aria-label": title });
  dialog.append(
    h(
      "div",
      { class: "stack" },
      h("h2", {}, title),
      h(
        "p",
        { class: "muted" },
        `Any replication slots that it had in ${addressOf(before)} were not dropped, and hold WAL. `,
        "If it has left that server, run this there:",
      ),
      copyable(sql),
      h("div", { class: "row end" }, h("button", { onclick: () => dialog.close() }, "Close")),
    ),
  );
  return showDialog(dialog);
}
