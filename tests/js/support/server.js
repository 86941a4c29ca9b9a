// The server under test. Only this module knows that it is one `belfry dev` process: a cluster can
// stand in for it by offering the same members.

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { existsSync } from "node:fs";
import { mkdtemp, readFile, rm } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";

import { BELFRY } from "./binary.js";
import { until } from "./wait.js";

const running = new Set();
process.on("exit", () => running.forEach((child) => child.kill("SIGKILL")));

export class Server {
  /** The working directory, which holds `.belfry`. */
  directory;
  url;
  anonKey;
  jwtSecret;
  tenant;
  /** A superuser's URL for the private Postgres, if there is one. */
  dbUrl;
  stdout = "";
  /** Standard error, over all restarts. */
  log = "";

  #binary;
  #timings;
  #hasPostgres;
  #child;
  #info;

  /** `timings` shortens the server's durations: milliseconds by name. */
  constructor(timings = {}, { postgres = false, binary = BELFRY } = {}) {
    this.#binary = binary;
    this.#hasPostgres = postgres;
    this.#timings = Object.entries(timings).map(([name, millis]) => `${name}=${millis}`);
  }

  async start() {
    this.directory = await mkdtemp(join(tmpdir(), "belfry-js-"));
    await this.#launch("0");
  }

  /** Comes back on the same port, where its clients look for it. */
  async restart(signal) {
    await this.#end(signal);
    await this.#launch(new URL(this.url).port);
  }

  async stop() {
    try {
      if (running.has(this.#child)) await this.#end("SIGTERM");
      else if (this.#info) assert.fail("The server died during the test");
    } finally {
      this.#child?.kill("SIGKILL");
      await rm(this.directory, { recursive: true, force: true });
    }
  }

  /** Calls the admin API, which must succeed. */
  async admin(method, path, body) {
    const response = await fetch(this.#info.admin_url + path, {
      method,
      headers: {
        authorization: `Bearer ${this.#info.admin_token}`,
        "content-type": "application/json",
      },
      body: body && JSON.stringify(body),
    });
    assert.ok(response.ok, `${method} ${path}: ${response.status} ${await response.text()}`);
  }

  /** Creates or changes a tenant. The admin API answers once nodes have the change. */
  configure(fields, tenant = this.tenant) {
    return this.admin("PUT", `/api/tenants/${tenant}`, { tenant: fields });
  }

  async #launch(port) {
    const readyFile = join(this.directory, ".belfry", "dev.json");
    await rm(readyFile, { force: true });

    const flags = ["--dir", ".belfry", "--port", port, "--admin-port", "0"];
    if (this.#timings.length > 0) flags.push("--timings", this.#timings.join());
    if (!this.#hasPostgres) flags.push("--no-postgres");
    else if (process.env.BELFRY_PG_BIN) flags.push("--pg-bin", process.env.BELFRY_PG_BIN);
    // Every flag also reads a variable, so the caller's environment stays out.
    const env = { PATH: process.env.PATH, RUST_BACKTRACE: "1" };
    const child = spawn(this.#binary, ["dev", ...flags], { cwd: this.directory, env });
    this.#child = child;
    running.add(child);
    child.on("close", () => running.delete(child));
    child.on("error", (error) => (this.log += `${error}\n`));
    child.stderr.setEncoding("utf8").on("data", (text) => (this.log += text));
    child.stdout.setEncoding("utf8").on("data", (text) => (this.stdout += text));

    await this.#until("the server to be ready", () => {
      assert.ok(running.has(child), `The server exited with ${child.exitCode} while starting`);
      return existsSync(readyFile);
    });
    this.#info = JSON.parse(await readFile(readyFile, "utf8"));
    this.url = this.#info.url;
    this.anonKey = this.#info.anon_key;
    this.jwtSecret = this.#info.jwt_secret;
    this.tenant = this.#info.tenant;
    this.dbUrl = this.#info.db_url;
    assert.ok(this.dbUrl || !this.#hasPostgres, "Install a Postgres server, or use tests/run");
  }

  async #end(signal) {
    const child = this.#child;
    child.kill(signal);
    await this.#until(`the server to exit on ${signal}`, () => !running.has(child));
    if (signal === "SIGTERM") assert.equal(child.exitCode, 0, "The server's exit code");
  }

  #until(what, check) {
    return until(what, check, () => this.log.split("\n").slice(-10));
  }
}
