//! What a worker is given of its node and of its tenant.

use std::sync::Arc;
use std::time::Duration;

use belfry_accounting::{Budget, Counters, NodeBudget, Usage};
use belfry_proto::control_client::ControlClient;
use belfry_proto::{self as proto, Database, WorkerKind};
use belfry_shared::grpc::Channel;
use belfry_shared::tenant::{TenantId, TenantSettings};
use belfry_shared::timings::Timings;
use parking_lot::{Mutex, RwLock};
use tokio::sync::watch;
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tonic::{Response, Status};

/// The node that workers run on.
pub struct Host {
    pub name: String,
    pub incarnation: u64,
    /// No other node could take a worker over.
    pub is_alone: bool,
    pub drops_old_partitions: bool,
    pub timings: Arc<Timings>,
    pub budget: Arc<NodeBudget>,
    pub counters: Arc<Counters>,
    /// The connection to the control plane's leader, while there is a session.
    pub leader: watch::Sender<Option<Channel>>,
    pub draining: CancellationToken,
    pub leaving: CancellationToken,
    pub workers: TaskTracker,
    pub tasks: TaskTracker,
}

/// A tenant, as its workers and their clients know it.
pub struct Context {
    pub id: TenantId,
    pub host: Arc<Host>,
    pub usage: Arc<Usage>,
    pub budget: Arc<Budget>,
    pub settings: RwLock<TenantSettings>,
    /// By kind.
    placements: [watch::Sender<Placement>; 2],
    /// When a worker last panicked on this node.
    pub(crate) panicked_at: [Mutex<Option<Instant>>; 2],
}

/// Where a worker runs, as the control plane last said.
#[derive(Clone, Default, PartialEq)]
pub struct Placement {
    pub database: Option<Arc<Database>>,
    pub worker: Option<proto::Worker>,
    pub routes: Vec<u64>,
}

impl Host {
    /// Callers try again.
    pub async fn ask_leader<T>(
        &self,
        call: impl AsyncFnOnce(ControlClient<Channel>) -> Result<Response<T>, Status>,
    ) -> Result<T, Status> {
        let channel = self.leader.borrow().clone();
        let leader = ControlClient::new(channel.ok_or_else(|| Status::unavailable("no leader"))?);
        let answer = timeout(self.timings.control_call, call(leader)).await;
        let answer = answer.unwrap_or_else(|_| Err(Status::deadline_exceeded("no answer")));
        let answer =
            answer.inspect_err(|cause| tracing::debug!(%cause, "a call to the leader failed"));
        Ok(answer?.into_inner())
    }
}

impl Context {
    pub fn new(id: TenantId, host: Arc<Host>, settings: TenantSettings) -> Self {
        Self {
            usage: Arc::new(Usage::new(id.clone(), host.counters.clone(), host.timings.rate_tick)),
            budget: host.budget.for_tenant(),
            settings: RwLock::new(settings),
            placements: Default::default(),
            panicked_at: Default::default(),
            id,
            host,
        }
    }

    pub fn placement(&self, kind: WorkerKind) -> &watch::Sender<Placement> {
        &self.placements[kind as usize]
    }

    pub fn has_database(&self) -> bool {
        self.placement(WorkerKind::Connect).borrow().database.is_some()
    }

    /// The nodes that hold the tenant's clients.
    pub fn routes(&self) -> Vec<u64> {
        self.placement(WorkerKind::Connect).borrow().routes.clone()
    }

    pub fn is_oversized(&self, payload_bytes: usize) -> bool {
        let is_oversized = self.settings.read().is_oversized(payload_bytes);
        self.usage.note_limit_if(is_oversized, "max_payload_size_in_kb")
    }
}

impl Placement {
    pub fn has_moved_from(&self, epoch: u64) -> bool {
        self.worker.is_none_or(|worker| worker.epoch != epoch)
    }
}

/// Resolves once `holds` has been true for `span` on end.
pub async fn until_steady<T>(value: &watch::Sender<T>, span: Duration, holds: impl Fn(&T) -> bool) {
    let mut value = value.subscribe();
    while value.wait_for(&holds).await.is_ok()
        && timeout(span, value.wait_for(|now| !holds(now))).await.is_ok()
    {}
}
