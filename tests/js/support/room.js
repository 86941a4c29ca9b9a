// One channel of a user, and all that the client told the app about it.

import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { inspect, isDeepStrictEqual } from "node:util";

export const MARKER = "marker";

export class Room {
  user;
  channel;
  /** What the subscribe callback was given, and the message of each error that came with it. */
  statuses = [];
  errors = [];
  /** Broadcasts other than markers. */
  messages = [];
  /** The text of each `system` message. */
  notices = [];
  /** Presence callbacks, in order. */
  presenceEvents = [];

  #markers = new Set();

  /** Listens for presence only if `config` mentions it, since a listener turns it on. */
  constructor(user, topic, config = {}) {
    this.user = user;
    this.channel = user.supabase
      .channel(topic, { config })
      .on("system", {}, ({ message }) => this.notices.push(message))
      .on("broadcast", { event: "*" }, (message) => {
        if (message.event === MARKER) this.#markers.add(message.payload.id);
        else this.messages.push(message);
      });
    if (config.presence) {
      this.channel.on("presence", { event: "*" }, (event) => this.presenceEvents.push(event));
    }
  }

  get payloads() {
    return this.messages.map((message) => message.payload);
  }

  /** Who is present: for each key, what was tracked under it. */
  get roster() {
    const entries = Object.entries(this.channel.presenceState());
    return Object.fromEntries(entries.map(([key, metas]) => [key, tracked(metas)]));
  }

  /** Subscribes, and expects to be let in at the first try. */
  async join() {
    await this.#subscribe();
    assert.equal(this.statuses[0], "SUBSCRIBED", this.errors[0]);
    return this;
  }

  /** Subscribes, and resolves with the reason why that was refused. */
  async refusal() {
    await this.#subscribe();
    assert.equal(this.statuses[0], "CHANNEL_ERROR");
    return this.errors[0];
  }

  /** The latest reply to the user that was not empty, most of which the client hides. */
  get lastResponse() {
    return this.user
      .received("phx_reply")
      .findLast(({ response }) => Object.keys(response).length > 0)?.response;
  }

  send(event, payload, options) {
    return this.channel.send({ type: "broadcast", event, payload, ...options });
  }

  /**
   * Sends a marker and waits until it has reached `listeners`. Order is kept, so whatever this room
   * sent before, and they have not heard by then, is not coming.
   */
  async flushTo(...listeners) {
    const id = randomUUID();
    assert.equal(await this.send(MARKER, { id }), "ok");
    for (const room of listeners) await room.hearsMarker(id);
  }

  hearsMarker(id) {
    return this.until("the marker", () => this.#markers.has(id));
  }

  /** Resolves with the payloads heard, once there are `count` or more. */
  async hears(count) {
    await this.until(`${count} broadcasts`, () => this.messages.length >= count);
    return this.payloads;
  }

  async sees(roster) {
    await this.until(`the roster ${inspect(roster)}`, () => isDeepStrictEqual(this.roster, roster));
  }

  async reportsError(pattern) {
    await this.until(`the error ${pattern}`, () => this.errors.some((text) => pattern.test(text)));
  }

  /** Waits for a second `SUBSCRIBED`, which must come without the channel ever closing. */
  async recovers() {
    await this.until("the channel to rejoin", () => this.statuses.lastIndexOf("SUBSCRIBED") > 0);
    const changes = this.statuses.filter((status, index) => status !== this.statuses[index - 1]);
    assert.deepEqual(changes, ["SUBSCRIBED", "CHANNEL_ERROR", "SUBSCRIBED"]);
  }

  until(what, check) {
    return this.user.until(`${what} on ${this.channel.topic}`, check, () => {
      const { statuses, errors, notices, roster, messages } = this;
      const broadcasts = { count: messages.length, last: messages.slice(-5) };
      return { statuses, errors, notices, roster, broadcasts };
    });
  }

  async #subscribe() {
    await this.user.hasToken();
    this.channel.subscribe((status, error) => {
      this.statuses.push(status);
      if (error) this.errors.push(error.message);
    });
    await this.until("an answer to the join", () => this.statuses.length > 0);
  }
}

/** The objects that were tracked, without the reference that the server gives each. */
export function tracked(metas) {
  return metas.map((meta) => {
    const copy = { ...meta };
    delete copy.presence_ref;
    return copy;
  });
}
