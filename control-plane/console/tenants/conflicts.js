// Whether saving a tenant's form would undo a change that was made elsewhere.

import { DATABASE, KEYS, LABELS } from "../settings.js";

/** @import { Tenant } from "../api.js" */

/** Together they say where a password goes, so none is changed behind another's back. */
const LOGIN = /^(db_(host|port|name|user|password)|ssl_.*)$/;

/** These cannot be compared, so any write since the form opened may have set them. @param {Record<string, unknown>} fields */
export function changesWriteOnly(fields) {
  const changed = { ...fields, ...Object(fields.database_settings) };
  return [...KEYS, ...DATABASE].some(({ name, isWriteOnly }) => isWriteOnly && name in changed);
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
