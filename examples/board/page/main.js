// Signs in, and starts the two halves of the page.

import { joinRoom } from "./room.js";
import { showTodos } from "./todos.js";

/** The stock build for a script tag. @type {typeof import("@supabase/supabase-js")} */
const { createClient } = Reflect.get(window, "supabase");

/** @param {string} id */
const element = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/** @param {string} message Empty once all is well */
const complain = (message) => void (element("trouble").textContent = message);

/** @param {string} name */
async function enter(name) {
  const response = await fetch(`/session?${new URLSearchParams({ name })}`);
  const session = await response.json();
  if (!response.ok) throw new Error(session.message);

  // At Supabase one client does both. Here Belfry has the channels, and server.js takes the writes.
  const options = { accessToken: async () => session.token };
  const realtime = createClient(session.url, session.key, options);
  const rest = createClient(location.origin, session.key, options);
  await realtime.realtime.setAuth();

  const me = { id: session.id, name: session.name };
  joinRoom(realtime, me, { online: element("online"), cursors: element("cursors") });
  showTodos(realtime, rest, me, {
    list: element("todos"),
    add: element("add"),
    template: element("todo"),
    complain,
  });
  element("board").hidden = false;
}

const name = new URLSearchParams(location.search).get("name");
if (name) await enter(name).catch((error) => complain(error.message));
element("enter").hidden = !element("board").hidden;
