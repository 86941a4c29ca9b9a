// Members, nodes by region, and where tenants are placed.

import { api } from "../api.js";
import { TenantTable, PLACEMENT_COLUMNS } from "../tenants/table.js";
import { Chart, sparkline } from "../ui/chart.js";
import { h, update } from "../ui/dom.js";
import { amount, counted, percent, whole } from "../ui/format.js";
import { confirm, options } from "../ui/forms.js";
import { poll } from "../ui/poll.js";
import {
  badge,
  card,
  empty,
  loading,
  notice,
  pageHead,
  table,
  toast,
  unknown,
} from "../ui/parts.js";

/** @import { Visit } from "../address.js" */
/** @import { Activity, Cluster, ClusterNode, Member, Sample } from "../api.js" */
/** @import { Series } from "../ui/chart.js" */

const STATES = /** @type {const} */ ({
  up: ["good", "Up"],
  draining: ["warn", "Draining"],
  down: ["bad", "Down"],
});

const MAX_PROBLEMS_SHOWN = 8;

/** The top of a load's axis while nodes are nearly idle. */
const LEAST_LOAD = 0.1;
const MINUTE_MS = 60_000;

/** @param {Visit} visit */
export function showCluster({ main, signal }) {
  const [health, summary, trouble, warning] = [
    h("span"),
    h("span", {}, "\u00a0"),
    h("div"),
    h("div"),
  ];
  const [nodes, members] = [h("div", {}, loading()), h("ul", { class: "members" })];
  const connections = new Chart("Connections", amount, 10);
  const load = new Chart("Load of the busiest node", percent, LEAST_LOAD);
  const placement = placementCard(signal);
  main.append(
    pageHead("Cluster", { beside: health, below: summary }),
    trouble,
    warning,
    h("div", { class: "columns" }, connections.element, load.element),
    card("Nodes", null, nodes),
    card("Members", null, members),
    placement.element,
  );

  /** @type {Cluster | undefined} */
  let last;
  const refresh = poll({
    signal,
    trouble,
    async load() {
      const cluster = await api.cluster();
      // Only a leader has heard the nodes.
      return { cluster, activity: cluster.leader === null ? unheard() : await api.activity() };
    },
    show({ cluster, activity }) {
      last = cluster;
      update(health, healthBadge(cluster));
      update(warning, cluster.leader === null ? noLeader() : problemsOf(cluster));
      showParts(cluster, activity);
    },
    fail() {
      update(health, badge("warn", "State unknown"));
      update(warning);
      if (last) showParts(asLastKnown(last), unheard());
      else update(nodes);
    },
  });

  /** @param {Cluster} cluster @param {Activity} activity */
  function showParts(cluster, activity) {
    update(summary, summaryOf(cluster));
    update(nodes, nodeTable(cluster, activity, drain));
    update(members, memberItems(cluster));
    placement.offerNodes(cluster.nodes);

    const moments = [...Map.groupBy(samplesOf(activity), ({ at }) => at).values()];
    const isKnown = cluster.leader !== null && !cluster.nodes.some(isUnknown);
    /** @type {(of: (samples: Omit<Sample, "at">[]) => number) => Series} */
    const overNodes = (of) => {
      const past = moments.map((samples) => ({ at: samples[0].at, value: of(samples) }));
      const present = { at: activity.now, value: of(cluster.nodes) };
      return seriesOf(isKnown ? [...past, present] : past, activity);
    };
    connections.show(overNodes((all) => all.reduce((sum, it) => sum + it.connections, 0)));
    load.show(overNodes((all) => Math.max(0, ...all.map((it) => it.load))));
  }

  /** @param {ClusterNode} node @param {boolean} isLast */
  function drain({ name, connections }, isLast) {
    confirm({
      question: `Drain ${name}?`,
      consequence: [
        `It hands over its workers, gradually closes its ${counted(connections, "connection")}, `,
        "and takes no more until it is restarted. ",
        isLast && h("strong", {}, "No other node is up, so its clients will have nowhere to go."),
      ],
      verb: "Drain",
      async action() {
        await api.drain(name);
        toast(`${name} is draining`);
        await refresh();
      },
    });
  }
}

/** @returns {Activity} */
function unheard() {
  return { now: Date.now(), interval: 0, nodes: [] };
}

/** Who there is, without how they fare. @param {Cluster} cluster @returns {Cluster} */
function asLastKnown({ members, nodes }) {
  return {
    leader: null,
    problems: [],
    members: members.map((member) => ({ ...member, state: "unknown" })),
    nodes: nodes.map((node) => ({ ...node, reporting: false })),
  };
}

/** @param {ClusterNode} node */
function isUnknown({ state, reporting }) {
  return state !== "down" && !reporting;
}

/** @param {Cluster} cluster */
function healthBadge({ leader, problems, nodes }) {
  if (leader === null) return badge("bad", "No leader");
  if (!nodes.some(({ state }) => state === "up")) return badge("bad", "No node is up");
  return problems.length > 0 ? badge("warn", "Degraded") : badge("good", "Serving");
}

/** @param {Cluster} cluster */
function problemsOf({ problems }) {
  if (problems.length === 0) return undefined;
  const rest = problems.length - MAX_PROBLEMS_SHOWN;
  const listed = problems.slice(0, MAX_PROBLEMS_SHOWN).join("; ");
  return notice("warn", [
    "The cluster is degraded: ",
    listed,
    rest > 0 && `; and ${rest} more`,
    ".",
  ]);
}

