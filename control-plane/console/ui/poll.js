// Keeps part of a page fresh.

import { update } from "./dom.js";
import { failure } from "./parts.js";

const INTERVAL_MS = 2_000;

/**
 * Loads and shows until `signal` aborts, resting while the tab is hidden. A failure is told in
 * `trouble`, and `fail` must take back whatever was shown as true of the present.
 * @template Loaded
 * @param {{ load: () => Promise<Loaded>, show: (loaded: Loaded) => void, fail?: (error: any) => void,
 *   trouble?: Element, intervalMs?: number, signal: AbortSignal }} task
 * @returns {() => Promise<void>} Loads at once, and disregards any load under way
 */
export function poll({ load, show, fail, trouble, intervalMs = INTERVAL_MS, signal }) {
  let [latest, timer] = [0, 0];

  async function refresh() {
    clearTimeout(timer);
    if (signal.aborted) return;
    const turn = ++latest;
    const [outcome] = await Promise.allSettled([load()]);
    if (turn !== latest || signal.aborted) return;
    timer = setTimeout(() => document.hidden || refresh(), intervalMs);
    if (outcome.status === "rejected") {
      if (trouble) update(trouble, failure(outcome.reason, "Trying again…"));
      return fail?.(outcome.reason);
    }
    if (trouble) update(trouble);
    show(outcome.value);
  }

  document.addEventListener("visibilitychange", () => document.hidden || refresh(), { signal });
  refresh();
  return refresh;
}
