// The admin API: its types, its failures, and the token that this tab is signed in with.

/**
 * @typedef {{ id: number, address: string, voter: boolean }} Member
 * @typedef {{ name: string, region: string, address: string, client_address: string | null,
 *   state: "up" | "draining" | "down", load: number, connections: number }} ClusterNode
 * @typedef {{ leader: number | null, members: Member[], nodes: ClusterNode[] }} Cluster
 * @typedef {{ at: number, load: number, connections: number }} Sample
 * @typedef {{ name: string, routes: number, workers: number, history: Sample[] }} NodeActivity
 * @typedef {{ now: number, interval: number, nodes: NodeActivity[] }} Activity
 *
 * @typedef {{ used: number, limit: number }} Gauge
 * @typedef {{ connections: Gauge, events_per_second: Gauge, joins_per_second: Gauge,
 *   presence_events_per_second: Gauge }} Usage
 * @typedef {{ node: string, epoch: number, ready: boolean }} PlacedWorker
 * @typedef {{ connect: PlacedWorker | null, changes: PlacedWorker | null, routes: string[] }} Placement
 * @typedef {{ external_id: string, name: string, suspend: boolean, region: string | null,
 *   usage: Usage, placement: Placement }} FoundTenant
 * @typedef {{ total: number, tenants: FoundTenant[] }} TenantPage
 * @typedef {{ external_id: string, name: string, inserted_at: string, suspend: boolean,
 *   private_only: boolean, extensions: { type: string, settings: Record<string, unknown> }[] }
 *   & Record<string, unknown>} Tenant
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

/** Dispatches `refused` when the API stops taking the token. */
class Session extends EventTarget {
  get token() {
    return sessionStorage.getItem(TOKEN_KEY);
  }

  /** Keeps `pasted` if the API takes it. @param {string} pasted */
  async signIn(pasted) {
    const token = cleanToken(pasted);
    if (!/^[\w.-]+$/.test(token)) throw new Error("That is not a token. Paste the whole of one.");
    await request("GET", "cluster", undefined, token);
    sessionStorage.setItem(TOKEN_KEY, token);
  }

  signOut() {
    sessionStorage.removeItem(TOKEN_KEY);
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

/**
 * Resolves with the answer's `data`.
 * @param {string} method
 * @param {string} path
 * @param {unknown} [body]
 * @returns {Promise<any>}
 */
async function request(method, path, body, token = session.token) {
  const response = await fetch(urlOf(path), {
    method,
    headers: { authorization: `Bearer ${token}`, "content-type": "application/json" },
    body: JSON.stringify(body),
    cache: "no-store",
    signal: AbortSignal.timeout(TIMEOUT_MS),
  }).catch(() => {
    throw new ApiError("Belfry does not answer. Check that it runs, and that you can reach it.", 0);
  });
  const answer = await response.json().catch(() => null);
  if (response.ok) return answer?.data;

  // A node's 403, which a member passes on, has a body.
  if (response.status === 403 && !answer) {
    if (token === session.token) session.dispatchEvent(new Event("refused"));
    throw new ApiError("The token is not an admin token of this server, or has expired.", 403);
  }
  const faults = Object.entries(answer?.errors ?? {}).map((fault) => fault.join(" "));
  const message = answer?.message ?? answer?.error ?? faults.join("; ");
  throw new ApiError(
    message || `The answer was ${response.status}.`,
    response.status,
    answer?.errors,
  );
}

/** @param {string} id */
const tenantPath = (id) => `tenants/${encodeURIComponent(id)}`;

/** @param {string} node @param {string} tenant @param {string} apikey */
const socketPath = (node, tenant, apikey) =>
  `nodes/${encodeURIComponent(node)}/${tenantPath(tenant)}/websocket?` +
  new URLSearchParams({ vsn: "2.0.0", apikey });

export const api = {
  /** @type {() => Promise<Cluster>} */
  cluster: () => request("GET", "cluster"),
  /** @type {() => Promise<Activity>} */
  activity: () => request("GET", "cluster/activity"),
  /** @type {(node: string) => Promise<void>} */
  drain: (node) => request("POST", `nodes/${encodeURIComponent(node)}/drain`),

  /** @type {(query: Record<string, string>) => Promise<TenantPage>} */
  findTenants: (query) => request("GET", `cluster/tenants?${new URLSearchParams(query)}`),
  /** @type {(id: string) => Promise<Tenant>} */
  tenant: (id) => request("GET", tenantPath(id)),
  /** Creates or updates. @type {(id: string, fields: object) => Promise<Tenant>} */
  saveTenant: (id, fields) =>
    request("POST", "tenants", { tenant: { ...fields, external_id: id } }),
  /** @type {(id: string) => Promise<void>} */
  deleteTenant: (id) => request("DELETE", tenantPath(id)),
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
  whyNoSocket: (...where) =>
    request("GET", socketPath(...where)).catch((error) =>
      error.status === 400
        ? "The socket did not open. If a proxy is in front of the admin port, let it pass WebSockets."
        : error.message,
    ),
};
