//! What every part of a node shares.

use std::sync::Arc;
use std::time::Duration;

use belfry_shared::jwt::ClaimValidators;
use belfry_shared::tenant::TenantId;
use belfry_shared::timings::Timings;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::budget::NodeBudget;
use crate::mesh::Mesh;
use crate::metrics::Tally;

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
    pub(crate) budget: Arc<NodeBudget>,
    pub(crate) tally: Arc<Tally>,
    /// Cancelled when the node takes no more sockets or joins.
    pub(crate) draining: CancellationToken,
    pub(crate) sockets: TaskTracker,
    pub(crate) hubs: TaskTracker,
}

impl Node {
    pub(crate) fn new(settings: Settings, mesh: Arc<Mesh>) -> Arc<Self> {
        Arc::new(Self {
            budget: NodeBudget::new(settings.memory_budget_bytes),
            mesh,
            settings,
            tally: Arc::default(),
            draining: CancellationToken::new(),
            sockets: TaskTracker::new(),
            hubs: TaskTracker::new(),
        })
    }
}
