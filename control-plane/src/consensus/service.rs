//! Hands other members' calls to openraft.

use std::sync::Arc;

use belfry_proto::{RaftReply, RaftRequest, raft_server};
use openraft::raft::InstallSnapshotRequest;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tonic::{Request, Response, Status};

use super::contacts::Contacts;
use crate::raft::{Raft, Types};
use crate::store::IdentityFile;

pub(crate) struct RaftService {
    pub(crate) raft: Raft,
    pub(crate) identity: Arc<IdentityFile>,
    pub(crate) contacts: Arc<Contacts>,
}

type Reply = Result<Response<RaftReply>, Status>;

impl RaftService {
    fn open<T: DeserializeOwned>(&self, request: &RaftRequest) -> Result<T, Status> {
        let identity = self.identity.read();
        if (Some(request.cluster_id), request.target) != (identity.cluster_id, identity.raft_id) {
            return Err(Status::failed_precondition("another member now has this address"));
        }
        // An entry that cannot be read is never skipped: the member goes no further.
        serde_json::from_slice(&request.body).map_err(|error| {
            tracing::error!(kind = ?error.classify(), "cannot read a Raft call; upgrade this member");
            Status::invalid_argument("this member is too old to read the call")
        })
    }
}

fn reply(result: &impl Serialize) -> Reply {
    let body = serde_json::to_vec(result).map_err(|error| Status::internal(error.to_string()))?;
    Ok(Response::new(RaftReply { body: body.into() }))
}

#[tonic::async_trait]
impl raft_server::Raft for RaftService {
    async fn append_entries(&self, request: Request<RaftRequest>) -> Reply {
        let entries = self.open(request.get_ref())?;
        self.contacts.handle_leaders_call();
        reply(&self.raft.append_entries(entries).await)
    }

    async fn vote(&self, request: Request<RaftRequest>) -> Reply {
        reply(&self.raft.vote(self.open(request.get_ref())?).await)
    }

    async fn install_snapshot(&self, request: Request<RaftRequest>) -> Reply {
        let mut chunk: InstallSnapshotRequest<Types> = self.open(request.get_ref())?;
        self.contacts.handle_leaders_call();
        chunk.data = request.into_inner().snapshot_chunk.into();
        reply(&self.raft.install_snapshot(chunk).await)
    }
}
