//! The Changes worker: the one reader of a tenant's publication in the whole cluster.
//!
//! Its `stream` reads the slot into a journal. Its `engine` takes the nodes' subscriptions from their
//! `link`s, has each batch of the journal checked, and sends the outcome back over them. A change
//! stays in the journal, and unconfirmed, until every node has acknowledged it, so a subscription
//! that comes back with an earlier position is served from there. So is one that changes `lanes`.

mod admission;
mod batch;
mod coverage;
mod engine;
mod lanes;
mod link;
mod listing;
mod look;
mod outgoing;
mod publication;
mod registry;
mod snapshots;
mod stream;

use std::sync::Arc;

use belfry_proto::{Database, WorkerKind};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use super::check::{Change, connection_options};
use super::lane::Lane;
use crate::postgres::Trouble;
use crate::postgres::replication::Position;
use crate::tenant::Tenant;
use crate::worker::{Entry, Journal, PoolTerms, Status, Term};
use engine::Engine;
use link::Link;
use listing::Listing;
use stream::{Streamed, Wanted};

pub(super) use coverage::covered_now;

/// Beside the engine's own connection: one for a snapshot, and one for all else.
const POOL_SIZE: u32 = 2;

pub(super) struct Worker {
    pub(super) term: Term<Arc<Change>>,
    links: Mutex<Vec<Arc<Link>>>,
    /// By lane: a link has something for its engine, or has room again.
    has_news: [Notify; 2],
    /// The slow lane has failed, and is not to be used before this.
    slow_lane_opens_at: Mutex<Instant>,
    /// When the fast lane's turn began, while it lasts.
    busy_since: Mutex<Option<Instant>>,
    engine_status: watch::Sender<Status>,
    stream_status: watch::Sender<Status>,
    /// What the engine has found there is to stream. `None` until it has looked, and while Postgres stops.
    wanted: watch::Sender<Option<Wanted>>,
    /// What is being streamed.
    streamed: watch::Sender<Option<Streamed>>,
    listing: Listing,
}

impl Entry for Arc<Change> {
    fn cost(&self) -> usize {
        size_of::<Change>() + self.row.size()
    }
}

impl Worker {
    pub(super) fn start(tenant: Arc<Tenant>, epoch: u64, database: Arc<Database>) -> Arc<Self> {
        let mut journal = Journal::new(&[], Instant::now());
        journal.pin(Position::default());
        let wait = tenant.node.settings.timings.database_call;
        let pool = PoolTerms { options: connection_options(&database), size: POOL_SIZE, wait };
        let worker = Arc::new(Self {
            term: Term::new(WorkerKind::Changes, tenant, epoch, database, pool, journal),
            links: Mutex::default(),
            has_news: Default::default(),
            slow_lane_opens_at: Mutex::new(Instant::now()),
            busy_since: Mutex::default(),
            engine_status: watch::Sender::new(Status::Starting),
            stream_status: watch::Sender::new(Status::Starting),
            wanted: watch::Sender::default(),
            streamed: watch::Sender::default(),
            listing: Listing::default(),
        });
        worker.term.tenant.node.workers.spawn(worker.clone().run());
        worker
    }

    pub(super) fn trouble(&self) -> Option<Trouble> {
        [&self.engine_status, &self.stream_status]
            .into_iter()
            .find_map(|status| status.borrow().trouble().cloned())
    }

    fn wake_engines(&self) {
        self.has_news.iter().for_each(Notify::notify_one);
    }

    /// An engine that waits on a mute connection holds changes up as a silent stream does.
    fn silent_ms(&self) -> u64 {
        let busy = self.busy_since.lock().map(|since| since.elapsed()).unwrap_or_default();
        let is_overdue = busy > self.term.timings().heartbeat;
        self.term.silent_ms().max(if is_overdue { busy.as_millis() as u64 } else { 0 })
    }

    fn is_flowing(&self) -> bool {
        *self.engine_status.borrow() == Status::Working && self.streamed.borrow().is_some()
    }

    async fn run(self: Arc<Self>) {
        let work = async {
            // Tasks of their own, so that reading, checking and listing go on side by side.
            let (mut parts, [reader, lister]) = (JoinSet::new(), [self.clone(), self.clone()]);
            parts.spawn(Engine::new(self.clone(), Lane::Fast).run());
            parts.spawn(self.clone().keep_slow_lane());
            parts.spawn(async move { reader.keep_streaming().await });
            parts.spawn(async move { lister.listing.keep_true(&lister.term).await });
            tokio::select! {
                () = self.until_idle() => {}
                // No part ends by itself.
                _ = parts.join_next() => std::panic::resume_unwind(Box::new(())),
            }
            parts.shutdown().await;
        };
        self.term.serve(&self.term.tenant.changes.post, work).await;
    }

    /// Also keeps the time of the links and the journal. While the control plane is away, nobody
    /// could start another worker.
    async fn until_idle(&self) {
        let (Term { tenant, journal, trimmed, .. }, timings) = (&self.term, self.term.timings());
        let mut used_at = Instant::now();
        while used_at.elapsed() < timings.worker_idle {
            sleep(timings.heartbeat).await;
            let now = Instant::now();
            journal.lock().handle_tick(now, &tenant.changes.post.routes(), timings);
            trimmed.notify_one();
            let links = self.links.lock().clone();
            links.iter().for_each(|link| link.close_if_silent(now, timings.feed_drop));
            self.wake_engines();
            if !links.is_empty() || tenant.node.leader.borrow().is_none() {
                used_at = now;
            }
            if self.is_flowing() {
                self.term.mark_ready(&tenant.changes.post).await;
            }
        }
    }
}
