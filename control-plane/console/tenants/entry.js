// The fields of a tenant's form, which know whether they were changed.

import { h } from "../ui/dom.js";
import { Invalid, field, options, readObject } from "../ui/forms.js";
import { badge } from "../ui/parts.js";
import { withLabels } from "../ui/prose.js";

/** @import { Setting } from "../settings.js" */
/** @import { Control } from "../ui/forms.js" */

export class Entry {
  #initial;
  #isStored;

  /** @param {Setting} setting @param {Record<string, unknown> | undefined} stored */
  constructor(setting, stored) {
    const { name, label, kind, hint, blank, isWriteOnly } = setting;
    this.setting = setting;
    this.control = controlFor(kind, stored?.[name], stored && isWriteOnly ? "Unchanged" : blank);
    this.element = field(label, this.control, hint);
    this.#initial = this.#typed;
    this.#isStored = Boolean(stored);
  }

  get #typed() {
    const { control, setting } = this;
    if (control instanceof HTMLInputElement && setting.kind === "flag") return control.checked;
    // Spaces in a secret may be meant, and spaces alone are for the API to refuse.
    const isVerbatim = setting.kind === "secret" || (setting.isWriteOnly && !control.value.trim());
    return isVerbatim ? control.value : control.value.trim();
  }

  get isChanged() {
    return this.#typed !== this.#initial;
  }

  /** Null asks for the default. */
  get value() {
    const typed = this.#typed;
    if (typed === "") return null;
    if (this.setting.kind === "json") return readObject(this.control);
    if (this.setting.isPositive && Number(typed) <= 0)
      throw new Invalid([this.control, `${this.setting.label} must be greater than 0.`]);
    const isGrouped = this.setting.kind === "number" && /^\d{1,3}([, _]\d{3})+$/.test(`${typed}`);
    return isGrouped ? `${typed}`.replace(/\D/g, "") : typed;
  }

  /** @param {string} fault As the API words it */
  sentenceFor(fault) {
    const { label, whenMissing, whenKept } = this.setting;
    const isEmpty = this.control.disabled || this.control.value === "";
    const own = this.#isStored ? (whenKept ?? whenMissing) : whenMissing;
    return isEmpty && own ? own : `${label} ${withLabels(fault)}.`;
  }
}

/** A key, which is never shown. It says whether it is set, and only its box removes it. */
export class KeyEntry extends Entry {
  #removal = h("input", { type: "checkbox" });

  /** @param {Setting} setting @param {boolean | undefined} isSet Undefined for a new tenant */
  constructor(setting, isSet) {
    super(setting, isSet ? {} : undefined);
    if (isSet === undefined) return;
    this.#removal.onchange = () => (this.control.disabled = this.#removal.checked);
    const state = isSet ? badge("info", "Set") : badge("plain", "Not set");
    const removal = isSet && field(`Remove “${setting.label}”`, this.#removal);
    this.element.append(h("div", { class: "row" }, state, removal));
  }

  get isChanged() {
    return this.#removal.checked || super.isChanged;
  }

  get value() {
    if (this.#removal.checked) return null;
    const value = super.value;
    // The API would take a set without keys as a removal.
    const hasNoKeys = this.setting.kind === "json" && !Object(value).keys?.length;
    if (hasNoKeys) throw new Invalid([this.control, `${this.setting.label} has no usable key.`]);
    return value;
  }
}

/** @param {Setting["kind"]} kind @param {unknown} value @param {string} [placeholder] @returns {Control} */
function controlFor(kind, value, placeholder) {
  const text = `${value ?? ""}`;
  if (Array.isArray(kind)) return Object.assign(h("select", {}, options(kind)), { value: text });
  switch (kind) {
    case "flag":
      return h("input", { type: "checkbox", checked: value === true });
    case "lines":
    case "json":
      return h("textarea", { rows: 3, placeholder }, text);
    case "secret":
      return h("input", { type: "password", autocomplete: "new-password", placeholder });
    default:
      return h("input", { value: text, placeholder, inputmode: kind === "number" && "numeric" });
  }
}

/** @param {Entry[]} entries @returns {Record<string, unknown>} */
export function changesOf(entries) {
  const changed = entries.filter(({ isChanged }) => isChanged);
  return Object.fromEntries(changed.map(({ setting, value }) => [setting.name, value]));
}
