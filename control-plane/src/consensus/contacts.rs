//! Which members this one hears, as Raft's own calls show it.

use std::collections::HashMap;
use std::time::Duration;

use parking_lot::Mutex;
use serde::Serialize;
use tokio::time::{Instant, sleep};

use crate::raft::RaftId;

/// Several of Raft's heartbeats, and about as long as it takes to replace a leader.
const SILENCE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, utoipa::ToSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum MemberState {
    Up,
    Down,
    Unknown,
}

#[derive(Default)]
pub(crate) struct Contacts {
    called: Mutex<HashMap<RaftId, Contact>>,
    leader_heard_at: Mutex<Option<Instant>>,
}

#[derive(Clone, Copy, Default)]
struct Contact {
    answered_at: Option<Instant>,
    /// The first call since then. A call to a frozen member is dropped, and so never fails.
    unanswered_since: Option<Instant>,
    has_failed: bool,
}

impl Contacts {
    pub(super) fn handle_call(&self, member: RaftId, now: Instant) {
        self.called.lock().entry(member).or_default().unanswered_since.get_or_insert(now);
    }

    pub(super) fn handle_answer(&self, member: RaftId, now: Instant) {
        self.called.lock().insert(member, Contact { answered_at: Some(now), ..Contact::default() });
    }

    pub(super) fn handle_failure(&self, member: RaftId) {
        self.called.lock().entry(member).or_default().has_failed = true;
    }

    pub(super) fn handle_leaders_call(&self) {
        *self.leader_heard_at.lock() = Some(Instant::now());
    }

    /// Of another member. Only a leader or a candidate calls the others, and so knows.
    pub(crate) fn state(&self, member: RaftId, now: Instant) -> MemberState {
        let contact = self.called.lock().get(&member).copied().unwrap_or_default();
        if contact.has_failed || contact.unanswered_since.is_some_and(|at| now - at >= SILENCE) {
            MemberState::Down
        } else if contact.answered_at.is_some_and(|at| now - at < SILENCE) {
            MemberState::Up
        } else {
            MemberState::Unknown
        }
    }

    /// Raft goes on naming a leader to a member that has been removed, or does not vote.
    pub(crate) fn hears_leader(&self) -> bool {
        self.leader_heard_at.lock().is_some_and(|at| at.elapsed() < SILENCE)
    }

    /// Takes at least as long as a leader may be silent.
    pub(crate) async fn until_leader_is_silent(&self) {
        sleep(SILENCE).await;
        while self.hears_leader() {
            sleep(SILENCE / 8).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_member_is_up_only_while_it_answers() {
        let (contacts, start) = (Contacts::default(), Instant::now());
        let later = start + SILENCE;
        assert_eq!(contacts.state(1, start), MemberState::Unknown);
        contacts.handle_answer(1, start);
        assert_eq!(contacts.state(1, start), MemberState::Up);
        assert_eq!(contacts.state(1, later), MemberState::Unknown);

        contacts.handle_call(1, start);
        contacts.handle_call(1, later);
        assert_eq!(contacts.state(1, later), MemberState::Down);
        contacts.handle_answer(1, later);
        assert_eq!(contacts.state(1, later), MemberState::Up);
        contacts.handle_failure(1);
        assert_eq!(contacts.state(1, later), MemberState::Down);
    }
}
