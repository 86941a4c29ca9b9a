//! A leader and its nodes' sessions under the workload of `docs/benchmarks.md`, on a clock of their own.
//!
//! The state, the sessions and the leader's decisions are the real ones. Raft commits at once, and
//! the nodes are only what they say and are told.

#[path = "workload.rs"]
mod workload;

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;
use std::time::Duration;

use belfry_proto::{self as proto, Heartbeat, Usage, from_node, to_node};
use belfry_shared::tenant::TenantId;
use openraft::{Entry, EntryPayload, LogId};
use tempfile::TempDir;
use tokio::time::Instant;

use super::session::Session;
use crate::leader::{Leader, START_INTERVAL};
use crate::mailboxes::MAX_ROUTE_UPDATES;
use crate::member::{Member, Settings};
use crate::state::{Command, NodeId, Outcome, WorkerKind};
use crate::testing::create_tenant;
use workload::{
    Balancer, RECONNECT_SECONDS, REGIONS, Stage, Workload, incarnation, region_of, tenant_id,
};

const SECOND: Duration = Duration::from_secs(1);

/// Before each message of a stream.
const GRPC_FRAME_BYTES: usize = 5;

/// The last nodes, one of each region. Only their messages are made, and stand for the others'.
const OBSERVED: usize = REGIONS.len();

/// More are sampled, so that a debug build is done in a minute.
const MOST_TENANTS: usize = 6_250;

/// Every tenant has a Connect worker, and one in this many has a Changes worker too.
const TENANTS_PER_CHANGES_WORKER: usize = 4;

struct Cluster {
    workload: Workload,
    member: Arc<Member>,
    leader: Arc<Leader>,
    ids: Vec<TenantId>,
    /// By number. A lost node keeps its session until it is declared down.
    nodes: BTreeMap<usize, Node>,
    start: Instant,
    second: u32,
    reports_usage: bool,
    traffic: Traffic,
    _directory: TempDir,
}

struct Node {
    session: Session,
    is_lost: bool,
    /// By tenant, as the leader has been told.
    stages: Vec<Stage>,
    /// By tenant, if it is observed: the last routes, and connections elsewhere, that it was told.
    told: HashMap<usize, (Vec<u64>, u64)>,
}

/// At the leader. The counts are exact, and the bytes that it sends are the observed nodes'.
#[derive(Default)]
struct Traffic {
    route_writes: usize,
    other_writes: usize,
    written_bytes: usize,
    /// The part of those that grows with the nodes, and not with the tenants.
    envelope_bytes: usize,
    route_changes: usize,
    heard_bytes: usize,
    usages_heard: usize,
    usages_told: usize,
    states_told: usize,
    observed_usages: Sample,
    observed_states: Sample,
}

#[derive(Default)]
struct Sample {
    count: usize,
    bytes: usize,
}

fn node_id(node: usize) -> NodeId {
    NodeId { name: format!("node-{node:03}"), incarnation: incarnation(node) }
}

fn kinds_of_worker(tenant: usize) -> &'static [WorkerKind] {
    let has_changes = tenant.is_multiple_of(TENANTS_PER_CHANGES_WORKER);
    if has_changes { &WorkerKind::ALL } else { &[WorkerKind::Connect] }
}

impl Cluster {
    /// With all of the workload in its log, just after an election.
    async fn new(balancer: Balancer, reports_usage: bool) -> Self {
        let (workload, (member, directory)) =
            (Workload::new(balancer, MOST_TENANTS), member().await);
        let Settings { placement, timings, .. } = &member.settings;
        let leader = Leader::new(member.consensus.clone(), placement.clone(), timings.clone());
        let mut cluster = Self {
            ids: (0..workload.tenants).map(|tenant| tenant_id(tenant).parse().unwrap()).collect(),
            workload,
            member,
            leader: Arc::new(leader),
            nodes: BTreeMap::new(),
            start: Instant::now(),
            second: 0,
            reports_usage,
            traffic: Traffic::default(),
            _directory: directory,
        };
        cluster.fill_log();
        for number in 0..cluster.workload.nodes {
            let NodeId { name, incarnation } = node_id(number);
            let hello = proto::Node { name, incarnation, ..proto::Node::default() };
            let session = Session::open(&cluster.member, cluster.leader.clone(), hello);
            let node = Node {
                session: session.await.unwrap(),
                is_lost: false,
                stages: vec![Stage::Absent; cluster.workload.tenants],
                told: HashMap::new(),
            };
            cluster.nodes.insert(number, node);
        }
        cluster.start = Instant::now();
        let loaded = |node| {
            let is_loaded = |&tenant: &usize| cluster.workload.stage(node, tenant) > Stage::Absent;
            (0..cluster.workload.tenants).filter(is_loaded).collect()
        };
        let loaded: Vec<_> = (0..cluster.workload.nodes).map(loaded).collect();
        cluster.converse(&loaded);
        assert_eq!(cluster.traffic.route_writes, 0, "a new leader has nothing to write");
        cluster
    }

