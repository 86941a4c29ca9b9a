// Who is on the channel, and a form to be among them.

import { h, update } from "../ui/dom.js";
import { whole } from "../ui/format.js";
import { field, readObject } from "../ui/forms.js";
import { toolForm } from "./tool-form.js";

/** @import { Content } from "../ui/dom.js" */
/** @import { Channel } from "./channel.js" */
/** @typedef {Record<string, { metas: { phx_ref: string }[] }>} Presences */

const MAX_SHOWN = 100;
const MAX_STATE_CHARACTERS = 300;
const DRAW_MS = 100;

export class Presence {
  /** By ref, which is unique. @type {Map<string, { key: string, state: string }>} */
  #entries = new Map();
  #list = h("ul", { class: "roster", "aria-label": "Present" });
  #isDue = false;
  count = h("span", { class: "count" });

  /**
   * @param {() => Channel} joined Throws if there is none
   * @param {(error: unknown) => Content} why
   */
  constructor(joined, why) {
    const state = h("textarea", { rows: 3 }, '{ "status": "inspecting" }');
    /** @param {SubmitEvent} event */
    const push = ({ submitter }) =>
      submitter === untrack ? joined().untrack() : joined().track(readObject(state));
    const untrack = h("button", {}, "Untrack");
    this.form = toolForm(
      push,
      why,
      field("State", state, "Everyone on the channel sees it."),
      h("div", { class: "row" }, h("button", { class: "primary" }, "Track"), untrack),
    );
    this.element = h("div", { class: "stack" }, this.#list, this.form.element);
    this.#draw();
  }

  /** Joins go first, as in the stock clients. @param {Presences} joins @param {Presences} leaves */
  apply(joins, leaves = {}) {
    for (const [key, { metas }] of Object.entries(joins)) {
      for (const meta of metas) {
        const state = JSON.stringify({ ...meta, phx_ref: undefined, phx_ref_prev: undefined });
        this.#entries.set(meta.phx_ref, { key, state });
      }
    }
    for (const { metas } of Object.values(leaves)) {
      metas.forEach((meta) => this.#entries.delete(meta.phx_ref));
    }
    if (this.#isDue) return;
    this.#isDue = true;
    setTimeout(() => this.#draw(), DRAW_MS);
  }

  clear() {
    this.#entries.clear();
    this.#draw();
  }

  #draw() {
    this.#isDue = false;
    const { size } = this.#entries;
    const items = [...this.#entries.values()]
      .slice(0, MAX_SHOWN)
      .map(({ key, state }) =>
        h("li", {}, h("strong", {}, key), h("code", {}, state.slice(0, MAX_STATE_CHARACTERS))),
      );
    const rest =
      size === 0
        ? "Nobody is tracked."
        : size > MAX_SHOWN && `And ${whole(size - MAX_SHOWN)} more.`;
    update(this.#list, items, rest && h("li", { class: "muted" }, rest));
    update(this.count, size > 0 && whole(size));
  }
}
