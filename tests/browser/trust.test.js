// A database over TLS with its own authority, and keys from an address, each set up in the form.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { generateKeyPairSync, sign as signBytes } from "node:crypto";
import { once } from "node:events";
import { chmodSync, chownSync, readFileSync, statSync, writeFileSync } from "node:fs";
import { createServer } from "node:http";
import { join } from "node:path";
import { describe, test } from "node:test";

import { inSeconds } from "../js/support/token.js";
import { until } from "../js/support/wait.js";
import { fill, press, shows } from "./support/browser.js";
import { goTo, useDev } from "./support/suite.js";

describe("the tenant's form", () => {
  const { server, connect, open, sql } = useDev({ postgres: true });
  const heading = (page) => page.getByRole("heading", { level: 1 });

  /** Makes `NAME.key` and `NAME.crt` in `cwd`, and returns the certificate. */
  function certify(cwd, name, ...options) {
    const key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes"];
    const files = ["-keyout", `${name}.key`, "-out", `${name}.crt`];
    execFileSync(
      "openssl",
      ["req", "-x509", "-subj", `/CN=${name}`, ...key, ...files, ...options],
      { cwd, stdio: "pipe" },
    );
    return readFileSync(join(cwd, `${name}.crt`), "utf8");
  }

  /** Has the private Postgres speak TLS, and returns its authority and another. */
  async function serveTls() {
    const data = join(server.directory, ".belfry/postgres/data");
    const authorities = ["authority", "stranger"].map((name) => certify(data, name));
    const extensions = ["subjectAltName=IP:127.0.0.1", "basicConstraints=critical,CA:FALSE"];
    certify(
      data,
      "server",
      "-CA",
      "authority.crt",
      "-CAkey",
      "authority.key",
      ...extensions.flatMap((it) => ["-addext", it]),
    );
    const { uid, gid } = statSync(data);
    for (const name of ["server.key", "server.crt"]) {
      chownSync(join(data, name), uid, gid);
      chmodSync(join(data, name), 0o600);
    }
    writeFileSync(join(data, "postgresql.auto.conf"), "ssl = on\n", { flag: "a" });
    await sql("select pg_reload_conf()");
    await until(
      "TLS",
      async () => (await sql("show ssl"))[0].ssl === "on",
      () => server.log,
    );
    return authorities;
  }

  test("connects to a database over TLS, and trusts only the authority that it is given", async () => {
    const [authority, stranger] = await serveTls();
    const page = await open();
    async function trust(certificate) {
      await goTo(page, "tenants/dev/edit");
      await page.getByLabel("TLS", { exact: true }).selectOption("On");
      await page.getByLabel("Certificate check").selectOption("On");
      await fill(page, {
        "Certificate authority": certificate,
        Password: new URL(server.dbUrl).password,
      });
      await press(page, "Save");
      await shows(heading(page), "dev");
    }

    await trust(stranger);
    await shows(page.getByRole("alert"), /certificate.*“Certificate authority”/);
    await shows(page.locator(".page-head .badge"), "State unknown");

    await trust(authority);
    await shows(page.locator(".page-head .badge"), /^(Idle|Active)$/);
    const room = await connect()
      .room("room", { broadcast: { replication_ready: true } })
      .join();
    await room.until("the stream", () =>
      room.notices.includes("Replication connection established"),
    );
    await sql(`select realtime.send('{"n": 1}', 'said', 'room', false)`);
    await room.until("the broadcast", () => room.payloads.some(({ n }) => n === 1));
    const connections = await sql(`
      select distinct backend_type, ssl from pg_stat_activity join pg_stat_ssl using (pid)
      where application_name like 'belfry%' order by 1`);
    // The stream is always open. Other connections come and go.
    assert.ok(connections.some(({ backend_type }) => backend_type === "walsender"));
    assert.deepEqual(
      connections.filter(({ ssl }) => !ssl),
      [],
    );
  });

  test("takes keys from an address in place of the secret", async (context) => {
    const [published, forged] = [1, 2].map(() =>
      generateKeyPairSync("ec", { namedCurve: "P-256" }),
    );
    const keys = [{ ...published.publicKey.export({ format: "jwk" }), kid: "one" }];
    const issuer = createServer((_, response) => response.end(JSON.stringify({ keys })));
    context.after(() => issuer.close());
    await once(issuer.listen(0, "127.0.0.1"), "listening");
    function tokenOf({ privateKey: key }) {
      const parts = [
        { alg: "ES256", kid: "one" },
        { role: "authenticated", exp: inSeconds(600) },
      ];
      const body = parts
        .map((part) => Buffer.from(JSON.stringify(part)).toString("base64url"))
        .join(".");
      const signature = signBytes("sha256", Buffer.from(body), { key, dsaEncoding: "ieee-p1363" });
      return `${body}.${signature.toString("base64url")}`;
    }

    const page = await open("tenants/dev/edit");
    await fill(page, {
      "Address of a key set": `http://127.0.0.1:${issuer.address().port}/jwks.json`,
      "Remove “JWT secret”": true,
    });
    await press(page, "Save");
    await shows(heading(page), "dev");

    const key = tokenOf(published);
    const [ann, bob] = await Promise.all([1, 2].map(() => connect({ key }).room("room").join()));
    await ann.send("said", { n: 1 });
    await bob.hears(1);
    for (const token of [tokenOf(forged), server.anonKey]) {
      assert.match(`${await connect({ key, token }).room("room").refusal()}`, /JWT sign/);
    }
    await goTo(page, "tenants/dev/edit");
    await shows(
      page.getByRole("region", { name: "Keys" }).locator(".badge"),
      "Not set",
      "Not set",
      "Set",
      "Not set",
    );
  });
});