    fn fill_log(&self) {
        let Workload { nodes, tenants, .. } = self.workload;
        for number in 0..nodes {
            let (region, address) =
                (REGIONS[region_of(number)].into(), format!("10.0.0.{number}:7300"));
            self.apply(Command::RegisterNode { node: node_id(number), region, address });
            let is_route = |&tenant: &usize| self.workload.stage(number, tenant) == Stage::Route;
            let added = (0..tenants).filter(is_route).map(|tenant| self.ids[tenant].clone());
            let (node, added) = (node_id(number), added.collect());
            self.apply(Command::ChangeRoutes { node, added, removed: Vec::new() });
        }
        for (number, id) in self.ids.iter().enumerate() {
            self.apply(create_tenant(&self.member.vault, id, REGIONS[region_of(number)]));
            for &kind in kinds_of_worker(number) {
                let (tenant, node) = (id.clone(), node_id(number % nodes));
                self.apply(Command::ClaimWorker { tenant, kind, node });
            }
        }
    }

    fn now(&self) -> Instant {
        self.start + self.second * SECOND
    }

    fn apply(&self, command: Command) -> Outcome {
        let entry = Entry { log_id: LogId::default(), payload: EntryPayload::Normal(command) };
        let outcome = self.member.consensus.replica.apply([entry]).remove(0);
        assert_ne!(outcome, Outcome::Conflict);
        outcome
    }

    fn write(&mut self, command: Command) -> Outcome {
        let size = |command: &Command| serde_json::to_vec(command).unwrap().len();
        self.traffic.written_bytes += size(&command);
        match &command {
            Command::ChangeRoutes { node, added, removed } => {
                let (node, none) = (node.clone(), Vec::new);
                self.traffic.envelope_bytes +=
                    size(&Command::ChangeRoutes { node, added: none(), removed: none() });
                self.traffic.route_writes += 1;
                self.traffic.route_changes += added.len() + removed.len();
            }
            _ => self.traffic.other_writes += 1,
        }
        self.apply(command)
    }

    /// One second, in which sockets come and go, or else the workload stands still.
    fn step(&mut self, has_churn: bool) {
        self.second += 1;
        assert!(self.second < 10_000, "the cluster never comes to rest");
        let touched =
            if has_churn { self.workload.step() } else { vec![Vec::new(); self.workload.nodes] };
        self.converse(&touched);
        for command in self.leader.failure_detector.poll(self.now()) {
            self.apply(command);
        }
        let state = self.member.consensus.replica.state();
        let down = self.nodes.extract_if(.., |_, node| state.node(node.session.node()).is_none());
        down.for_each(|(number, node)| assert!(node.is_lost, "node {number} was declared down"));
    }

    fn converse(&mut self, touched: &[Vec<usize>]) {
        let live = self.nodes.iter().filter(|(_, node)| !node.is_lost);
        let live: Vec<_> = live.map(|(&number, _)| number).collect();
        for &number in &live {
            for message in self.say(number, &touched[number]) {
                self.traffic.heard_bytes += GRPC_FRAME_BYTES + message.encoded_len();
                self.nodes[&number].session.inbound.handle_message(message, self.now()).unwrap();
            }
            while let Some(command) = self.nodes[&number].session.inbound.next_command().unwrap() {
                self.write(command);
            }
        }
        live.into_iter().for_each(|number| self.tell(number));
    }

