//! What a member knows and does from one election until it stops leading.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use belfry_shared::timings::Timings;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::failure_detector::FailureDetector;
use super::node_health::{LastHeartbeat, NodeHealth};
use super::scheduler::Scheduler;
use super::usage_totals::{TOTALS_PACE, UsageTotals};
use crate::consensus::Consensus;
use crate::placement::PlacementSettings;
use crate::state::{ClusterState, FORMAT, NodeState};

/// Changes of routes that are being written at once. A lost region's clients make very many, and
/// its workers would be placed only after them.
pub(crate) const MAX_ROUTES_IN_FLIGHT: usize = 4_000;

pub(crate) struct Leader {
    pub(crate) ended: CancellationToken,
    pub(crate) health: Arc<Mutex<NodeHealth>>,
    /// It is locked before the state, the mailboxes or `health`. A heartbeat counts before it waits for it.
    pub(crate) usage: Mutex<UsageTotals>,
    /// A permit for each route of a write.
    pub(crate) route_writes: Semaphore,
    pub(crate) scheduler: Scheduler,
    pub(crate) failure_detector: FailureDetector,
    consensus: Arc<Consensus>,
    timings: Arc<Timings>,
}

impl Leader {
    pub(crate) fn new(
        consensus: Arc<Consensus>,
        placement: PlacementSettings,
        timings: Arc<Timings>,
    ) -> Self {
        let health = Arc::new(Mutex::new(NodeHealth::new(Instant::now())));
        let ended = CancellationToken::new();
        Self {
            usage: Mutex::new(UsageTotals::new(TOTALS_PACE, timings.heartbeat)),
            route_writes: Semaphore::new(MAX_ROUTES_IN_FLIGHT),
            scheduler: Scheduler::new(
                consensus.clone(),
                health.clone(),
                placement,
                timings.clone(),
                ended.clone(),
            ),
            ended,
            failure_detector: FailureDetector {
                consensus: consensus.clone(),
                health: health.clone(),
                timings: timings.clone(),
            },
            health,
            consensus,
            timings,
        }
    }

    /// By incarnation, of the nodes that are reporting. What the others hold is not known.
    pub(crate) fn reports(&self, state: &ClusterState) -> HashMap<u64, LastHeartbeat> {
        let (health, now) = (self.health.lock(), Instant::now());
        let alive = state.nodes.values().filter(|node| node.state != NodeState::Down);
        let reports = alive.filter_map(|node| {
            Some((node.id.incarnation, health.report(&node.id, now, self.max_report_age())?))
        });
        reports.collect()
    }

    fn max_report_age(&self) -> Duration {
        (self.timings.node_down / 2).max(self.timings.heartbeat * 2)
    }

    pub(super) async fn run(&self) -> Infallible {
        tokio::select! {
            never = self.raise_format() => never,
            never = self.failure_detector.run() => never,
            never = self.sample_history() => never,
            never = self.scheduler.write_queued() => never,
            never = self.scheduler.rebalance() => never,
        }
    }

    /// Brings the cluster to this release's format, as soon as every member reads it.
    async fn raise_format(&self) -> Infallible {
        while self.consensus.require_format(FORMAT).await.is_err() {
            sleep(self.timings.heartbeat).await;
        }
        std::future::pending().await
    }

    async fn sample_history(&self) -> Infallible {
        loop {
            sleep(self.timings.rate_tick).await;
            self.health.lock().take_samples(Instant::now(), self.max_report_age());
        }
    }
}
