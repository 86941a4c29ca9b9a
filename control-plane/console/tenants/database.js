// A tenant's database: whether Belfry can use it, and what doctor finds there.

import { api } from "../api.js";
import { h, update } from "../ui/dom.js";
import { badge, card, messageOf, notice, unknownBecause } from "../ui/parts.js";
import { poll } from "../ui/poll.js";
import { errorProse } from "../ui/prose.js";
import { doctorCards } from "./doctor.js";

/** @import { Health, Tenant } from "../api.js" */

/** While no worker runs, each check costs the database a connection. */
const CHECK_MS = 10_000;

/** As `HOST:PORT/NAME`, if it has one. @param {Tenant} tenant */
export function addressOf({ extensions }) {
  const settings = extensions.at(0)?.settings;
  return settings && `${settings.db_host}:${settings.db_port}/${settings.db_name}`;
}

export class DatabasePanel {
  warning = h("div");
  cards = h("div", { class: "stack" });

  /** Absent until the first check has ended. @type {Health | undefined} */
  #health;
  /** Its settings, as JSON. */
  #shown = "";
  #watching = new AbortController();
  #signal;
  #onChange;

  /** @param {AbortSignal} signal @param {() => void} onChange */
  constructor(signal, onChange) {
    this.#signal = signal;
    this.#onChange = onChange;
  }

  /** What stands in place of the tenant's state, unless the database is known to be well. */
  get badge() {
    if (!this.#health) return badge("plain", "Checking…");
    if (!this.#health.error) return undefined;
    return this.#health.db_connected
      ? badge("bad", "Database fault")
      : badge("warn", "State unknown");
  }

  /** Starts afresh if its database is another than before. @param {Tenant} tenant */
  show(tenant) {
    const settings = JSON.stringify(tenant.extensions);
    if (settings === this.#shown) return;
    this.#stop();
    this.#shown = settings;
    const signal = AbortSignal.any([this.#signal, this.#watching.signal]);
    if (tenant.extensions.length === 0) {
      this.#health = { healthy: true, db_connected: false };
      return this.cards.replaceChildren(doctorCards(tenant, signal).findings);
    }

    let doctoring = new AbortController();
    /** @param {Health} health */
    const show = (health) => {
      const isNews =
        !this.#health ||
        isLost(this.#health) !== isLost(health) ||
        !this.#health.error !== !health.error;
      this.#health = health;
      update(
        this.warning,
        health.error &&
          notice("bad", ["The check of its database fails: ", errorProse(health.error)]),
      );
      // Doctor looks far less often, and what it last found may no longer hold.
      if (isNews) {
        doctoring.abort();
        doctoring = new AbortController();
        const { findings, slots } = doctorCards(
          tenant,
          AbortSignal.any([signal, doctoring.signal]),
        );
        this.cards.replaceChildren(findings, isLost(health) || !slots ? unknownSlots() : slots);
      }
      this.#onChange();
    };
    this.cards.replaceChildren();
    poll({
      load: () => api.health(tenant.external_id),
      show,
      fail: (error) => show({ healthy: false, db_connected: false, error: messageOf(error) }),
      intervalMs: CHECK_MS,
      signal,
    });
  }

  /** While the tenant itself cannot be read. */
  showUnknown() {
    this.#stop();
    this.cards.replaceChildren(unknownSlots());
  }

  #stop() {
    this.#watching.abort();
    this.#watching = new AbortController();
    this.#shown = "";
    this.#health = undefined;
    update(this.warning);
  }
}

/** @param {Health} health */
function isLost({ error, db_connected }) {
  return Boolean(error) && !db_connected;
}

function unknownSlots() {
  return card("Replication slots", null, unknownBecause("Any that exist go on holding WAL."));
}