    /// A node reports a tenant's connections when they change, and its rates at every `rate_tick`.
    fn say(&mut self, number: usize, touched: &[usize]) -> Vec<from_node::Message> {
        let stages = &mut self.nodes.get_mut(&number).unwrap().stages;
        let mut heartbeat = Heartbeat { load: 0.5, uptime_ms: 3_600_000, ..Heartbeat::default() };
        let mut messages = Vec::new();
        for &tenant in touched {
            let stage = self.workload.stage(number, tenant);
            let (before, id) = (std::mem::replace(&mut stages[tenant], stage), &self.ids[tenant]);
            match (before, stage) {
                (Stage::Absent, Stage::Absent) => {}
                (Stage::Absent, _) => messages.push(from_node::Message::Follow(id.to_string())),
                (_, Stage::Absent) => messages.push(from_node::Message::Unfollow(id.to_string())),
                _ => {}
            }
            match (before == Stage::Route, stage == Stage::Route) {
                (false, true) => heartbeat.routes_added.push(id.to_string()),
                (true, false) => heartbeat.routes_removed.push(id.to_string()),
                _ => {}
            }
        }
        if self.reports_usage {
            let tick = self.member.settings.timings.rate_tick.as_secs() as usize;
            let phase =
                BuildHasherDefault::<DefaultHasher>::default().hash_one(number) as usize % tick;
            let has_new_rates = self.second as usize % tick == phase;
            let rated = 0..if has_new_rates { stages.len() } else { 0 };
            let rated = rated.filter(|&tenant| stages[tenant] == Stage::Route);
            for tenant in rated.chain(touched.iter().copied()) {
                let sockets = self.workload.sockets(number, tenant);
                if self.second > 0 || sockets > 0 {
                    let usage = Usage {
                        connections: sockets as u64,
                        events_per_second: sockets as f64 / 3.0,
                        joins_per_second: sockets as f64 / 600.0,
                        presence_events_per_second: 0.0,
                    };
                    heartbeat.usage.insert(self.ids[tenant].to_string(), usage);
                }
            }
        }
        self.traffic.usages_heard += heartbeat.usage.len();
        messages.push(from_node::Message::Heartbeat(heartbeat));
        messages
    }

    fn tell(&mut self, number: usize) {
        let (Node { session, told, .. }, traffic) =
            (self.nodes.get_mut(&number).unwrap(), &mut self.traffic);
        // A sample of the tenants gets its share of the pace, and no more.
        let held_back = (self.workload.weight > 1).then(|| {
            let routes = &mut session.mailbox.stale.lock().routes;
            routes.split_off(routes.len().min(MAX_ROUTE_UPDATES.div_ceil(self.workload.weight)))
        });
        let pending = session.outbound.take_pending();
        session.mailbox.stale.lock().routes.extend(held_back.into_iter().flatten());
        traffic.states_told += pending.tenants.len();
        traffic.usages_told += pending.heartbeat_reply.as_ref().expect("a reply").len();
        if number + OBSERVED < self.workload.nodes {
            return;
        }
        for message in session.outbound.messages(pending) {
            let bytes = GRPC_FRAME_BYTES + message.encoded_len();
            match message {
                to_node::Message::Tenant(state) => {
                    traffic.observed_states.add(1, bytes);
                    let connections = state.usage_elsewhere.unwrap().connections;
                    told.insert(state.id.parse().unwrap(), (state.routes, connections));
                }
                to_node::Message::HeartbeatReply(reply) => {
                    traffic.observed_usages.add(reply.usage_elsewhere.len(), bytes);
                    for (id, usage) in reply.usage_elsewhere {
                        told.get_mut(&id.parse().unwrap()).unwrap().1 = usage.connections;
                    }
                }
                _ => {}
            }
        }
    }

    /// Stands still until nodes are told no more, and checks what the observed ones know.
    fn settle(&mut self) {
        let reports_usage = std::mem::take(&mut self.reports_usage);
        loop {
            self.traffic = Traffic::default();
            self.step(false);
            if self.traffic.states_told == 0 {
                break;
            }
        }
        for (&number, node) in self.nodes.range(self.workload.nodes - OBSERVED..) {
            for tenant in (0..self.workload.tenants).filter(|&it| node.stages[it] > Stage::Absent) {
                let (routes, connections) = &node.told[&tenant];
                let expected = self.workload.routes(tenant).into_iter().rev().map(incarnation);
                assert_eq!(*routes, Vec::from_iter(expected), "tenant {tenant}, node {number}");
                let elsewhere = self.workload.size(tenant) - self.workload.sockets(number, tenant);
                assert!(!reports_usage || *connections == elsewhere as u64, "tenant {tenant}");
            }
        }
    }

