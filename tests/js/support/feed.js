// Tables that a test makes for itself, and channels that follow their changes.

import { randomUUID } from "node:crypto";

import { Room } from "./room.js";

export const SUBSCRIBED = "Subscribed to PostgreSQL";

const MARKS = "marks";

/** Makes a published table with a name of its own, and resolves with that. */
export async function createTable(database, columns, { policy, isPublished = true } = {}) {
  const name = `t_${randomUUID().replaceAll("-", "")}`;
  await database.query(`create table ${name} (${columns})`);
  if (policy) {
    await database.query(`alter table ${name} enable row level security`);
    await database.query(`create policy readers on ${name} for select using (${policy})`);
  }
  if (isPublished) await publish(database, name);
  return name;
}

export function publish(database, table) {
  return database.query(`alter publication supabase_realtime add table ${table}`);
}

/** A room with bindings. Their event is `*` and their schema `public`, unless they say otherwise. */
export class Feed extends Room {
  /** For each binding, what its callback was given. */
  byBinding;

  #database;
  #marks = new Set();

  /** Once for each database. */
  static async prepare(database) {
    await database.query(`create table ${MARKS} (id uuid primary key)`);
    await publish(database, MARKS);
  }

  constructor(user, database, bindings, { topic = randomUUID(), ...config } = {}) {
    super(user, topic, config);
    this.#database = database;
    this.byBinding = bindings.map((binding) => {
      const changes = [];
      this.#bind(binding, (change) => changes.push(change));
      return changes;
    });
    this.#bind({ table: MARKS }, (change) => this.#marks.add(change.new.id));
  }

  /** Those of the first binding. */
  get changes() {
    return this.byBinding[0];
  }

  /** Resolves with `changes`, once all that was committed so far has arrived. */
  async settled() {
    const id = randomUUID();
    await this.#database.query(`insert into ${MARKS} values ($1)`, id);
    await this.until("the mark", () => this.#marks.has(id));
    return this.changes;
  }

  #bind(binding, callback) {
    this.channel.on("postgres_changes", { event: "*", schema: "public", ...binding }, callback);
  }
}

/** Each change in short, such as `INSERT 1`. */
export function gists(changes) {
  return changes.map((change) => `${change.eventType} ${change.new.id ?? change.old.id}`);
}
