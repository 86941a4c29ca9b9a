//! What only the leader does and knows. None of it is in the log, and a new leader starts afresh.

mod claims;
mod janitor;
mod jobs;
mod ledger;
mod roll;
#[cfg(test)]
mod tests;
mod turns;
mod vitals;

use std::collections::{HashMap, VecDeque};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use openraft::{RaftMetrics, ServerState, Vote};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use crate::member::Member;
use crate::raft::{RaftId, Seat};
use crate::state::Command;
use turns::Turns;
use vitals::Vitals;

pub(crate) use turns::START_INTERVAL;

/// openraft's leader never steps down by itself. After this long without a quorum another may have
/// been elected, so this one sends its nodes away.
const QUORUM_SILENCE_MS: u64 = 2_000;

/// Between a new leader's tries to commit its first entry.
const RETRY: Duration = Duration::from_millis(250);

/// One unbroken stretch of leading.
pub(crate) struct Term {
    pub(crate) ended: CancellationToken,
    pub(crate) vitals: Mutex<Vitals>,
    pub(crate) turns: Mutex<Turns>,
    /// When each node, by name, was given workers within the last bucket.
    new_workers: Mutex<HashMap<String, VecDeque<Instant>>>,
}

impl Term {
    pub(crate) fn new(now: Instant) -> Self {
        Self {
            ended: CancellationToken::new(),
            vitals: Mutex::new(Vitals::new(now)),
            turns: Mutex::default(),
            new_workers: Mutex::default(),
        }
    }
}

/// The vote under which this member leads with a quorum, if it does.
fn mandate(metrics: &RaftMetrics<RaftId, Seat>) -> Option<Vote<RaftId>> {
    let has_quorum = metrics.millis_since_quorum_ack.is_some_and(|ms| ms < QUORUM_SILENCE_MS);
    (metrics.state == ServerState::Leader && has_quorum).then_some(metrics.vote)
}

impl Member {
    /// Leads whenever Raft says so. Returns the fault if Raft stops by itself.
    pub(crate) async fn lead_when_elected(&self) -> String {
        let mut metrics = self.raft.metrics();
        loop {
            let held = mandate(&metrics.borrow_and_update());
            let is_running = tokio::select! {
                changed = metrics.wait_for(|now| mandate(now) != held) => changed.is_ok(),
                never = self.lead(), if held.is_some() => match never {},
            };
            if self.term.send_replace(None).is_some() {
                tracing::info!("no longer leading");
            }
            if !is_running {
                let fault = metrics.borrow().running_state.clone().err();
                return fault.map_or("it was shut down".into(), |fault| fault.to_string());
            }
        }
    }

    async fn lead(&self) -> Infallible {
        while self.write(Command::Barrier).await.is_err() {
            sleep(RETRY).await;
        }
        let term = Arc::new(Term::new(Instant::now()));
        let _ends_when_dropped = term.ended.clone().drop_guard();
        self.term.send_replace(Some(term.clone()));
        if self.replica.membership().nodes().count() > 1 {
            tracing::info!("leading the control plane");
        }
        let upgrading = async {
            self.raise_format_when_possible().await;
            std::future::pending().await
        };
        tokio::select! {
            never = upgrading => never,
            never = self.keep_the_roll(&term) => never,
            never = self.keep_history(&term) => never,
            never = self.keep_workers_home(&term) => never,
            never = self.keep_idle_databases() => never,
        }
    }

    async fn keep_history(&self, term: &Term) -> Infallible {
        loop {
            sleep(self.settings.timings.rate_tick).await;
            term.vitals.lock().take_samples(Instant::now());
        }
    }
}