/** @param {Cluster} cluster */
function summaryOf({ members, nodes }) {
  const regions = counted(new Set(nodes.map(({ region }) => region)).size, "region");
  return `${counted(nodes.length, "node")} in ${regions}, and ${counted(members.length, "member")}`;
}

function noLeader() {
  return notice(
    "warn",
    "The members have no leader, so this is what one of them last knew. Nodes keep serving the " +
      "tenants they have. Bring a majority of the members back to make changes.",
  );
}

/** @param {Activity} activity */
function samplesOf({ nodes }) {
  return nodes.flatMap(({ history }) => history).sort((one, other) => one.at - other.at);
}

/** Further apart than this, a sample between two is missing. @param {Activity} activity */
function gapOf({ interval }) {
  return interval * 1.9;
}

/** Over whole minutes. @param {Series["points"]} points @param {Activity} activity @returns {Series} */
function seriesOf(points, activity) {
  const { now } = activity;
  const minutes = Math.max(Math.round((now - (points.at(0)?.at ?? now)) / MINUTE_MS), 1);
  const from = now - minutes * MINUTE_MS;
  return { points: points.filter(({ at }) => at >= from), gap: gapOf(activity), from, to: now };
}

/**
 * @param {Cluster} cluster
 * @param {Activity} activity
 * @param {(node: ClusterNode, isLast: boolean) => void} drain
 */
function nodeTable({ nodes }, activity, drain) {
  if (nodes.length === 0) {
    const advice = [
      "Clients connect to nodes. Start one with ",
      h("code", {}, "belfry data-plane"),
      ".",
    ];
    return empty("cluster", "No node has joined", advice);
  }
  const byName = new Map(activity.nodes.map((node) => [node.name, node]));
  const isLast = nodes.filter(({ state }) => state === "up").length === 1;
  // One scale for all nodes, so that their lines can be compared.
  const tops = { load: LEAST_LOAD, connections: 1 };
  const samples = samplesOf(activity);
  for (const { load, connections } of samples) {
    tops.load = Math.max(tops.load, load);
    tops.connections = Math.max(tops.connections, connections);
  }
  const from = (samples.at(0)?.at ?? activity.now) - 1;

  /** @param {ClusterNode} node */
  const row = (node) => {
    const { routes, workers, history = [] } = byName.get(node.name) ?? {};
    /** @type {(measure: "load" | "connections", figure: string) => Element} */
    const trend = (measure, figure) => {
      const points = history.map((sample) => ({ at: sample.at, value: sample[measure] }));
      const line = sparkline(
        { points, gap: gapOf(activity), from, to: activity.now },
        tops[measure],
      );
      const absent = isUnknown(node) ? unknown() : "–";
      return h("div", { class: "trend" }, h("span", {}, node.reporting ? figure : absent), line);
    };
    const button = {
      class: "small",
      "aria-label": `Drain ${node.name}`,
      onclick: () => drain(node, isLast),
    };
    const cells = [
      isUnknown(node)
        ? badge("warn", "Unknown")
        : badge(STATES[node.state][0], STATES[node.state][1]),
      trend("load", percent(node.load)),
      trend("connections", whole(node.connections)),
      routes === undefined ? "–" : whole(routes),
      workers === undefined ? "–" : whole(workers),
      node.state === "up" && node.reporting && h("button", button, "Drain"),
    ];
    const name = h("th", { scope: "row" }, node.name, h("small", {}, node.client_address));
    return h(
      "tr",
      { "data-key": node.name },
      name,
      cells.map((cell) => h("td", {}, cell)),
    );
  };

  const headings = ["Node", "State", "Load", "Connections", "Tenants", "Workers", "Action"];
  const regions = [...Map.groupBy(nodes, ({ region }) => region)];
  const bodies = regions
    .sort(([one], [other]) => one.localeCompare(other))
    .map(([region, nodes]) => {
      const title = h("th", { scope: "rowgroup", colspan: headings.length }, region);
      return h("tbody", { "data-key": region }, h("tr", { class: "group" }, title), nodes.map(row));
    });
  return table("Nodes by region", headings, bodies);
}

/** @param {Cluster} cluster */
function memberItems({ leader, members }) {
  return members.map((member) => {
    const { id, address } = member;
    const name = h("div", {}, h("strong", {}, `Seat ${id}`), h("small", {}, address));
    return h("li", {}, name, id === leader ? badge("info", "Leader") : memberBadge(member));
  });
}

/** @param {Member} member */
function memberBadge({ state, voter }) {
  if (state === "down") return badge("bad", "Down");
  if (state === "unknown") return badge("warn", "Unknown");
  return voter ? badge("plain", "Voter") : badge("warn", "Catching up");
}

/** @param {AbortSignal} signal */
function placementCard(signal) {
  const choice = h("select", { "aria-label": "Node" });
  const tenants = new TenantTable({
    label: "Placed tenants",
    columns: PLACEMENT_COLUMNS,
    pageSize: 10,
    filter: { active: "true" },
    whenEmpty: () =>
      empty(
        "tenants",
        "No tenant is active here",
        "A tenant is placed when its first client connects.",
      ),
    signal,
  });
  choice.onchange = () => tenants.setFilter({ active: "true", node: choice.value });
  return {
    element: card("Placement", choice, tenants.element),
    /** @param {ClusterNode[]} nodes */
    offerNodes(nodes) {
      const chosen = choice.value;
      const names = new Set([...nodes.map(({ name }) => name), chosen].filter(Boolean));
      update(choice, options([["", "All nodes"]]), options([...names].map((name) => [name, name])));
      choice.value = chosen;
    },
  };
}
