// Tests that take turns on one server and its Postgres, which is too slow to start for each.

import { randomUUID } from "node:crypto";
import { after, before, test } from "node:test";

import { Database } from "./database.js";
import { Feed } from "./feed.js";
import { Link } from "./link.js";
import { Server } from "./server.js";
import { sign } from "./token.js";
import { User } from "./user.js";

export const READ = ["read broadcast", "read presence"];
export const WRITE = ["write broadcast", "write presence"];
export const MEMBER = [...READ, ...WRITE];
export const STREAM_READY = "Replication connection established";

const TIMEOUT_MS = 120_000;
const TENANT = {
  max_events_per_second: 100_000,
  max_joins_per_second: 1000,
  max_payload_size_in_kb: 100,
  private_only: false,
};

/**
 * Starts a server for the enclosing `describe`, and returns `scenario(name, body)`. `body` gets the
 * `server`, a `topic` and a `database` connection of its own, and:
 *
 * - `token(permissions, claims)`: a new user's token, with these permissions on the topic
 * - `room(token, config, options)`: a new client's `Room` on the topic, private and with acks
 * - `join(permissions, config, options)`: a new user's subscribed `room`
 * - `listen(config, options)`: a member's `room`, once broadcasts from the database reach it
 * - `feed(bindings, { claims, config, ...options })`: a new user's `Feed`, not yet subscribed
 * - `link()`: a `Link` to the server, whose `url` a user can be given
 * - `openDatabase()`: one more connection
 */
export function project() {
  const server = new Server({}, { postgres: true });

  before(async () => {
    await server.start();
    const database = await Database.open(server.dbUrl);
    await database
      .installPolicies()
      .then(() => Feed.prepare(database))
      .finally(() => database.close());
  });
  after(() => server.stop());

  return (name, body) =>
    test(name, { timeout: TIMEOUT_MS }, async (context) => {
      const opened = [];
      const logStart = server.log.length;
      try {
        await server.configure(TENANT);
        await body(await toolsFor(server, opened));
      } catch (failure) {
        context.diagnostic(`The server's log:\n${server.log.slice(logStart)}`);
        throw failure;
      } finally {
        await Promise.all(opened.map((resource) => resource.close()));
      }
    });
}

async function toolsFor(server, opened) {
  const keep = (resource) => {
    opened.push(resource);
    return resource;
  };
  const openDatabase = async () => keep(await Database.open(server.dbUrl));
  const database = await openDatabase();
  const topic = `room:${randomUUID()}`;

  const token = async (permissions, claims = {}) => {
    const sub = claims.sub ?? randomUUID();
    await database.permit(sub, topic, permissions);
    return sign(server.jwtSecret, undefined, { sub, ...claims });
  };
  const room = (token, config = {}, options = {}) =>
    keep(new User(server, { token, ...options })).room(topic, {
      private: true,
      ...config,
      broadcast: { ack: true, ...config.broadcast },
    });
  const join = async (permissions, config, options) =>
    room(await token(permissions), config, options).join();
  const listen = async (config = {}, options = {}) => {
    const broadcast = { replication_ready: true, ...config.broadcast };
    const listener = await join(MEMBER, { ...config, broadcast }, options);
    await listener.until("the stream", () => listener.notices.includes(STREAM_READY));
    return listener;
  };
  const feed = (bindings, { claims, config, ...options } = {}) => {
    const token = sign(server.jwtSecret, undefined, claims);
    return new Feed(keep(new User(server, { token, ...options })), database, bindings, config);
  };
  const link = async () => keep(await Link.open(server.url));
  return { server, topic, database, openDatabase, token, room, join, listen, feed, link };
}

/** Why a join is refused that no policy allows. */
export function unauthorized(topic) {
  return `Unauthorized: You do not have permissions to read from this Channel topic: ${topic}`;
}

/** The `n` of each payload that a room has heard. */
export function numbers(room) {
  return room.payloads.map(({ n }) => n);
}

/** From `first` to `last`, inclusive. */
export function range(first, last) {
  return Array.from({ length: last - first + 1 }, (_, index) => first + index);
}
