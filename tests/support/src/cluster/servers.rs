//! Starts, stops and looks at the processes of one cluster.

use std::collections::BTreeMap;
use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::process::Command;

use belfry_shared::grpc::Trust;
use reqwest::Method;
use rustix::process::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::disk::Disk;
use super::network::{Cut, Manner, Network, Party};
use super::site::{Everywhere, NODES, Site, region};
use crate::{Admin, Ask, Metrics, Outcome, Process, belfry, eventually, get, sign};

pub const CLUSTER_SECRET: &str = "the-cluster-secret-which-is-long-enough";
pub const OTHER_SECRET: &str = "a-secret-that-no-process-was-started-with";
pub const ENCRYPTION_KEY: &str = "the-encryption-key-which-is-long-enough";
pub const ADMIN_SECRET: &str = "the-admin-secret-which-is-long-enough";

/// More clusters at once would starve each other into missing heartbeats.
static TURNS: Semaphore = Semaphore::const_new(3);

/// For calling the gRPC services as a process that has this cluster secret.
pub fn trust(secret: &str) -> Trust {
    Trust::new(&secret.into())
}

pub struct Plan {
    /// They take the seats from 1 on.
    pub members: u16,
    pub nodes: &'static [&'static str],
    pub timings: &'static str,
    /// For every process.
    pub variables: Vec<(&'static str, String)>,
    /// The processes reach each other through the cluster's `network`, which can be cut.
    pub has_proxies: bool,
    /// The members' syncs are recorded, so that their power can be cut.
    pub has_disks: bool,
}

impl Plan {
    pub fn of(members: u16, nodes: &'static [&'static str]) -> Self {
        Self {
            members,
            nodes,
            timings: "",
            variables: Vec::new(),
            has_proxies: false,
            has_disks: false,
        }
    }

    /// Three members, and five nodes in two regions.
    pub fn full() -> Self {
        Self::of(3, &NODES)
    }

    pub fn timings(self, timings: &'static str) -> Self {
        Self { timings, ..self }
    }

    pub fn variable(mut self, name: &'static str, value: impl ToString) -> Self {
        self.variables.push((name, value.to_string()));
        self
    }

    pub fn with_proxies(self) -> Self {
        Self { has_proxies: true, ..self }
    }

    pub fn with_disks(self) -> Self {
        Self { has_disks: true, ..self }
    }

    /// Returns once every process is ready.
    pub async fn start(self) -> Cluster {
        let (seats, nodes): (Vec<_>, _) = ((1..=self.members).collect(), self.nodes);
        let mut cluster = self.prepare().await;
        cluster.start_members(&seats).await;
        cluster.start_nodes(nodes).await;
        cluster
    }

    /// Starts no process.
    pub async fn prepare(self) -> Cluster {
        let _turn = TURNS.acquire().await.unwrap();
        let (site, _reservation) = Site::reserve();
        let members = (1..=self.members).map(|seat| (Party::Member(seat), site.member(seat)));
        let nodes = self.nodes.iter().map(|node| (Party::Node(node), site.peers(node)));
        let mut network = Network::default();
        for (party, address) in members.chain(nodes).filter(|_| self.has_proxies) {
            network.add_proxy(party, site.proxy(party), address).await;
        }
        Cluster {
            site,
            plan: self,
            members: BTreeMap::new(),
            nodes: BTreeMap::new(),
            ended: Vec::new(),
            network,
            dir: TempDir::new().unwrap(),
            _reservation,
            _turn,
        }
    }
}

pub struct Cluster {
    pub site: Site,
    plan: Plan,
    members: BTreeMap<u16, Process>,
    nodes: BTreeMap<&'static str, Process>,
    /// Kept for their logs.
    ended: Vec<(Party, Process)>,
    pub network: Network,
    // Last, so that the processes end before what they use is given up.
    dir: TempDir,
    _reservation: TcpListener,
    _turn: SemaphorePermit<'static>,
}

