// Joins a channel as any user, and shows what that user gets.

import { remember } from "../address.js";
import { h, update } from "../ui/dom.js";
import { form, segments } from "../ui/forms.js";
import { badge, notice, pageHead } from "../ui/parts.js";
import { Channel } from "./channel.js";
import { explainForm } from "./explain.js";
import { Feed, noteOf } from "./feed.js";
import { JoinForm } from "./join-form.js";
import { Presence } from "./presence.js";
import { sendForm } from "./send.js";

/** @import { Visit } from "../address.js" */
/** @import { Content } from "../ui/dom.js" */
/** @import { State } from "./channel.js" */
/** @import { Subject } from "./explain.js" */

const STATES = /** @type {const} */ ({
  left: ["plain", "Not joined"],
  joining: ["info", "Joining…"],
  joined: ["good", "Joined"],
  rejoining: ["warn", "Rejoining…"],
  refused: ["bad", "Refused"],
});

/** @param {Visit} visit */
export function showInspector({ main, query, signal }) {
  /** @type {Channel | undefined} */
  let channel;
  /** @type {State} */
  let state = "left";
  const joined = () => {
    if (!channel || state !== "joined") throw new Error("Join a channel first.");
    return channel;
  };
  const [joinForm, feed, presence] = [new JoinForm(query), new Feed(), new Presence(joined)];
  const [title, status, trouble] = [
    h("h2", {}, "Messages"),
    h("span", { role: "status" }),
    h("div", { class: "padded" }),
  ];
  const leave = h("button", { class: "small", onclick: () => channel?.leave() }, "Leave");

  const explain = explainForm(joinForm);
  const toolCard = tools({
    send: ["Send", sendForm(joined)],
    presence: [["Presence", presence.count], presence.element],
    explain: ["Explain", explain.element],
  });

  /** @param {Subject} subject */
  function whyButton(subject) {
    const onclick = () => {
      toolCard.querySelector("input[value=explain]")?.dispatchEvent(new MouseEvent("click"));
      explain.ask(subject);
    };
    return h("button", { class: "small", onclick }, "Why?");
  }

  /** @param {State} next @param {string} detail */
  function onState(next, detail) {
    state = next;
    const [tone, label] = STATES[state];
    const isBad = state === "refused" || state === "rejoining";
    update(status, badge(tone, label));
    const why = detail.startsWith("Unauthorized") && whyButton("channel");
    update(trouble, isBad && notice(state === "refused" ? "bad" : "warn", detail, why));
    leave.hidden = state === "left" || state === "refused";
    presence.clear();
    if (detail) feed.add({ kind: "system", title: state, preview: detail, isBad });
  }

  /** @param {string} event @param {any} payload */
  function onMessage(event, payload) {
    if (event === "presence_state") presence.apply(payload);
    if (event === "presence_diff") presence.apply(payload.joins, payload.leaves);
    // The channel stays joined after a bad binding, which is how it comes to look fine and be empty.
    if (event === "system") {
      const why = payload.extension === "postgres_changes" && whyButton("change");
      update(trouble, payload.status === "error" && notice("bad", payload.message, why));
    }
    feed.add(noteOf(event, payload));
  }

  function join() {
    const target = joinForm.target();
    channel?.leave();
    remember(joinForm.query());
    update(title, target.name);
    feed.clear();
    channel = new Channel(target, { onState, onMessage });
    title.scrollIntoView({ block: "nearest" });
  }

  onState("left", "");
  signal.addEventListener("abort", () => channel?.leave());
  main.classList.add("wide");
  main.append(
    pageHead("Inspector", { below: "Join a channel as any role or user, and see what they get." }),
    h(
      "div",
      { class: "inspector" },
      h(
        "section",
        { class: "card padded", "aria-label": "Join" },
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
