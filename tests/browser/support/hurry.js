// For tests that would mostly wait for the console's next refresh.

/** Until it is reloaded, the page's waits of 2 to 6 s take a fifth of that. Requests keep their limit. */
export async function hurry(page) {
  await page.evaluate(() => {
    const shorter = (millis) => (millis >= 2_000 && millis <= 6_000 ? millis / 5 : millis);
    for (const name of ["setTimeout", "setInterval"]) {
      const start = globalThis[name];
      globalThis[name] = (action, millis, ...rest) => start(action, shorter(millis), ...rest);
    }
    const { timeout } = AbortSignal;
    AbortSignal.timeout = (millis) => timeout.call(AbortSignal, shorter(millis));
  });
  return page;
}
