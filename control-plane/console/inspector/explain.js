// Asks `belfry explain` about the join form, or about a join that has met a refusal.

import { askExplain } from "../diagnosis/answers.js";
import { h } from "../ui/dom.js";
import { Invalid, field } from "../ui/forms.js";
import { failure, loading, notice } from "../ui/parts.js";
import { details, headline } from "./explanation.js";
import { toolForm } from "./tool-form.js";

/** @import { Deed } from "./explanation.js" */
/** @import { Identity, JoinForm, Watched } from "./join-form.js" */

/**
 * It has a topic, a table or both. A change reaches a private channel only if that can be joined.
 * @typedef {object} Question
 * @property {Identity} identity
 * @property {string} [topic] A private channel's name
 * @property {Watched & { row?: object }} [watched]
 * @property {Deed} [deed]
 */

/** @param {JoinForm} joinForm */
export function explainTool(joinForm) {
  const row = h("textarea", { rows: 2, placeholder: "id=7" });
  const answer = h("div", { class: "stack" });
  const buttons = {
    change: h("button", { class: "primary" }, "A change"),
    channel: h("button", {}, "Private channel"),
  };
  /** Of the latest question. An earlier one's answer goes to an element that has left the page. */
  let verdict = h("div");
  let isOfForm = false;

  /** @param {Question} question */
  async function ask(question) {
    const { identity, deed } = question;
    const [own, rest] = [h("div", {}, loading("Checking…")), h("div", { class: "stack" })];
    verdict = own;
    answer.replaceChildren(own, rest);
    try {
      const [subject, found] = await firstObstacle(question);
      own.replaceChildren(notice(...headline(found, deed)));
      rest.append(
        h("p", { class: "muted asked" }, `For ${subject}, as ${identity.who}.`),
        ...details(found, identity.tenant, deed),
      );
    } catch (error) {
      own.replaceChildren(failure(error));
    }
  }

  /** @param {SubmitEvent} event */
  function askForm({ submitter }) {
    answer.replaceChildren();
    const isOfChange = submitter !== buttons.channel;
    const identity = joinForm.identity();
    const watched = isOfChange ? { ...joinForm.watched(), row: readRow(row) } : undefined;
    const topic = !isOfChange || joinForm.isPrivate ? joinForm.name() : undefined;
    isOfForm = true;
    return ask({ identity, topic, watched });
  }

  /** The steps stay, since they say what to change. */
  function outdate() {
    if (!isOfForm) return;
    isOfForm = false;
    verdict.replaceWith(notice("info", "The form has changed since this answer. Ask again."));
  }

  row.addEventListener("input", outdate);
  const asking = toolForm(
    askForm,
    () => false,
    h(
      "p",
      { class: "muted" },
      "Follows a change to the table, or a join of the channel, as the user in the form.",
    ),
    field("Row", row, "Optional. One column=value a line, to try the policies on a stored row."),
    h("div", { class: "row" }, buttons.change, buttons.channel),
  );
  return {
    element: h("div", { class: "stack" }, asking.element, answer),
    outdate,
    clear() {
      asking.reset();
      answer.replaceChildren();
    },
    /** @param {Question} question */
    askOfJoin(question) {
      asking.reset();
      buttons[question.watched ? "change" : "channel"].focus();
      isOfForm = false;
      ask(question);
    },
  };
}

/** Gives what the answer is about, and the answer. @param {Question} question */
async function firstObstacle({ identity, topic, watched }) {
  const token = await identity.token();
  if (topic !== undefined) {
    const found = await askExplain(identity.tenant, { topic, token });
    if (!watched || !found.arrives)
      return /** @type {const} */ ([`the private channel ${topic}`, found]);
  }
  const found = await askExplain(identity.tenant, { ...watched, token });
  const subject = [watched?.table, watched?.filter].filter(Boolean).join(" where ");
  return /** @type {const} */ ([subject, found]);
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
