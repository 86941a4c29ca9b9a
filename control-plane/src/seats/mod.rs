//! Who the members are: how a cluster forms, and how its seats are filled, added and removed.

mod changes;
mod format;
mod joining;
mod service;

use std::time::Duration;

use belfry_proto::members_client::MembersClient;
use belfry_proto::{ProbeReply, ProbeRequest};
use belfry_shared::grpc::describe;
use tonic::Status;

use crate::member::Member;
use crate::state::FORMAT;

pub(crate) use service::MembersService;

const PROBE_TIMEOUT: Duration = Duration::from_secs(3);

impl Member {
    fn describe_self(&self) -> ProbeReply {
        let is_empty =
            self.raft.server_metrics().borrow().membership_config.nodes().next().is_none();
        let identity = self.identity.read().clone();
        ProbeReply {
            seat: identity.seat,
            raft_id: identity.raft_id,
            cluster_id: identity.cluster_id.filter(|_| !is_empty),
            key_fingerprint: identity.key_fingerprint.0,
            format: FORMAT,
            leader_address: self.leader().map(|seat| seat.address),
        }
    }

    /// Asks the process at `address` who it is. The error is in words for an operator.
    async fn probe(&self, address: &str) -> Result<ProbeReply, String> {
        let call = async {
            MembersClient::new(self.settings.trust.connect(address)?).probe(ProbeRequest {}).await
        };
        let answer = tokio::time::timeout(PROBE_TIMEOUT, call).await;
        match answer.unwrap_or_else(|_| Err(Status::deadline_exceeded("no answer"))) {
            Ok(reply) => Ok(reply.into_inner()),
            Err(status) => Err(format!("{address}: {}", describe(&status))),
        }
    }

    /// Whether what a probe found at `address` could be member `seat` of this one's cluster.
    fn check_fellow(&self, found: &ProbeReply, seat: u64, address: &str) -> Result<(), String> {
        if found.seat != seat {
            Err(format!("{address} is member {}, not member {seat}", found.seat))
        } else if found.key_fingerprint != self.vault.fingerprint().0 {
            Err(format!("member {seat} at {address} has another BELFRY_ENCRYPTION_KEY"))
        } else if found.format < self.replica.state().format() {
            Err(format!("member {seat} at {address} runs an older release than this cluster needs"))
        } else {
            Ok(())
        }
    }
}
