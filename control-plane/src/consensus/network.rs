//! Carries openraft's calls to another member.

use std::error::Error;
use std::sync::Arc;

use belfry_proto::raft_client::RaftClient;
use belfry_proto::{RaftReply, RaftRequest};
use belfry_shared::grpc::{Channel, Trust};
use bytes::Bytes;
use openraft::error::{
    InstallSnapshotError, PayloadTooLarge, RPCError, RaftError, RemoteError, Unreachable,
};
use openraft::network::RPCOption;
use openraft::raft::{
    AppendEntriesRequest, AppendEntriesResponse, InstallSnapshotRequest, InstallSnapshotResponse,
    VoteRequest, VoteResponse,
};
use openraft::{RaftNetwork, RaftNetworkFactory};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::Instant;
use tonic::{Response, Status};

use super::contacts::Contacts;
use crate::raft::{MemberInfo, RaftId, Types};
use crate::store::IdentityFile;

/// A batch of entries must cross within one heartbeat interval, or it is sent again for ever.
const MAX_BATCH_BYTES: usize = 512 * 1024;

pub(crate) struct Network {
    pub(crate) trust: Trust,
    pub(crate) identity: Arc<IdentityFile>,
    pub(crate) contacts: Arc<Contacts>,
}

pub(crate) struct Connection {
    client: Result<RaftClient<Channel>, Status>,
    identity: Arc<IdentityFile>,
    contacts: Arc<Contacts>,
    target: RaftId,
}

type Answer<T, E = RaftError<RaftId>> = Result<T, RPCError<RaftId, MemberInfo, E>>;

impl RaftNetworkFactory<Types> for Network {
    type Network = Connection;

    async fn new_client(&mut self, target: RaftId, info: &MemberInfo) -> Connection {
        let client = self.trust.connect(&info.address).map(RaftClient::new);
        Connection {
            client,
            identity: self.identity.clone(),
            contacts: self.contacts.clone(),
            target,
        }
    }
}

impl Connection {
    async fn call<T: DeserializeOwned, E: DeserializeOwned + Error>(
        &self,
        body: &(impl Serialize + Sync),
        snapshot_chunk: Bytes,
        method: impl AsyncFnOnce(
            RaftClient<Channel>,
            RaftRequest,
        ) -> Result<Response<RaftReply>, Status>,
    ) -> Answer<T, E> {
        let request = RaftRequest {
            cluster_id: self.identity.read().cluster_id.unwrap_or_default(),
            target: self.target,
            body: serde_json::to_vec(body).map_err(unreachable)?.into(),
            snapshot_chunk,
        };
        self.contacts.handle_call(self.target, Instant::now());
        let client = self.client.clone().map_err(unreachable)?;
        let reply = method(client, request).await;
        match reply {
            Ok(_) => self.contacts.handle_answer(self.target, Instant::now()),
            Err(_) => self.contacts.handle_failure(self.target),
        }
        let reply = reply.map_err(unreachable)?.into_inner();
        let result: Result<T, E> = serde_json::from_slice(&reply.body).map_err(unreachable)?;
        result.map_err(|error| RemoteError::new(self.target, error).into())
    }
}

/// The one kind of error after which openraft backs off before it calls again.
fn unreachable(error: impl Error + 'static) -> Unreachable {
    Unreachable::new(&error)
}

impl RaftNetwork<Types> for Connection {
    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Answer<AppendEntriesResponse<RaftId>> {
        let mut bytes = 0;
        let fitting = request.entries.iter().take_while(|entry| {
            bytes += serde_json::to_vec(entry).map_or(0, |json| json.len());
            bytes <= MAX_BATCH_BYTES
        });
        let fitting = fitting.count().max(1);
        if fitting < request.entries.len() {
            return Err(PayloadTooLarge::new_entries_hint(fitting as u64).into());
        }
        self.call(&request, Bytes::new(), async |mut to, call| to.append_entries(call).await).await
    }

    async fn vote(
        &mut self,
        request: VoteRequest<RaftId>,
        _: RPCOption,
    ) -> Answer<VoteResponse<RaftId>> {
        self.call(&request, Bytes::new(), async |mut to, call| to.vote(call).await).await
    }

    async fn install_snapshot(
        &mut self,
        mut request: InstallSnapshotRequest<Types>,
        _: RPCOption,
    ) -> Answer<InstallSnapshotResponse<RaftId>, RaftError<RaftId, InstallSnapshotError>> {
        let chunk = std::mem::take(&mut request.data).into();
        self.call(&request, chunk, async |mut to, call| to.install_snapshot(call).await).await
    }
}
