// Line icons on a grid of 16.

import { svg } from "./dom.js";

const CIRCLE = "M8 1.75a6.25 6.25 0 1 0 0 12.5a6.25 6.25 0 0 0 0-12.5Z";

const PATHS = {
  cluster: "M2.25 2.5h11.5v4.25H2.25ZM2.25 9.25h11.5v4.25H2.25ZM4.75 4.6h.01M4.75 11.4h.01",
  tenants:
    "M2.25 2.25h4.5v4.5h-4.5ZM9.25 2.25h4.5v4.5h-4.5ZM2.25 9.25h4.5v4.5h-4.5ZM9.25 9.25h4.5v4.5h-4.5Z",
  inspector: "M1.5 8h2.75L6 3l4 10 1.75-5h2.75",
  database:
    "M2.75 4c0-3 10.5-3 10.5 0s-10.5 3-10.5 0v8c0 3 10.5 3 10.5 0V4M2.75 8c0 3 10.5 3 10.5 0",
  theme: "M13.5 9.5A5.75 5.75 0 1 1 6.5 2.5a4.95 4.95 0 0 0 7 7Z",
  exit: "M6.25 2.5h-3.5v11h3.5M10.5 5l3 3-3 3M13.5 8h-7",
  search: "M7 2.25a4.75 4.75 0 1 0 0 9.5a4.75 4.75 0 0 0 0-9.5ZM10.5 10.5l3.25 3.25",
  plus: "M8 3v10M3 8h10",
  copy: "M5.75 5.75h7.75v7.75H5.75ZM10.25 3.5v-1H2.5v7.75h1",
  good: `${CIRCLE}M5.4 8.2l1.8 1.8 3.4-3.8`,
  bad: `${CIRCLE}M6 6l4 4M10 6l-4 4`,
  info: `${CIRCLE}M8 7.5V11M8 5h.01`,
  warn: "M8 2.25l6.25 11H1.75ZM8 6.75v2.5M8 11.25h.01",
};

/** @typedef {keyof typeof PATHS} IconName */

/** @param {IconName} name */
export function icon(name) {
  const attributes = { class: "icon", viewBox: "0 0 16 16", "aria-hidden": "true" };
  return svg("svg", attributes, svg("path", { d: PATHS[name] }));
}
