// A real Kubernetes control plane: etcd, the API server, and the controllers that make pods and
// endpoints. `Kubelet` stands in for the machines.

import { generateKeyPairSync } from "node:crypto";
import { mkdtemp, writeFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { isDeepStrictEqual } from "node:util";

import { until } from "../../js/support/wait.js";
import { helm } from "./helm.js";
import { answers, Daemon, run } from "./programs.js";

const TOKEN = "the-administrators-token";
const PROXY = "http://127.0.0.1:8001";
const CONTROLLERS =
  "deployment,replicaset,statefulset,endpointslice,serviceaccount,garbagecollector";

export class Kubernetes {
  #daemons = [];
  #env;

  async start() {
    const directory = await mkdtemp(join(tmpdir(), "kubernetes-"));
    const [key, tokens, config] = ["key", "tokens", "config"].map((name) => join(directory, name));
    const { privateKey } = generateKeyPairSync("ec", { namedCurve: "P-256" });
    await writeFile(key, privateKey.export({ type: "sec1", format: "pem" }));
    await writeFile(tokens, `${TOKEN},admin,admin,system:masters\n`);
    await writeFile(config, JSON.stringify(kubeconfig()), { mode: 0o600 });
    this.#env = { PATH: process.env.PATH, HOME: directory, KUBECONFIG: config };

    this.#start("etcd", `--data-dir=${join(directory, "etcd")}`);
    const server = this.#start(
      "kube-apiserver",
      "--etcd-servers=http://127.0.0.1:2379",
      "--advertise-address=10.244.0.1",
      "--service-cluster-ip-range=10.96.0.0/16",
      `--cert-dir=${directory}`,
      `--token-auth-file=${tokens}`,
      "--service-account-issuer=https://kubernetes.default.svc",
      `--service-account-key-file=${key}`,
      `--service-account-signing-key-file=${key}`,
    );
    this.#start("kubectl", "proxy");
    const isReady = () => answers(`${PROXY}/readyz`);
    await until("the API server", isReady, () => server.lastLines, SLOW);
    this.#start(
      "kube-controller-manager",
      `--kubeconfig=${config}`,
      `--controllers=${CONTROLLERS}`,
      "--leader-elect=false",
      "--secure-port=0",
    );
    return this;
  }

  stop() {
    return Promise.all(this.#daemons.map((daemon) => daemon.end()));
  }

  helm(args, values) {
    return values ? helm(args, values, this.#env) : run("helm", args, { env: this.#env });
  }

  kubectl(...args) {
    return run("kubectl", args, { env: this.#env });
  }

  /** A failure has the answer's `status`. */
  async call(method, path, body) {
    const type = method === "PATCH" ? "application/merge-patch+json" : "application/json";
    const request = { method, headers: { "content-type": type }, body: JSON.stringify(body) };
    const response = await fetch(PROXY + path, request);
    const answer = await response.json();
    if (response.ok) return answer;
    throw Object.assign(new Error(`${method} ${path}: ${answer.message}`), {
      status: response.status,
    });
  }

  /** One that admits only pods of the restricted Pod Security Standard. */
  createNamespace(name) {
    const labels = { "pod-security.kubernetes.io/enforce": "restricted" };
    return this.call("POST", "/api/v1/namespaces", { metadata: { name, labels } });
  }

  /** Defines a kind of the Prometheus Operator, though not its fields. */
  defineMonitoringKind(kind) {
    const [group, plural] = ["monitoring.coreos.com", `${kind.toLowerCase()}s`];
    const openAPIV3Schema = { type: "object", "x-kubernetes-preserve-unknown-fields": true };
    const versions = [{ name: "v1", served: true, storage: true, schema: { openAPIV3Schema } }];
    return this.call("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", {
      metadata: { name: `${plural}.${group}` },
      spec: { group, scope: "Namespaced", names: { kind, plural }, versions },
    });
  }

  /** A Secret's keys and their text. */
  async secret(namespace, name) {
    const { data } = await this.call("GET", `/api/v1/namespaces/${namespace}/secrets/${name}`);
    return Object.fromEntries(Object.entries(data).map(([key, value]) => [key, atob(value)]));
  }

  /** Where Services send their traffic. `query` may narrow them by label. */
  async endpoints(query = "") {
    const { items } = await this.call("GET", `/apis/discovery.k8s.io/v1/endpointslices?${query}`);
    return items.flatMap(({ metadata, endpoints, ports }) =>
      (endpoints ?? [])
        .filter(({ conditions }) => conditions.ready)
        .map(({ addresses: [address], hostname }) => ({
          namespace: metadata.namespace,
          service: metadata.labels["kubernetes.io/service-name"],
          hostname,
          address,
          port: ports[0],
          url: `http://${address}:${ports[0].port}`,
        })),
    );
  }

  async endpointsOf(namespace, service) {
    const all = await this.endpoints(selecting({ "kubernetes.io/service-name": service }));
    return all.filter((endpoint) => endpoint.namespace === namespace);
  }

  /** The names of the Services whose endpoints are not yet the pods that they select. */
  async laggingServices(namespace) {
    const list = async (what) =>
      (await this.call("GET", `/api/v1/namespaces/${namespace}/${what}`)).items;
    const lagging = [];
    for (const { metadata, spec } of await list("services")) {
      const pods = await list(`pods?${selecting(spec.selector)}`);
      const staying = pods.filter((pod) => !pod.metadata.deletionTimestamp);
      const endpoints = await this.endpointsOf(namespace, metadata.name);
      const selected = new Set(staying.map(({ status }) => status.podIP));
      const listed = new Set(endpoints.map(({ address }) => address));
      if (!isDeepStrictEqual(listed, selected)) lagging.push(metadata.name);
    }
    return lagging;
  }

  #start(program, ...args) {
    this.#daemons.push(new Daemon(program, args, this.#env));
    return this.#daemons.at(-1);
  }
}

/** For waits that a busy machine stretches. */
export const SLOW = 180_000;

/** The query for objects that have all these `labels`. */
export function selecting(labels) {
  return `labelSelector=${Object.entries(labels).map((pair) => pair.join("="))}`;
}

function kubeconfig() {
  const cluster = { server: "https://127.0.0.1:6443", "insecure-skip-tls-verify": true };
  return {
    clusters: [{ name: "test", cluster }],
    users: [{ name: "test", user: { token: TOKEN } }],
    contexts: [{ name: "test", context: { cluster: "test", user: "test" } }],
    "current-context": "test",
  };
}
