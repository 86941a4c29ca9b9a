//! The Changes worker: the one reader of a tenant's publication in the whole cluster.
//!
//! Its `stream` reads the slot into a replay buffer. Its `engine` takes the nodes' subscriptions
//! from their `link`s, has the buffered changes checked in batches,
//! and sends the outcome back over the links.
//!
//! A change stays in the buffer, and unconfirmed, until every node has acknowledged it. So a
//! subscription that comes back with an earlier position, or moves to the other `lane`,
//! is served from there. What the WAL lacks of the past comes from `trailing` snapshots, and
//! `access` follows what changes a policy's answer without changing the row.

mod access;
mod admission;
mod backlog;
mod batch;
mod coverage;
mod cursor;
mod engine;
mod horizon;
pub mod lane;
mod link;
mod outgoing;
mod poller;
mod publication;
mod registry;
mod snapshots;
mod state;
mod stream;
mod subscription_table;
mod trailing;
mod warnings;

use std::sync::Arc;
use std::time::Duration;

use belfry_postgres::replication::Position;
use belfry_postgres::{DatabaseError, ReplayBuffer};
use belfry_proto::{Database, WorkerKind};
use belfry_rls::{Change, connection_options};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use crate::context::Context;
use crate::lease::{Lease, PoolOptions, Status, overdue_ms};
use access::Monitor;
use backlog::Backlog;
use engine::Engine;
use lane::Lane;
use link::Link;
use stream::{Streamed, Wanted};
use subscription_table::SubscriptionTable;
use trailing::Trailing;

pub(crate) use coverage::covered_now;
pub(crate) use trailing::Holder;

/// Beside the engine's own connection: one for a snapshot, and one for all else.
const POOL_SIZE: u32 = 2;

pub struct Worker {
    pub(crate) lease: Lease<Arc<Change>>,
    links: Mutex<Vec<Arc<Link>>>,
    /// By lane: a link has something for its engine, or has room again.
    has_news: [Notify; 2],
    /// The slow lane has failed, and is not to be used before this.
    slow_lane_opens_at: Mutex<Instant>,
    /// Since when the fast lane has been at work without getting further in the stream.
    busy_since: Mutex<Option<Instant>>,
    backlog: Mutex<Backlog>,
    engine_status: watch::Sender<Status>,
    /// What the engine has found there is to stream.
    /// `None` until it has looked, and while Postgres stops.
    wanted: watch::Sender<Option<Wanted>>,
    /// What is being streamed.
    streamed: watch::Sender<Option<Streamed>>,
    subscription_table: SubscriptionTable,
    trailing: Trailing,
    monitor: Monitor,
}

impl Worker {
    pub fn new(tenant: Arc<Context>, epoch: u64, database: Arc<Database>) -> Self {
        let mut replay_buffer = ReplayBuffer::new(&[], Instant::now());
        replay_buffer.pin(Position::default());
        let wait = tenant.host.timings.database_call;
        let pool = PoolOptions { options: connection_options(&database), size: POOL_SIZE, wait };
        Self {
            lease: Lease::new(WorkerKind::Changes, tenant, epoch, database, pool, replay_buffer),
            links: Mutex::default(),
            has_news: Default::default(),
            slow_lane_opens_at: Mutex::new(Instant::now()),
            busy_since: Mutex::default(),
            backlog: Mutex::new(Backlog::new(Instant::now())),
            engine_status: watch::Sender::new(Status::Starting),
            wanted: watch::Sender::default(),
            streamed: watch::Sender::default(),
            subscription_table: SubscriptionTable::default(),
            trailing: Trailing::default(),
            monitor: Monitor::new(),
        }
    }

    pub fn error(&self) -> Option<DatabaseError> {
        [&self.engine_status, &self.lease.stream_status]
            .into_iter()
            .find_map(|status| status.borrow().error().cloned())
    }

    fn wake_engines(&self) {
        self.has_news.iter().for_each(Notify::notify_one);
    }

    /// An engine that waits on a mute connection holds changes up as a silent stream does.
    fn silent_ms(&self) -> u64 {
        let busy = self.busy_since.lock().map(|since| since.elapsed()).unwrap_or_default();
        self.lease.silent_ms().max(overdue_ms(busy, self.lease.timings().heartbeat))
    }

    fn backlog_silent_ms(&self) -> u64 {
        self.backlog.lock().silence(self.lease.timings(), Instant::now()).as_millis() as u64
    }

    fn look_for_outage(&self, now: Instant) {
        let silence = Duration::from_millis(self.lease.silent_ms());
        if !silence.is_zero() || !self.is_flowing() {
            let since = now.checked_sub(silence).unwrap_or(now);
            self.backlog.lock().note_outage(since, self.lease.timings(), now);
        }
    }

    fn is_flowing(&self) -> bool {
        *self.engine_status.borrow() == Status::Working && self.streamed.borrow().is_some()
    }

    pub async fn run(self: Arc<Self>) {
        let work = async {
            // Tasks of their own, so that reading, checking and reporting go on side by side.
            let mut parts = JoinSet::new();
            let [reader, lister, keeper, monitor] = [(); 4].map(|()| self.clone());
            parts.spawn(Engine::new(self.clone(), Lane::Fast).run());
            parts.spawn(self.clone().keep_slow_lane());
            parts.spawn(async move { reader.keep_streaming().await });
            parts.spawn(async move { lister.subscription_table.keep_in_sync(&lister.lease).await });
            parts.spawn(async move { keeper.keep_trailing().await });
            parts.spawn(async move { monitor.keep_monitoring().await });
            tokio::select! {
                () = self.until_idle() => {}
                // No part ends by itself.
                _ = parts.join_next() => std::panic::resume_unwind(Box::new(())),
            }
            parts.shutdown().await;
        };
        self.lease.serve(work).await;
        self.leave_past(self.lease.may_have_successor()).await;
    }

    /// Also keeps the time of the links, the replay buffer and the backlog. While the control plane
    /// is away, nobody could start another worker.
    async fn until_idle(&self) {
        let (Lease { tenant, replay_buffer, trimmed, .. }, timings) =
            (&self.lease, self.lease.timings());
        let mut used_at = Instant::now();
        while used_at.elapsed() < timings.worker_idle {
            sleep(timings.heartbeat).await;
            let now = Instant::now();
            replay_buffer.lock().handle_tick(now, &tenant.routes(), timings);
            trimmed.notify_one();
            let links = self.links.lock().clone();
            links.iter().for_each(|link| link.close_if_silent(now, timings.feed_drop));
            self.look_for_outage(now);
            self.wake_engines();
            if !links.is_empty() || tenant.host.leader.borrow().is_none() {
                used_at = now;
            }
            if self.is_flowing() {
                self.lease.mark_ready().await;
            }
        }
    }
}
