// The frame around the pages, and the choice of page.

import { current, href, takeToken } from "./address.js";
import { Upgrading, api, session } from "./api.js";
import { showCluster } from "./cluster/page.js";
import { showInspector } from "./inspector/page.js";
import { showSignIn, signInAgain } from "./sign-in.js";
import { showTenantForm } from "./tenants/form.js";
import { showTenants } from "./tenants/list.js";
import { showTenant } from "./tenants/page.js";
import { h, page } from "./ui/dom.js";
import { icon } from "./ui/icons.js";
import { brand, failure, loading, messageOf, missing, pageHead } from "./ui/parts.js";

/** @import { Visit } from "./address.js" */

const THEME_KEY = "belfry.theme";
const SECTIONS = /** @type {const} */ ([
  ["cluster", "Cluster"],
  ["tenants", "Tenants"],
  ["inspector", "Inspector"],
]);

let visiting = new AbortController();

async function show() {
  visiting.abort();
  visiting = new AbortController();
  const { signal } = visiting;

  /** @type {string | undefined} */
  let complaint;
  const linked = takeToken();
  if (linked !== undefined) {
    session.signOut();
    await session.signIn(linked).catch((error) => (complaint = messageOf(error)));
    if (signal.aborted) return;
  }
  if (!session.token) return showSignIn(complaint, show);

  const { path, query } = current();
  const main = h("main", { tabindex: -1 });
  const isFirstPage = !document.querySelector("main");
  page.replaceChildren(topBar(path), main);
  scrollTo(0, 0);
  if (!isFirstPage) main.focus({ preventScroll: true });
  api.cluster().catch((error) => {
    // The page tells of any other failure itself.
    if (!(error instanceof Upgrading) || signal.aborted) return;
    visiting.abort();
    main.replaceChildren(pageHead("Upgrade under way"), failure(error, retryButton()));
  });
  await showPage(path, { main, query, signal });
}

/** @param {string} path @param {Visit} visit */
function showPage(path, visit) {
  const [, id, edit] = path.match(/^tenants\/([\w-]+)(\/edit)?$/) ?? [];
  if (id) return edit ? showEditor(visit, id) : showTenant(visit, id.toLowerCase());
  switch (path) {
    case "":
    case "cluster":
      return showCluster(visit);
    case "tenants":
      return showTenants(visit);
    case "new-tenant":
      return showTenantForm(visit);
    case "inspector":
      return showInspector(visit);
    default:
      return visit.main.append(...missing("No such page", href("cluster"), "Show the cluster"));
  }
}

/** @param {Visit} visit @param {string} id */
async function showEditor(visit, id) {
  const { main, signal } = visit;
  main.append(loading());
  // In this order, so that the keys are no older than the tag.
  const load = async () => ({ ...(await api.taggedTenant(id)), keysSet: await api.keys(id) });
  const found = await load().catch((error) => {
    if (signal.aborted) return;
    if (error.status === 404)
      return main.replaceChildren(...missing("No such tenant", href("tenants"), "Find a tenant"));
    main.replaceChildren(pageHead(id), failure(error, retryButton()));
  });
  if (!found || signal.aborted) return;
  main.replaceChildren();
  showTenantForm(visit, found);
}

function retryButton() {
  return h("button", { onclick: () => show() }, "Try again");
}

/** @param {string} path */
function topBar(path) {
  const section = path === "new-tenant" ? "tenants" : path.split("/")[0] || "cluster";
  const links = SECTIONS.map(([name, label]) =>
    h("a", { href: href(name), "aria-current": name === section && "page" }, icon(name), label),
  );
  /** @type {(name: "theme" | "exit", label: string, onclick: () => void) => Element} */
  const tool = (name, label, onclick) =>
    h("button", { class: "quiet square", title: label, "aria-label": label, onclick }, icon(name));
  return h(
    "header",
    { class: "top" },
    brand(),
    h("nav", { "aria-label": "Sections" }, links),
    h(
      "div",
      { class: "row tight" },
      tool("theme", "Switch between light and dark", switchTheme),
      tool("exit", "Sign out", signOut),
    ),
  );
}

function switchTheme() {
  const { dataset } = document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const next = (dataset.theme || system) === "dark" ? "light" : "dark";
  // Back on the system's theme, the console follows the system again.
  dataset.theme = next === system ? "" : next;
  localStorage.setItem(THEME_KEY, dataset.theme);
}

function signOut() {
  session.signOut();
  show();
}

document.documentElement.dataset.theme = localStorage.getItem(THEME_KEY) ?? "";
session.addEventListener("refused", () => signInAgain(signOut));
addEventListener("hashchange", () => show());
show();
