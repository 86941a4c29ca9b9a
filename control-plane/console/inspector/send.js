// Broadcasts on the joined channel.

import { h } from "../ui/dom.js";
import { field, form, readJson, required } from "../ui/forms.js";

/** @import { Channel } from "./channel.js" */

/** @param {() => Channel} joined Throws if there is none */
export function sendForm(joined) {
  const event = h("input", { value: "hello" });
  const payload = h("textarea", { rows: 6 }, '{ "from": "the console" }');
  return form(
    () => joined().push("broadcast", required(event, "Name the event."), readJson(payload)),
    field("Event", event),
    field("Payload", payload, "JSON. It goes to everyone on the channel."),
    h("div", { class: "row" }, h("button", { class: "primary" }, "Send")),
  );
}
