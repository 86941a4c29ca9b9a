// One channel on a socket of its own, in wire format 2.0.0. Like a stock client, it rejoins after an
// interruption, and tracks again. Unlike one, it reports every message and why a handshake failed,
// and gives up.

import { api } from "../api.js";
import { parseExactly } from "../ui/format.js";
import { messageOf } from "../ui/parts.js";

/**
 * @typedef {object} Target
 * @property {string} tenant
 * @property {string} name
 * @property {string} node Empty for any that is up
 * @property {object} config
 * @property {() => Promise<string>} token Asked at each join, since a minted one expires
 *
 * @typedef {"joining" | "joined" | "rejoining" | "refused" | "left"} State
 *
 * @typedef {object} Listener
 * @property {(state: State, detail: string) => void} onState
 * @property {(event: string, payload: any) => void} onMessage A broadcast's own `payload` is a
 *   `Uint8Array` if it is raw bytes
 * @property {(error: unknown) => void} onUntracked Its presence was refused after a rejoin
 */

const REPLY_MS = 15_000;
const HEARTBEAT_MS = 25_000;
/** The wait before each try. After the last, it gives up. */
const REJOIN_MS = [1_000, 2_000, 5_000, 10_000, 10_000, 10_000, 10_000];
const JOIN_REF = "join";

/** Refusals of a join that the same join would get again. */
const LASTING =
  /^(Unauthorized|PrivateOnly|No tenant has)|Token has (expired|been revoked)|JWT signature|not a valid JWT/;

/** The server's binary frame: this, three lengths, an encoding, and then the fields. */
const BINARY_BROADCAST = 4;
const BINARY_HEAD_BYTES = 5;
const RAW_ENCODING = 0;

/** The server's answer to a message. `code` is empty unless it gave one in the place of words. */
export class Refusal extends Error {
  /** @param {{ reason?: string, error?: string }} response */
  constructor({ reason, error = "unauthorized" }) {
    super(reason ?? `The server refused it: ${error}`);
    this.code = reason === undefined ? error : "";
  }
}

export class Channel {
  #target;
  #listener;
  /** Aborted when the present attempt, with its socket and its timers, is over. */
  #attempt = new AbortController();
  /** @type {WebSocket | undefined} */
  #socket;
  /** @type {Map<string, (reply: { status: string, response: any }) => void>} */
  #awaited = new Map();
  #lastRef = 0;
  /** Since the last join that succeeded. Undefined before the first. @type {number | undefined} */
  #failures;
  /** The presence that the server last accepted. @type {object | undefined} */
  #tracked;
  /** The server says why it ends a channel in the message before. */
  #lastError = "";

  /** @param {Target} target @param {Listener} listener */
  constructor(target, listener) {
    this.#target = target;
    this.#listener = listener;
    listener.onState("joining", "");
    this.#join();
  }

  /**
   * This and the next two resolve once the server has accepted it.
   * @param {string} event
   * @param {unknown} payload
   */
  broadcast(event, payload) {
    return this.#push("broadcast", event, payload);
  }

  /** @param {object} state */
  async track(state) {
    await this.#push("presence", "track", state);
    this.#tracked = state;
  }

  untrack() {
    this.#tracked = undefined;
    return this.#push("presence", "untrack");
  }

  leave() {
    this.#end("left", "");
  }

