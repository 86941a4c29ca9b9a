// The admin API: its types, its failures, and the token that this tab is signed in with.

import { parseExactly } from "./ui/format.js";
import { watched } from "./watchdog.js";

/**
 * @typedef {{ id: number, address: string, voter: boolean,
 *   state: "up" | "down" | "unknown" }} Member
 * @typedef {{ name: string, region: string, address: string, client_address: string | null,
 *   state: "up" | "draining" | "down", reporting: boolean, load: number,
 *   connections: number }} ClusterNode
 * @typedef {{ leader: number | null, problems: string[], members: Member[],
 *   nodes: ClusterNode[] }} Cluster
 * @typedef {{ at: number, load: number, connections: number }} Sample
 * @typedef {{ name: string, routes: number, workers: number, history: Sample[] }} NodeActivity
 * @typedef {{ now: number, interval: number, nodes: NodeActivity[] }} Activity
 *
 * @typedef {{ used: number, limit: number }} Gauge
 * @typedef {"connections" | "events_per_second" | "joins_per_second"
 *   | "presence_events_per_second"} Measure
 * @typedef {Record<Measure, Gauge> & { complete: boolean }} Usage
 * @typedef {{ node: string, epoch: number, ready: boolean }} PlacedWorker
 * @typedef {{ connect: PlacedWorker | null, changes: PlacedWorker | null, routes: string[] }} Placement
 * @typedef {{ external_id: string, name: string, suspend: boolean, database: string | null,
 *   region: string | null, usage: Usage, placement: Placement }} FoundTenant
 * @typedef {{ total: number, tenants: FoundTenant[] }} TenantPage
 * @typedef {{ external_id: string, name: string, inserted_at: string, suspend: boolean,
 *   private_only: boolean, extensions: { type: string, settings: Record<string, unknown> }[] }
 *   & Record<string, unknown>} Tenant
 * @typedef {{ healthy: boolean, db_connected: boolean, error?: string }} Health
 * @typedef {{ tenant: Tenant, tag: string }} TaggedTenant With the tag of this version of it
 * @typedef {{ dropSlots: string | null, isRepeat: boolean }} Written With the SQL for slots that
 *   remain. The answer to a repeat cannot tell whether any do
 *
 * @typedef {{ topic: string, private: boolean, subscribers: number }} Topic
 * @typedef {{ data: Topic[], next: string | null }} TopicPage
 * @typedef {Record<string, { presence_ref: string, phx_sender?: { sub: string | null } }[]>} Entries
 * @typedef {{ data: Entries, left_out: number }} Presence
 * @typedef {{ sub: string, revoked_at: string, until: string | null }} Revocation
 *
 * @typedef {{ code: string, severity: "fault" | "advice", message: string, fix: string | null }} Finding
 * @typedef {{ name: string, active: boolean, retained_bytes: number, lag_bytes: number }} Slot
 * @typedef {{ findings: Finding[], slots: Slot[] }} Diagnosis
 * @typedef {{ step: string, status: "ok" | "stops" | "note", message: string, fix: string | null }} Step
 * @typedef {{ arrives: boolean, steps: Step[] }} Explanation
 */

/** In the tab's own storage, so it survives a reload and goes with the tab. */
const TOKEN_KEY = "belfry.token";

/** Above the longest that the API waits for a leader and then for a database. */
const TIMEOUT_MS = 60_000;

export class ApiError extends Error {
  /**
   * @param {string} message
   * @param {number} status 0 if there was no answer
   * @param {Record<string, any>} errors A 422's messages, by field
   */
  constructor(message, status, errors = {}) {
    super(message);
    this.status = status;
    this.errors = errors;
  }
}

/** The leader runs an older release, whose answers lack what the pages need. */
export class Upgrading extends Error {
  message = "The leader runs an older release. Finish the upgrade to use the console.";
}

const NOT_ADMITTED = "The token is not an admin token of this server, or has expired.";

/** Dispatches `refused` when the API stops taking the token, and `changed` when that is replaced. */
class Session extends EventTarget {
  get token() {
    return sessionStorage.getItem(TOKEN_KEY);
  }

