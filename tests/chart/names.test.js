// Members and nodes under DNS names that resolve late, point elsewhere, or get no answer.

import assert from "node:assert/strict";
import { mkdtemp } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { afterEach, beforeEach, test } from "node:test";

import { BELFRY } from "../js/support/binary.js";
import { until } from "../js/support/wait.js";
import { Dns } from "./support/dns.js";
import { answers, Daemon, run } from "./support/programs.js";

const SECRETS = {
  API_JWT_SECRET: "the-admin-secret-which-is-long-enough",
  BELFRY_CLUSTER_SECRET: "the-cluster-secret-which-is-long-enough",
  BELFRY_ENCRYPTION_KEY: "the-encryption-key-which-is-long-enough",
};
const SEATS = [1, 2, 3];
const nameOf = (seat) => `member-${seat}.test`;
let dns, directory, started;

beforeEach(async () => {
  [dns, started] = [await new Dns().start(), []];
  directory = await mkdtemp(join(tmpdir(), "names-"));
});

afterEach(async () => {
  await Promise.all(started.map((process) => process.end()));
  dns.stop();
});

test("a cluster forms once its names resolve", async () => {
  const members = SEATS.map((seat) => startMember(seat, `10.244.2.${seat}`));
  const nodes = [startNode("a", "10.244.3.1"), startNode("b", "10.244.3.2")];
  await eventually("each to say what it lacks", () =>
    started.every(({ log }) => /member-\d\.test.*failed to lookup address/.test(log)),
  );

  members.forEach(publish);
  await ready(...members, ...nodes);
  await eventually("the nodes to miss each other", () =>
    nodes.every(({ log }) => /no link to a peer.*failed to lookup address/.test(log)),
  );

  nodes.forEach(publish);
  const token = await adminToken();
  const isLinked = async ({ url }) => {
    const response = await fetch(`${url}/metrics`, {
      headers: { authorization: `Bearer ${token}` },
    });
    return /^belfry_peers_linked\{.*\} 1$/m.test(await response.text());
  };
  for (const node of nodes) await eventually("the nodes to link", () => isLinked(node));
});

test("members that come back at each other's addresses find each other again", async () => {
  const members = SEATS.map((seat) => publish(startMember(seat, `10.244.2.${seat}`)));
  const node = publish(startNode("a", "10.244.3.1"));
  await ready(...members, node);

  // Until their names follow, calls for each reach the other.
  await Promise.all(members.slice(1).map((member) => member.end()));
  const moved = [startMember(2, "10.244.2.3"), startMember(3, "10.244.2.2")];
  for (const { url } of moved) await eventually("a start", () => answers(`${url}/healthcheck`));
  await members[0].end();
  for (const { url } of moved) {
    await eventually("no quorum", async () => !(await answers(`${url}/readyz`)));
  }
  moved.forEach(publish);

  await ready(...moved);
  const admin = [`--admin-url=${moved[0].url}`, `--admin-token=${await adminToken()}`];
  await run(BELFRY, ["tenant", "create", "shop", ...admin]);
  await eventually("the node to learn of the tenant", () => answers(`${node.url}/api/ping`));
});

test("a name server that does not answer delays no stop", async () => {
  dns.isSilent = true;
  const processes = [startMember(1, "10.244.2.1"), startNode("a", "10.244.3.1")];
  await eventually("both to ask", () => SEATS.every((seat) => dns.asked.includes(nameOf(seat))));

  // A lookup takes a minute to fail, which is longer than this waits.
  const codes = [];
  processes.forEach((process) => process.end("SIGTERM").then((code) => codes.push(code)));
  await eventually("both to exit", () => codes.length === 2);
  assert.deepEqual(codes, [0, 0]);
});

function startMember(seat, address) {
  return start(nameOf(seat), address, [
    "control-plane",
    `--id=${seat}`,
    `--data-dir=${join(directory, `${seat}`)}`,
    `--listen=${address}:4002`,
    `--admin-listen=${address}:4000`,
    `--peers=${SEATS.map((seat) => `${seat}=${nameOf(seat)}:4002`)}`,
  ]);
}

function startNode(name, address) {
  return start(`${name}.test`, address, [
    "data-plane",
    `--name=${name}`,
    "--region=local",
    "--default-tenant=shop",
    `--listen=${address}:4000`,
    `--peer-listen=${address}:4003`,
    `--peer-advertise=${name}.test:4003`,
    `--control-plane=${SEATS.map((seat) => `${nameOf(seat)}:4002`)}`,
  ]);
}

function start(name, address, args) {
  const process = new Daemon(BELFRY, args, {
    ...SECRETS,
    METRICS_JWT_SECRET: SECRETS.API_JWT_SECRET,
  });
  started.push(Object.assign(process, { name, address, url: `http://${address}:4000` }));
  return process;
}

function publish(process) {
  dns.records.set(process.name, process.address);
  return process;
}

async function adminToken() {
  return (await run(BELFRY, ["token", "--admin"], { env: SECRETS })).trim();
}

async function ready(...processes) {
  for (const { name, url } of processes) {
    await eventually(`${name} to be ready`, () => answers(`${url}/readyz`));
  }
}

function eventually(what, check) {
  return until(what, check, () => started.map(({ name, lastLines }) => [name, ...lastLines]));
}
