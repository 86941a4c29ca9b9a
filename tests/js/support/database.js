// The tenant's database, as its owner uses it.

import { randomUUID } from "node:crypto";
import { readFile } from "node:fs/promises";

import pg from "pg";

import { MARKER } from "./room.js";
import { until } from "./wait.js";

/** A tenant's `extensions` for the database at `url`, without TLS. `others` add to its settings. */
export function extensionsFor(url, others = {}) {
  const { hostname, port, pathname, username, password } = new URL(url);
  const settings = {
    db_host: hostname,
    db_port: port,
    db_name: pathname.slice(1),
    db_user: username,
    db_password: password,
    region: "eu",
    ssl_enforced: false,
    ...others,
  };
  return [{ type: "postgres_cdc_rls", settings }];
}

/** Creates a database beside the one at `url`, and resolves with its own URL. */
export async function createDatabase(url, name) {
  const owner = await Database.open(url);
  await owner.query(`create database ${pg.escapeIdentifier(name)}`).finally(() => owner.close());
  return new URL(name, url).href;
}

export class Database {
  /** The text of each warning that Postgres has sent on this connection. */
  warnings = [];

  #client;

  static async open(url) {
    const database = new Database();
    database.#client = new pg.Client(url);
    database.#client.on("notice", ({ message }) => database.warnings.push(message));
    await database.#client.connect();
    return database;
  }

  /** Resolves with the rows. */
  async query(text, ...values) {
    return (await this.#client.query(text, values)).rows;
  }

  async becomesTrue(condition, ...values) {
    const holds = async () =>
      (await this.query(`select ${condition} as holds`, ...values))[0].holds;
    await until(condition, holds, () => values);
  }

  becomesMigrated() {
    return this.becomesTrue("to_regclass('realtime.messages') is not null");
  }

  /** Waits for the server's migration, then installs `permissions.sql`. */
  async installPolicies() {
    await this.becomesMigrated();
    await this.query(await readFile(new URL("permissions.sql", import.meta.url), "utf8"));
  }

  /** Replaces what a user may do on a topic. */
  async permit(userId, topic, permissions) {
    await this.query("delete from permissions where user_id = $1 and topic = $2", userId, topic);
    await this.query(
      "insert into permissions select $1, $2, unnest($3::text[])",
      userId,
      topic,
      permissions,
    );
  }

  /** Also lets anyone read and write `topic` for whom the SQL `condition` holds. */
  async allowIf(topic, condition) {
    const rule = `case when topic = ${pg.escapeLiteral(topic)} then ${condition} end`;
    await this.query(`create policy "${randomUUID()}" on realtime.messages using (${rule})`);
  }

  send(topic, payload, { event = "said", isPrivate = true } = {}) {
    const call = "select realtime.send(payload => $1, event => $2, topic => $3, private => $4)";
    return this.query(call, JSON.stringify(payload), event, topic, isPrivate);
  }

  /** What `realtime.messages` holds for a topic, markers aside, oldest first. */
  stored(topic) {
    return this.query(
      `select *, extract(epoch from expires_at - inserted_at)::float as ttl from realtime.messages
       where topic = $1 and event is distinct from $2 order by inserted_at`,
      topic,
      MARKER,
    );
  }

  /** Whatever was committed before, and `listeners` have not heard after this, is not coming. */
  async flushTo(...listeners) {
    for (const room of listeners) {
      const id = randomUUID();
      await this.send(
        room.channel.subTopic,
        { id },
        { event: MARKER, isPrivate: room.channel.private },
      );
      await room.hearsMarker(id);
    }
  }

  close() {
    return this.#client.end();
  }
}