    fn count(&self, stage: Stage) -> usize {
        let at_least = |node: &Node| node.stages.iter().filter(|&&it| it >= stage).count();
        self.nodes.values().map(at_least).sum::<usize>() * self.workload.weight
    }

    /// The workers that have no place, each with the nodes that claim it.
    fn claims(&self) -> Vec<(TenantId, WorkerKind, Vec<usize>)> {
        let (state, mut claims) = (self.member.consensus.replica.state(), Vec::new());
        for (number, id) in self.ids.iter().enumerate() {
            for &kind in kinds_of_worker(number) {
                if state.worker(id.as_str(), kind).is_none() {
                    claims.push((id.clone(), kind, self.workload.routes(number)));
                }
            }
        }
        claims
    }

    fn start_worker(&mut self, tenant: TenantId, kind: WorkerKind, claimant: usize) {
        let claimant = node_id(claimant).name;
        let node = self.leader.scheduler.assign_node(&tenant, &claimant, self.now()).unwrap();
        let claimed = self.write(Command::ClaimWorker { tenant: tenant.clone(), kind, node });
        let Outcome::Claimed(worker) = claimed else { panic!("no worker") };
        self.write(Command::MarkWorkerReady { tenant, kind, epoch: worker.epoch });
    }
}

impl Sample {
    fn add(&mut self, count: usize, bytes: usize) {
        (self.count, self.bytes) = (self.count + count, self.bytes + bytes);
    }

    fn megabytes_for(&self, count: usize) -> f64 {
        self.bytes as f64 / self.count.max(1) as f64 * count as f64 / 1e6
    }
}

impl Traffic {
    /// For all tenants, and not only those of the sample.
    fn print(&self, title: &str, seconds: usize, cluster: &Cluster) {
        let count = |sampled: usize| sampled * cluster.workload.weight / seconds;
        let megabytes = |sampled: usize| count(sampled) as f64 / 1e6;
        let (changes, usages, states) =
            (count(self.route_changes), count(self.usages_told), count(self.states_told));
        let route_writes = changes.min(cluster.nodes.len());
        let writes = count(self.other_writes) + route_writes;
        let envelopes = route_writes * self.envelope_bytes / self.route_writes.max(1);
        println!("  {title}:");
        println!(
            "    Raft: up to {writes} writes, {:.2} MB, {changes} routes changed",
            megabytes(self.written_bytes - self.envelope_bytes) + envelopes as f64 / 1e6
        );
        println!(
            "    heard: {} usages, {:.1} MB in all",
            count(self.usages_heard),
            megabytes(self.heard_bytes)
        );
        println!(
            "    told: {usages} usages in {:.1} MB",
            self.observed_usages.megabytes_for(usages)
        );
        println!(
            "    told: {states} tenants in {:.1} MB",
            self.observed_states.megabytes_for(states)
        );
    }
}

async fn run_steadily(balancer: Balancer) {
    const SECONDS: usize = 5;
    let mut cluster = Cluster::new(balancer, true).await;
    let (nodes, weight) = (cluster.nodes.len(), cluster.workload.weight);
    let [routes, follows] = [Stage::Route, Stage::Loaded].map(|stage| cluster.count(stage));
    println!("{balancer:?}, steady: {routes} routes, {follows} tenants loaded on all nodes");
    let snapshot = serde_json::to_vec(&*cluster.member.consensus.replica.state()).unwrap().len();
    println!("  a snapshot: {:.0} MB", (snapshot * weight) as f64 / 1e6);
    assert_eq!(cluster.traffic.states_told * weight, follows);
    std::mem::take(&mut cluster.traffic).print("once, after an election", 1, &cluster);

    (0..SECONDS).for_each(|_| cluster.step(true));
    let traffic = std::mem::take(&mut cluster.traffic);
    traffic.print("each second", SECONDS, &cluster);
    assert!((1..=SECONDS * nodes).contains(&traffic.route_writes), "one a heartbeat at most");
    cluster.settle();
}

