// Broadcasts on the joined channel.

import { h } from "../ui/dom.js";
import { field, readJson, required } from "../ui/forms.js";
import { toolForm } from "./tool-form.js";

/** @import { Content } from "../ui/dom.js" */
/** @import { Channel } from "./channel.js" */

/**
 * @param {() => Channel} joined Throws if there is none
 * @param {(error: unknown) => Content} why
 */
export function sendForm(joined, why) {
  const event = h("input", { value: "hello" });
  const payload = h("textarea", { rows: 6 }, '{ "from": "the console" }');
  return toolForm(
    () => joined().broadcast(required(event, "Name the event."), readJson(payload)),
    why,
    field("Event", event),
    field("Payload", payload, "JSON. It goes to everyone on the channel."),
    h("div", { class: "row" }, h("button", { class: "primary" }, "Send")),
  );
}
