//! The channels of a socket that were interrupted and have not come back.
//!
//! Some clients do not rejoin on `phx_error`. Closing the socket brings every client back.

use std::collections::HashMap;
use std::sync::Arc;

use belfry_protocol::Interruption;
use tokio::time::Instant;

use crate::database_client::{Reads, Watch};

/// Causes are remembered for this many channels that were answered for and never came back.
const MAX_REMEMBERED: usize = 1000;

/// For which a check's answer can stand in for a rejoin's own.
const READS_LIFE: std::time::Duration = std::time::Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Rejoins(HashMap<Arc<str>, Rejoin>);

struct Rejoin {
    cause: Interruption,
    since: Instant,
    /// `None` once the client has shown that it noticed.
    deadline: Option<Instant>,
    kept: RejoinState,
}

/// What an interrupted channel had waited for, so that its rejoin need not be late again.
#[derive(Default)]
pub(super) struct RejoinState {
    pub(super) watch: Option<Watch>,
    /// What the policies have just said of this token.
    pub(super) reads: Option<(Arc<str>, Reads)>,
}

impl Rejoins {
    pub(super) fn expect(&mut self, topic: Arc<str>, cause: Interruption, deadline: Instant) {
        if self.0.len() >= MAX_REMEMBERED {
            self.0.retain(|_, rejoin| rejoin.deadline.is_some());
        }
        self.0.insert(
            topic,
            Rejoin {
                cause,
                since: Instant::now(),
                deadline: Some(deadline),
                kept: RejoinState::default(),
            },
        );
    }

    /// Until the client answers.
    pub(super) fn keep(&mut self, topic: &str, kept: RejoinState) {
        if let Some(rejoin) = self.0.get_mut(topic) {
            rejoin.kept = kept;
        }
    }

    /// The client sent a join or a leave. Returns why the channel was interrupted, if it was, and
    /// what was kept for it.
    pub(super) fn handle_answer(&mut self, topic: &str) -> (Option<Interruption>, RejoinState) {
        let Some(rejoin) = self.0.get_mut(topic) else { return Default::default() };
        rejoin.deadline = None;
        // An app may leave the channel before it joins again.
        let reads = rejoin.kept.reads.clone().filter(|_| rejoin.since.elapsed() < READS_LIFE);
        (Some(rejoin.cause), RejoinState { watch: rejoin.kept.watch.take(), reads })
    }

    pub(super) fn awaits(&self, topic: &str) -> bool {
        self.0.get(topic).is_some_and(|rejoin| rejoin.deadline.is_some())
    }

    pub(super) fn handle_joined(&mut self, topic: &str) {
        self.0.remove(topic);
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.0.values().filter_map(|rejoin| rejoin.deadline).min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_leave_lifts_the_deadline_and_the_next_join_still_finds_the_last_check() {
        let (mut rejoins, deadline) = (Rejoins::default(), Instant::now());
        let reads = Some(("token".into(), Reads { broadcast: true, presence: None }));
        rejoins.expect("a".into(), Interruption::Unmuted, deadline);
        rejoins.keep("a", RejoinState { watch: None, reads: reads.clone() });
        assert_eq!(rejoins.deadline(), Some(deadline));

        rejoins.handle_answer("a");
        let (cause, kept) = rejoins.handle_answer("a");
        assert!(cause == Some(Interruption::Unmuted) && kept.reads == reads);
        assert_eq!(rejoins.deadline(), None);
        rejoins.handle_joined("a");
        assert_eq!(rejoins.handle_answer("a").0, None);
    }
}
