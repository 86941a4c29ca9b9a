//! The leader's changes to the members. Each can be repeated, and finishes one that was cut short.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use openraft::{ChangeMembers, Membership};
use tokio::time::timeout;

use crate::member::{Member, WRITE_TIMEOUT, WriteError};
use crate::raft::{RaftId, Seat};

/// For a new member to copy the state.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(60);

impl Member {
    pub(super) fn has_seat(&self, number: u64) -> bool {
        self.membership().nodes().any(|(_, seat)| seat.number == number)
    }

    /// Makes the process at the seat's address its voter, in place of any other. It votes only once
    /// it has caught up, so the quorum is never weaker than before.
    pub(crate) async fn fill_seat(&self, seat: Seat) -> Result<(), WriteError> {
        let _one_at_a_time = self.lock_seats().await?;
        let found = self.probe(&seat.address).await.map_err(WriteError::Refused)?;
        self.check_fellow(&found, seat.number, &seat.address).map_err(WriteError::Refused)?;
        if found.cluster_id.is_some_and(|id| Some(id) != self.identity.read().cluster_id) {
            let advice =
                "empty its data directory, and start it with this cluster's members in --peers";
            return Err(WriteError::Refused(format!(
                "{} is in another cluster; {advice}",
                seat.address
            )));
        }
        let (id, number) = (found.raft_id, seat.number);
        if self.membership().get_node(&id) != Some(&seat) {
            self.change(ChangeMembers::SetNodes(BTreeMap::from([(id, seat)]))).await?;
        }
        if !self.membership().voter_ids().any(|voter| voter == id) {
            self.catch_up(id).await?;
        }
        self.keep_only(|other, seat| seat.number != number || other == id, Some(id)).await
    }

    pub(crate) async fn remove_seat(&self, number: u64) -> Result<(), WriteError> {
        let _one_at_a_time = self.lock_seats().await?;
        if !self.has_seat(number) {
            return Err(WriteError::NotFound);
        }
        let membership = self.membership();
        let staying = membership.voter_ids().filter_map(|id| Some((id, membership.get_node(&id)?)));
        let staying: Vec<_> = staying.filter(|(_, seat)| seat.number != number).collect();
        let probes = staying.iter().map(async |(id, seat)| {
            self.probe(&seat.address).await.is_ok_and(|found| found.raft_id == *id)
        });
        let alive =
            futures_util::future::join_all(probes).await.into_iter().filter(|&is| is).count();
        if alive <= staying.len() / 2 {
            let cause = format!(
                "Only {alive} of the {} other members answer, which is no quorum",
                staying.len()
            );
            return Err(WriteError::Refused(cause));
        }
        self.keep_only(|_, seat| seat.number != number, None).await
    }

    async fn keep_only(
        &self,
        stays: impl Fn(RaftId, &Seat) -> bool,
        promoted: Option<RaftId>,
    ) -> Result<(), WriteError> {
        let before = self.membership();
        let going: BTreeSet<_> =
            before.nodes().filter(|&(&id, seat)| !stays(id, seat)).map(|(&id, _)| id).collect();
        let learners: BTreeSet<_> = before.learner_ids().filter(|id| going.contains(id)).collect();
        if !learners.is_empty() {
            self.change(ChangeMembers::RemoveNodes(learners)).await?;
        }
        let voters: BTreeSet<_> =
            before.voter_ids().chain(promoted).filter(|id| !going.contains(id)).collect();
        if *before.get_joint_config() != [voters.clone()] {
            self.change(ChangeMembers::ReplaceAllVoters(voters)).await?;
        }
        Ok(())
    }

    async fn catch_up(&self, learner: RaftId) -> Result<(), WriteError> {
        let mut metrics = self.raft.metrics();
        let target = metrics.borrow().last_applied;
        let caught_up = metrics.wait_for(|now| {
            now.replication
                .as_ref()
                .is_none_or(|matched| matched.get(&learner).is_some_and(|&at| at >= target))
        });
        timeout(CATCH_UP_TIMEOUT, caught_up).await.map(drop).map_err(|_| {
            WriteError::Refused(
                "The member has not caught up yet, and does not vote; try again".into(),
            )
        })
    }

    async fn change(&self, change: ChangeMembers<RaftId, Seat>) -> Result<(), WriteError> {
        let changed = timeout(WRITE_TIMEOUT, self.raft.change_membership(change, false)).await;
        changed.ok().and_then(Result::ok).map(drop).ok_or(WriteError::NoQuorum)
    }

    pub(super) async fn lock_seats(&self) -> Result<tokio::sync::MutexGuard<'_, ()>, WriteError> {
        let turn = timeout(WRITE_TIMEOUT, self.changing_seats.lock()).await;
        turn.map_err(|_| WriteError::Refused("Another change of members is under way".into()))
    }

    pub(super) fn membership(&self) -> Membership<RaftId, Seat> {
        self.replica.membership().membership().clone()
    }
}
