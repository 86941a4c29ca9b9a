// Waiting on conditions. Every wait has a deadline, and says what it saw instead.

import { setTimeout as delay } from "node:timers/promises";
import { inspect } from "node:util";

// Long enough for a client's third retry on a busy machine. Only a failing test waits it out.
const DEADLINE_MS = 30_000;
const POLL_MS = 10;

/** Resolves with the first truthy result of `check`. `seen` gives the evidence for a failure. */
export async function until(what, check, seen, patience = DEADLINE_MS) {
  const deadline = performance.now() + patience;
  for (;;) {
    const result = await check();
    if (result) return result;
    if (performance.now() > deadline) {
      const evidence = inspect(seen(), { depth: 6, maxArrayLength: 40, maxStringLength: 2000 });
      throw new Error(`Timed out waiting for ${what}. Saw: ${evidence}`);
    }
    await delay(POLL_MS);
  }
}
