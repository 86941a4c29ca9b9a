//! Hands other members' calls to openraft.

use belfry_proto::{RaftReply, RaftRequest, raft_server};
use openraft::raft::InstallSnapshotRequest;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tonic::{Request, Response, Status};

use super::{Raft, RaftId, Types};

pub(crate) struct RaftService {
    pub(crate) raft: Raft,
    pub(crate) raft_id: RaftId,
    pub(crate) cluster_id: u64,
}

type Reply = Result<Response<RaftReply>, Status>;

impl RaftService {
    fn open<T: DeserializeOwned>(&self, request: &RaftRequest) -> Result<T, Status> {
        if (request.cluster_id, request.target) != (self.cluster_id, self.raft_id) {
            return Err(Status::failed_precondition("another member now has this address"));
        }
        serde_json::from_slice(&request.body)
            .map_err(|error| Status::invalid_argument(error.to_string()))
    }
}

fn reply(result: &impl Serialize) -> Reply {
    let body = serde_json::to_vec(result).map_err(|error| Status::internal(error.to_string()))?;
    Ok(Response::new(RaftReply { body: body.into() }))
}

#[tonic::async_trait]
impl raft_server::Raft for RaftService {
    async fn append_entries(&self, request: Request<RaftRequest>) -> Reply {
        reply(&self.raft.append_entries(self.open(request.get_ref())?).await)
    }

    async fn vote(&self, request: Request<RaftRequest>) -> Reply {
        reply(&self.raft.vote(self.open(request.get_ref())?).await)
    }

    async fn install_snapshot(&self, request: Request<RaftRequest>) -> Reply {
        let mut chunk: InstallSnapshotRequest<Types> = self.open(request.get_ref())?;
        chunk.data = request.into_inner().snapshot_chunk.into();
        reply(&self.raft.install_snapshot(chunk).await)
    }
}
