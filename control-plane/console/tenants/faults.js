// Why a tenant's form is not saved, in the form's own words.

import { ApiError } from "../api.js";
import { LABELS } from "../settings.js";
import { Invalid } from "../ui/forms.js";
import { withLabels } from "../ui/prose.js";

/** @import { Tenant } from "../api.js" */
/** @import { Control } from "../ui/forms.js" */
/** @import { Entry } from "./entry.js" */

/** Together they say where a password goes, so none is changed behind another's back. */
const LOGIN = /^(db_(host|port|name|user|password)|ssl_.*)$/;

/** A 422's messages under their fields, if all have one. @param {unknown} error @param {Entry[]} entries */
export function byField(error, entries) {
  if (!(error instanceof ApiError) || error.status !== 422) return error;
  const { database_settings: ofDatabase = [], ...errors } = error.errors;
  /** @type {string[]} */
  const messages = [
    ...Object.entries(errors).map(([name, [fault]]) => `${name} ${fault}`),
    ...ofDatabase,
  ];
  const faults = entries.flatMap(({ setting: { name, label }, control }) => {
    const message = messages.find((message) => message.startsWith(`${name} `));
    if (!message) return [];
    return [
      /** @type {[Control, string]} */ ([control, sentence(label, message.slice(name.length + 1))]),
    ];
  });
  if (faults.length > 0 && faults.length === messages.length) return new Invalid(...faults);
  return new Error(`Nothing was saved: ${messages.join("; ") || error.message}`);
}

/** @param {string} label @param {string} fault */
function sentence(label, fault) {
  if (fault.startsWith("either")) return "Give a secret, a key set or its address.";
  if (fault.startsWith("must be given again"))
    return `${label} must be given again when the host, the port, the user or TLS changes.`;
  return `${label} ${withLabels(fault)}.`;
}

/**
 * Throws if `fields` would undo a change that was made elsewhere since the form was opened.
 * @param {Record<string, unknown>} fields
 * @param {Tenant} opened
 * @param {Tenant} latest
 */
export function requireNoConflict(fields, opened, latest) {
  const names = differing(
    Object.keys(fields).filter((name) => LABELS.has(name)),
    opened,
    latest,
  );
  const [before, now] = [opened, latest].map(({ extensions }) => extensions.at(0)?.settings);
  const all = Object.keys({ ...before, ...now });
  const changed = Object.keys(fields.database_settings ?? {});
  if (fields.extensions || (changed.length > 0 && !(before && now))) {
    if (differing(all, before, now).length > 0) names.push("the database");
  } else {
    const login = changed.some((name) => LOGIN.test(name))
      ? all.filter((name) => LOGIN.test(name))
      : [];
    names.push(...differing([...new Set([...changed, ...login])], before, now));
  }
  if (opened.id !== latest.id) names.push("the whole tenant");
  if (names.length === 0) return;
  const labels = names.map((name) => (LABELS.has(name) ? `“${LABELS.get(name)}”` : name));
  throw new Error(
    `Nothing was saved. This was changed elsewhere since you opened the form: ${labels.join(", ")}. ` +
      "Reload the page to see it.",
  );
}

/** @param {string[]} names @param {Record<string, unknown>} one @param {Record<string, unknown>} other */
function differing(names, one = {}, other = {}) {
  return names.filter((name) => JSON.stringify(one[name]) !== JSON.stringify(other[name]));
}
