// Asks for an admin token.

import { session } from "./api.js";
import { h, page } from "./ui/dom.js";
import { field, form } from "./ui/forms.js";
import { brand, notice } from "./ui/parts.js";

/** @param {string | undefined} complaint @param {() => void} onSignedIn */
export function showSignIn(complaint, onSignedIn) {
  const token = h("input", { type: "password", required: true });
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
