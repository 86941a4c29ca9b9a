// Revokes a tenant's user, and lists those who are revoked.

import { api } from "../api.js";
import { h, update } from "../ui/dom.js";
import { counted, utc } from "../ui/format.js";
import { confirm, field, form, required } from "../ui/forms.js";
import { card, messageOf, toast } from "../ui/parts.js";
import { poll } from "../ui/poll.js";

/** @import { Revocation } from "../api.js" */

const MAX_SHOWN = 10;

/** There may be 10,000, and they seldom change. */
const REFRESH_MS = 30_000;

/** @param {string} id @param {AbortSignal} signal */
export function revocationsCard(id, signal) {
  const list = h("div");
  const user = h("input");
  const refresh = poll({
    load: () => api.revocations(id),
    show: (revocations) => update(list, revocationList(revocations, lift)),
    fail: (error) => update(list, h("p", { class: "muted" }, `Unknown. ${messageOf(error)}`)),
    intervalMs: REFRESH_MS,
    signal,
  });

  /** Resolves with whether it was done. @param {string} sub */
  function revoke(sub) {
    return confirm({
      question: `Revoke ${sub}?`,
      consequence:
        "The user's sockets close, and the tokens that it was issued until now are refused. " +
        "A newer token is admitted, so also end its session with your auth server.",
      verb: "Revoke",
      async action() {
        await api.revoke(id, sub).finally(refresh);
        toast(`${sub} is revoked`);
      },
    });
  }

  /** @param {string} sub */
  function lift(sub) {
    confirm({
      question: `End the revocation of ${sub}?`,
      consequence: "Its earlier tokens are admitted again, unless they have expired.",
      verb: "End it",
      action: () => api.unrevoke(id, sub).finally(refresh),
    });
  }

  const asking = form(
    async () => {
      if (await revoke(required(user, "Give the user's id."))) user.value = "";
    },
    field("User id", user, ["The ", h("code", {}, "sub"), " claim of the user's tokens."]),
    h("div", { class: "row end" }, h("button", {}, "Revoke")),
  );
  return {
    element: card("Revoked users", null, h("div", { class: "padded stack" }, list, asking)),
    revoke,
  };
}

/** @param {Revocation[]} revocations @param {(sub: string) => void} lift */
function revocationList(revocations, lift) {
  if (revocations.length === 0) return h("p", { class: "muted" }, "Nobody is revoked.");
  const latest = revocations.toSorted((one, other) =>
    other.revoked_at.localeCompare(one.revoked_at),
  );
  const items = latest.slice(0, MAX_SHOWN).map(({ sub, revoked_at, until }) =>
    h(
      "li",
      { "data-key": sub },
      h(
        "div",
        {},
        h("strong", {}, sub),
        h("small", {}, utc(revoked_at), until && `, until ${utc(until)}`),
      ),
      h(
        "button",
        {
          class: "small",
          "aria-label": `End the revocation of ${sub}`,
          onclick: () => lift(sub),
        },
        "End",
      ),
    ),
  );
  const rest = revocations.length - items.length;
  const command = h("code", {}, "belfry tenant revocations");
  return [
    h("ul", { class: "people" }, items),
    rest > 0 &&
      h("p", { class: "muted" }, `And ${counted(rest, "other")}, which `, command, " lists."),
  ];
}
