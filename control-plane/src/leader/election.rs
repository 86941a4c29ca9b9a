//! Makes a [`Leader`] at each election that this member wins, and runs it while Raft allows.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use belfry_shared::timings::Timings;
use openraft::{RaftMetrics, ServerState, Vote};
use tokio::time::sleep;

use super::janitor;
use super::jobs::Jobs;
use super::leadership::Leadership;
use super::state::Leader;
use crate::consensus::Consensus;
use crate::placement::PlacementSettings;
use crate::raft::{MemberInfo, RaftId};
use crate::state::Command;

/// openraft's leader never steps down by itself. After this long without a quorum another may have
/// been elected, so this one sends its nodes away.
const QUORUM_SILENCE_MS: u64 = 2_000;

/// Between a new leader's tries to commit its first entry.
const RETRY: Duration = Duration::from_millis(250);

/// The vote under which this member leads with a quorum, if it does.
fn leading_vote(metrics: &RaftMetrics<RaftId, MemberInfo>) -> Option<Vote<RaftId>> {
    let has_quorum = metrics.millis_since_quorum_ack.is_some_and(|ms| ms < QUORUM_SILENCE_MS);
    (metrics.state == ServerState::Leader && has_quorum).then_some(metrics.vote)
}

pub(crate) struct Elections<'a> {
    pub(crate) consensus: &'a Arc<Consensus>,
    pub(crate) leadership: &'a Leadership,
    pub(crate) jobs: &'a Jobs,
    pub(crate) placement: &'a PlacementSettings,
    pub(crate) timings: &'a Arc<Timings>,
}

impl Elections<'_> {
    /// Leads whenever Raft says so. Returns the error if Raft stops by itself.
    pub(crate) async fn lead_when_elected(&self) -> String {
        let mut metrics = self.consensus.raft.metrics();
        loop {
            let held = leading_vote(&metrics.borrow_and_update());
            let is_running = tokio::select! {
                changed = metrics.wait_for(|now| leading_vote(now) != held) => changed.is_ok(),
                never = self.lead(), if held.is_some() => match never {},
            };
            if self.leadership.replace(None).is_some() {
                tracing::info!("no longer leading");
            }
            if !is_running {
                let error = metrics.borrow().running_state.clone().err();
                return error.map_or("it was shut down".into(), |error| error.to_string());
            }
        }
    }

    async fn lead(&self) -> Infallible {
        while self.consensus.write(Command::Barrier).await.is_err() {
            sleep(RETRY).await;
        }
        let leader = Arc::new(Leader::new(
            self.consensus.clone(),
            self.placement.clone(),
            self.timings.clone(),
        ));
        let _ends_when_dropped = leader.ended.clone().drop_guard();
        self.leadership.replace(Some(leader.clone()));
        if self.consensus.replica.membership().nodes().count() > 1 {
            tracing::info!("leading the control plane");
        }
        tokio::select! {
            never = leader.run() => never,
            never = janitor::run(self.jobs) => never,
        }
    }
}
