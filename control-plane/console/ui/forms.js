// Fields, forms and questions.

import { h, page, update } from "./dom.js";
import { parseExactly } from "./format.js";
import { failure, messageOf } from "./parts.js";

/** @import { Content } from "./dom.js" */
/** @typedef {HTMLInputElement | HTMLTextAreaElement | HTMLSelectElement} Control */

let lastId = 0;

export function newId() {
  return `id-${++lastId}`;
}

/** Thrown by a form's action, to show each message under its control. */
export class Invalid extends Error {
  /** @param {[Control, string][]} faults */
  constructor(...faults) {
    super(faults.map(([, message]) => message).join(" "));
    this.faults = faults;
  }

  show() {
    for (const [control, message] of this.faults) {
      control.ariaInvalid = "true";
      control.closest(".field")?.querySelector(".fault")?.replaceChildren(message);
      control.closest("details")?.setAttribute("open", "");
    }
    this.faults[0][0].focus();
  }
}

/** @param {string} label @param {Control} control @param {Content} [hint] */
export function field(label, control, hint) {
  const isCheckbox = control.type === "checkbox";
  const fault = h("p", { class: "fault" });
  const notes = h("div", { id: newId(), class: "notes" }, fault, hint && h("p", {}, hint));
  Object.assign(control, { id: newId(), spellcheck: false, autocapitalize: "off" });
  control.autocomplete ||= "off";
  control.setAttribute("aria-describedby", notes.id);
  control.addEventListener("input", () => {
    control.ariaInvalid = null;
    fault.replaceChildren();
  });
  const named = [h("label", { for: control.id }, label), control];
  return h(
    "div",
    { class: isCheckbox ? "field check" : "field" },
    isCheckbox ? named.reverse() : named,
    notes,
  );
}

/** @param {[value: string, label: string][]} choices */
export function options(choices) {
  return choices.map(([value, label]) => h("option", { value, "data-key": value }, label));
}

/**
 * Runs `action` on submit, one at a time, and shows what it throws.
 * @param {(event: SubmitEvent) => unknown} action
 * @param {Content[]} content
 */
export function form(action, ...content) {
  const trouble = h("div");
  const element = h("form", { class: "stack" }, content, trouble);
  element.onsubmit = async (event) => {
    event.preventDefault();
    if (element.ariaBusy) return;
    element.ariaBusy = "true";
    update(trouble);
    element.querySelectorAll(".fault").forEach((fault) => fault.replaceChildren());
    element.querySelectorAll("[aria-invalid]").forEach((control) => (control.ariaInvalid = null));
    try {
      await action(event);
    } catch (error) {
      if (error instanceof Invalid) return error.show();
      update(trouble, failure(error));
      trouble.scrollIntoView({ block: "nearest" });
    } finally {
      element.ariaBusy = null;
    }
  };
  // Enter alone makes a new line in a text area.
  element.onkeydown = ({ key, ctrlKey, metaKey, target }) => {
    const isInText = target instanceof HTMLTextAreaElement;
    if (key === "Enter" && (ctrlKey || metaKey) && isInText) element.requestSubmit();
  };
  return element;
}

/** The trimmed value, which must not be empty. @param {Control} control @param {string} plea */
export function required(control, plea) {
  if (!control.value.trim()) throw new Invalid([control, plea]);
  return control.value.trim();
}

/** An empty control gives `{}`. @param {Control} control */
export function readJson(control) {
  try {
    return parseExactly(control.value.trim() || "{}");
  } catch (error) {
    throw new Invalid([control, `This is not JSON: ${messageOf(error)}`]);
  }
}

/** @param {Control} control @returns {Record<string, unknown>} */
export function readObject(control) {
  const value = readJson(control);
  if (JSON.stringify(value).startsWith("{")) return value;
  throw new Invalid([control, "This must be a JSON object."]);
}

/**
 * Buttons of which one is chosen.
 * @template {string} Value
 * @param {string} label
 * @param {[Value, Content][]} choices
 * @param {NoInfer<Value>} chosen
 * @param {(value: Value) => void} onChoice
 */
export function segments(label, choices, chosen, onChoice) {
  const name = newId();
  const buttons = choices.map(([value, text]) => {
    const onchange = () => onChoice(value);
    return h(
      "label",
      {},
      h("input", { type: "radio", name, value, checked: value === chosen, onchange }),
      text,
    );
  });
  return h("div", { class: "segments", role: "radiogroup", "aria-label": label }, buttons);
}

/** Keeps Escape from closing it, until the returned function is called. @param {HTMLDialogElement} dialog */
export function holdOpen(dialog) {
  dialog.setAttribute("closedby", "none");
  // For browsers that lack that attribute.
  dialog.oncancel = (event) => event.preventDefault();
  return () => {
    dialog.removeAttribute("closedby");
    dialog.oncancel = null;
  };
}

/** Resolves when it closes. @param {HTMLDialogElement} dialog @returns {Promise<void>} */
export function showDialog(dialog) {
  page.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.remove())));
}

/**
 * Asks before something that cannot be undone, and stays open if that fails. Resolves with whether
 * it was confirmed and done.
 * @param {{ question: string, consequence: Content, verb: string, action?: () => Promise<void> }} asked
 */
export async function confirm({ question, consequence, verb, action }) {
  const dialog = h("dialog", { "aria-label": question });
  const cancel = h(
    "button",
    { type: "button", autofocus: true, onclick: () => dialog.close() },
    "Cancel",
  );
  let isDone = false;
  async function act() {
    // A request that is under way cannot be called back.
    const release = holdOpen(dialog);
    cancel.disabled = true;
    try {
      await action?.();
      isDone = true;
      dialog.close();
    } finally {
      release();
      cancel.disabled = false;
    }
  }
  dialog.append(
    form(
      act,
      h("h2", {}, question),
      h("p", { class: "muted" }, consequence),
      h("div", { class: "row end" }, cancel, h("button", { class: "danger" }, verb)),
    ),
  );
  await showDialog(dialog);
  return isDone;
}
