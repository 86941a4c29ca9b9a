// A tenant's live topics, and who is present on one of them.

import { api } from "../api.js";
import { h, update } from "../ui/dom.js";
import { counted, whole } from "../ui/format.js";
import { badge, card, empty, loading, messageOf, table, unknownBecause } from "../ui/parts.js";
import { poll } from "../ui/poll.js";

/** @import { Presence, Topic, TopicPage } from "../api.js" */

const PAGE_SIZE = 10;
const MAX_ENTRIES_SHOWN = 50;
const MAX_STATE_LENGTH = 300;

/** Each refresh asks every node. */
const REFRESH_MS = 5_000;

/** A search waits this long for the next key. */
const TYPING_MS = 150;

/** @param {string} id @param {(sub: string) => void} revoke @param {AbortSignal} signal */
export function topicsCard(id, revoke, signal) {
  const body = h("div", {}, loading());
  /** Where each page after the first starts, up to the one shown. @type {string[]} */
  let cursors = [];
  /** @type {Topic | undefined} */
  let chosen;
  let typing = 0;
  const prefix = h("input", {
    type: "search",
    placeholder: "Starts with",
    maxlength: 200,
    spellcheck: "false",
    "aria-label": "Topics that start with",
    oninput() {
      clearTimeout(typing);
      typing = setTimeout(() => turnTo([]), TYPING_MS);
    },
  });

  const refresh = poll({
    async load() {
      const [after, topic] = [cursors.at(-1), chosen];
      const page = await api.topics(id, {
        prefix: prefix.value,
        limit: `${PAGE_SIZE}`,
        ...(after && { after }),
      });
      const presence =
        topic && (await api.presence(id, topic).then((it) => entryList(it, revoke), whyUnknown));
      return { page, topic, presence };
    },
    show({ page, topic, presence }) {
      if (page.data.length === 0 && cursors.length > 0) return turnTo(cursors.slice(0, -1));
      const title = topic && h("h3", {}, `Presence on ${topic.topic}`);
      update(
        body,
        page.data.length > 0 ? topicTable(page.data) : noTopics(prefix.value),
        (cursors.length > 0 || page.next) && pager(page),
        topic && h("div", { class: "padded presence-entries" }, title, presence),
      );
    },
    fail: showUnknown,
    intervalMs: REFRESH_MS,
    signal,
  });

  /** @param {unknown} error */
  function showUnknown(error) {
    update(body, whyUnknown(error));
  }

  /** @param {string[]} next */
  function turnTo(next) {
    cursors = next;
    refresh();
  }

  /** @param {Topic[]} topics */
  function topicTable(topics) {
    const rows = topics.map((topic) => {
      const isChosen = topic.topic === chosen?.topic && topic.private === chosen.private;
      const onclick = () => {
        chosen = isChosen ? undefined : topic;
        refresh();
      };
      const cells = [
        topic.private ? badge("info", "Private") : "Public",
        whole(topic.subscribers),
        h(
          "button",
          { class: "small", "aria-expanded": `${isChosen}`, onclick },
          isChosen ? "Hide" : "Show",
        ),
      ];
      return h(
        "tr",
        { "data-key": `${topic.private} ${topic.topic}` },
        h("th", { scope: "row", title: topic.topic }, topic.topic),
        cells.map((cell) => h("td", {}, cell)),
      );
    });
    return table("Topics", ["Topic", "Kind", "Subscribers", "Presence"], h("tbody", {}, rows));
  }

  /** @param {TopicPage} page */
  function pager({ next }) {
    /** @type {(label: string, to: string[] | false) => Element} */
    const button = (label, to) =>
      h(
        "button",
        { class: "small", "aria-disabled": `${!to}`, onclick: () => void (to && turnTo(to)) },
        label,
      );
    return h(
      "div",
      { class: "pager" },
      h("span", { class: "muted" }, `Page ${cursors.length + 1}`),
      h(
        "div",
        { class: "row" },
        button("Previous", cursors.length > 0 && cursors.slice(0, -1)),
        button("Next", next !== null && [...cursors, next]),
      ),
    );
  }

  return { element: card("Live topics", prefix, body), refresh, showUnknown };
}

/** @param {unknown} error */
function whyUnknown(error) {
  return unknownBecause(messageOf(error));
}

/** @param {string} prefix */
function noTopics(prefix) {
  return prefix
    ? empty("search", "Nothing found", `No topic with subscribers starts with “${prefix}”.`)
    : empty("inspector", "No topic is live", "A topic is listed while a client has joined it.");
}

/** @param {Presence} presence @param {(sub: string) => void} revoke */
function entryList({ data, left_out }, revoke) {
  const entries = Object.entries(data).flatMap(([key, states]) =>
    states.map((state) => ({ key, state })),
  );
  if (entries.length === 0) return h("p", { class: "muted" }, "Nobody tracks here.");
  const items = entries.slice(0, MAX_ENTRIES_SHOWN).map(({ key, state }) => {
    const { presence_ref, phx_sender, ...tracked } = state;
    const json = JSON.stringify(tracked);
    const shown = json.length > MAX_STATE_LENGTH ? `${json.slice(0, MAX_STATE_LENGTH)}…` : json;
    // A client chooses its key, so only a sender that the server has named is surely that user.
    const sub = phx_sender?.sub;
    return h(
      "li",
      { "data-key": presence_ref },
      h(
        "div",
        {},
        h("strong", {}, key),
        h("code", { class: "muted" }, shown),
        sub && h("small", {}, `User ${sub}`),
      ),
      sub &&
        h(
          "button",
          { class: "small", "aria-label": `Revoke ${sub}`, onclick: () => revoke(sub) },
          "Revoke",
        ),
    );
  });
  const rest = entries.length + left_out - items.length;
  return [
    h("ul", { class: "people" }, items),
    rest > 0 && h("p", { class: "muted" }, `And ${counted(rest, "other")}.`),
  ];
}
