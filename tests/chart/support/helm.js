import { parseAllDocuments } from "yaml";

import { CHART, run } from "./programs.js";

/** Runs helm with `values`, and resolves with what it prints. */
export function helm(args, values = {}, env = process.env) {
  return run("helm", [...args, "--values", "-"], { input: JSON.stringify(values), env });
}

/** The objects of a release named belfry, without a cluster. */
export async function render(values, ...flags) {
  const yaml = await helm(["template", "belfry", CHART, "--kube-version=1.30.0", ...flags], values);
  return parseAllDocuments(yaml)
    .map((document) => document.toJS())
    .filter(Boolean);
}

/** Turns on all that is optional, and sets all that is empty by default. */
export function everything() {
  const pods = {
    extraArgs: ["--metrics-token-blocklist=revoked"],
    extraEnv: [{ name: "JWT_CLAIM_VALIDATORS", value: '{"iss": "shop"}' }],
    podAnnotations: { "example.com/team": "realtime" },
    podLabels: { tier: "edge" },
    nodeSelector: { pool: "realtime" },
    tolerations: [{ key: "pool", operator: "Exists" }],
    affinity: { podAntiAffinity: { preferredDuringSchedulingIgnoredDuringExecution: [] } },
    priorityClassName: "system-cluster-critical",
    service: { type: "NodePort", annotations: { "example.com/internal": "true" } },
  };
  return {
    image: { tag: "latest", pullSecrets: ["registry"] },
    tls: { enabled: true },
    logs: { format: "json" },
    traces: { endpoint: "http://127.0.0.1:4317", sampleRatio: 0.5 },
    members: {
      ...structuredClone(pods),
      regionMapping: { "eu-west-1": "europe", "eu-north-1": "europe" },
      persistence: { storageClass: "fast" },
      headlessServiceAnnotations: { "example.com/hostname": "members.example.com" },
    },
    nodes: {
      ...structuredClone(pods),
      defaultTenant: "shop",
      drainDelaySeconds: 1,
      maxUnavailable: "25%",
      autoscaling: { enabled: true },
    },
    ingress: {
      enabled: true,
      className: "public",
      annotations: { "example.com/timeout": "120" },
      hosts: ["*.realtime.example.com", "shop.example.com"],
      tlsSecret: "wildcard",
    },
    networkPolicy: {
      clientsFrom: [{ namespaceSelector: { matchLabels: { role: "ingress" } } }],
      clusterFrom: [{ ipBlock: { cidr: "10.244.0.0/16" } }],
    },
    monitoring: {
      serviceMonitor: { enabled: true, labels: { release: "prometheus" } },
      alerts: { enabled: true, labels: { release: "prometheus" } },
      dashboard: { enabled: true },
    },
  };
}
