// One member and some nodes, as separate processes, with the tenant `shop` as their default.

import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtemp, rm } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";

import { BELFRY } from "./binary.js";
import { sign } from "./token.js";
import { until } from "./wait.js";

const ANY_PORT = "127.0.0.1:0";
const TENANT_SECRET = "the-tenants-secret";
export const SECRETS = {
  API_JWT_SECRET: "the-admin-secret-which-is-long-enough",
  METRICS_JWT_SECRET: "the-admin-secret-which-is-long-enough",
  BELFRY_CLUSTER_SECRET: "the-cluster-secret-which-is-long-enough",
  BELFRY_ENCRYPTION_KEY: "the-encryption-key-which-is-long-enough",
};

export class Cluster {
  adminUrl;
  adminToken;

  #directory;
  #grpc;
  #processes = [];

  get log() {
    return this.#processes.map(({ log }) => log).join("\n");
  }

  /** `fields` are the tenant's. */
  async start(fields = {}) {
    this.#directory = await mkdtemp(join(tmpdir(), "belfry-js-"));
    const member = this.spawn("control-plane", {
      id: "1",
      "data-dir": this.#directory,
      listen: ANY_PORT,
      "admin-listen": ANY_PORT,
    });
    const [, grpc, admin] = await member.logs(/grpc=(\S+) admin=(\S+)\n/);
    this.#grpc = grpc;
    const token = `${execFileSync(BELFRY, ["token", "--admin"], { env: SECRETS })}`.trim();
    [this.adminUrl, this.adminToken] = [`http://${admin}`, token];
    const response = await fetch(`${this.adminUrl}/api/tenants/shop`, {
      method: "PUT",
      headers: {
        authorization: `Bearer ${token}`,
        "content-type": "application/json",
      },
      body: JSON.stringify({ tenant: { jwt_secret: TENANT_SECRET, ...fields } }),
    });
    assert.equal(response.status, 201, await response.text());
  }

  /** Resolves with a ready node, which a `User` takes for its server. */
  async addNode(name, region = "local") {
    const node = this.spawn("data-plane", {
      name,
      region,
      listen: ANY_PORT,
      "peer-listen": ANY_PORT,
      "control-plane": this.#grpc,
      "default-tenant": "shop",
    });
    const [, address] = await node.logs(/clients=(\S+) [^]*the node is ready/);
    return { url: `http://${address}`, anonKey: sign(TENANT_SECRET), kill: node.kill };
  }

  async stop() {
    await Promise.all(this.#processes.map(({ kill }) => kill()));
    await rm(this.#directory, { recursive: true, force: true });
  }

  /** Any server, with the cluster's secrets. It ends with the cluster. */
  spawn(command, flags) {
    const args = Object.entries(flags).flatMap(([name, value]) => [`--${name}`, value]);
    const child = spawn(BELFRY, [command, ...args], { env: SECRETS });
    process.on("exit", () => child.kill("SIGKILL"));
    const closed = once(child, "close");
    const started = {
      log: "",
      logs: (pattern) =>
        until(
          `${command} to log ${pattern}`,
          () => pattern.exec(started.log),
          () => started.log,
        ),
      kill: () => {
        child.kill("SIGKILL");
        return closed;
      },
    };
    child.stderr.setEncoding("utf8").on("data", (text) => (started.log += text));
    this.#processes.push(started);
    return started;
  }
}
