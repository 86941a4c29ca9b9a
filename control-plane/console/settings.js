// A tenant's settings, under the names that the API and the console have for them.

/**
 * @typedef {object} Setting
 * @property {string} name As the API has it
 * @property {string} label
 * @property {"number" | "secret" | "flag" | "lines" | "json" | [string, string][]} [kind] Or choices
 * @property {string} [hint]
 * @property {boolean} [isWriteOnly] The API never shows it
 * @property {string} [blank] What an empty field means
 * @property {boolean} [isPositive] The API would take 0 or less as unset
 * @property {string} [whenMissing] What it means that the API refuses it empty
 * @property {string} [whenKept] The same, while a value is stored
 */

/** @type {Setting[]} */
export const IDENTITY = [
  { name: "external_id", label: "Id", hint: "The first label of its clients' host name." },
  { name: "name", label: "Name", blank: "The same as the id" },
];

/** @type {Setting[]} */
export const KEYS = [
  {
    name: "jwt_secret",
    label: "JWT secret",
    kind: "secret",
    isWriteOnly: true,
    whenMissing: "Give a secret, a key set or its address.",
  },
  {
    name: "jwt_secret_next",
    label: "Next JWT secret",
    kind: "secret",
    hint: "Also accepted, while you replace the first.",
    isWriteOnly: true,
  },
  {
    name: "jwt_jwks_url",
    label: "Address of a key set",
    hint: "Nodes fetch it, so keys can rotate with no change here.",
    isWriteOnly: true,
  },
  {
    name: "jwt_jwks",
    label: "Key set",
    kind: "json",
    hint: 'As {"keys": […]}.',
    isWriteOnly: true,
  },
];

/** @type {Setting[]} */
export const ACCESS = [
  {
    name: "private_only",
    label: "Private channels only",
    kind: "flag",
    hint: "A change closes its sockets.",
  },
  { name: "presence_enabled", label: "Presence on every join", kind: "flag" },
  {
    name: "suspend",
    label: "Suspended",
    kind: "flag",
    hint: "Closes its sockets, and refuses new ones.",
  },
];

const CLIENT_LIMITS = [
  "max_client_events_per_second",
  "max_client_presence_events_per_window",
  "client_presence_window_ms",
];

/** @type {Setting[]} */
export const LIMITS = [
  ["max_concurrent_users", "Connections"],
  ["max_channels_per_client", "Channels on a connection"],
  ["max_events_per_second", "Events a second"],
  ["max_joins_per_second", "Joins a second"],
  ["max_presence_events_per_second", "Presence events a second"],
  ["max_payload_size_in_kb", "Payload size, in kB"],
  ["max_client_events_per_second", "A socket's events a second"],
  ["max_client_presence_events_per_window", "A channel's presence calls in a window"],
  ["client_presence_window_ms", "That window, in ms"],
  ["max_resume_seconds", "Time to resume in, in seconds"],
  ["max_resume_size_in_kb", "Kept for resuming on a node, in kB"],
  ["max_replay_messages", "Messages in a replay"],
].map(([name, label]) => ({
  name,
  label,
  kind: "number",
  blank: "Default",
  isPositive: CLIENT_LIMITS.includes(name),
}));

/** @type {Setting[]} */
export const DATABASE = [
  { name: "db_host", label: "Host" },
  { name: "db_port", label: "Port", kind: "number" },
  { name: "db_name", label: "Database name" },
  { name: "region", label: "Region", hint: "Where its workers should run." },
  { name: "db_user", label: "User" },
  {
    name: "db_password",
    label: "Password",
    kind: "secret",
    isWriteOnly: true,
    hint: "Needed again when the host, the port, the user or TLS changes.",
    whenKept: "Password must be given again when the host, the port, the user or TLS changes.",
  },
  { name: "publication", label: "Publication", blank: "supabase_realtime" },
  { name: "db_pool", label: "Pool size", kind: "number", blank: "Default" },
  {
    name: "ssl_enforced",
    label: "TLS",
    kind: [
      ["", "Default (on)"],
      ["true", "On"],
      ["false", "Off"],
    ],
  },
  {
    name: "slot_mode",
    label: "Slots",
    kind: [
      ["", "Default (auto)"],
      ["auto", "Auto"],
      ["durable", "Durable"],
      ["temporary", "Temporary"],
    ],
  },
  {
    name: "ssl_verify",
    label: "Certificate check",
    kind: [
      ["", "Default (on with an authority)"],
      ["true", "On"],
      ["false", "Off"],
    ],
  },
  {
    name: "ssl_ca_cert",
    label: "Certificate authority",
    kind: "lines",
    hint: "In PEM. It counts only while TLS and the certificate check are on.",
  },
];

/** By the API's name. */
export const LABELS = new Map(
  [IDENTITY, KEYS, ACCESS, LIMITS, DATABASE].flat().map(({ name, label }) => [name, label]),
);
