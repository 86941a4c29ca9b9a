//! What every part of a node shares.

use std::sync::Arc;
use std::time::Duration;

use belfry_accounting::{Counters, NodeBudget};
use belfry_mesh::Mesh;
use belfry_shared::grpc::Channel;
use belfry_shared::jwt::ClaimValidators;
use belfry_shared::tenant::TenantId;
use belfry_shared::timings::Timings;
use belfry_workers::Host;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

/// What a node's operator decides.
pub struct Settings {
    pub name: String,
    pub region: String,
    /// Serves hosts that name no tenant.
    pub default_tenant: Option<TenantId>,
    pub claim_validators: ClaimValidators,
    /// For tenants that set none of their own.
    pub client_presence_limit: ClientPresenceLimit,
    /// What clients may make the node hold, before the tenants that hold most get small limits.
    pub memory_budget_bytes: usize,
    /// Whether partitions of `realtime.messages` are dropped once they are over three days old.
    pub drops_old_partitions: bool,
    pub timings: Arc<Timings>,
}

/// How many `presence` events one channel may send in a fixed window.
#[derive(Clone, Copy)]
pub struct ClientPresenceLimit {
    pub events: u64,
    pub window: Duration,
}

pub(crate) struct Node {
    pub(crate) settings: Settings,
    pub(crate) mesh: Arc<Mesh>,
    /// The part of it that workers and their clients know.
    pub(crate) host: Arc<Host>,
    pub(crate) budget: Arc<NodeBudget>,
    pub(crate) counters: Arc<Counters>,
    /// Cancelled once the node knows its peers and has its links.
    pub(crate) ready: CancellationToken,
    /// Cancelled when the node takes no more sockets or joins.
    pub(crate) draining: CancellationToken,
    /// Cancelled when it begins to give away what it keeps for tenants, and takes no more.
    pub(crate) handing_over: CancellationToken,
    pub(crate) sockets: TaskTracker,
    pub(crate) workers: TaskTracker,
    /// Each ends with its tenant, its worker or its own deadline.
    pub(crate) tasks: TaskTracker,
    /// The connection to the control plane's leader, while there is a session.
    pub(crate) leader: watch::Sender<Option<Channel>>,
    /// Cancelled last, when the node says goodbye to the control plane.
    pub(crate) leaving: CancellationToken,
}

impl Node {
    pub(crate) fn new(settings: Settings, mesh: Arc<Mesh>) -> Arc<Self> {
        let host = Arc::new(Host {
            name: settings.name.clone(),
            incarnation: mesh.own.incarnation,
            is_alone: mesh.own.address.is_empty(),
            drops_old_partitions: settings.drops_old_partitions,
            timings: settings.timings.clone(),
            budget: NodeBudget::new(settings.memory_budget_bytes),
            counters: Arc::default(),
            leader: watch::Sender::default(),
            draining: CancellationToken::new(),
            leaving: CancellationToken::new(),
            workers: TaskTracker::new(),
            tasks: TaskTracker::new(),
        });
        Arc::new(Self {
            budget: host.budget.clone(),
            counters: host.counters.clone(),
            draining: host.draining.clone(),
            workers: host.workers.clone(),
            tasks: host.tasks.clone(),
            leader: host.leader.clone(),
            leaving: host.leaving.clone(),
            sockets: TaskTracker::new(),
            ready: CancellationToken::new(),
            handing_over: CancellationToken::new(),
            settings,
            mesh,
            host,
        })
    }
}