/// The region is that of the largest tenant. Usage is left out, which goes on as in the steady state.
async fn lose_a_region(balancer: Balancer) {
    let mut cluster = Cluster::new(balancer, false).await;
    let workers = cluster.member.consensus.replica.state().workers().count();
    let weight = cluster.workload.weight;
    cluster.workload.lose_region(0);
    cluster.nodes.iter_mut().for_each(|(&number, node)| node.is_lost = region_of(number) == 0);
    println!("{balancer:?}, losing a region:");

    let (mut queue, mut busiest) = (BTreeMap::new(), Traffic::default());
    let mut down_after = None;
    while down_after.is_none() || !queue.is_empty() || cluster.second < RECONNECT_SECONDS as u32 {
        cluster.traffic = Traffic::default();
        let later = queue.split_off(&(cluster.now() + SECOND));
        for (tenant, kind, claimant) in std::mem::replace(&mut queue, later).into_values() {
            cluster.start_worker(tenant, kind, claimant);
        }
        // Once all sockets are back, the tables are left to catch up.
        cluster.step(cluster.second < RECONNECT_SECONDS as u32);
        if cluster.nodes.values().all(|node| !node.is_lost) {
            down_after.get_or_insert(cluster.second * SECOND);
        }
        // At the first moment, and again when the last of the claimants has come.
        if down_after == Some(cluster.second * SECOND) || cluster.second == RECONNECT_SECONDS as u32
        {
            let (claims, mut calls) = (cluster.claims(), 0);
            let waiting = claims.len();
            for (tenant, kind, mut claimants) in claims {
                // Any of them may be the first.
                let first = calls % claimants.len().max(1);
                claimants.rotate_left(first);
                for &claimant in &claimants {
                    let entry =
                        cluster.leader.scheduler.queue.lock().enqueue(&tenant, kind, cluster.now());
                    queue.entry(entry.at).or_insert((tenant.clone(), kind, claimant));
                }
                calls += claimants.len();
                for other in (1..weight).filter(|_| !claimants.is_empty()) {
                    let unsampled = format!("{tenant}-{other}").parse().unwrap();
                    cluster.leader.scheduler.queue.lock().enqueue(&unsampled, kind, cluster.now());
                }
            }
            assert!(queue.len() <= waiting, "a worker is queued once, however many claim it");
            let (second, waiting, calls) = (cluster.second, queue.len() * weight, calls * weight);
            println!("  after {second} s, {waiting} workers wait, with {calls} claims");
        }
        let writes = |it: &Traffic| it.route_writes + it.other_writes * weight;
        if writes(&cluster.traffic) > writes(&busiest) {
            busiest = std::mem::take(&mut cluster.traffic);
        }
    }
    println!("  all workers are placed after {} s", cluster.second);
    busiest.print("the second with most writes, without usage", 1, &cluster);

    let node_down = cluster.member.settings.timings.node_down;
    assert_eq!(down_after, Some(node_down));
    assert_eq!(cluster.member.consensus.replica.state().workers().count(), workers);
    let placing = START_INTERVAL * (workers.div_ceil(REGIONS.len()) * weight) as u32;
    let bound = (node_down + placing).max(RECONNECT_SECONDS as u32 * SECOND) + 2 * SECOND;
    assert!(cluster.second * SECOND <= bound);
    cluster.settle();
    println!("  {} routes afterwards", cluster.count(Stage::Route));
}

#[tokio::test]
async fn sizing_steady_on_any_node() {
    run_steadily(Balancer::AnyNode).await;
}

#[tokio::test]
async fn sizing_steady_by_tenant() {
    run_steadily(Balancer::ByTenant).await;
}

#[tokio::test]
async fn sizing_lost_region_on_any_node() {
    lose_a_region(Balancer::AnyNode).await;
}

#[tokio::test]
async fn sizing_lost_region_by_tenant() {
    lose_a_region(Balancer::ByTenant).await;
}

/// A member that has joined no cluster, and its data directory.
async fn member() -> (Arc<Member>, tempfile::TempDir) {
    let directory = tempfile::TempDir::new().unwrap();
    let settings = crate::member::Settings {
        member_id: 1,
        data_dir: directory.path().into(),
        snapshot_every: 10_000,
        trust: belfry_shared::grpc::Trust::new(&"secret".into()),
        timings: Arc::default(),
        tenant_defaults: Default::default(),
        placement: Default::default(),
    };
    (Member::open(settings, &"key".into()).await.unwrap().0, directory)
}
