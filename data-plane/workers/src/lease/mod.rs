//! A worker's right to run, from its placement until it is released: its epoch, its slot, and the
//! replay buffer of what it has read.

mod progress;
mod status;
mod stream;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use belfry_postgres::replication::Position;
use belfry_postgres::slot::{Slot, Wal};
use belfry_postgres::{
    self as postgres, DatabaseError, Entry, Move, ReplayBuffer, Survey, with_connection,
};
use belfry_proto::{self as proto, Database, WorkerEpoch, WorkerKind};
use belfry_shared::tasks::{guard, supervise};
use belfry_shared::timings::Timings;
use parking_lot::Mutex;
use sqlx::PgPool;
use sqlx::postgres::PgConnectOptions;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::context::Context;
use progress::Progress;

pub(crate) use progress::overdue_ms;
pub use status::Backoff;
pub(crate) use status::Status;
pub(crate) use stream::moved;

/// Between two tries to claim or reach a worker.
pub const RETRY: Duration = Duration::from_millis(100);

/// For each of the things that a stopping worker tidies up.
const FAREWELL_TIMEOUT: Duration = Duration::from_secs(1);

/// A second panic within this time may come from a change that the slot would bring again and
/// again.
const PANIC_MEMORY: Duration = Duration::from_secs(60);

pub(crate) struct Lease<T> {
    pub tenant: Arc<Context>,
    kind: WorkerKind,
    pub epoch: u64,
    pub database: Arc<Database>,
    pub pool: PgPool,
    pub slot: Slot,
    pub(crate) replay_buffer: Mutex<ReplayBuffer<T>>,
    pub(crate) stream_status: watch::Sender<Status>,
    /// The slot will never get past where it stands, and is to be made anew.
    is_slot_spoiled: AtomicBool,
    pub(crate) appended: Notify,
    /// The replay buffer may have room again.
    pub(crate) trimmed: Notify,
    progress: Mutex<Progress>,
    /// The last that worked, and when it began.
    survey: Mutex<Option<(Survey, Instant)>>,
    surveyed: Notify,
    last_move: Arc<Mutex<Option<Move>>>,
    /// The replay buffer's head when Postgres last could not send a change.
    failed_at: Mutex<Option<Position>>,
    pub stopped: CancellationToken,
}

/// What a worker on this node shows of itself.
#[derive(Clone, Copy)]
pub struct WorkerGauges {
    pub is_failing: bool,
    pub wal: Wal,
}

/// A worker's SQL connections.
pub(crate) struct PoolOptions {
    pub options: PgConnectOptions,
    pub size: u32,
    pub wait: Duration,
}

impl<T: Entry + Clone> Lease<T> {
    pub(crate) fn new(
        kind: WorkerKind,
        tenant: Arc<Context>,
        epoch: u64,
        database: Arc<Database>,
        pool: PoolOptions,
        replay_buffer: ReplayBuffer<T>,
    ) -> Self {
        let last_move = Arc::<Mutex<_>>::default();
        Self {
            slot: Slot::of(kind, tenant.id.as_str(), &database),
            tenant,
            kind,
            epoch,
            stream_status: watch::Sender::new(Status::Starting),
            is_slot_spoiled: AtomicBool::new(false),
            database,
            pool: postgres::pool(pool.options, pool.size, pool.wait, last_move.clone()),
            replay_buffer: Mutex::new(replay_buffer),
            appended: Notify::new(),
            trimmed: Notify::new(),
            progress: Mutex::new(Progress::new()),
            survey: Mutex::default(),
            surveyed: Notify::new(),
            last_move,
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
        &self.tenant.host.timings
    }

    /// Does `work` until the control plane names another worker, the node drains, or `work` panics
    /// or ends because the tenant is idle. Then gives up the lease.
    pub(crate) async fn serve(&self, work: impl Future<Output = ()>) {
        let (node, epoch) = (&self.tenant.host, self.epoch);
        tracing::debug!(tenant = %self.tenant.id, epoch, kind = ?self.kind, "a worker starts");
        let mut placement = self.tenant.placement(self.kind).subscribe();
        let is_replaced =
            placement.wait_for(|now| now.database.is_none() || now.has_moved_from(epoch));
        // The slot is kept for a successor, unless there can be none.
        let is_slot_done = tokio::select! {
            biased;
            _ = is_replaced => false,
            () = node.draining.cancelled() => node.is_alone,
            ended = guard(work) => ended.is_some() || {
                let before = self.tenant.panicked_at[self.kind as usize].lock().replace(Instant::now());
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
        while !placement.borrow().has_moved_from(epoch) && !node.leaving.is_cancelled() {
            let releasing =
                node.ask_leader(async |mut leader| leader.release_worker(self.name()).await);
            node.leaving.run_until_cancelled(releasing).await;
            sleep(RETRY).await;
        }
    }

    /// Once it has stopped: whether another worker may go on with the same database.
    pub(crate) fn may_have_successor(&self) -> bool {
        let node = &self.tenant.host;
        let database = self.tenant.placement(self.kind).borrow().database.clone();
        !(node.is_alone && node.draining.is_cancelled())
            && database.is_some_and(|now| {
                (&now.host, now.port, &now.name)
                    == (&self.database.host, self.database.port, &self.database.name)
            })
    }

    pub(crate) async fn mark_ready(&self) {
        if self.tenant.placement(self.kind).borrow().worker.is_some_and(|worker| !worker.is_ready) {
            let node = &self.tenant.host;
            // It is asked again while the placement says that it is not.
            let _ = node
                .ask_leader(async |mut leader| leader.mark_worker_ready(self.name()).await)
                .await;
        }
    }

    pub(crate) async fn drop_slot(&self, slot: &Slot) -> Result<(), DatabaseError> {
        with_connection(&self.pool, async |connection| slot.drop(connection, self.epoch).await)
            .await
    }

    pub(crate) fn handle_open(&self, node: u64, position: Option<&proto::Position>) {
        self.replay_buffer.lock().handle_open(node, position, Instant::now());
        self.trimmed.notify_one();
    }

    pub(crate) fn handle_ack(&self, node: u64, position: Option<&proto::Position>) {
        self.replay_buffer.lock().handle_ack(node, position, Instant::now());
        self.trimmed.notify_one();
    }

    fn name(&self) -> WorkerEpoch {
        WorkerEpoch {
            tenant: self.tenant.id.to_string(),
            kind: self.kind.into(),
            epoch: self.epoch,
        }
    }
}
