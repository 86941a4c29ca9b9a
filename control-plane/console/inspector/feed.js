// What has arrived on the channel, newest first.

import { h, update } from "../ui/dom.js";
import { bytes, clock, counted } from "../ui/format.js";
import { segments } from "../ui/forms.js";
import { badge, copyable, empty } from "../ui/parts.js";

/**
 * @typedef {keyof typeof KINDS} Kind
 * @typedef {{ kind: Kind, title: string, preview: string, body?: unknown, isBad?: boolean }} Note
 * @typedef {Omit<Note, "body"> & { at: number, json?: string, row?: Element }} Entry
 */

const KINDS = { broadcast: "Broadcast", presence: "Presence", change: "Change", system: "System" };

/** Of each kind, so that a flood of broadcasts does not push out the error that follows it. */
const MAX_ENTRIES = 200;
const MAX_LINE_CHARACTERS = 200;
const MAX_NOTICE_CHARACTERS = 2_000;
const MAX_BODY_CHARACTERS = 50_000;
const MAX_HEX_BYTES = 1_024;
const DRAW_MS = 100;

export class Feed {
  /** Oldest first. @type {Entry[]} */
  #entries = [];
  /** @type {Kind | "all"} */
  #shown = "all";
  #count = 0;
  #isPaused = false;
  #isDue = false;
  #list = h("ol", { class: "feed", tabindex: 0, "aria-label": "Messages" });
  #blank = h("div");
  #tally = h("span", { class: "muted" });

  constructor() {
    const pause = h("button", { class: "small" }, "Pause");
    pause.onclick = () => {
      this.#isPaused = !this.#isPaused;
      update(pause, this.#isPaused ? "Resume" : "Pause");
      this.#tick();
    };
    const clear = h("button", { class: "small", onclick: () => this.clear() }, "Clear");
    const kinds = /** @type {[Kind | "all", string][]} */ ([
      ["all", "All"],
      ...Object.entries(KINDS),
    ]);
    const filter = segments("Kind", kinds, "all", (kind) => {
      this.#shown = kind;
      this.#draw();
    });
    this.element = h(
      "div",
      { class: "feed-frame" },
      h("div", { class: "card-head" }, filter, h("div", { class: "row" }, pause, clear)),
      this.#blank,
      this.#list,
      h("div", { class: "pager" }, this.#tally),
    );
    this.clear();
  }

  clear() {
    [this.#entries, this.#count] = [[], 0];
    this.#draw();
    this.#tick();
  }

  /** @param {Note} note */
  add({ body, title, preview, ...note }) {
    const json = body === undefined ? undefined : cut(toJson(body, 2), MAX_BODY_CHARACTERS);
    const line = {
      title: cut(title, MAX_LINE_CHARACTERS),
      preview: cut(preview, note.kind === "system" ? MAX_NOTICE_CHARACTERS : MAX_LINE_CHARACTERS),
    };
    this.#entries.push({ ...note, ...line, json, at: Date.now() });
    this.#count++;
    if (this.#entries.length > 10 * MAX_ENTRIES) this.#trim();
    if (this.#isDue) return;
    this.#isDue = true;
    setTimeout(() => this.#tick(), DRAW_MS);
  }

  #trim() {
    const ofKinds = [...Map.groupBy(this.#entries, ({ kind }) => kind).values()];
    const kept = new Set(ofKinds.flatMap((entries) => entries.slice(-MAX_ENTRIES)));
    this.#entries = this.#entries.filter((entry) => kept.has(entry));
  }

  #tick() {
    this.#isDue = false;
    this.#trim();
    const dropped =
      this.#count > this.#entries.length &&
      `, of which the last ${MAX_ENTRIES} of each kind are kept`;
    update(this.#tally, counted(this.#count, "message"), dropped, this.#isPaused && ". Paused");
    if (!this.#isPaused) this.#draw();
  }

  /** Rows that stay are not moved, so an open one keeps its selection and its focus. */
  #draw() {
    const entries = this.#entries.filter(({ kind }) => [kind, "all"].includes(this.#shown));
    const rows = entries.map((entry) => (entry.row ??= rowOf(entry))).reverse();
    const wanted = new Set(rows);
    [...this.#list.children].filter((row) => !wanted.has(row)).forEach((row) => row.remove());
    let next = this.#list.firstElementChild;
    for (const row of rows) {
      if (row === next) next = row.nextElementSibling;
      else this.#list.insertBefore(row, next);
    }
    this.#list.hidden = rows.length === 0;
    const advice =
      "Messages show here as they arrive. If one that you expect does not, ask Explain.";
    update(this.#blank, rows.length === 0 && empty("inspector", "Nothing yet", advice));
  }
}

/** @param {string} event @param {any} message @returns {Note} */
export function noteOf(event, message) {
  switch (event) {
    case "broadcast":
      return {
        kind: "broadcast",
        title: asText(message.event),
        preview: toJson(message.payload),
        body: message,
      };
    case "postgres_changes": {
      const { type, schema, table, record, old_record, errors } = message.data;
      const preview = toJson(errors ?? record ?? old_record);
      return {
        kind: "change",
        title: `${type} ${schema}.${table}`,
        preview,
        body: message.data,
        isBad: Boolean(errors),
      };
    }
    case "presence_state":
      return {
        kind: "presence",
        title: "state",
        preview: Object.keys(message).join(", ") || "Nobody",
        body: message,
      };
    case "presence_diff": {
      const [joins, leaves] = [message.joins, message.leaves].map(Object.keys);
      const came = joins.map(
        (key) => `${key} ${Object.hasOwn(message.leaves, key) ? "changed" : "joined"}`,
      );
      const went = leaves
        .filter((key) => !Object.hasOwn(message.joins, key))
        .map((key) => `${key} left`);
      return {
        kind: "presence",
        title: "diff",
        preview: [...came, ...went].join(", "),
        body: message,
      };
    }
    default: {
      const { status = event, message: text = "" } = message;
      return {
        kind: "system",
        title: asText(status),
        preview: asText(text),
        body: message,
        isBad: status === "error",
      };
    }
  }
}

/** @param {Entry} entry */
function rowOf({ kind, title, preview, json, at, isBad }) {
  const line = h(
    "summary",
    {},
    h("time", {}, clock(at)),
    h("span", { class: `kind ${kind}` }, badge(isBad ? "bad" : "plain", KINDS[kind])),
    h("span", { class: "line" }, h("strong", {}, title), " ", h("code", {}, preview)),
  );
  const details = h("details", {}, line);
  details.addEventListener("toggle", () => details.append(copyable(json ?? preview)), {
    once: true,
  });
  return h("li", {}, details);
}

/** @param {unknown} value */
function asText(value) {
  return typeof value === "string" ? value : toJson(value);
}

/** @param {unknown} value @param {number} [indent] */
function toJson(value, indent) {
  return (
    JSON.stringify(value, (_, part) => (part instanceof Uint8Array ? hex(part) : part), indent) ??
    ""
  );
}

/** @param {Uint8Array} raw */
function hex(raw) {
  const pairs = [...raw.subarray(0, MAX_HEX_BYTES)].map((byte) =>
    byte.toString(16).padStart(2, "0"),
  );
  return `${bytes(raw.length)} of raw bytes: ${pairs.join(" ")}${raw.length > MAX_HEX_BYTES ? "…" : ""}`;
}

/** A copy, since a mere slice would keep the whole of a large message alive. @param {string} text @param {number} most */
function cut(text, most) {
  return text.length > most ? structuredClone(`${text.slice(0, most)}…`) : text;
}
