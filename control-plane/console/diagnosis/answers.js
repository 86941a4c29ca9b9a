// What `doctor` and `explain` answer.

import { api } from "../api.js";

/** @import { Finding, Slot, Step } from "../api.js" */

/**
 * @typedef {object} Diagnosis
 * @property {"faults" | "no_database" | "suspended" | "no_tables" | "incomplete" | "ready"} verdict
 * @property {string} summary
 * @property {Finding[]} findings
 * @property {Slot[]} slots
 * @property {boolean} slots_known
 *
 * @typedef {"arrives" | "does_not_arrive" | "depends_on_row" | "depends_on_table"
 *   | "presence_only" | "unknown"} Verdict
 * @typedef {{ arrives: boolean, verdict: Verdict, summary: string, steps: Step[] }} Conclusion
 * @typedef {Conclusion & { tables: (Conclusion & { table: string })[] }} Explanation
 */

export const askDoctor = /** @type {(id: string) => Promise<Diagnosis>} */ (api.doctor);

export const askExplain = /** @type {(id: string, question: object) => Promise<Explanation>} */ (
  api.explain
);
