//! One worker's time in office: its epoch, its slot, and the journal of what it has read.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use aws_lc_rs::digest;
use belfry_proto::{self as proto, Database, DatabaseFault as Fault, WorkerEpoch, WorkerKind};
use belfry_shared::timings::Timings;
use parking_lot::Mutex;
use sqlx::PgPool;
use tokio::sync::Notify;
use tokio::time::{Instant, MissedTickBehavior, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::{Entry, Journal, Post, RETRY};
use crate::metrics::WorkerGauges;
use crate::postgres::replication::{Commit, Event, Position, Replication, System};
use crate::postgres::slot::{Slot, Wal};
use crate::postgres::{Row, Trouble, with_connection};
use crate::tenant::Tenant;

/// For each of the things that a stopping worker tidies up.
const FAREWELL_TIMEOUT: Duration = Duration::from_secs(1);

/// Creating a slot waits for every write transaction that is open.
const START_TIMEOUT: Duration = Duration::from_secs(120);

/// How often the slot is told of the followers' progress.
const CONFIRM_INTERVAL: Duration = Duration::from_millis(250);

/// Within a large transaction, the journal's readers are woken after this many rows.
const ROWS_PER_WAKE: u64 = 256;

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
    /// As last measured.
    pub(crate) wal: Mutex<Wal>,
    /// Since the stream's last word, counted only while it is read.
    quiet_ms: AtomicU64,
    pub(crate) stopped: CancellationToken,
}

/// A slot that is being read.
pub(crate) struct Stream {
    replication: Replication,
    pub(crate) system: System,
    /// The slot was there before, so others may have positions in it.
    pub(crate) is_resumed: bool,
}

impl<T: Entry> Term<T> {
    pub(crate) fn new(
        kind: WorkerKind,
        tenant: Arc<Tenant>,
        epoch: u64,
        database: Arc<Database>,
        pool: PgPool,
        journal: Journal<T>,
    ) -> Self {
        Self {
            slot: Slot::of(kind, tenant.id.as_str(), &database),
            tenant,
            epoch,
            database,
            pool,
            journal: Mutex::new(journal),
            appended: Notify::new(),
            trimmed: Notify::new(),
            wal: Mutex::default(),
            quiet_ms: AtomicU64::new(0),
            stopped: CancellationToken::new(),
        }
    }

    pub(crate) fn gauges(&self, is_failing: bool) -> WorkerGauges {
        WorkerGauges { is_failing, wal: *self.wal.lock() }
    }

    pub(crate) fn timings(&self) -> &Timings {
        &self.tenant.node.settings.timings
    }

    /// Does `work` until the control plane names another worker, the node drains, or `work` ends
    /// because the tenant is idle. Then gives up the post.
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
            () = work => true,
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

    /// Acquires the slot, and begins a stream in the journal. `version` tells the publication from
    /// one of the same name that was made anew.
    pub(crate) async fn open_stream(
        &self,
        pool: &PgPool,
        publication: &str,
        version: &str,
    ) -> Result<Stream, Trouble> {
        let slot = &self.slot;
        let plan = with_connection(pool, async |connection| {
            slot.prepare(connection, self.database.slot_mode(), self.epoch).await
        })
        .await?;
        let reader = Slot::reader_name(self.epoch);
        let (mut replication, system) =
            Replication::connect(&self.database, &slot.name, publication, &reader).await?;
        let starting = timeout(START_TIMEOUT, async {
            if !plan.exists {
                replication.create_slot(&slot.name, plan.is_durable).await?;
            }
            replication.start().await
        });
        let blocked = "the slot cannot start; look for a write transaction that stays open";
        starting.await.map_err(|_| Trouble::new(Fault::Initializing, blocked))??;
        // Read only now that the slot is ours: Postgres would silently start there, whatever is asked.
        let (start, _) =
            with_connection(pool, async |connection| slot.progress(connection).await).await?;

        let lineage = format!("{}/{}/{version}", system.id, system.timeline);
        let lineage = digest::digest(&digest::SHA256, lineage.as_bytes());
        let lineage = lineage.as_ref().first_chunk().copied().map_or(0, u64::from_be_bytes);
        self.journal.lock().begin(lineage, Position::at(start), Position::at(system.wal_end));
        Ok(Stream { replication, system, is_resumed: plan.exists })
    }

    /// Reads the stream into the journal while that has room. `convert` gives `None` for a row to skip.
    pub(crate) async fn pump(
        &self,
        Stream { mut replication, .. }: Stream,
        convert: impl Fn(Position, Commit, Row) -> Option<T>,
    ) -> Result<Infallible, Trouble> {
        let mut ticks = tokio::time::interval(CONFIRM_INTERVAL);
        self.quiet_ms.store(0, Ordering::Relaxed);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let has_room = !self.journal.lock().is_full();
            tokio::select! {
                biased;
                _ = ticks.tick() => {
                    replication.confirm(self.journal.lock().floor());
                    let step = CONFIRM_INTERVAL.as_millis() as u64 * u64::from(has_room);
                    let quiet_ms = self.quiet_ms.fetch_add(step, Ordering::Relaxed) + step;
                    if Duration::from_millis(quiet_ms) > self.timings().replication_silent {
                        return Err(Trouble::new(Fault::Unavailable, "the replication connection has fallen silent"));
                    }
                }
                event = replication.next(), if has_room => {
                    self.quiet_ms.store(0, Ordering::Relaxed);
                    self.handle_event(event?, &convert);
                }
                () = self.trimmed.notified(), if !has_room => {}
            }
        }
    }

    /// How long Postgres has said nothing, once its pings can no longer explain that, and else zero.
    /// Followers count it toward `stream_silent`, or the two waits would add up.
    pub(crate) fn silent_ms(&self) -> u64 {
        let quiet_ms = self.quiet_ms.load(Ordering::Relaxed);
        let is_overdue =
            Duration::from_millis(quiet_ms) > self.timings().replication_silent * 3 / 5;
        if is_overdue { quiet_ms } else { 0 }
    }

    fn handle_event(&self, event: Event, convert: impl Fn(Position, Commit, Row) -> Option<T>) {
        let mut journal = self.journal.lock();
        let should_wake = match event {
            Event::Row(position, commit, row) => {
                journal.append(position, || convert(position, commit, row));
                journal.is_full() || position.next().index.is_multiple_of(ROWS_PER_WAKE)
            }
            Event::Reached(position) => {
                journal.advance(position);
                true
            }
            Event::Alive => false,
        };
        drop(journal);
        if should_wake {
            self.appended.notify_waiters();
        }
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
