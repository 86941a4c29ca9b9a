// The server's sentences, which are written for a terminal, as a page shows them.

import { LABELS } from "../settings.js";
import { h } from "./dom.js";

/** A field of one word, such as `name`, may as well be an ordinary word or a column. */
const FIELD = /\b[a-z]+(?:_[a-z]+)+\b/;

/** Quotes hold names that a user chose, which stay as they are. */
const QUOTED = /"[^"]*"|“[^”]*”|\B'[^']*'\B/;

const QUOTED_OR_FIELD = new RegExp(`${QUOTED.source}|${FIELD.source}`, "g");
const QUOTED_OR_CODE = new RegExp(`(${QUOTED.source}|\`[^\`]+\`)`);

/** With the form's labels in place of the API's field names. @param {string} text */
export function withLabels(text) {
  return text.replace(QUOTED_OR_FIELD, (name) =>
    LABELS.has(name) ? `“${LABELS.get(name)}”` : name,
  );
}

/** What stands between backticks becomes code, or a label if it names a field. @param {string} text */
export function prose(text) {
  return text.split(QUOTED_OR_CODE).map((piece, index) => {
    if (index % 2 === 0 || !piece.startsWith("`")) return piece;
    const code = piece.slice(1, -1);
    return LABELS.has(code) && code.includes("_") ? withLabels(code) : h("code", {}, code);
  });
}

/** The same for an error, which names fields without backticks too. @param {string} text */
export function errorProse(text) {
  return prose(text).map((piece) => (typeof piece === "string" ? withLabels(piece) : piece));
}