/// Starting and stopping.
impl Cluster {
    /// A server's command, with this cluster's secrets and settings.
    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = belfry(args);
        command.envs([
            ("API_JWT_SECRET", ADMIN_SECRET),
            ("METRICS_JWT_SECRET", ADMIN_SECRET),
            ("BELFRY_CLUSTER_SECRET", CLUSTER_SECRET),
            ("BELFRY_ENCRYPTION_KEY", ENCRYPTION_KEY),
            ("BELFRY_TIMINGS", self.plan.timings),
            // Out of reach, unless a test gives its tenant others.
            ("BELFRY_TENANT_MAX_EVENTS_PER_SECOND", "10000000"),
            ("BELFRY_TENANT_MAX_JOINS_PER_SECOND", "10000000"),
        ]);
        command.envs(self.plan.variables.iter().cloned());
        command
    }

    /// Its `--peers` are the plan's seats, and its own if that is a new one.
    pub fn member_command(&self, seat: u16) -> Command {
        let seats = 1..=self.plan.members.max(seat);
        let peers: Vec<_> = seats.map(|seat| format!("{seat}={}", self.advertised(seat))).collect();
        let mut command = self.command(&["control-plane", "--id", &seat.to_string()]);
        command.arg("--data-dir").arg(self.data_dir(seat));
        command.args(["--listen", &self.site.member(seat).to_string()]);
        command.args(["--admin-listen", &self.site.admin(seat).to_string()]);
        command.args(["--peers", &peers.join(",")]);
        if self.plan.has_disks {
            self.disk(seat).attach(&mut command);
        }
        command
    }

    pub fn node_command(&self, name: &str) -> Command {
        let members: Vec<_> =
            (1..=self.plan.members).map(|seat| self.advertised(seat).to_string()).collect();
        let mut command = self.command(&["data-plane", "--name", name, "--region", region(name)]);
        command.args(["--listen", &self.site.clients(name).to_string()]);
        command.args(["--peer-listen", &self.site.peers(name).to_string()]);
        command.args(["--control-plane", &members.join(",")]);
        if self.plan.has_proxies {
            let proxy = self.site.proxy(Party::Node(known(name)));
            command.args(["--peer-advertise", &proxy.to_string()]);
        }
        command
    }

    fn advertised(&self, seat: u16) -> SocketAddr {
        match self.plan.has_proxies {
            true => self.site.proxy(Party::Member(seat)),
            false => self.site.member(seat),
        }
    }

    pub fn data_dir(&self, seat: u16) -> PathBuf {
        self.dir.path().join(format!("member-{seat}"))
    }

    pub fn disk(&self, seat: u16) -> Disk {
        Disk { data: self.data_dir(seat), records: self.dir.path().join(format!("syncs-{seat}")) }
    }

    /// Does not wait for it to vote, which a new seat's member will not until it is added.
    pub async fn spawn_member(&mut self, seat: u16) {
        self.spawn(Party::Member(seat), self.outliving_file_limits(seat)).await;
    }

    /// A write beyond a limit on the size of files then fails as on a full disk, and raises no signal.
    pub(super) fn outliving_file_limits(&self, seat: u16) -> Command {
        let (command, mut shell) = (self.member_command(seat), Command::new("/bin/sh"));
        shell.args(["-c", r#"trap "" XFSZ; exec "$0" "$@""#]);
        shell.arg(command.get_program()).args(command.get_args()).env_clear();
        shell.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
        shell
    }

    /// Returns once it listens, ready or not.
    pub async fn spawn(&mut self, party: Party, command: Command) {
        self.launch(party, command);
        let is_listening = |it: &Process| it.log().contains("is listening").then_some(());
        self.process(party).until("its listeners", is_listening).await;
    }

    /// Waits for nothing.
    pub fn launch(&mut self, party: Party, mut command: Command) {
        let process = Process::spawn(&mut command);
        self.network.admit(party, process.id());
        match party {
            Party::Member(seat) => self.members.insert(seat, process),
            Party::Node(name) => self.nodes.insert(name, process),
            Party::Database => panic!("Postgres is no process of a cluster"),
        };
    }

    pub fn process(&mut self, party: Party) -> &mut Process {
        let process = match party {
            Party::Member(seat) => self.members.get_mut(&seat),
            Party::Node(name) => self.nodes.get_mut(name),
            Party::Database => None,
        };
        process.unwrap_or_else(|| panic!("{party:?} does not run"))
    }

    pub async fn start_members(&mut self, seats: &[u16]) {
        for &seat in seats {
            self.spawn_member(seat).await;
        }
        for &seat in seats {
            ready(self.site.admin(seat)).await;
        }
    }

    pub async fn until_members_ready(&self) {
        for &seat in self.members.keys() {
            ready(self.site.admin(seat)).await;
        }
    }

    pub async fn start_nodes(&mut self, names: &[&'static str]) {
        for name in names {
            self.spawn(Party::Node(name), self.node_command(name)).await;
        }
        for name in names {
            ready(self.site.clients(name)).await;
        }
    }

    pub async fn stop_member(&mut self, seat: u16, signal: Signal) {
        self.stop(Party::Member(seat), signal).await;
    }

    pub async fn stop_node(&mut self, name: &str, signal: Signal) {
        self.stop(Party::Node(known(name)), signal).await;
    }

    /// For a signal that does not end it.
    pub fn signal_node(&mut self, name: &str, signal: Signal) {
        self.nodes.get_mut(name).unwrap().signal(signal);
    }

    pub async fn stop(&mut self, party: Party, signal: Signal) {
        self.process(party).signal(signal);
        let status = self.until_ended(party).await.status;
        assert!(signal != Signal::TERM || status.success(), "SIGTERM ended it with {status}");
    }

    pub async fn until_ended(&mut self, party: Party) -> Outcome {
        let outcome = self.process(party).outcome().await;
        let process = match party {
            Party::Member(seat) => self.members.remove(&seat),
            Party::Node(name) => self.nodes.remove(name),
            Party::Database => None,
        };
        self.ended.extend(process.map(|process| (party, process)));
        outcome
    }

    /// Of every process that has run, and each party's in order.
    pub fn logs(&self) -> Vec<(Party, String)> {
        let ended = self.ended.iter().map(|(party, process)| (*party, process));
        let members = self.members.iter().map(|(&seat, process)| (Party::Member(seat), process));
        let nodes = self.nodes.iter().map(|(&name, process)| (Party::Node(name), process));
        ended.chain(members).chain(nodes).map(|(party, process)| (party, process.log())).collect()
    }

    /// Cuts every node off from the others, though not from the members.
    pub fn partition(&self) {
        assert!(self.plan.has_proxies);
        self.network.cut(self.between_nodes());
    }

    pub fn heal(&self) {
        self.network.mend(&self.between_nodes());
    }

    fn between_nodes(&self) -> Cut {
        let nodes: Vec<_> = self.plan.nodes.iter().copied().map(Party::Node).collect();
        Cut { from: nodes.clone(), to: nodes, is_one_way: false, manner: Manner::Break }
    }
}

/// What an operator does.
impl Cluster {
    /// Of the running member with the lowest seat.
    pub fn admin(&self) -> Admin {
        self.admin_at(*self.members.keys().next().unwrap())
    }

    pub fn admin_at(&self, seat: u16) -> Admin {
        let url = format!("http://{}", self.site.admin(seat));
        Admin { url, token: admin_token() }
    }

    /// A client command that is pointed at a running member.
    pub fn client(&self, args: &[&str]) -> Command {
        let Admin { url, token } = self.admin();
        let mut command = belfry(args);
        command.args(["--admin-url", &url, "--admin-token", &token]);
        command
    }

    pub async fn add_tenant(&self, id: &str, fields: Value) -> Everywhere {
        Everywhere { id: id.into(), secret: self.admin().create(id, fields).await, site: self.site }
    }

    /// The `data` of an admin route.
    pub async fn read(&self, path: &str) -> Value {
        let answer = self.admin().request(Method::GET, path).ask().await;
        answer.assert_status(200).json()["data"].take()
    }

    pub async fn leader(&self) -> u16 {
        eventually("a leader that runs", async || {
            let status = self.read("/api/cluster").await;
            let leader = status["leader"].as_u64().map(|seat| seat as u16);
            leader.filter(|seat| self.members.contains_key(seat)).ok_or(status)
        })
        .await
    }

    pub async fn follower(&self) -> u16 {
        let leader = self.leader().await;
        *self.members.keys().find(|&&seat| seat != leader).unwrap()
    }

    /// One field of each of the `members` or `nodes` in `/api/cluster`.
    pub async fn column(&self, list: &str, field: &str) -> Value {
        let status = self.read("/api/cluster").await;
        status[list].as_array().unwrap().iter().map(|row| row[field].clone()).collect()
    }

    pub async fn until_column(&self, list: &str, field: &str, expected: Value) {
        eventually(&format!("the {list} to have the {field} {expected}"), async || {
            let found = self.column(list, field).await;
            if found == expected { Ok(()) } else { Err(found) }
        })
        .await;
    }

    pub async fn placement(&self, tenant: &str) -> Value {
        self.read(&format!("/api/tenants/{tenant}/placement")).await
    }

    pub async fn until_routes(&self, tenant: &str, nodes: &[&str]) {
        eventually(&format!("the routes {nodes:?}"), async || {
            let placement = self.placement(tenant).await;
            if placement["routes"] == json!(nodes) { Ok(()) } else { Err(placement) }
        })
        .await;
    }

    /// A series that is not there yet counts as 0.
    pub async fn metric(&self, node: &str, name: &str, labels: &[&str]) -> usize {
        let url = format!("http://{}", self.site.clients(node));
        let token = sign(&json!({"role": "service_role"}), ADMIN_SECRET);
        let metrics = Metrics::scrape(&url, &token).await;
        metrics.value(name, labels).unwrap_or(0.0) as usize
    }

    pub async fn until_metric(&self, node: &str, name: &str, expected: usize) {
        eventually(&format!("{name} to be {expected} on {node}"), async || {
            let found = self.metric(node, name, &[]).await;
            if found == expected { Ok(()) } else { Err(found) }
        })
        .await;
    }
}

fn known(node: &str) -> &'static str {
    NODES.into_iter().find(|&name| name == node).unwrap()
}

async fn ready(address: SocketAddr) {
    eventually(&format!("{address} to be ready"), async || {
        let answer = get(&format!("http://{address}/readyz")).ask().await;
        if answer.status == 200 { Ok(()) } else { Err(answer) }
    })
    .await;
}

fn admin_token() -> String {
    sign(&json!({}), ADMIN_SECRET)
}
