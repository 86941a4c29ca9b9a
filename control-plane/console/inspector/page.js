// Joins a channel as any user, and shows what that user gets.

import { remember } from "../address.js";
import { h, update } from "../ui/dom.js";
import { form, segments } from "../ui/forms.js";
import { badge, messageOf, notice, pageHead } from "../ui/parts.js";
import { Channel, Refusal } from "./channel.js";
import { keepDraft, restoreDraft } from "./draft.js";
import { explainTool } from "./explain.js";
import { Feed, noteOf } from "./feed.js";
import { JoinForm } from "./join-form.js";
import { Presence } from "./presence.js";
import { sendForm } from "./send.js";

/** @import { Visit } from "../address.js" */
/** @import { Content } from "../ui/dom.js" */
/** @import { State } from "./channel.js" */
/** @import { Question } from "./explain.js" */
/** @import { Deed } from "./explanation.js" */
/** @import { Join } from "./join-form.js" */

const STATES = /** @type {const} */ ({
  left: ["plain", "Not joined"],
  joining: ["info", "Joining…"],
  joined: ["good", "Joined"],
  rejoining: ["warn", "Rejoining…"],
  refused: ["bad", "Refused"],
});

/** What `explain` can give the cause of: for a private channel, for a table, and for a write. */
const OF_CHANNEL =
  /Unauthorized|UnableToConnectToProject|QueryCanceled|realtime\.messages|permissions/;
const OF_TABLE = /Changes (were|may have been) missed|RealtimeDisabledForConfiguration/;
const OF_WRITE = [
  "unauthorized",
  "rls_policy_error",
  "query_canceled",
  "unable_to_connect_to_project",
];

/** @param {Visit} visit */
export function showInspector({ main, query, signal }) {
  /** @type {Channel | undefined} */
  let channel;
  /** What the form said at the latest join. @type {Join | undefined} */
  let target;
  /** @type {State} */
  let state = "left";
  /** The extension whose error is shown. @type {unknown} */
  let troubled;
  /** As the address has it. */
  let linked = Object.fromEntries(query);
  const joined = () => {
    if (!channel || state !== "joined") throw new Error("Join a channel first.");
    return channel;
  };
  const [joinForm, feed] = [new JoinForm(query), new Feed()];
  const explain = explainTool(joinForm);
  const send = sendForm(joined, (error) => whyRefused(error, "write_broadcast"));
  const presence = new Presence(joined, (error) => whyRefused(error, "write_presence"));
  const [title, status, trouble] = [
    h("h2", {}, "Messages"),
    h("span", { role: "status" }),
    h("div", { class: "padded" }),
  ];
  const leave = h("button", { class: "small", onclick: () => channel?.leave() }, "Leave");
  const toolCard = tools({
    send: ["Send", send.element],
    presence: [["Presence", presence.count], presence.element],
    explain: ["Explain", explain.element],
  });

  /** @param {Question} question */
  function whyButton(question) {
    const onclick = () => {
      toolCard.querySelector("input[value=explain]")?.dispatchEvent(new MouseEvent("click"));
      explain.askOfJoin(question);
    };
    return h("button", { type: "button", class: "small", onclick }, "Why?");
  }

  /** @param {Deed} [deed] */
  function whyOfChannel(deed) {
    return target?.isPrivate && whyButton({ identity: target, topic: target.name, deed });
  }

  function whyOfTable() {
    return target?.watched && whyButton({ identity: target, watched: target.watched });
  }

  /** @param {unknown} error @param {Deed} deed */
  function whyRefused(error, deed) {
    return error instanceof Refusal && OF_WRITE.includes(error.code) && whyOfChannel(deed);
  }

  /** @param {State} next @param {string} detail */
  function onState(next, detail) {
    state = next;
    const [tone, label] = STATES[state];
    const isBad = state === "refused" || state === "rejoining";
    update(status, badge(tone, label));
    const why = OF_TABLE.test(detail) ? whyOfTable() : OF_CHANNEL.test(detail) && whyOfChannel();
    update(trouble, isBad && notice(state === "refused" ? "bad" : "warn", detail, why));
    troubled = undefined;
    leave.hidden = state === "left" || state === "refused";
    presence.clear();
    if (detail) feed.add({ kind: "system", title: state, preview: detail, isBad });
  }

  /** @param {string} event @param {any} payload */
  function onMessage(event, payload) {
    if (event === "presence_state") presence.apply(payload);
    if (event === "presence_diff") presence.apply(payload.joins, payload.leaves);
    const note = noteOf(event, payload);
    // The channel stays joined after a bad binding, which is how it comes to look fine and be empty.
    if (event === "system" && payload.status !== "ok") {
      const why = payload.extension === "postgres_changes" ? whyOfTable() : whyOfChannel();
      update(trouble, notice(note.isBad ? "bad" : "warn", note.preview, why));
      troubled = note.isBad ? payload.extension : undefined;
    } else if (event === "system" && payload.extension === troubled) {
      update(trouble);
    }
    feed.add(note);
  }

  /** @param {unknown} error */
  function onUntracked(error) {
    const text = `Your presence was lost in the rejoin. ${messageOf(error)}`;
    update(trouble, notice("warn", text, whyRefused(error, "write_presence")));
  }

  function join() {
    target = joinForm.target();
    channel?.leave();
    linked = joinForm.query();
    remember(linked);
    update(title, target.name);
    feed.clear();
    explain.clear();
    send.reset();
    presence.form.reset();
    channel = new Channel(target, { onState, onMessage, onUntracked });
    title.scrollIntoView({ block: "nearest" });
  }

  onState("left", "");
  main.classList.add("wide");
  main.append(
    pageHead("Inspector", { below: "Join a channel as any role or user, and see what they get." }),
    h(
      "div",
      { class: "inspector" },
      h(
        "section",
        { class: "card padded", "aria-label": "Join", oninput: explain.outdate },
        form(join, joinForm.fields, h("button", { class: "primary" }, "Join")),
      ),
      h(
        "section",
        { class: "card watch", "aria-label": "Channel" },
        h("div", { class: "card-head" }, h("div", { class: "row" }, title, status), leave),
        trouble,
        feed.element,
      ),
      toolCard,
    ),
  );
  restoreDraft(main, query);
  signal.addEventListener("abort", () => {
    channel?.leave();
    keepDraft(main, new URLSearchParams([linked, joinForm.query()].flatMap(Object.entries)));
  });
}

/** Shows one panel at a time. @param {Record<string, [label: Content, panel: HTMLElement]>} panels */
function tools(panels) {
  const entries = Object.entries(panels);
  /** @param {string} chosen */
  const choose = (chosen) =>
    entries.forEach(([name, [, panel]]) => (panel.hidden = name !== chosen));
  const [[first]] = entries;
  choose(first);
  const tabs = segments(
    "Tool",
    entries.map(([name, [label]]) => [name, label]),
    first,
    choose,
  );
  return h(
    "section",
    { class: "card tools", "aria-label": "Tools" },
    h("div", { class: "card-head" }, tabs),
    h(
      "div",
      { class: "padded" },
      entries.map(([, [, panel]]) => panel),
    ),
  );
}
