// Asks `belfry explain` about the user and the channel of the join form.

import { api } from "../api.js";
import { h, update } from "../ui/dom.js";
import { counted } from "../ui/format.js";
import { Invalid, field, form } from "../ui/forms.js";
import { notice, remark } from "../ui/parts.js";

/** @import { JoinForm } from "./join-form.js" */
/** @typedef {keyof typeof VERDICTS} Subject */

const TONES = /** @type {const} */ ({ ok: "good", note: "info", stops: "bad" });

const VERDICTS = {
  change: ["The change does not arrive.", "The change arrives."],
  channel: [
    "This user cannot join the private channel.",
    "This user can join the private channel.",
  ],
};

/** @param {JoinForm} joinForm */
export function explainForm(joinForm) {
  const row = h("textarea", { rows: 2, placeholder: "id=7" });
  const answer = h("div", { class: "stack" });
  const buttons = {
    change: h("button", { class: "primary" }, "A change"),
    channel: h("button", {}, "Private channel"),
  };

  /** @param {SubmitEvent} event */
  async function explain({ submitter }) {
    update(answer);
    const subject = submitter === buttons.channel ? "channel" : "change";
    const { tenant, token } = joinForm.identity();
    const question =
      subject === "channel"
        ? { topic: joinForm.name() }
        : { ...joinForm.watched(), row: readRow(row) };
    const { arrives, steps } = await api.explain(tenant, { ...question, token: await token() });
    const items = steps.map((step) =>
      remark(TONES[step.status], h("strong", {}, step.step.replaceAll("_", " ")), step),
    );
    // What passes is folded away if something stops, so that the cause is in view.
    const folded = arrives ? 0 : steps.findIndex(({ status }) => status !== "ok");
    /** @param {Element[]} remarks */
    const list = (remarks) => h("ol", { class: "remarks steps" }, remarks);
    const passed = h("summary", { class: "muted" }, `${counted(folded, "step")} passed`);
    update(
      answer,
      notice(arrives ? "good" : "bad", VERDICTS[subject][Number(arrives)]),
      folded > 0 && h("details", {}, passed, list(items.slice(0, folded))),
      list(items.slice(folded)),
    );
  }

  const asking = form(
    explain,
    h(
      "p",
      { class: "muted" },
      "Follows a change to the table, or a join of the channel, as the user in the form.",
    ),
    field("Row", row, "Optional. One column=value a line, to try the policies on a stored row."),
    h("div", { class: "row" }, buttons.change, buttons.channel),
  );
  return {
    element: h("div", { class: "stack" }, asking, answer),
    /** @param {Subject} subject */
    ask(subject) {
      buttons[subject].focus();
      asking.requestSubmit(buttons[subject]);
    },
  };
}

/** @param {HTMLTextAreaElement} control */
function readRow(control) {
  const lines = control.value.split("\n").filter((line) => line.trim());
  const pairs = lines.map((line) => {
    const [, column, value] = line.match(/^\s*([^=]+?)\s*=\s*(.*?)\s*$/) ?? [];
    if (!column) throw new Invalid([control, `“${line}” is not column=value.`]);
    return [column, value];
  });
  return pairs.length > 0 ? Object.fromEntries(pairs) : undefined;
}
