// Asks for an admin token.

import { session } from "./api.js";
import { h, page } from "./ui/dom.js";
import { field, form, holdOpen } from "./ui/forms.js";
import { brand, notice } from "./ui/parts.js";

/** @param {string | undefined} complaint @param {() => void} onSignedIn */
export function showSignIn(complaint, onSignedIn) {
  const token = tokenInput();
  const signIn = async () => {
    await session.signIn(token.value);
    onSignedIn();
  };
  document.title = "Sign in · Belfry";
  page.replaceChildren(
    h(
      "main",
      { class: "sign-in" },
      brand(),
      h(
        "div",
        { class: "card padded stack" },
        h("h1", {}, "Sign in to the console"),
        complaint && notice("bad", complaint),
        form(signIn, field("Admin token", token), h("button", { class: "primary" }, "Sign in")),
      ),
      h(
        "p",
        { class: "muted" },
        [h("code", {}, "belfry token --admin"), " makes a token, and "],
        [h("code", {}, "belfry dev"), " prints a link that is signed in. "],
        "The token is kept until you close this tab.",
      ),
    ),
  );
  token.focus();
}

/** Asks over the page, which stays as it is. @param {() => void} signOut */
export function signInAgain(signOut) {
  if (document.getElementById("sign-in-again")) return;
  const token = tokenInput();
  const dialog = h(
    "dialog",
    { id: "sign-in-again", "aria-label": "Sign in again" },
    form(
      () => session.signIn(token.value),
      h("h2", {}, "Sign in again"),
      notice("bad", "Your token is no longer accepted. The page is kept as you left it."),
      field("Admin token", token),
      h(
        "div",
        { class: "row end" },
        h("button", { type: "button", onclick: signOut }, "Sign out"),
        h("button", { class: "primary" }, "Sign in"),
      ),
    ),
  );
  document.body.append(dialog);
  dialog.showModal();
  const release = holdOpen(dialog);
  const end = () => {
    release();
    dialog.close();
    dialog.remove();
  };
  session.addEventListener("changed", end, { once: true });
}

function tokenInput() {
  return h("input", { type: "password", required: true });
}
