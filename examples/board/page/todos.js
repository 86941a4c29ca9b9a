// A list that stays equal to what this user may select, from the channel's events alone.

/** @import { SupabaseClient } from "@supabase/supabase-js" */
/** @typedef {{ id: number, owner: string, author: string, title: string, done: boolean, shared: boolean }} Todo */

/**
 * @param {SupabaseClient} realtime
 * @param {SupabaseClient} rest
 * @param {{ id: string }} me
 * @param {{ list: HTMLElement, add: HTMLElement, template: HTMLElement, complain: (message: string) => void }} page
 */
export function showTodos(realtime, rest, me, { list, add, template, complain }) {
  /** @type {Map<number, Todo>} */
  let todos = new Map();
  /** A join's rows, until they are all there. @type {Map<number, Todo> | undefined} */
  let snapshot;

  // `snapshot` sends the rows that exist as inserts. `leave` sends a delete when a row is unshared.
  const binding = /** @type {const} */ ({
    event: "*",
    schema: "public",
    table: "board_todos",
    snapshot: true,
    leave: true,
  });
  realtime
    .channel("todos")
    .on("postgres_changes", binding, (change) => {
      const rows = snapshot ?? todos;
      if (change.eventType === "DELETE") rows.delete(change.old.id);
      else rows.set(change.new.id, /** @type {Todo} */ (change.new));
      if (!snapshot) draw();
    })
    .on("system", {}, ({ status, message }) => {
      if (status === "error") complain(message);
      if (message !== "Snapshot complete" || !snapshot) return;
      [todos, snapshot] = [snapshot, undefined];
      list.ariaBusy = null;
      draw();
    })
    .subscribe((status, error) => {
      // Every join brings a new snapshot, which heals whatever was missed. While the database is
      // down none comes, and the last list stays.
      if (status === "SUBSCRIBED") snapshot = new Map();
      list.ariaBusy = "true";
      complain(status === "SUBSCRIBED" ? "" : `Reconnecting to Belfry… ${error?.message ?? ""}`);
    });

  const table = () => rest.from("board_todos");
  /** The page changes only when the change comes back. @param {PromiseLike<{ error: Error | null }>} request */
  const write = async (request) => complain((await request).error?.message ?? "");

  add.onsubmit = (event) => {
    event.preventDefault();
    const input = part(add, "input");
    if (input.value.trim()) write(table().insert({ title: input.value.trim() }));
    input.value = "";
  };

  function draw() {
    const focused = document.activeElement?.id;
    list.replaceChildren(...[...todos.values()].sort((one, other) => one.id - other.id).map(item));
    if (focused) document.getElementById(focused)?.focus();
  }

  /** @param {Todo} todo */
  function item({ id, owner, author, title, done, shared }) {
    const row = document.importNode(/** @type {HTMLTemplateElement} */ (template).content, true);
    const isMine = owner === me.id;
    part(row, ".title").textContent = title;
    part(row, ".author").textContent = isMine ? "" : author;
    Object.assign(part(row, "input"), {
      id: `done-${id}`,
      checked: done,
      onclick(/** @type {Event} */ event) {
        event.preventDefault();
        write(table().update({ done: !done }).eq("id", id));
      },
    });
    Object.assign(part(row, ".share"), {
      id: `share-${id}`,
      hidden: !isMine,
      textContent: shared ? "Unshare" : "Share",
      onclick: () => write(table().update({ shared: !shared }).eq("id", id)),
    });
    Object.assign(part(row, ".delete"), {
      id: `delete-${id}`,
      hidden: !isMine,
      onclick: () => write(table().delete().eq("id", id)),
    });
    return row;
  }
}

/** @param {ParentNode} parent @param {string} selector */
function part(parent, selector) {
  return /** @type {HTMLInputElement} */ (parent.querySelector(selector));
}