  get #topic() {
    return `realtime:${this.#target.name}`;
  }

  /** @param {"broadcast" | "presence"} type @param {string} event @param {unknown} [payload] */
  #push(type, event, payload) {
    return this.#call(this.#topic, type, { type, event, payload });
  }

  async #join() {
    this.#attempt = new AbortController();
    const { signal } = this.#attempt;
    const giveUp = () => this.#failJoin("The server has not answered the join.");
    const timer = setTimeout(giveUp, REPLY_MS);
    signal.addEventListener("abort", () => clearTimeout(timer));
    try {
      const { tenant, config } = this.#target;
      const [node, token] = await Promise.all([this.#chooseNode(), this.#target.token()]);
      signal.throwIfAborted();
      await this.#open([node, tenant, token], signal);
      await this.#call(this.#topic, "phx_join", { config }, () => {
        clearTimeout(timer);
        this.#failures = 0;
        this.#listener.onState("joined", `Through the node ${node}`);
      });
    } catch (error) {
      if (!signal.aborted) this.#failJoin(messageOf(error));
      return;
    }
    if (this.#tracked) await this.#trackAgain(this.#tracked, signal);
  }

  /** @param {object} state @param {AbortSignal} signal */
  async #trackAgain(state, signal) {
    try {
      await this.#push("presence", "track", state);
    } catch (error) {
      if (signal.aborted) return;
      this.#tracked = undefined;
      this.#listener.onUntracked(error);
    }
  }

  async #chooseNode() {
    if (this.#target.node) return this.#target.node;
    const up = (await api.cluster()).nodes.filter(({ state }) => state === "up");
    if (up.length === 0) throw new Error("No node is up. Start one, then join again.");
    return up[Math.floor(Math.random() * up.length)].name;
  }

  /** @param {Parameters<typeof api.openSocket>} where @param {AbortSignal} signal */
  async #open(where, signal) {
    const socket = Object.assign(api.openSocket(...where), { binaryType: "arraybuffer" });
    signal.addEventListener("abort", () => socket.close());
    const isOpen = await new Promise((resolve) => {
      socket.onopen = () => resolve(true);
      socket.onclose = () => resolve(false);
    });
    signal.throwIfAborted();
    if (!isOpen) throw new Error(await api.whyNoSocket(...where));

    this.#socket = socket;
    socket.addEventListener("message", ({ data }) => this.#receive(data), { signal });
    /** @param {CloseEvent} close */
    const onClose = ({ code, reason }) =>
      this.#fail(`The socket closed: ${reason || `code ${code}`}`);
    socket.addEventListener("close", onClose, { signal });
    const beat = () =>
      this.#call("phoenix", "heartbeat", {}).catch(
        (error) => signal.aborted || this.#fail(error.message),
      );
    const heart = setInterval(beat, HEARTBEAT_MS);
    signal.addEventListener("abort", () => clearInterval(heart));
  }

  /**
   * @param {string} topic
   * @param {string} event
   * @param {object} payload
   * @param {() => void} [onOk] Runs before the next message is read
   * @returns {Promise<void>}
   */
  #call(topic, event, payload, onOk) {
    const ref = event === "phx_join" ? JOIN_REF : `${++this.#lastRef}`;
    return new Promise((resolve, reject) => {
      if (!this.#socket) throw new Error("Join a channel first.");
      const giveUp = () => this.#awaited.get(ref)?.(refusal("The server has not replied."));
      const timer = setTimeout(giveUp, REPLY_MS);
      this.#awaited.set(ref, ({ status, response }) => {
        clearTimeout(timer);
        this.#awaited.delete(ref);
        if (status === "ok") resolve(onOk?.());
        else reject(new Refusal(response));
      });
      this.#socket.send(JSON.stringify([JOIN_REF, ref, topic, event, payload]));
    });
  }

  /** @param {string | ArrayBuffer} data */
  #receive(data) {
    if (typeof data !== "string") {
      const bytes = new Uint8Array(data);
      if (bytes[0] === BINARY_BROADCAST)
        this.#listener.onMessage("broadcast", decodeBroadcast(bytes));
      return;
    }
    const [, ref, , event, payload] = parseExactly(data);
    const lastError = this.#lastError;
    this.#lastError = event === "system" && payload.status === "error" ? payload.message : "";
    if (event === "phx_reply") this.#awaited.get(ref)?.(payload);
    else if (event === "phx_error") this.#fail(`Interrupted: ${payload.reason}`);
    else if (event === "phx_close")
      this.#end("refused", `The server has ended the channel. ${lastError}`.trim());
    else this.#listener.onMessage(event, payload);
  }

  /** @param {string} cause */
  #failJoin(cause) {
    if (LASTING.test(cause)) this.#end("refused", cause);
    else this.#fail(cause);
  }

  /** A first join that fails is the user's to correct. @param {string} cause */
  #fail(cause) {
    if (this.#failures === undefined) return this.#end("refused", cause);
    if (this.#failures === REJOIN_MS.length)
      return this.#end("refused", `Gave up after ${REJOIN_MS.length} tries. ${cause}`);
    this.#end("rejoining", cause);
    this.#attempt = new AbortController();
    const timer = setTimeout(() => this.#join(), REJOIN_MS[this.#failures++]);
    this.#attempt.signal.addEventListener("abort", () => clearTimeout(timer));
  }

  /** @param {State} state @param {string} detail */
  #end(state, detail) {
    this.#attempt.abort();
    this.#socket = undefined;
    this.#awaited.forEach((settle) => settle(refusal(detail || "The channel was left.")));
    this.#listener.onState(state, detail);
  }
}

/** @param {string} reason */
function refusal(reason) {
  return { status: "error", response: { reason } };
}

/** Into the shape of a text broadcast. @param {Uint8Array} frame */
function decodeBroadcast(frame) {
  const [, topicLength, eventLength, metaLength, encoding] = frame;
  const eventAt = BINARY_HEAD_BYTES + topicLength;
  const [metaAt, payloadAt] = [eventAt + eventLength, eventAt + eventLength + metaLength];
  /** @type {(from: number, to?: number) => string} */
  const text = (from, to) => new TextDecoder().decode(frame.subarray(from, to));
  return {
    event: text(eventAt, metaAt),
    payload: encoding === RAW_ENCODING ? frame.subarray(payloadAt) : parseExactly(text(payloadAt)),
    meta: metaLength > 0 ? parseExactly(text(metaAt, payloadAt)) : undefined,
  };
}
