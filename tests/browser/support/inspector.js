// The inspector's page, in its own words.

import { fill, press, shows } from "./browser.js";

export const state = (page) => page.locator(".watch > .card-head .badge");

/** The feed's lines of one kind, newest first. */
export const lines = (page, kind) => page.locator(`.feed summary:has(.${kind}) .line`);

export const present = (page) => page.getByRole("list", { name: "Present" }).getByRole("listitem");

export async function track(page, state) {
  await choose(page, "Tool", "Presence");
  await fill(page, { State: JSON.stringify(state) });
  await press(page, "Track");
}

export async function join(page, fields) {
  await fill(page, fields);
  await press(page, "Join");
}

/** A new window, joined to a channel of the tenant `dev`. */
export async function inspect(open, fields) {
  const page = await open("inspector?tenant=dev");
  await join(page, fields);
  await shows(state(page), "Joined");
  return page;
}

export function choose(page, group, name) {
  return page.getByRole("radiogroup", { name: group }).getByRole("radio", { name }).check();
}
