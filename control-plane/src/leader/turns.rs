//! The queue in which workers wait to be placed.
//!
//! A turn is the worker's and not a caller's. Every node with the tenant's clients claims it, and
//! each gives up and calls again long before a dead region's workers have all had theirs.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use belfry_shared::tenant::TenantId;
use tokio::time::Instant;

use crate::state::WorkerKind;

/// At most 200 workers start in a second, so that a dead node's do not all connect at once.
pub(crate) const START_INTERVAL: Duration = Duration::from_millis(5);

/// How long a turn that has come is kept for a claimant that is between two calls.
const TURN_LIFE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(crate) struct Turns {
    by_worker: HashMap<(TenantId, WorkerKind), Arc<Turn>>,
    in_order: VecDeque<(Instant, (TenantId, WorkerKind))>,
}

pub(crate) struct Turn {
    pub(crate) at: Instant,
    /// Locked by the one claimant that writes to the log for all. It stays true if that one gives up,
    /// since its write goes on, and more of them would only slow a log that is slow.
    pub(super) is_proposed: tokio::sync::Mutex<bool>,
}

impl Turns {
    /// The worker's turn, which is the last unless it has one.
    pub(crate) fn take(&mut self, tenant: &TenantId, kind: WorkerKind, now: Instant) -> Arc<Turn> {
        while let Some((_, worker)) = self.in_order.pop_front_if(|(at, _)| now - *at >= TURN_LIFE) {
            self.by_worker.remove(&worker);
        }
        let turn = self.by_worker.entry((tenant.clone(), kind)).or_insert_with_key(|worker| {
            let at = self.in_order.back().map_or(now, |&(last, _)| now.max(last + START_INTERVAL));
            self.in_order.push_back((at, worker.clone()));
            Arc::new(Turn { at, is_proposed: tokio::sync::Mutex::default() })
        });
        turn.clone()
    }
}