  /** Keeps `pasted` if the API takes it. @param {string} pasted */
  async signIn(pasted) {
    const token = cleanToken(pasted);
    if (!/^[\w.-]+$/.test(token)) throw new Error("That is not a token. Paste the whole of one.");
    const answer = await sendAs(token, "GET", "cluster", {});
    if (!answer) throw new ApiError(NOT_ADMITTED, 403);
    sessionStorage.setItem(TOKEN_KEY, token);
    this.dispatchEvent(new Event("changed"));
  }

  signOut() {
    sessionStorage.removeItem(TOKEN_KEY);
    this.dispatchEvent(new Event("changed"));
  }

  /** Resolves once the user has signed in again, or out. @param {string} refused */
  async replace(refused) {
    if (refused !== this.token) return;
    await new Promise((resolve) => {
      this.addEventListener("changed", resolve, { once: true });
      this.dispatchEvent(new Event("refused"));
    });
  }
}

export const session = new Session();

/** Tokens are copied with line breaks, quotes and `Bearer`. @param {string} pasted */
export function cleanToken(pasted) {
  return pasted.replace(/^[\s"']*bearer\s/i, "").replace(/[\s"']/g, "");
}

/** Relative, so that a proxy may serve the admin port under a path. @param {string} path */
function urlOf(path) {
  return new URL(`api/${path}`, document.baseURI);
}

/** @typedef {{ body?: unknown, headers?: Record<string, string>, parse?: (text: string) => any }} Options */

/**
 * Resolves with nothing if the token is refused.
 * @param {string} token
 * @param {string} method
 * @param {string} path
 * @param {Options} options
 */
async function sendAs(token, method, path, { body, headers, parse = JSON.parse }) {
  const { response, text } = await watched(async (frozen) => {
    const response = await fetch(urlOf(path), {
      method,
      headers: { authorization: `Bearer ${token}`, "content-type": "application/json", ...headers },
      body: JSON.stringify(body),
      cache: "no-store",
      signal: AbortSignal.any([frozen, AbortSignal.timeout(TIMEOUT_MS)]),
    });
    return { response, text: await response.text() };
  }).catch(() => {
    const doubt = method === "GET" ? "" : " If this was a change, it may or may not have applied.";
    throw new ApiError(
      `Belfry does not answer. Check that it runs, and that you can reach it.${doubt}`,
      0,
    );
  });
  let answer = null;
  try {
    answer = parse(text);
  } catch {
    // Such as a proxy's page, which must not pass for a success.
    if (response.ok && text) throw new ApiError("The answer is not from Belfry's admin API.", 0);
  }
  if (response.ok) return { answer, headers: response.headers };

  // A node's 403, which a member passes on, has a body.
  if (response.status === 403 && !answer) return undefined;
  const faults = Object.entries(answer?.errors ?? {}).map((fault) => fault.join(" "));
  const message = answer?.message ?? answer?.error ?? faults.join("; ");
  throw new ApiError(
    message || `The answer was ${response.status}.`,
    response.status,
    answer?.errors,
  );
}

/**
 * A request whose token is refused has done nothing, so it waits for the next one.
 * @param {string} method
 * @param {string} path
 * @param {Options} options
 */
async function send(method, path, options = {}) {
  while (session.token) {
    const { token } = session;
    const answered = await sendAs(token, method, path, options);
    if (answered) return answered;
    await session.replace(token);
  }
  throw new ApiError(NOT_ADMITTED, 403);
}

/**
 * Resolves with the answer's `data`.
 * @param {string} method
 * @param {string} path
 * @param {unknown} [body]
 * @returns {Promise<any>}
 */
async function request(method, path, body) {
  return (await send(method, path, { body })).answer?.data;
}

/** @param {{ headers: Headers }} answered @returns {Written} */
function written({ headers }) {
  return { dropSlots: headers.get("x-drop-slots"), isRepeat: headers.has("x-repeated") };
}

/** @param {string} id */
const tenantPath = (id) => `tenants/${encodeURIComponent(id)}`;

/** @param {string} node @param {string} tenant @param {string} apikey */
const socketPath = (node, tenant, apikey) =>
  `nodes/${encodeURIComponent(node)}/${tenantPath(tenant)}/websocket?` +
  new URLSearchParams({ vsn: "2.0.0", apikey });

export const api = {
  /** @type {() => Promise<Cluster>} */
  async cluster() {
    const cluster = await request("GET", "cluster");
    if (!cluster.problems) throw new Upgrading();
    return cluster;
  },
  /** @type {() => Promise<Activity>} */
  activity: () => request("GET", "cluster/activity"),
  /** @type {(node: string) => Promise<void>} */
  drain: (node) => request("POST", `nodes/${encodeURIComponent(node)}/drain`),

  /** @type {(query: Record<string, string>) => Promise<TenantPage>} */
  findTenants: (query) => request("GET", `cluster/tenants?${new URLSearchParams(query)}`),
  /** @type {(id: string) => Promise<Tenant>} */
  tenant: (id) => request("GET", tenantPath(id)),
  /** @type {(id: string) => Promise<TaggedTenant>} */
  async taggedTenant(id) {
    const { answer, headers } = await send("GET", tenantPath(id));
    return { tenant: answer.data, tag: headers.get("etag") ?? "*" };
  },
  /** Updates the version with `tag`, or else creates. @type {(id: string, fields: object, tag?: string) => Promise<Written & { tenant: Tenant }>} */
  async saveTenant(id, fields, tag) {
    const answered = await send("POST", "tenants", {
      body: { tenant: { ...fields, external_id: id }, keep_name: true },
      headers: tag ? { "if-match": tag } : { "if-none-match": "*" },
    });
    return { tenant: answered.answer.data, ...written(answered) };
  },
  /** @type {(id: string) => Promise<Written>} */
  deleteTenant: async (id) => written(await send("DELETE", tenantPath(id))),
  /** Which are set. @type {(id: string) => Promise<Record<string, boolean>>} */
  keys: (id) => request("GET", `${tenantPath(id)}/keys`),
  /** @type {(id: string) => Promise<Health>} */
  health: (id) => request("GET", `${tenantPath(id)}/health`),
  /** @type {(id: string, query: Record<string, string>) => Promise<TopicPage>} */
  topics: async (id, query) =>
    (await send("GET", `${tenantPath(id)}/channels?${new URLSearchParams(query)}`)).answer,
  /** @type {(id: string, topic: Topic) => Promise<Presence>} */
  async presence(id, topic) {
    const query = new URLSearchParams({ topic: topic.topic, private: `${topic.private}` });
    const path = `${tenantPath(id)}/presence?${query}`;
    return (await send("GET", path, { parse: parseExactly })).answer;
  },
  /** @type {(id: string) => Promise<Revocation[]>} */
  revocations: (id) => request("GET", `${tenantPath(id)}/revoke`),
  /** @type {(id: string, sub: string) => Promise<void>} */
  revoke: (id, sub) => request("POST", `${tenantPath(id)}/revoke`, { sub }),
  /** @type {(id: string, sub: string) => Promise<void>} */
  unrevoke: (id, sub) => request("DELETE", `${tenantPath(id)}/revoke`, { sub }),
  /** @type {(id: string) => Promise<Usage>} */
  usage: (id) => request("GET", `${tenantPath(id)}/usage`),
  /** @type {(id: string) => Promise<Placement>} */
  placement: (id) => request("GET", `${tenantPath(id)}/placement`),
  /** @type {(id: string) => Promise<Diagnosis>} */
  doctor: (id) => request("GET", `${tenantPath(id)}/doctor`),
  /** @type {(id: string, question: object) => Promise<Explanation>} */
  explain: (id, question) => request("POST", `${tenantPath(id)}/explain`, question),
  /** @type {(id: string, claims: object) => Promise<{ token: string }>} */
  mintToken: (id, claims) => request("POST", `${tenantPath(id)}/token`, { claims }),

  /** A client's socket, which the member carries. @param {Parameters<typeof socketPath>} where */
  openSocket(...where) {
    const url = urlOf(socketPath(...where));
    url.protocol = url.protocol.replace("http", "ws");
    return new WebSocket(url, ["belfry.bearer", session.token ?? ""]);
  },

  /**
   * A browser hides why a handshake failed, but the same request without an upgrade gets the same
   * refusal. One that passes every check gets a 400.
   * @param {Parameters<typeof socketPath>} where
   * @returns {Promise<string>}
   */
  whyNoSocket(...where) {
    const { token } = session;
    return request("GET", socketPath(...where)).catch((error) => {
      if (error.status !== 400) return error.message;
      if (token !== session.token) return "The socket did not open, since your token had expired.";
      return "The socket did not open. If a proxy is in front of the admin port, let it pass WebSockets.";
    });
  },
};
