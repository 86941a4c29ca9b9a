// Members and nodes, as separate processes, with the tenant `shop` as their default.

import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { randomInt } from "node:crypto";
import { once } from "node:events";
import { mkdtemp, rm } from "node:fs/promises";
import { createServer } from "node:net";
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

/** Members must know each other's addresses beforehand. On Linux, no other test shares their host. */
export async function freeAddresses(count) {
  const host =
    process.platform === "linux" ? `127.255.${randomInt(256)}.${randomInt(1, 255)}` : "127.0.0.1";
  const servers = Array.from({ length: count }, () => createServer().listen(0, host));
  await Promise.all(servers.map((server) => once(server, "listening")));
  const addresses = servers.map((server) => `${host}:${server.address().port}`);
  await Promise.all(servers.map((server) => once(server.close(), "close")));
  return addresses;
}

export class Cluster {
  /** Of the first member. */
  adminUrl;
  adminToken;
  /** Each a process with its `id` and `adminUrl`. */
  members = [];

  #size;
  #timings;
  #directory;
  #grpc;
  #processes = [];

  /** `timings` is the flag of its members and nodes. */
  constructor({ members = 1, timings = "" } = {}) {
    this.#size = members;
    this.#timings = timings ? { timings } : {};
  }

  get log() {
    return this.#processes.map(({ log }) => log).join("\n");
  }

  /** `fields` are the tenant's. */
  async start(fields = {}) {
    this.#directory = await mkdtemp(join(tmpdir(), "belfry-js-"));
    const addresses = this.#size > 1 ? await freeAddresses(this.#size) : [ANY_PORT];
    const peers = addresses.map((address, index) => `${index + 1}=${address}`).join();
    const starting = addresses.map(async (listen, index) => {
      const member = this.spawn("control-plane", {
        id: `${index + 1}`,
        "data-dir": join(this.#directory, `${index + 1}`),
        listen,
        "admin-listen": ANY_PORT,
        ...(this.#size > 1 && { peers }),
        ...this.#timings,
      });
      const [, grpc, admin] = await member.logs(/grpc=(\S+) admin=(\S+)\n/);
      return {
        id: index + 1,
        grpc,
        adminUrl: `http://${admin}`,
        signal: member.signal,
        kill: member.kill,
      };
    });
    this.members = await Promise.all(starting);
    this.#grpc = this.members.map(({ grpc }) => grpc).join();
    const token = `${execFileSync(BELFRY, ["token", "--admin"], { env: SECRETS })}`.trim();
    [this.adminUrl, this.adminToken] = [this.members[0].adminUrl, token];
    const isReady = async ({ adminUrl }) => (await fetch(`${adminUrl}/readyz`)).ok;
    for (const member of this.members)
      await until(
        "a member to be ready",
        () => isReady(member),
        () => this.log,
      );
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
      ...this.#timings,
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
      signal: (name) => child.kill(name),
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
