//! The way between nodes: who the peers are, and the links to them.
//!
//! A link is a few `lane`s each way. What travels on them is decided per tenant, without I/O, by its
//! `exchange` and `feed`, behind its [`Port`]. The control plane only says which nodes exist: links
//! carry on without it.
//!
//! Locks are taken in this order: the registry, a port, the links, a lane.

mod exchange;
mod feed;
mod lane;
mod peer;
mod port;
mod service;
#[cfg(test)]
mod simulation;

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use belfry_accounting::{Budget, Usage};
use belfry_fanout::Hub;
use belfry_proto::{self as proto, Item, LaneHello, item};
use belfry_shared::grpc::{Channel, Trust};
use belfry_shared::tasks::supervise;
use belfry_shared::tenant::TenantId;
use belfry_shared::timings::Timings;
use parking_lot::{Mutex, RwLock};
use prometheus_client::metrics::counter::Counter;
use tokio::time::{Instant, MissedTickBehavior, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use exchange::Exchange;
use feed::Origin;
use lane::Lane;
use peer::{Inbound, Peer};

pub use port::{Port, Shared};
pub use service::PeerService;

pub const MAX_LANES: usize = 16;

/// The grain of the mesh's timers, and the longest that an acknowledgement is put off.
const TICK: Duration = Duration::from_millis(100);

/// Between looks at a condition that a starting or stopping node waits for.
const POLL: Duration = Duration::from_millis(5);

/// A node's incarnation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
struct PeerId(u64);

pub struct Mesh {
    pub own: proto::Node,
    trust: Trust,
    timings: Arc<Timings>,
    lanes: usize,
    lane_hasher: RandomState,
    registry: Mutex<Registry>,
    /// Apart from the registry, so that a port can reach them.
    links: RwLock<HashMap<PeerId, Arc<[Arc<Lane>]>>>,
    /// Broadcasts, and those sent by the receiving node's region.
    pub received: Counter,
    pub sent: Mutex<BTreeMap<String, Counter>>,
    tasks: TaskTracker,
    stopped: CancellationToken,
}

#[derive(Default)]
struct Registry {
    peers: HashMap<PeerId, Peer>,
    /// Peers that said goodbye, and when. The control plane may list them a little longer.
    departed: HashMap<PeerId, Instant>,
    ports: HashMap<TenantId, Arc<Port>>,
    last_feed: u64,
    /// The last publish of any tenant that this node no longer has.
    forgotten_publish: Option<Instant>,
}

impl Mesh {
    pub fn new(own: proto::Node, lanes: usize, trust: Trust, timings: Arc<Timings>) -> Arc<Self> {
        Arc::new(Self {
            own,
            trust,
            timings,
            lanes: lanes.clamp(1, MAX_LANES),
            lane_hasher: RandomState::new(),
            registry: Mutex::default(),
            links: RwLock::default(),
            received: Counter::default(),
            sent: Mutex::default(),
            tasks: TaskTracker::new(),
            stopped: CancellationToken::new(),
        })
    }

    pub fn attach(
        self: &Arc<Self>,
        tenant: TenantId,
        hub: Hub,
        usage: Arc<Usage>,
        budget: Arc<Budget>,
    ) -> Arc<Port> {
        let mut registry = self.registry.lock();
        registry.last_feed += 1;
        let own = PeerId(self.own.incarnation);
        let origin =
            Origin::new(own, registry.last_feed, registry.forgotten_publish, self.timings.clone());
        let mut exchange = Exchange::new(origin, self.timings.clone(), Instant::now());
        for (&id, peer) in &registry.peers {
            exchange.set_peer(id, peer.status.clone());
            exchange.set_announcement(id, peer.announcements.get(&tenant).map(|&(_, held)| held));
        }
        let port = Port::new(tenant.clone(), self.clone(), exchange, (hub, usage, budget));
        self.links
            .read()
            .values()
            .for_each(|lanes| lanes[port.lane].cancel_withdrawal(tenant.as_str()));
        registry.ports.insert(tenant, port.clone());
        port
    }

    fn detach(&self, port: &Arc<Port>) {
        let mut registry = self.registry.lock();
        if !registry.ports.get(&port.tenant).is_some_and(|attached| Arc::ptr_eq(attached, port)) {
            return;
        }
        registry.ports.remove(&port.tenant);
        let (was_route, published_at) = port.notify(|exchange| {
            exchange.close();
            (exchange.interest().is_some(), exchange.origin.published_at())
        });
        registry.forgotten_publish = registry.forgotten_publish.max(published_at);
        for &peer in registry.peers.keys().filter(|_| was_route) {
            self.send(peer, port.tenant.as_str(), item::Message::Withdraw(proto::Withdraw {}));
        }
    }

    /// Takes the control plane's list. A peer that is not on it stays for as long as it is heard.
    pub fn set_listed(self: &Arc<Self>, nodes: &[proto::Node]) {
        let mut registry = self.registry.lock();
        let listed = nodes
            .iter()
            .filter(|node| node.state() != proto::NodeState::Down && !node.address.is_empty());
        let listed: HashMap<_, _> = listed.map(|node| (PeerId(node.incarnation), node)).collect();
        for (&id, node) in &listed {
            self.meet(&mut registry, id, &node.name, &node.region, &node.address);
        }
        for id in Vec::from_iter(registry.peers.keys().copied()) {
            registry.peers.entry(id).and_modify(|peer| peer.is_listed = listed.contains_key(&id));
            registry.refresh(id, &self.timings);
        }
    }

    /// The connection for calls to the node of that incarnation, if it is a peer.
    pub fn calls_to(&self, node: u64) -> Option<Channel> {
        self.registry.lock().peers.get(&PeerId(node))?.calls.clone()
    }

    /// How many peers have a link that works both ways, and how many there are.
    pub fn peer_counts(&self) -> (usize, usize) {
        let peers = &self.registry.lock().peers;
        (peers.values().filter(|peer| peer.status.path.is_live).count(), peers.len())
    }

    /// What waits in this node's feeds, and on its links.
    pub fn backlog_bytes(&self) -> (usize, usize) {
        let feeds = self.ports().iter().map(|port| port.backlog_bytes()).sum();
        let links = self.links.read();
        (
            feeds,
            links.values().flat_map(|lanes| lanes.iter()).map(|lane| lane.backlog_bytes()).sum(),
        )
    }

    /// Resolves once every peer is linked, or has had its chance.
    pub async fn linked(&self) {
        self.wait_until(self.timings.peer_wait, || {
            self.registry.lock().peers.values().all(|peer| peer.status.path.is_live)
        })
        .await;
    }

    /// Keeps the mesh's time. A tenant at rest has only slow timers, and gets a tick with each heartbeat.
    pub async fn run(self: Arc<Self>) {
        let (mut ticks, mut next_heartbeat) = (tokio::time::interval(TICK), Instant::now());
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            let now = Instant::now();
            let is_heartbeat_due = now >= next_heartbeat;
            if is_heartbeat_due {
                next_heartbeat = now + self.timings.heartbeat;
                self.links
                    .read()
                    .values()
                    .flat_map(|lanes| &**lanes)
                    .for_each(|lane| lane.owe_heartbeat());
            }
            self.review_peers(now);
            for port in self.ports_that(|port| is_heartbeat_due || !port.is_resting()) {
                port.handle_tick(Instant::now(), false);
                tokio::task::coop::consume_budget().await;
            }
        }
    }

    /// Sees every feed acknowledged and closed, so that peers need report no gap, and says goodbye.
    pub async fn leave(&self) {
        self.wait_until(self.timings.feed_drop + 2 * TICK, || {
            let ports = self.ports();
            ports.iter().for_each(|port| port.handle_tick(Instant::now(), true));
            ports.iter().all(|port| port.update(|exchange| exchange.origin.is_settled(true)))
        })
        .await;
        let lanes: Vec<_> =
            self.links.read().values().flat_map(|lanes| lanes.iter().cloned()).collect();
        lanes.iter().for_each(|lane| lane.leave());
        self.wait_until(self.timings.heartbeat, || lanes.iter().all(|lane| !lane.is_open())).await;
        self.stopped.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }

    async fn wait_until(&self, patience: Duration, is_done: impl Fn() -> bool) {
        let waiting = async {
            while !is_done() {
                sleep(POLL).await;
            }
        };
        let _ = timeout(patience, waiting).await;
    }

    fn ports(&self) -> Vec<Arc<Port>> {
        self.ports_that(|_| true)
    }

    fn ports_that(&self, is_wanted: impl Fn(&Port) -> bool) -> Vec<Arc<Port>> {
        self.registry.lock().ports.values().filter(|port| is_wanted(port)).cloned().collect()
    }

    fn review_peers(&self, now: Instant) {
        let mut registry = self.registry.lock();
        let is_long_ago = |at: Instant| now - at >= self.timings.peer_forgotten;
        registry.departed.retain(|_, &mut at| !is_long_ago(at));
        for id in Vec::from_iter(registry.peers.keys().copied()) {
            registry.refresh(id, &self.timings);
            if registry
                .peers
                .get(&id)
                .is_some_and(|peer| !peer.is_listed && peer.heard_at().is_none_or(is_long_ago))
            {
                self.forget(&mut registry, id);
            }
        }
    }

    /// Starts to dial a node, unless it is known, has left or is this one.
    fn meet(
        self: &Arc<Self>,
        registry: &mut Registry,
        id: PeerId,
        name: &str,
        region: &str,
        address: &str,
    ) {
        if id.0 == self.own.incarnation
            || registry.peers.contains_key(&id)
            || registry.departed.contains_key(&id)
        {
            return;
        }
        let sent = self.sent.lock().entry(region.to_owned()).or_default().clone();
        let outbound: Arc<[_]> =
            (0..self.lanes).map(|index| Lane::new(id, index, sent.clone())).collect();
        let dialing = self.stopped.child_token();
        for lane in outbound.iter() {
            let (lane, mesh) = (lane.clone(), self.clone());
            let (name, address) = (name.to_owned(), address.to_owned());
            let run = move || lane.clone().run(mesh.clone(), name.clone(), address.clone());
            self.tasks.spawn(dialing.clone().run_until_cancelled_owned(supervise(run)));
        }
        self.links.write().insert(id, outbound.clone());
        let peer = Peer {
            remote_region: (region != self.own.region).then(|| region.into()),
            calls: self.trust.connect(address).ok(),
            outbound,
            inbound: vec![Inbound { stream: None, heard_at: Instant::now() }],
            announcements: HashMap::new(),
            is_listed: false,
            status: Default::default(),
            _dialing: dialing.drop_guard(),
        };
        registry
            .ports
            .values()
            .for_each(|port| port.update(|exchange| exchange.set_peer(id, peer.status.clone())));
        registry.peers.insert(id, peer);
    }

    fn forget(&self, registry: &mut Registry, id: PeerId) {
        registry.peers.remove(&id);
        self.links.write().remove(&id);
        registry.ports.values().for_each(|port| port.notify(|exchange| exchange.remove_peer(id)));
    }

    fn refresh(&self, id: PeerId) {
        self.registry.lock().refresh(id, &self.timings);
    }

    /// A lane's first words, which restate its tenants' announcements.
    fn hello(&self, peer: PeerId, lane: usize) -> LaneHello {
        let on_lane = self.ports_that(|port| port.lane == lane).into_iter();
        let announcements =
            on_lane.filter_map(|port| Some((port.tenant.to_string(), port.interest()?)));
        let proto::Node { name, incarnation, region, address, .. } = self.own.clone();
        let (lane, lanes) = (lane as u32, self.lanes as u32);
        LaneHello {
            name,
            incarnation,
            region,
            address,
            target: peer.0,
            lane,
            lanes,
            announcements: announcements.collect(),
        }
    }

    /// Whatever was on the lane's last connection may be lost.
    fn handle_lane_open(&self, peer: PeerId, lane: usize) {
        for port in self.ports_that(|port| port.lane == lane) {
            port.update(|exchange| exchange.origin.handle_reconnect(peer));
        }
        self.refresh(peer);
    }

    fn lane_of(&self, tenant: &str) -> usize {
        (self.lane_hasher.hash_one(tenant) % self.lanes as u64) as usize
    }

    fn schedule(&self, peer: PeerId, port: &Arc<Port>) {
        if let Some(lanes) = self.links.read().get(&peer) {
            lanes[port.lane].schedule(port);
        }
    }

    fn send(&self, peer: PeerId, tenant: &str, message: item::Message) {
        if let Some(lanes) = self.links.read().get(&peer) {
            lanes[self.lane_of(tenant)]
                .send(Item { tenant: tenant.into(), message: Some(message) });
        }
    }

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(self.stopped.clone().run_until_cancelled_owned(task));
    }
}

impl Registry {
    /// Tells every tenant if the peer's status has changed.
    fn refresh(&mut self, id: PeerId, timings: &Timings) {
        let Some(peer) = self.peers.get_mut(&id) else { return };
        let status = peer.status_at(Instant::now(), timings);
        if std::mem::replace(&mut peer.status, status.clone()) != status {
            self.ports
                .values()
                .for_each(|port| port.notify(|exchange| exchange.set_peer(id, status.clone())));
        }
    }
}
