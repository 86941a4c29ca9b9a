//! The queue in which workers wait to be placed.
//!
//! An entry belongs to a worker, and not to a caller. Every node with the tenant's clients claims
//! the worker, and each times out and calls again long before a dead region's workers are all placed.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use belfry_shared::tenant::TenantId;
use tokio::time::Instant;

use crate::state::WorkerKind;

/// At most 200 workers start in a second, so that a dead node's do not all connect at once.
pub(crate) const START_INTERVAL: Duration = Duration::from_millis(5);

/// How long an entry that is due is kept for a claimant that is between two calls.
const ENTRY_LIFE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(crate) struct PlacementQueue {
    by_worker: HashMap<(TenantId, WorkerKind), Arc<QueueEntry>>,
    in_order: VecDeque<(Instant, (TenantId, WorkerKind))>,
}

pub(crate) struct QueueEntry {
    pub(crate) at: Instant,
    /// Locked by the one claimant that writes to the log for all. It stays true if that one gives up,
    /// since its write goes on, and more of them would only slow a log that is slow.
    pub(super) is_proposed: tokio::sync::Mutex<bool>,
}

impl PlacementQueue {
    /// The worker's entry. One that has none joins the end of the queue.
    pub(crate) fn enqueue(
        &mut self,
        tenant: &TenantId,
        kind: WorkerKind,
        now: Instant,
    ) -> Arc<QueueEntry> {
        while let Some((at, worker)) = self.in_order.front()
            && now - *at >= ENTRY_LIFE
        {
            self.by_worker.remove(worker);
            self.in_order.pop_front();
        }
        let entry = self.by_worker.entry((tenant.clone(), kind)).or_insert_with_key(|worker| {
            let at = self.in_order.back().map_or(now, |&(last, _)| now.max(last + START_INTERVAL));
            self.in_order.push_back((at, worker.clone()));
            Arc::new(QueueEntry { at, is_proposed: tokio::sync::Mutex::default() })
        });
        entry.clone()
    }
}
