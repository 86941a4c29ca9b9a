// The API's refusal of a tenant's form, in the form's own words.

import { ApiError } from "../api.js";
import { Invalid } from "../ui/forms.js";

/** @import { Control } from "../ui/forms.js" */
/** @import { Entry } from "./entry.js" */

/** A 422's messages under their fields, if all have one. @param {unknown} error @param {Entry[]} entries */
export function byField(error, entries) {
  if (!(error instanceof ApiError) || error.status !== 422) return error;
  const { database_settings: ofDatabase = [], ...errors } = error.errors;
  /** @type {string[]} */
  const messages = [
    ...Object.entries(errors).map(([name, [fault]]) => `${name} ${fault}`),
    ...ofDatabase,
  ];
  const faults = entries.flatMap((entry) => {
    const { name } = entry.setting;
    const message = messages.find((message) => message.startsWith(`${name} `));
    if (!message) return [];
    return [
      /** @type {[Control, string]} */ ([
        entry.control,
        entry.sentenceFor(message.slice(name.length + 1)),
      ]),
    ];
  });
  if (faults.length > 0 && faults.length === messages.length) return new Invalid(...faults);
  return new Error(`Nothing was saved: ${messages.join("; ") || error.message}`);
}
