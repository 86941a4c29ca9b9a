// Where the console is, kept in the URL's fragment: `#/tenants/shop?search=…`.

/**
 * A page fills `main`, and stops what it started when `signal` aborts.
 * @typedef {{ main: HTMLElement, query: URLSearchParams, signal: AbortSignal }} Visit
 */

export function current() {
  const [path, ...query] = location.hash.replace(/^#\/?/, "").split("?");
  return { path, query: new URLSearchParams(query.join("?")) };
}

/** Leaves out what is empty. @param {string} path @param {Record<string, string>} query */
export function href(path, query = {}) {
  const text = new URLSearchParams(Object.entries(query).filter(([, value]) => value)).toString();
  return `#/${path}${text && "?"}${text}`;
}

/** Notes a page's state for a reload or a link, without a new visit. @param {Record<string, string>} query */
export function remember(query) {
  history.replaceState(null, "", href(current().path, query));
}

/** The token of a signed-in link, which it takes out of the address bar. */
export function takeToken() {
  const token = location.hash.match(/^#token=(.*)/)?.[1];
  if (token !== undefined) history.replaceState(null, "", href("cluster"));
  return token;
}
