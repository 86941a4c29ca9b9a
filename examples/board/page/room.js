// Who is online, by presence, and their cursors, by broadcast.

/** @import { SupabaseClient } from "@supabase/supabase-js" */

/** A pointer moves far more often than others need to hear. */
const CURSOR_MS = 40;

/**
 * @param {SupabaseClient} supabase
 * @param {{ name: string }} me
 * @param {{ online: HTMLElement, cursors: HTMLElement }} page
 */
export function joinRoom(supabase, me, { online, cursors }) {
  // One for each window, since a user may have several.
  const key = crypto.randomUUID();
  const room = supabase.channel("board", { config: { presence: { key } } });
  /** @type {Map<string, HTMLElement>} */
  const others = new Map();

  function showPresent() {
    const state = /** @type {Record<string, { name?: string }[]>} */ (room.presenceState());
    const names = new Set(Object.values(state).map(([{ name }]) => `${name}`));
    online.replaceChildren(...[...names].sort().map((name) => tag("li", name)));

    for (const gone of others.keys()) if (!state[gone]) others.delete(gone);
    for (const [other, [{ name }]] of Object.entries(state)) {
      if (other !== key && !others.has(other)) others.set(other, tag("span", `${name}`));
    }
    cursors.replaceChildren(...others.values());
  }

  room
    .on("presence", { event: "sync" }, showPresent)
    .on("broadcast", { event: "cursor" }, ({ payload: { from, x, y } }) => {
      others.get(from)?.style.setProperty("translate", `${Number(x)}px ${Number(y)}px`);
    })
    // A rejoin starts with no entry, so this tracks every time.
    .subscribe((status) => status === "SUBSCRIBED" && room.track({ name: me.name }));

  /** @type {{ x: number, y: number } | undefined} */
  let unsent;
  addEventListener("pointermove", ({ clientX, clientY }) => {
    // From the board's corner, so that windows of any size agree.
    const { left, top } = cursors.getBoundingClientRect();
    unsent = { x: Math.round(clientX - left), y: Math.round(clientY - top) };
  });
  setInterval(() => {
    if (!unsent || room.state !== "joined") return;
    room.send({ type: "broadcast", event: "cursor", payload: { from: key, ...unsent } });
    unsent = undefined;
  }, CURSOR_MS);
}

/** An element with a name, in that name's colour. @param {string} kind @param {string} name */
function tag(kind, name) {
  const element = Object.assign(document.createElement(kind), { textContent: name });
  const hue = [...name].reduce((hash, letter) => (hash * 37 + letter.charCodeAt(0) * 83) % 360, 0);
  element.style.setProperty("--hue", `${hue}`);
  return element;
}
