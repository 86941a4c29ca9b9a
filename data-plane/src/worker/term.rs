//! One worker's time in office: its epoch, its slot, and the journal of what it has read.

use std::sync::Arc;
use std::time::Duration;

use belfry_proto::{self as proto, Database, WorkerEpoch, WorkerKind};
use belfry_shared::tasks::{guard, supervise};
use belfry_shared::timings::Timings;
use parking_lot::Mutex;
use sqlx::PgPool;
use sqlx::postgres::PgConnectOptions;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::progress::Progress;
use super::{Entry, Journal, Post, RETRY};
use crate::metrics::WorkerGauges;
use crate::postgres::replication::Position;
use crate::postgres::slot::Slot;
use crate::postgres::{self, Survey, Trouble, with_connection};
use crate::tenant::Tenant;

/// For each of the things that a stopping worker tidies up.
const FAREWELL_TIMEOUT: Duration = Duration::from_secs(1);

/// A second panic within this time may come from a change that the slot would bring again and again.
const PANIC_MEMORY: Duration = Duration::from_secs(60);

pub(crate) struct Term<T> {
    pub(crate) tenant: Arc<Tenant>,
    pub(crate) epoch: u64,
    pub(crate) database: Arc<Database>,
    pub(crate) pool: PgPool,
    pub(crate) slot: Slot,
    pub(crate) journal: Mutex<Journal<T>>,
    pub(crate) appended: Notify,
    /// The journal may have room again.
    pub(crate) trimmed: Notify,
    pub(super) progress: Mutex<Progress>,
    /// The last that worked, and when it began.
    pub(super) survey: Mutex<Option<(Survey, Instant)>>,
    /// When the tenant's address was found to name another server than before.
    pub(super) moved_at: Arc<Mutex<Option<Instant>>>,
    /// The journal's head when Postgres last could not send a change.
    pub(super) failed_at: Mutex<Option<Position>>,
    pub(crate) stopped: CancellationToken,
}

/// A worker's SQL connections.
pub(crate) struct PoolTerms {
    pub(crate) options: PgConnectOptions,
    pub(crate) size: u32,
    pub(crate) wait: Duration,
}

impl<T: Entry> Term<T> {
    pub(crate) fn new(
        kind: WorkerKind,
        tenant: Arc<Tenant>,
        epoch: u64,
        database: Arc<Database>,
        pool: PoolTerms,
        journal: Journal<T>,
    ) -> Self {
        let moved_at = Arc::<Mutex<_>>::default();
        Self {
            slot: Slot::of(kind, tenant.id.as_str(), &database),
            tenant,
            epoch,
            database,
            pool: postgres::pool(pool.options, pool.size, pool.wait, moved_at.clone()),
            journal: Mutex::new(journal),
            appended: Notify::new(),
            trimmed: Notify::new(),
            progress: Mutex::new(Progress::new()),
            survey: Mutex::default(),
            moved_at,
            failed_at: Mutex::default(),
            stopped: CancellationToken::new(),
        }
    }

    pub(crate) fn gauges(&self, is_failing: bool) -> WorkerGauges {
        WorkerGauges {
            is_failing,
            wal: self.survey.lock().map(|(survey, _)| survey.wal).unwrap_or_default(),
        }
    }

    pub(crate) fn timings(&self) -> &Timings {
        &self.tenant.node.settings.timings
    }

    /// Does `work` until the control plane names another worker, the node drains, or `work` panics or
    /// ends because the tenant is idle. Then gives up the post.
    pub(crate) async fn serve<W>(&self, post: &Post<W>, work: impl Future<Output = ()>) {
        let (node, epoch) = (&self.tenant.node, self.epoch);
        tracing::debug!(tenant = %self.tenant.id, epoch, kind = ?post.kind, "a worker starts");
        let mut placement = post.placement.subscribe();
        let is_replaced =
            placement.wait_for(|now| now.database.is_none() || now.has_moved_from(epoch));
        // The slot is kept for a successor, unless there can be none.
        let is_slot_done = tokio::select! {
            biased;
            _ = is_replaced => false,
            () = node.draining.cancelled() => node.mesh.own.address.is_empty(),
            ended = guard(work) => ended.is_some() || {
                let before = post.panicked_at.lock().replace(Instant::now());
                before.is_some_and(|at| at.elapsed() < PANIC_MEMORY)
            },
            never = supervise(|| self.keep_surveying()) => match never {},
        };
        self.stopped.cancel();
        if is_slot_done {
            let _ = timeout(FAREWELL_TIMEOUT, self.drop_slot(&self.slot)).await;
        }
        let _ = timeout(FAREWELL_TIMEOUT, self.pool.close()).await;
        // Until the release is through, the worker stays listed here, or it would be started again.
        while !post.placement.borrow().has_moved_from(epoch) && !node.leaving.is_cancelled() {
            let releasing =
                node.ask_leader(async |mut leader| leader.release_worker(self.name(post)).await);
            node.leaving.run_until_cancelled(releasing).await;
            sleep(RETRY).await;
        }
        post.forget(epoch);
    }

    pub(crate) async fn mark_ready<W>(&self, post: &Post<W>) {
        if post.placement.borrow().worker.is_some_and(|worker| !worker.is_ready) {
            let node = &self.tenant.node;
            node.ask_leader(async |mut leader| leader.mark_worker_ready(self.name(post)).await)
                .await;
        }
    }

    pub(crate) async fn drop_slot(&self, slot: &Slot) -> Result<(), Trouble> {
        with_connection(&self.pool, async |connection| slot.drop(connection, self.epoch).await)
            .await
    }

    pub(crate) fn handle_open(&self, node: u64, position: Option<&proto::Position>) {
        self.journal.lock().handle_open(node, position, Instant::now());
        self.trimmed.notify_one();
    }

    pub(crate) fn handle_ack(&self, node: u64, position: Option<&proto::Position>) {
        self.journal.lock().handle_ack(node, position, Instant::now());
        self.trimmed.notify_one();
    }

    fn name<W>(&self, post: &Post<W>) -> WorkerEpoch {
        WorkerEpoch {
            tenant: self.tenant.id.to_string(),
            kind: post.kind.into(),
            epoch: self.epoch,
        }
    }
}
