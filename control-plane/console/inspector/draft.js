// What was typed into the inspector, kept while the user looks at another page. It is only in
// memory, since it may hold a user's token.

import { session } from "../api.js";

/** @import { Control } from "../ui/forms.js" */

/**
 * @typedef {object} Draft
 * @property {Map<string, string | boolean>} values By label
 * @property {URLSearchParams} query Of the page's address and of its form
 * @property {string | null} owner The admin token that it was typed under
 */

/** @type {Draft | undefined} */
let kept;

/**
 * Fills the fields in `root` as they were left, unless the address asks for something else.
 * @param {Element} root
 * @param {URLSearchParams} query
 */
export function restoreDraft(root, query) {
  const draft = kept;
  if (!draft || ![...query].every(([name, value]) => draft.query.has(name, value))) return;
  for (const [label, control] of fieldsOf(root)) {
    const value = draft.values.get(label);
    if (value === undefined || value === valueOf(control)) continue;
    // A user's token is not for whoever signs in next.
    if (control.type === "password" && draft.owner !== session.token) continue;
    if (typeof value === "boolean") Object.assign(control, { checked: value });
    else if (control instanceof HTMLSelectElement)
      control.add(new Option(value, value, false, true));
    else control.value = value;
    control.closest("details")?.setAttribute("open", "");
    control.dispatchEvent(new Event("input"));
  }
}

/** @param {Element} root @param {URLSearchParams} query With each value that leads back to it */
export function keepDraft(root, query) {
  const values = new Map(fieldsOf(root).map(([label, control]) => [label, valueOf(control)]));
  kept = { values, query, owner: session.token };
}

/** @param {Element} root @returns {[string, Control][]} */
function fieldsOf(root) {
  const labels = /** @type {HTMLLabelElement[]} */ ([...root.querySelectorAll(".field > label")]);
  return labels.map((label) => [label.textContent, /** @type {Control} */ (label.control)]);
}

/** @param {Control} control */
function valueOf(control) {
  const isCheckbox = control instanceof HTMLInputElement && control.type === "checkbox";
  return isCheckbox ? control.checked : control.value;
}
