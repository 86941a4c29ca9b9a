//! Whether this member leads, and if not, which one does.

use std::sync::Arc;

use belfry_shared::grpc::LEADER_HEADER;
use tokio::sync::watch;
use tonic::Status;

use super::state::Leader;
use crate::raft::{MemberInfo, Raft};

pub(crate) struct Leadership {
    raft: Raft,
    /// While this member leads, has a quorum and has caught up.
    current: watch::Sender<Option<Arc<Leader>>>,
}

impl Leadership {
    pub(crate) fn new(raft: Raft) -> Self {
        Self { raft, current: watch::Sender::default() }
    }

    /// Returns the one before.
    pub(super) fn replace(&self, leader: Option<Arc<Leader>>) -> Option<Arc<Leader>> {
        self.current.send_replace(leader)
    }

    pub(crate) fn local(&self) -> Option<Arc<Leader>> {
        self.current.borrow().clone()
    }

    pub(crate) fn is_leading(&self) -> bool {
        self.current.borrow().is_some()
    }

    pub(crate) async fn until_leading(&self) {
        // It cannot fail, since `self` holds the sender.
        let _ = self.current.subscribe().wait_for(Option::is_some).await;
    }

    /// The leader state, or else a refusal that says where to go.
    pub(crate) fn local_or_redirect(&self) -> Result<Arc<Leader>, Status> {
        self.local().ok_or_else(|| {
            let mut refusal = Status::unavailable("the member does not lead");
            if let Some(Ok(address)) = self.known_leader().map(|info| info.address.parse()) {
                refusal.metadata_mut().insert(LEADER_HEADER, address);
            }
            refusal
        })
    }

    /// As far as this member knows. Itself only while it has a quorum.
    pub(crate) fn known_leader(&self) -> Option<MemberInfo> {
        let server = self.raft.server_metrics().borrow().clone();
        let leader = server.current_leader.filter(|&id| id != server.id || self.is_leading())?;
        server.membership_config.membership().get_node(&leader).cloned()
    }
}
