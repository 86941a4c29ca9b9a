// A form whose errors belong to one join, and go with it.

import { h } from "../ui/dom.js";
import { form } from "../ui/forms.js";
import { failure } from "../ui/parts.js";

/** @import { Content } from "../ui/dom.js" */

/**
 * @param {(event: SubmitEvent) => unknown} action
 * @param {(error: unknown) => Content} why Gives a button for an error that can be explained
 * @param {Content[]} content
 */
export function toolForm(action, why, ...content) {
  const element = h("div");
  // An action that is still under way reports to the form that it began in.
  function reset() {
    const refusal = h("div");
    /** @param {SubmitEvent} event */
    const attempt = async (event) => {
      refusal.remove();
      try {
        await action(event);
      } catch (error) {
        const button = why(error);
        if (!button) throw error;
        refusal.replaceChildren(failure(error, button));
        own.append(refusal);
      }
    };
    const own = form(attempt, content);
    element.replaceChildren(own);
  }
  reset();
  return { element, reset };
}
