// Tells a slow answer from a frozen server, which takes connections and says nothing.

/** A request that is this old has the server asked whether it still runs. */
const CHECK_INTERVAL_MS = 2_000;

/** A browser may queue the check behind requests that wait 5 s for a leader. */
const CHECK_TIMEOUT_MS = 6_000;

/** All requests share one. @type {Promise<boolean> | undefined} */
let check;

function isFrozen() {
  const signal = AbortSignal.timeout(CHECK_TIMEOUT_MS);
  check ??= fetch(new URL("healthcheck", document.baseURI), { cache: "no-store", signal })
    .then(
      () => false,
      () => signal.aborted,
    )
    .finally(() => (check = undefined));
  return check;
}

/**
 * Runs `request` with a signal that aborts if the server is frozen.
 * @template Answer
 * @param {(signal: AbortSignal) => Promise<Answer>} request
 */
export async function watched(request) {
  const frozen = new AbortController();
  const timer = setInterval(async () => {
    if (await isFrozen()) frozen.abort();
  }, CHECK_INTERVAL_MS);
  try {
    return await request(frozen.signal);
  } finally {
    clearInterval(timer);
  }
}
