// The server's sentences, which are written for a terminal, as a page shows them.

import { LABELS } from "../settings.js";
import { h } from "./dom.js";

/** A field of one word, such as `name`, may as well be an ordinary word or a column. */
const FIELD = /\b[a-z]+(?:_[a-z]+)+\b/g;

/** With the form's labels in place of the API's field names. @param {string} text */
export function withLabels(text) {
  return text.replace(FIELD, (name) => (LABELS.has(name) ? `“${LABELS.get(name)}”` : name));
}

/** What stands between backticks becomes code, or a label if it names a field. @param {string} text */
export function prose(text) {
  return text.split(/`([^`]+)`/).map((piece, index) => {
    if (index % 2 === 0) return piece;
    return LABELS.has(piece) && piece.includes("_") ? withLabels(piece) : h("code", {}, piece);
  });
}

/** The same for an error, which names fields without backticks too. @param {string} text */
export function errorProse(text) {
  return prose(text).map((piece) => (typeof piece === "string" ? withLabels(piece) : piece));
}
