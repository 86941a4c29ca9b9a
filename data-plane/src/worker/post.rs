//! Where one of a tenant's workers runs, as any node knows it.

use std::sync::Arc;

use belfry_proto::{self as proto, Database, WorkerClaim, WorkerKind};
use belfry_shared::trace::TraceParent;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tonic::Status;
use tracing::{Instrument, Span};

use crate::tenant::Tenant;

pub(crate) struct Post<W> {
    pub(super) kind: WorkerKind,
    pub(crate) placement: watch::Sender<Placement>,
    /// The worker and its epoch, while it runs on this node.
    local: watch::Sender<Option<(u64, Arc<W>)>>,
    /// The traced request that the next claim is for.
    trace: Mutex<Option<TraceParent>>,
    /// When a worker last panicked on this node.
    pub(super) panicked_at: Mutex<Option<Instant>>,
}

/// What the control plane last said.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Placement {
    pub(crate) database: Option<Arc<Database>>,
    pub(crate) worker: Option<proto::Worker>,
    pub(crate) routes: Vec<u64>,
}

pub(crate) fn not_here() -> Status {
    Status::failed_precondition("that worker does not run on this node")
}

impl Placement {
    pub(crate) fn has_moved_from(&self, epoch: u64) -> bool {
        self.worker.is_none_or(|worker| worker.epoch != epoch)
    }
}

impl<W> Post<W> {
    pub(crate) fn new(kind: WorkerKind) -> Self {
        Self {
            kind,
            placement: watch::Sender::default(),
            local: watch::Sender::default(),
            trace: Mutex::default(),
            panicked_at: Mutex::default(),
        }
    }

    /// Takes the control plane's word, and calls `start` if that names this node anew. A worker that
    /// it replaces sees the placement, and stops by itself.
    pub(crate) fn update(
        &self,
        tenant: &Arc<Tenant>,
        database: Option<Arc<Database>>,
        state: &proto::TenantState,
        start: impl FnOnce(Arc<Tenant>, u64, Arc<Database>) -> Arc<W>,
    ) {
        let worker = state.workers.iter().find(|worker| worker.kind() == self.kind).copied();
        let placement =
            Placement { database: database.clone(), worker, routes: state.routes.clone() };
        self.trace.lock().take_if(|_| worker.is_some());
        self.placement.send_if_modified(|known| std::mem::replace(known, placement) != *known);
        if let Some((proto::Worker { node, epoch, .. }, database)) = worker.zip(database)
            && node == tenant.node.mesh.own.incarnation
            && self.local_at(epoch).is_none()
        {
            self.local.send_replace(Some((epoch, start(tenant.clone(), epoch, database))));
        }
    }

    pub(crate) fn has_database(&self) -> bool {
        self.placement.borrow().database.is_some()
    }

    pub(crate) fn routes(&self) -> Vec<u64> {
        self.placement.borrow().routes.clone()
    }

    pub(crate) fn local(&self) -> Option<Arc<W>> {
        self.local.borrow().clone().map(|(_, worker)| worker)
    }

    pub(crate) fn local_at(&self, epoch: u64) -> Option<Arc<W>> {
        self.local.borrow().clone().filter(|(own, _)| *own == epoch).map(|(_, worker)| worker)
    }

    /// For another node, which may have heard of the placement a moment before this one.
    pub(crate) async fn started(&self, epoch: u64, tenant: &Tenant) -> Result<Arc<W>, Status> {
        let mut local = self.local.subscribe();
        let started = local.wait_for(|local| local.as_ref().is_some_and(|(own, _)| *own >= epoch));
        let _ = tokio::time::timeout(tenant.node.settings.timings.heartbeat, started).await;
        self.local_at(epoch).ok_or_else(not_here)
    }

    /// A claim is made by another task than the one that needs the worker.
    pub(crate) fn note_trace(&self) {
        if let Some(trace) = TraceParent::current()
            && self.placement.borrow().worker.is_none()
        {
            self.trace.lock().get_or_insert(trace);
        }
    }

    /// The answer comes on the session, in its order among the tenant's other changes.
    pub(crate) async fn claim(&self, tenant: &Tenant) {
        let claim = WorkerClaim {
            tenant: tenant.id.to_string(),
            kind: self.kind.into(),
            claimant: tenant.node.settings.name.clone(),
        };
        let trace = self.trace.lock().take();
        let span = trace.map_or(Span::none(), |trace| {
            trace.adopt(tracing::info_span!("claim the worker", kind = ?self.kind))
        });
        let claiming = tenant.node.ask_leader(async |mut leader| leader.claim_worker(claim).await);
        if claiming.instrument(span).await.is_none() {
            // Every node with the tenant's clients may be trying, for each tenant of a lost region.
            sleep(tenant.node.settings.timings.heartbeat.mul_f64(rand::random())).await;
        }
    }

    pub(super) fn forget(&self, epoch: u64) {
        self.local.send_if_modified(|local| local.take_if(|(own, _)| *own == epoch).is_some());
    }
}
