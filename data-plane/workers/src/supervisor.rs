//! Starts a tenant's workers when the control plane places them on this node, and sees them end.

use std::sync::Arc;

use belfry_postgres::DatabaseError;
use belfry_proto::{self as proto, Database, Diagnosis, Finding, JobResult, WorkerKind};
use tokio::sync::watch;

use crate::context::{Context, Placement};
use crate::lease::WorkerGauges;
use crate::{changes, connect};

pub struct Supervisor {
    tenant: Arc<Context>,
    pub connect: Local<connect::Worker>,
    pub changes: Local<changes::Worker>,
}

/// A worker and its epoch, while it runs on this node.
pub struct Local<W>(watch::Sender<Option<(u64, Arc<W>)>>);

impl Supervisor {
    pub fn new(tenant: Arc<Context>) -> Self {
        let (connect, changes) = (Local(watch::Sender::default()), Local(watch::Sender::default()));
        Self { tenant, connect, changes }
    }

    /// Takes the control plane's word. `database` is `None` for a tenant that has none, or is
    /// deleted. A worker that is replaced sees the placement, and stops by itself.
    pub fn update(&self, database: Option<&Arc<Database>>, state: &proto::TenantState) {
        if let Some((epoch, database)) = self.place(WorkerKind::Connect, database, state)
            && self.connect.at(epoch).is_none()
        {
            let worker = connect::Worker::new(self.tenant.clone(), epoch, database);
            self.tenant.host.workers.spawn(self.connect.run(epoch, worker, connect::Worker::run));
        }
        if let Some((epoch, database)) = self.place(WorkerKind::Changes, database, state)
            && self.changes.at(epoch).is_none()
        {
            let worker = changes::Worker::new(self.tenant.clone(), epoch, database);
            self.tenant.host.workers.spawn(self.changes.run(epoch, worker, changes::Worker::run));
        }
    }

    /// Returns the worker's epoch if it belongs on this node.
    fn place(
        &self,
        kind: WorkerKind,
        database: Option<&Arc<Database>>,
        state: &proto::TenantState,
    ) -> Option<(u64, Arc<Database>)> {
        let worker = state.workers.iter().find(|worker| worker.kind() == kind).copied();
        let placement =
            Placement { database: database.cloned(), worker, routes: state.routes.clone() };
        if *self.tenant.placement(kind).borrow() != placement {
            self.tenant.placement(kind).send_replace(placement);
        }
        let own = worker.filter(|worker| worker.node == self.tenant.host.incarnation)?;
        Some((own.epoch, database?.clone()))
    }

    pub fn has_workers(&self) -> bool {
        self.connect.current().is_some() || self.changes.current().is_some()
    }

    /// `None` unless the worker runs here.
    pub fn gauges(&self, kind: WorkerKind) -> Option<WorkerGauges> {
        match kind {
            WorkerKind::Connect => {
                self.connect.current().map(|it| it.lease.gauges(it.is_failing()))
            }
            WorkerKind::Changes => {
                self.changes.current().map(|it| it.lease.gauges(it.error().is_some()))
            }
        }
    }

    /// For the tenant's health, and for `doctor`. Its `diagnosis` is about the Connect worker.
    pub fn report(&self) -> JobResult {
        let (connect, changes) = (self.connect.current(), self.changes.current());
        let diagnosis = connect.as_deref().and_then(connect_failure);
        let diagnosis =
            diagnosis.map(|it| Diagnosis { findings: vec![it], ..Diagnosis::default() });
        let stall = connect.and_then(|worker| worker.lease.stall());
        let stall = stall.or_else(|| changes.as_ref()?.lease.stall());
        let error = stall.map(DatabaseError::from).or_else(|| changes?.error());
        JobResult {
            diagnosis,
            error: error.map(|error| error.message),
            stall: stall.map(|stall| Finding {
                code: "stream_stalled".into(),
                is_fault: true,
                message: format!("No change flows: {stall}."),
                fix: Some(format!("To end that, {}.", stall.fix())),
            }),
            ..JobResult::default()
        }
    }
}

fn connect_failure(worker: &connect::Worker) -> Option<Finding> {
    let stall = worker.lease.stall().map(DatabaseError::from);
    let cause = match stall.or_else(|| worker.lease.stream_status.borrow().error().cloned()) {
        Some(error) => error.message,
        // A stream that flows can outlast a fault of the database.
        None if worker.is_failing() => "it cannot use the database".into(),
        None => return None,
    };
    Some(Finding {
        code: "worker_failing".into(),
        is_fault: true,
        message: format!("The Connect worker fails: {}.", cause.trim_end_matches('.')),
        fix: Some("It tries again by itself. If this stays, see the node's log.".into()),
    })
}

impl<W> Local<W> {
    pub fn current(&self) -> Option<Arc<W>> {
        self.0.borrow().clone().map(|(_, worker)| worker)
    }

    pub fn at(&self, epoch: u64) -> Option<Arc<W>> {
        self.0.borrow().clone().filter(|(own, _)| *own == epoch).map(|(_, worker)| worker)
    }

    /// For another node, which may have heard of the placement a moment before this one.
    pub async fn started(&self, epoch: u64, within: std::time::Duration) -> Option<Arc<W>> {
        let mut local = self.0.subscribe();
        let started = local.wait_for(|local| local.as_ref().is_some_and(|(own, _)| *own >= epoch));
        let _ = tokio::time::timeout(within, started).await;
        self.at(epoch)
    }

    /// Lists the worker at once, and until the returned future ends.
    fn run<F: Future>(
        &self,
        epoch: u64,
        worker: W,
        run: fn(Arc<W>) -> F,
    ) -> impl Future<Output = ()> + use<W, F> {
        let (worker, local) = (Arc::new(worker), self.0.clone());
        local.send_replace(Some((epoch, worker.clone())));
        async move {
            run(worker).await;
            local.send_if_modified(|local| local.take_if(|(own, _)| *own == epoch).is_some());
        }
    }
}
