//! Asks another process who it is, and checks whether it may be a member.

use std::sync::Arc;
use std::time::Duration;

use belfry_proto::members_client::MembersClient;
use belfry_proto::{ProbeReply, ProbeRequest};
use belfry_shared::grpc::{Trust, describe};
use tonic::Status;

use crate::store::Replica;
use crate::vault::KeyFingerprint;

const PROBE_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub(super) struct Prober {
    pub(super) trust: Trust,
    pub(super) key: KeyFingerprint,
    pub(super) replica: Arc<Replica>,
}

impl Prober {
    /// Asks the process at `address` who it is. The error is in words for an operator.
    pub(super) async fn probe(&self, address: &str) -> Result<ProbeReply, String> {
        let call =
            async { MembersClient::new(self.trust.connect(address)?).probe(ProbeRequest {}).await };
        let answer = tokio::time::timeout(PROBE_TIMEOUT, call).await;
        match answer.unwrap_or_else(|_| Err(Status::deadline_exceeded("no answer"))) {
            Ok(reply) => Ok(reply.into_inner()),
            Err(status) => Err(format!("{address}: {}", describe(&status))),
        }
    }

    /// Whether what a probe found at `address` could be member `id` of this one's cluster.
    pub(super) fn check_compatible(
        &self,
        found: &ProbeReply,
        id: u64,
        address: &str,
    ) -> Result<(), String> {
        if found.seat != id {
            Err(format!("{address} is member {}, not member {id}", found.seat))
        } else if found.key_fingerprint != self.key.0 {
            Err(format!("member {id} at {address} has another BELFRY_ENCRYPTION_KEY"))
        } else if found.format < self.replica.state().format() {
            Err(format!("member {id} at {address} runs an older release than this cluster needs"))
        } else {
            Ok(())
        }
    }
}
