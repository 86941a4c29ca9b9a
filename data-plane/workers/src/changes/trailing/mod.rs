//! The trailing snapshots, which show rows and memberships as they were before a commit.
//!
//! Two `holder`s take turns. The newer one exports a snapshot whenever the WAL has moved, and the
//! older one ends once no change that may still be checked lies before the newer one's first. The
//! `trail` has those snapshots and the changes since, and the `keeper` is the task that tends both.

mod holder;
mod keeper;
mod trail;

use std::sync::Arc;
use std::time::Duration;

use belfry_postgres::replication::{FLUSH_DELAY, Position};
use belfry_rls::{Change, Past, TrailingSnapshot};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, timeout};

use super::Worker;
use super::publication::Publication;
use keeper::Holders;

pub(crate) use holder::Holder;
pub(super) use trail::Trail;

/// A holder may have to connect first.
const RENEWAL_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Trailing {
    pub(super) trail: Mutex<Trail>,
    holders: tokio::sync::Mutex<Holders>,
    /// Of the first of them.
    opened: Mutex<Option<(i64, Instant)>>,
    renewal_wanted: Notify,
    renewal: watch::Sender<Renewal>,
    kept_until: Mutex<Option<Instant>>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Renewal {
    #[default]
    Idle,
    /// When the last one began.
    Done(Instant),
    /// Nobody is to wait for one.
    Failing,
}

/// The past, as one lane knows the publication.
pub(super) struct WorkerPast<'a> {
    pub(super) worker: &'a Worker,
    pub(super) publication: &'a Publication,
}

impl Trailing {
    /// For subscriptions whose link has broken, and which may come back for what they missed.
    pub(super) fn keep_for(&self, time: Duration) {
        *self.kept_until.lock() = Some(Instant::now() + time);
    }
    /// Before subscriptions are admitted, so that the past has all that their apps can have fetched.
    pub(super) async fn renew(&self) {
        let (asked_at, mut renewal) = (Instant::now(), self.renewal.subscribe());
        self.renewal_wanted.notify_one();
        let is_over = |renewal: &Renewal| match *renewal {
            Renewal::Idle => false,
            Renewal::Done(began_at) => began_at >= asked_at,
            Renewal::Failing => true,
        };
        if timeout(RENEWAL_TIMEOUT, renewal.wait_for(is_over)).await.is_err() {
            self.renewal.send_replace(Renewal::Failing);
        }
    }
}

impl WorkerPast<'_> {
    /// Whether a relation is the table, or a partition of it.
    fn is_of(&self, table: u32) -> impl Fn(u32) -> bool {
        move |relation| self.publication.with_ancestors(relation).any(|it| it == table)
    }
}

impl Past for WorkerPast<'_> {
    fn snapshot_before(&self, commits: &[u32]) -> Option<Arc<TrailingSnapshot>> {
        self.worker.trailing.trail.lock().snapshot_before(commits)
    }

    fn changes_since(
        &self,
        snapshot: &TrailingSnapshot,
        table: u32,
        end: Position,
    ) -> Option<Vec<Arc<Change>>> {
        self.worker.trailing.trail.lock().changes_since(snapshot, end, self.is_of(table))
    }

    fn count_writes(&self, table: u32) -> u64 {
        self.worker.trailing.trail.lock().count_writes(self.is_of(table))
    }

    fn floor(&self) -> Position {
        self.worker.trailing.trail.lock().floor()
    }

    fn streams_every_action(&self, table: u32) -> bool {
        self.publication.streams_every_action(table)
            && !self.worker.trailing.trail.lock().lacks_deletes(self.is_of(table))
    }

    fn streams_whole(&self, table: u32) -> bool {
        self.streams_every_action(table) && !self.publication.is_partial(table)
    }

    fn reach(&self, lsn: u64) -> BoxFuture<'_, bool> {
        let lease = &self.worker.lease;
        let reaching = async move {
            loop {
                let appended = lease.appended.notified();
                let (head, is_full) = {
                    let replay_buffer = lease.replay_buffer.lock();
                    (replay_buffer.head(), replay_buffer.is_full())
                };
                if head.lsn >= lsn || is_full {
                    return head.lsn >= lsn;
                }
                appended.await;
            }
        };
        timeout(FLUSH_DELAY, reaching).map(|reached| reached == Ok(true)).boxed()
    }
}
