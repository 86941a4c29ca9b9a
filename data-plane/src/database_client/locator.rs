//! Finds one of a tenant's workers, and has it placed when it is needed.

use std::sync::Arc;

use belfry_mesh::Mesh;
use belfry_proto::{WorkerClaim, WorkerKind};
use belfry_shared::grpc::Channel;
use belfry_shared::trace::TraceParent;
use belfry_workers::{Context, Placement, Supervisor};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::sleep;
use tonic::Status;
use tracing::{Instrument, Span};

pub(super) struct Locator {
    kind: WorkerKind,
    tenant: Arc<Context>,
    /// The workers that run on this node.
    pub(super) local: Arc<Supervisor>,
    mesh: Arc<Mesh>,
    /// The traced request that the next claim is for.
    trace: Mutex<Option<TraceParent>>,
}

impl Locator {
    pub(super) fn new(
        kind: WorkerKind,
        tenant: Arc<Context>,
        local: Arc<Supervisor>,
        mesh: Arc<Mesh>,
    ) -> Self {
        Self { kind, tenant, local, mesh, trace: Mutex::default() }
    }

    pub(super) fn placement(&self) -> watch::Receiver<Placement> {
        self.tenant.placement(self.kind).subscribe()
    }

    pub(super) fn channel_to(&self, node: u64) -> Result<Channel, Status> {
        self.mesh.calls_to(node).ok_or_else(|| Status::unavailable("its node is no peer yet"))
    }

    /// Callers try again. A worker that moves makes some calls fail, so this is no warning.
    pub(super) fn log_failure(&self, cause: &Status) {
        if self.tenant.usage.is_due_to_log(self.kind.as_str_name()) {
            let (kind, cause) = (self.kind, cause.message());
            tracing::info!(tenant = %self.tenant.id, ?kind, cause, "a worker was out of reach");
        }
    }

    fn is_placed(&self) -> bool {
        self.tenant.placement(self.kind).borrow().worker.is_some()
    }

    /// A claim is made by another task than the one that needs the worker.
    pub(super) fn note_trace(&self) {
        if let Some(trace) = TraceParent::current()
            && !self.is_placed()
        {
            self.trace.lock().get_or_insert(trace);
        }
    }

    pub(super) fn handle_placement(&self) {
        if self.is_placed() {
            *self.trace.lock() = None;
        }
    }

    /// The answer comes on the session, in its order among the tenant's other changes.
    pub(super) async fn claim(&self) {
        let Context { id, host, .. } = &*self.tenant;
        let (kind, claimant) = (self.kind.into(), host.name.clone());
        let claim = WorkerClaim { tenant: id.to_string(), kind, claimant };
        let trace = self.trace.lock().take();
        let span = trace.map_or(Span::none(), |trace| {
            trace.adopt(tracing::info_span!("claim the worker", kind = ?self.kind))
        });
        let claiming = host.ask_leader(async |mut leader| leader.claim_worker(claim).await);
        if claiming.instrument(span).await.is_err() {
            // Every node with the tenant's clients may be trying, for each tenant of a lost region.
            sleep(host.timings.heartbeat.mul_f64(rand::random())).await;
        }
    }
}

pub(super) fn silent<T>(_: T) -> Status {
    Status::deadline_exceeded("it has fallen silent")
}

pub(super) fn ended() -> Status {
    Status::unavailable("it has stopped")
}
