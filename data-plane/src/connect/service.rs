//! The `Connect` service: other nodes' way to the workers that run on this one.

use std::sync::Arc;

use belfry_proto::{ConnectCall, ConnectReply, EventBatch, FollowRequest, connect_server};
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use tonic::{Request, Response, Status, Streaming};

use super::Worker;
use crate::tenant::Directory;

pub(crate) struct ConnectService(pub(crate) Arc<Directory>);

fn not_here() -> Status {
    Status::failed_precondition("that worker does not run on this node")
}

impl ConnectService {
    /// The caller may have heard of the placement a moment before this node.
    async fn worker(&self, tenant: &str, epoch: u64) -> Result<Arc<Worker>, Status> {
        let id = tenant.parse().map_err(|_| not_here())?;
        let tenant = self.0.find(&id).await.map_err(|_| not_here())?;
        let mut local = tenant.connect.local.subscribe();
        let started =
            local.wait_for(|worker| worker.as_ref().is_some_and(|worker| worker.epoch >= epoch));
        let _ = tokio::time::timeout(tenant.node.settings.timings.heartbeat, started).await;
        tenant.connect.local_at(epoch).ok_or_else(not_here)
    }
}

#[tonic::async_trait]
impl connect_server::Connect for ConnectService {
    async fn call(&self, request: Request<ConnectCall>) -> Result<Response<ConnectReply>, Status> {
        let ConnectCall { tenant, epoch, call } = request.into_inner();
        let call =
            call.ok_or_else(|| Status::unimplemented("this node is too old for that call"))?;
        self.worker(&tenant, epoch).await?.call(call).await.map(Response::new).ok_or_else(not_here)
    }

    type FollowStream = BoxStream<'static, Result<EventBatch, Status>>;

    async fn follow(
        &self,
        request: Request<Streaming<FollowRequest>>,
    ) -> Result<Response<Self::FollowStream>, Status> {
        let mut requests = request.into_inner();
        let first = requests.message().await?.ok_or_else(not_here)?;
        let acks = requests.scan((), |(), ack| std::future::ready(ack.ok())).boxed();
        let batches = self.worker(&first.tenant, first.epoch).await?.follow(&first, acks);
        Ok(Response::new(batches.map(Ok).boxed()))
    }
}
