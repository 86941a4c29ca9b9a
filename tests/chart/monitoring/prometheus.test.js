// The chart's dashboard and alert rules, on a real Prometheus that scrapes a cluster in use.

import assert from "node:assert/strict";
import { mkdtemp, rm, writeFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { after, before, test } from "node:test";

import { render } from "../support/helm.js";
import { answers, Daemon } from "../support/programs.js";
import { Cluster, freeAddresses } from "../../js/support/cluster.js";
import { Database, createDatabase, extensionsFor } from "../../js/support/database.js";
import { page } from "../../js/support/manual.js";
import { STREAM_READY } from "../../js/support/project.js";
import { Server } from "../../js/support/server.js";
import { User } from "../../js/support/user.js";
import { until } from "../../js/support/wait.js";

const METRIC = /\b(?:belfry|realtime)_\w+/g;
const VARIABLES = { $namespace: ".*", $region: ".*", $__rate_interval: "1m" };

const [lender, cluster] = [new Server({}, { postgres: true }), new Cluster()];
const opened = [];
const keep = (resource) => opened[opened.push(resource) - 1];
let directory, database, nodes, prometheus, rules, dashboard;

before(async () => {
  const monitoring = { alerts: { enabled: true }, dashboard: { enabled: true } };
  const objects = await render({ monitoring }, "--namespace=home");
  rules = objects.find(({ kind }) => kind === "PrometheusRule").spec;
  dashboard = JSON.parse(objects.find(({ kind }) => kind === "ConfigMap").data["belfry.json"]);
  directory = await mkdtemp(join(tmpdir(), "belfry-js-"));
  await startCluster();
  await useEveryFeature();
  await startPrometheus();
});

after(async () => {
  await Promise.all([prometheus?.end(), ...opened.map((resource) => resource.close())]);
  await cluster.stop();
  await lender.stop();
  await rm(directory, { recursive: true, force: true });
});

test("every query of the dashboard has data, with the labels of its legend", async () => {
  const targets = dashboard.panels.flatMap(({ targets = [] }) => targets);
  assert.ok(targets.length > 30);
  for (const { expr, legendFormat = "" } of targets) {
    const [{ metric }] = await untilSeries(expr.replace(/\$\w+/g, (name) => VARIABLES[name]));
    for (const [, label] of legendFormat.matchAll(/{{(\w+)}}/g)) assert.ok(metric[label], expr);
  }
  for (const { type, query } of dashboard.templating.list) {
    if (type !== "query") continue;
    const [, name, label] = /^label_values\((\w+), (\w+)\)$/.exec(query);
    await untilSeries(`${name}{${label}!=""}`);
  }
});

test("every alert has series to compare, with the labels of its text", async () => {
  const alerts = rules.groups.flatMap((group) => group.rules);
  assert.ok(alerts.length > 10);
  for (const { alert, expr, annotations } of alerts) {
    // With `bool`, a comparison keeps the series that do not pass it.
    const [{ metric }] = await untilSeries(expr.replace(/ (==|<|>) /, " $1 bool "));
    for (const [, label] of JSON.stringify(annotations).matchAll(/\$labels\.(\w+)/g)) {
      assert.ok(metric[label], `${alert} has no label ${label}`);
    }
  }
});

test("the manual names exactly the metrics that exist", async () => {
  const manual = page("docs/monitoring.md");
  const metadata = await api("metadata");
  assert.deepEqual([...new Set(manual.match(METRIC))].sort(), Object.keys(metadata).sort());
});

test("no alert is raised until the database and the nodes fail", async () => {
  const raised = async () => [
    ...new Set((await api("alerts")).alerts.map(({ labels }) => labels.alertname)),
  ];
  const untilRaised = (name) =>
    until(
      name,
      async () => (await raised()).includes(name),
      () => cluster.log,
    );
  const health = async () =>
    (await api("rules")).groups.flatMap((group) => group.rules).map((rule) => rule.health);
  await until(
    "every rule to be evaluated",
    async () => (await health()).every((state) => state === "ok"),
    () => prometheus.lastLines,
  );
  // A cold database on a busy machine may well be slow.
  assert.deepEqual(
    (await raised()).filter((name) => name !== "BelfrySlowPolicies"),
    [],
  );

  const owner = keep(await Database.open(lender.dbUrl));
  await owner.query("alter database shop allow_connections false");
  await owner.query(
    "select pg_terminate_backend(pid) from pg_stat_activity where datname = 'shop' and pid <> $1",
    (await database.query("select pg_backend_pid() as pid"))[0].pid,
  );
  await untilRaised("BelfryWorkerFailing");

  await nodes[1].kill();
  await untilRaised("BelfryPeersUnlinked");
  await untilRaised("BelfryScrapeFailing");
  assert.ok(!(await raised()).includes("BelfryDown"));

  await nodes[0].kill();
  await untilRaised("BelfryDown");
});

async function startCluster() {
  await lender.start();
  const url = await createDatabase(lender.dbUrl, "shop");
  database = keep(await Database.open(url));
  await database.query(`
    create table orders (id int primary key);
    alter table orders enable row level security;
    create policy even on orders using (id % 2 = 0);
    grant select on orders to authenticated;
    create publication supabase_realtime for table orders`);
  await cluster.start({ extensions: extensionsFor(url) });
  nodes = await Promise.all([cluster.addNode("a", "eu"), cluster.addNode("b", "us")]);
  await database.becomesMigrated();
  await database.allowIf("room", "true");
}

async function useEveryFeature() {
  const config = { private: true, broadcast: { replication_ready: true } };
  const [ann, bob] = await Promise.all(
    nodes.map((node) => keep(new User(node)).room("room", config).join()),
  );
  await bob.until("the stream", () => bob.notices.includes(STREAM_READY));
  await ann.flushTo(bob);
  await database.flushTo(bob);
  await bob.user.room("vault", { private: true }).refusal();

  const [orders, changes] = [bob.user.room("orders"), []];
  orders.channel.on(
    "postgres_changes",
    { event: "*", schema: "public", table: "orders" },
    (change) => changes.push(change),
  );
  await orders.join();
  await orders.until("the subscription", () => orders.notices.length > 0);
  await database.query("insert into orders values (2)");
  await orders.until("the change", () => changes.length > 0);
}

/** Its jobs and labels are those that the Prometheus Operator gives the chart's Services. */
async function startPrometheus() {
  const job = (job_name, urls) => ({
    job_name,
    authorization: { credentials: cluster.adminToken },
    static_configs: [
      { targets: urls.map((url) => new URL(url).host), labels: { namespace: "home" } },
    ],
  });
  const config = {
    global: { scrape_interval: "1s", evaluation_interval: "1s" },
    rule_files: ["rules.json"],
    scrape_configs: [
      job(
        "belfry",
        nodes.map(({ url }) => url),
      ),
      job("belfry-admin", [cluster.adminUrl]),
    ],
  };
  await writeFile(join(directory, "rules.json"), JSON.stringify(rules));
  await writeFile(join(directory, "config.json"), JSON.stringify(config));
  const [address] = await freeAddresses(1);
  prometheus = new Daemon("prometheus", [
    `--config.file=${join(directory, "config.json")}`,
    `--storage.tsdb.path=${join(directory, "data")}`,
    `--web.listen-address=${address}`,
  ]);
  prometheus.url = `http://${address}`;
  await until(
    "Prometheus",
    () => answers(`${prometheus.url}/-/ready`),
    () => prometheus.lastLines,
  );
}

async function api(route, parameters = {}) {
  const response = await fetch(
    `${prometheus.url}/api/v1/${route}?${new URLSearchParams(parameters)}`,
  );
  const { data, error } = await response.json();
  assert.ok(response.ok, error);
  return data;
}

function untilSeries(query) {
  const series = async () => {
    const { result } = await api("query", { query });
    return result.length > 0 && result;
  };
  return until(`a series for ${query}`, series, () => prometheus.lastLines);
}
