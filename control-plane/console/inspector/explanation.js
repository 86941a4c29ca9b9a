// An answer of `belfry explain`. Only what is sure to arrive is green.

import { remark } from "../diagnosis/remark.js";
import { h } from "../ui/dom.js";
import { counted } from "../ui/format.js";
import { badge } from "../ui/parts.js";

/** @import { Step } from "../api.js" */
/** @import { Explanation } from "../diagnosis/answers.js" */
/** @import { Tone } from "../ui/parts.js" */
/** @typedef {keyof typeof DEEDS} Deed */

const STEP_TONES = /** @type {const} */ ({ ok: "good", note: "info", stops: "bad" });

const VERDICTS = /** @type {const} */ ({
  arrives: ["good", "Arrives"],
  does_not_arrive: ["bad", "Does not arrive"],
  depends_on_row: ["warn", "Depends on the row"],
  depends_on_table: ["warn", "Depends on the table"],
  presence_only: ["warn", "Presence only"],
  unknown: ["warn", "Unknown"],
});

/** By the step that is about it. */
const DEEDS = { write_broadcast: "send broadcasts", write_presence: "track presence" };

/** @param {Explanation} answer @param {Deed} [deed] What was refused @returns {[Tone, string]} */
export function headline({ verdict, summary, steps }, deed) {
  const step = steps.find(({ step }) => step === deed);
  if (deed && step?.status === "ok")
    return ["info", `This user may now ${DEEDS[deed]}. Join again, and try once more.`];
  if (deed && step) return ["bad", `This user may not ${DEEDS[deed]} on this channel.`];
  const lacksPermission = steps.some(
    ({ step, status }) => /^(read|write)_/.test(step) && status !== "ok",
  );
  return [verdict === "arrives" && lacksPermission ? "warn" : VERDICTS[verdict][0], summary];
}

/** @param {Explanation} answer @param {string} tenant @param {Deed} [deed] */
export function details({ steps, tables }, tenant, deed) {
  const ofTables = tables.map(({ table, verdict, summary, steps }) =>
    h(
      "details",
      { class: "verdict-of-table" },
      h("summary", {}, h("strong", {}, table), badge(VERDICTS[verdict][0], VERDICTS[verdict][1])),
      h("p", {}, summary),
      stepList(steps, tenant),
    ),
  );
  const common = stepList(steps, tenant, deed);
  const isStopped = steps.some(({ status }) => status === "stops");
  return isStopped ? [...common, ...ofTables] : [...ofTables, ...common];
}

/**
 * What passes before the first remark is folded away, so that the remark is in view.
 * @param {Step[]} steps
 * @param {string} tenant
 * @param {Deed} [deed]
 */
function stepList(steps, tenant, deed) {
  const items = steps.map(({ step, status, message, fix }) => {
    const tone = step === deed && status !== "ok" ? "bad" : STEP_TONES[status];
    const title = h("strong", {}, step.replaceAll("_", " "));
    return remark(tone, title, { name: step, message, fix }, tenant);
  });
  const folded = steps.findIndex(({ status }) => status !== "ok");
  /** @param {Element[]} remarks */
  const list = (remarks) => h("ol", { class: "remarks steps" }, remarks);
  if (folded <= 0) return [list(items)];
  const passed = h("summary", { class: "muted" }, `${counted(folded, "step")} passed`);
  return [h("details", {}, passed, list(items.slice(0, folded))), list(items.slice(folded))];
}
