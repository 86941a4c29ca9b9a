//! A starting member finds its cluster, or forms it.
//!
//! A cluster forms only when every peer answers that it is empty, and only the lowest seat forms it.
//! So a wiped member cannot found a second one: it joins under its new id, and replaces its old one.

use std::collections::BTreeMap;
use std::time::Duration;

use belfry_proto::members_client::MembersClient;
use belfry_proto::{ProbeReply, SeatRequest};
use belfry_shared::grpc::describe;

use crate::member::Member;
use crate::raft::{Seat, votes_in_every_quorum};
use crate::store::Identity;

const RETRY: Duration = Duration::from_millis(200);

enum Obstacle {
    /// It may pass, as when a peer has not started.
    Waiting(String),
    /// It will not, until this member is started differently.
    Fatal(String),
}

impl Member {
    /// Returns once this member votes at the address of `own`, or was removed for good. `others`
    /// are the other seats of `--peers`.
    pub(crate) async fn take_seat(&self, own: &Seat, others: &[Seat]) -> Result<(), String> {
        let mut last_obstacle = String::new();
        loop {
            match self.try_to_sit(own, others).await {
                Ok(true) => return Ok(()),
                Ok(false) => {}
                Err(Obstacle::Fatal(cause)) => return Err(cause),
                Err(Obstacle::Waiting(cause)) if cause == last_obstacle => {}
                Err(Obstacle::Waiting(cause)) => {
                    tracing::warn!(cause, "waiting to join the control plane");
                    last_obstacle = cause;
                }
            }
            tokio::time::sleep(RETRY).await;
        }
    }

    /// Takes one step, and says whether it was the last.
    async fn try_to_sit(&self, own: &Seat, others: &[Seat]) -> Result<bool, Obstacle> {
        let Identity { raft_id, was_seated, .. } = *self.identity.read();
        let membership = self
            .raft
            .with_raft_state(|state| state.membership_state.effective().membership().clone());
        let membership = membership.await.map_err(|fault| Obstacle::Fatal(fault.to_string()))?;
        let is_voter = membership.voter_ids().any(|id| id == raft_id);
        let is_alone = membership.nodes().count() == 1 && others.is_empty();
        let has_arrived = is_voter && (was_seated || votes_in_every_quorum(&membership, raft_id));
        if has_arrived && (is_alone || membership.get_node(&raft_id) == Some(own)) {
            self.change_identity(|identity| identity.was_seated = true)?;
            return Ok(true);
        } else if was_seated && !is_voter {
            // A member that is alone cannot have been removed.
            if is_alone && membership.nodes().all(|(_, seat)| seat.number == own.number) {
                let file = self.settings.data_dir.join("member.json");
                return Err(Obstacle::Fatal(format!(
                    "{} is damaged: its raft_id is not the one in the log",
                    file.display()
                )));
            }
            tracing::warn!("this member was removed; `belfry cluster add-member` brings it back");
            return Ok(true);
        }

        let known =
            membership.nodes().map(|(_, seat)| seat).filter(|seat| seat.number != own.number);
        let seats: Vec<_> = others.iter().chain(known).collect();
        let answers =
            futures_util::future::join_all(seats.iter().map(|seat| self.probe(&seat.address)))
                .await;
        let answers: Vec<_> = seats.into_iter().zip(answers).collect();
        let is_empty = membership.nodes().next().is_none();
        let mut in_clusters = answers.iter().filter_map(|(seat, answer)| {
            let found = answer.as_ref().ok()?;
            Some((*seat, found, found.cluster_id?))
        });
        if is_empty {
            let Some((seat, found, cluster_id)) = in_clusters.clone().next() else {
                return self.form_cluster(own, answers).await.map(|()| false);
            };
            self.check_fellow(found, seat.number, &seat.address).map_err(Obstacle::Fatal)?;
            self.change_identity(|identity| identity.cluster_id = Some(cluster_id))?;
        }
        let leader = match self.term() {
            Some(_) => Some(&own.address),
            None => in_clusters.find_map(|(_, found, _)| found.leader_address.as_ref()),
        };
        let leader = leader.ok_or(Obstacle::Waiting("the cluster has no leader".into()))?;
        let request = SeatRequest { seat: own.number, address: own.address.clone() };
        let asking = async {
            MembersClient::new(self.settings.trust.connect(leader)?).take_seat(request).await
        };
        asking.await.map(|_| false).map_err(|status| Obstacle::Waiting(describe(&status)))
    }

    async fn form_cluster(
        &self,
        own: &Seat,
        answers: Vec<(&Seat, Result<ProbeReply, String>)>,
    ) -> Result<(), Obstacle> {
        let mut seats = BTreeMap::from([(self.identity.read().raft_id, own.clone())]);
        for (seat, answer) in answers {
            let found = answer.map_err(Obstacle::Waiting)?;
            self.check_fellow(&found, seat.number, &seat.address).map_err(Obstacle::Waiting)?;
            seats.insert(found.raft_id, seat.clone());
        }
        if seats.values().all(|seat| seat.number >= own.number) {
            self.change_identity(|identity| identity.cluster_id = Some(rand::random()))?;
            self.raft
                .initialize(seats)
                .await
                .map_err(|fault| Obstacle::Fatal(fault.to_string()))?;
        }
        Ok(())
    }

    fn change_identity(&self, change: impl FnOnce(&mut Identity)) -> Result<(), Obstacle> {
        self.identity.change(change).map_err(|fault| Obstacle::Fatal(fault.to_string()))
    }
}
