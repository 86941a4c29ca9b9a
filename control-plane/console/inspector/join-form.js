// Which channel to join, as whom, and which table to watch.

import { api, cleanToken } from "../api.js";
import { h, update } from "../ui/dom.js";
import { parseExactly } from "../ui/format.js";
import { Invalid, field, newId, options, readObject, required } from "../ui/forms.js";

/** @import { Target } from "./channel.js" */

/**
 * @typedef {Pick<Target, "tenant" | "token"> & { who: string, sub: string }} Identity
 * @typedef {{ table: string, filter?: string, snapshot?: boolean, leave?: boolean }} Watched
 * @typedef {Target & Identity & { isPrivate: boolean, watched?: Watched }} Join
 */

const ROLES = ["anon", "authenticated", "service_role"];
const SUGGESTIONS = 20;

export class JoinForm {
  /** These are kept in the address. Claims and tokens are not, since links are passed around. */
  #linked = {
    tenant: h("input"),
    channel: h("input", { placeholder: "lobby" }),
    private: h("input", { type: "checkbox" }),
    role: h("input"),
    sub: h("input", { placeholder: "None" }),
    table: h("input", { placeholder: "public.todos" }),
    filter: h("input", { placeholder: "id=eq.7" }),
    snapshot: h("input", { type: "checkbox" }),
    leave: h("input", { type: "checkbox" }),
  };
  #claims = h("textarea", { rows: 2, placeholder: '{ "team": 7 }' });
  #token = h("input", { type: "password" });
  #node = h("select", {}, options([["", "Any that is up"]]));
  #tenants = h("datalist", { id: newId() });

  /** @param {URLSearchParams} query */
  constructor(query) {
    const inputs = this.#linked;
    for (const [name, input] of Object.entries(inputs)) {
      if (input.type === "checkbox") input.checked = query.has(name);
      else input.value = query.get(name) ?? "";
    }
    const roles = h("datalist", { id: newId() }, options(ROLES.map((role) => [role, ""])));
    inputs.role.setAttribute("list", roles.id);
    inputs.tenant.setAttribute("list", this.#tenants.id);
    // As with `belfry token`.
    const implyRole = () =>
      (inputs.role.placeholder = inputs.sub.value.trim() ? "authenticated" : "anon");
    inputs.sub.oninput = implyRole;
    implyRole();
    inputs.tenant.oninput = () => this.#suggestTenants();
    this.#token.oninput = () => {
      for (const unused of [inputs.role, inputs.sub, this.#claims])
        unused.disabled = this.#token.value !== "";
    };

    /** @type {(title: string, ...fields: Element[]) => Element} */
    const group = (title, ...fields) =>
      h("fieldset", {}, h("legend", {}, title), h("div", { class: "stack" }, fields));
    this.fields = [
      field("Tenant", inputs.tenant),
      field("Channel", inputs.channel),
      field("Private", inputs.private),
      group("Join as", field("Role", inputs.role), field("User id", inputs.sub)),
      group(
        "Postgres Changes (optional)",
        field("Table", inputs.table),
        field("Filter", inputs.filter),
      ),
      h(
        "details",
        { open: inputs.snapshot.checked || inputs.leave.checked },
        h("summary", {}, "More options"),
        h(
          "div",
          { class: "stack" },
          field("Start with a snapshot", inputs.snapshot),
          field("Tell of rows that leave", inputs.leave),
          field("More claims", this.#claims),
          field("A user's own token", this.#token, "In place of the role, the id and the claims."),
          field("Node", this.#node),
        ),
      ),
      roles,
      this.#tenants,
    ];
    this.#suggestTenants().then((only) => (inputs.tenant.value ||= only ?? ""));
    this.#offerNodes();
  }

  /** For the address. */
  query() {
    /** @param {HTMLInputElement} input */
    const text = (input) =>
      input.type === "checkbox" ? (input.checked ? "true" : "") : input.value.trim();
    return Object.fromEntries(
      Object.entries(this.#linked).map(([name, input]) => [name, text(input)]),
    );
  }

  /** This and the methods that it calls throw `Invalid` where the form lacks something. @returns {Join} */
  target() {
    const { table, filter } = this.#linked;
    const [identity, name, { isPrivate }] = [this.identity(), this.name(), this];
    const watched = table.value.trim() || filter.value.trim() ? this.watched() : undefined;
    const bindings = [];
    if (watched) {
      const [schema, ...rest] = watched.table.split(".");
      bindings.push({ ...watched, event: "*", schema, table: rest.join(".") });
    }
    const config = {
      private: isPrivate,
      broadcast: { self: true, ack: true },
      presence: { enabled: true, key: identity.sub || "console" },
      postgres_changes: bindings,
    };
    return { ...identity, name, config, node: this.#node.value, isPrivate, watched };
  }

  /** @returns {Identity} */
  identity() {
    const { role, sub } = this.#linked;
    const tenant = required(this.#linked.tenant, "Name the tenant.");
    const own = cleanToken(this.#token.value);
    const claims = !own && {
      role: role.value.trim() || role.placeholder,
      sub: sub.value.trim() || undefined,
      ...readObject(this.#claims),
    };
    const mint = async () => {
      const minted = await api.mintToken(tenant, claims || {}).catch((error) => {
        throw error.status === 404 ? new Error(`No tenant has the id “${tenant}”.`) : error;
      });
      return minted.token;
    };
    const { role: named, sub: user } = claims || claimsOf(own);
    const id = typeof user === "string" ? user : (JSON.stringify(user ?? undefined) ?? "");
    const who = [typeof named === "string" && named, id].filter(Boolean).join(" ");
    return { tenant, token: own ? async () => own : mint, who: who || "the pasted token", sub: id };
  }

  name() {
    return required(this.#linked.channel, "Name the channel.").replace(/^realtime:/, "");
  }

  get isPrivate() {
    return this.#linked.private.checked;
  }

  /** @returns {Watched} */
  watched() {
    const table = required(this.#linked.table, "Name the table.");
    if (table.startsWith(".") || table.endsWith(".")) {
      throw new Invalid([this.#linked.table, "Write it as schema.table."]);
    }
    return {
      table: table.includes(".") ? table : `public.${table}`,
      filter: this.#linked.filter.value.trim() || undefined,
      snapshot: this.#linked.snapshot.checked || undefined,
      leave: this.#linked.leave.checked || undefined,
    };
  }

  /** Resolves with the tenant, if just one matches. A failure shows when joining. */
  async #suggestTenants() {
    const search = this.#linked.tenant.value;
    const found = await api.findTenants({ search, limit: `${SUGGESTIONS}` }).catch(() => undefined);
    if (!found || search !== this.#linked.tenant.value) return;
    update(
      this.#tenants,
      options(found.tenants.map(({ external_id: id, name }) => [id, name === id ? "" : name])),
    );
    return found.total === 1 ? found.tenants[0].external_id : undefined;
  }

  async #offerNodes() {
    const cluster = await api.cluster().catch(() => undefined);
    const up = cluster?.nodes.filter(({ state }) => state === "up") ?? [];
    // One that was chosen before the page was left is there already.
    const others = up.filter(({ name }) => name !== this.#node.value);
    this.#node.append(...options(others.map(({ name, region }) => [name, `${name} (${region})`])));
  }
}

/** Unverified, and empty for what is no JWT. @param {string} token @returns {Record<string, unknown>} */
function claimsOf(token) {
  try {
    const base64 = token.split(".")[1].replaceAll("-", "+").replaceAll("_", "/");
    const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
    return { ...parseExactly(new TextDecoder().decode(bytes)) };
  } catch {
    return {};
  }
}
