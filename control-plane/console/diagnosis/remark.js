// One of doctor's findings or of explain's steps, in the console's words rather than the API's.

import { href } from "../address.js";
import { h } from "../ui/dom.js";
import { icon } from "../ui/icons.js";
import { copyable } from "../ui/parts.js";

/** @import { Content } from "../ui/dom.js" */
/** @import { Tone } from "../ui/parts.js" */

/** Those that the tenant's form has. */
const SETTINGS = new Map([
  ["db_host", "database host"],
  ["db_port", "database port"],
  ["db_name", "database name"],
  ["db_user", "database user"],
  ["db_password", "database password"],
  ["ssl_enforced", "TLS"],
  ["ssl_ca_cert", "certificate authority"],
  ["slot_mode", "choice of slots"],
  ["jwt_secret", "JWT secret"],
  ["jwt_jwks", "key set"],
  ["jwt_jwks_url", "key set's address"],
  ["private_only", "“Private channels only”"],
  ["suspend", "“Suspended”"],
]);

/** These are set through the API alone, so their names are given too. */
const API_SETTINGS = new Map([
  ["snapshot_max_rows", "limit on a snapshot's rows"],
  ["poll_max_record_bytes", "limit on a change's size"],
]);

const VALUES = new Map([
  ["true", "on"],
  ["false", "off"],
]);

/** These repeat a line of the log, which names settings without backticks. */
const FROM_LOG = ["unfinished", "stream_stalled", "worker_failing", "stream", "database"];
const BARE_SETTING = /(?<!`)\b(?:db|ssl|slot)_[a-z_]+\b(?!`)/g;

/**
 * @param {Tone} tone
 * @param {Content} title
 * @param {{ name: string, message: string, fix: string | null }} said `name` is its code or its step
 * @param {string} tenant
 */
export function remark(tone, title, { name, message, fix }, tenant) {
  /** @param {string} text */
  const words = (text) => prose(FROM_LOG.includes(name) ? markSettings(text) : text, tenant);
  // A fix is SQL if it ends with a semicolon, and else a sentence.
  const cure = fix?.endsWith(";")
    ? copyable(fix)
    : fix && h("p", { class: "fix" }, h("strong", {}, "Fix: "), words(fix));
  const body = [h("div", { class: "row" }, title), message && h("p", {}, words(message)), cure];
  return h("li", { class: `remark ${tone}` }, icon(tone), h("div", {}, body));
}

/** @param {string} text */
function markSettings(text) {
  return text.replace(BARE_SETTING, (name) => (SETTINGS.has(name) ? `\`${name}\`` : name));
}

/** What is in backticks is a setting, its value, or code. @param {string} text @param {string} tenant */
function prose(text, tenant) {
  return text.split(/`([^`]+)`/).map((part, index) => {
    if (index % 2 === 0) return part;
    const code = h("code", {}, part);
    if (SETTINGS.has(part))
      return h("a", { href: href(`tenants/${tenant}/edit`) }, SETTINGS.get(part));
    if (API_SETTINGS.has(part)) return [API_SETTINGS.get(part), " (", code, " in the admin API)"];
    return VALUES.get(part) ?? code;
  });
}
