//! The `Connect` service: other nodes' way to the workers that run on this one.

use std::sync::Arc;

use belfry_proto::{ConnectCall, ConnectReply, EventBatch, FollowRequest, connect_server};
use belfry_workers::connect::Worker;
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use tonic::{Request, Response, Status, Streaming};

use super::not_here;
use crate::tenant::Directory;

pub(crate) struct ConnectService(pub(crate) Arc<Directory>);

impl ConnectService {
    async fn worker(&self, tenant: &str, epoch: u64) -> Result<Arc<Worker>, Status> {
        let tenant = self.0.find_by_name(tenant).await.ok_or_else(not_here)?;
        let started = tenant.workers.connect.started(epoch, tenant.node.settings.timings.heartbeat);
        started.await.ok_or_else(not_here)
    }
}

#[tonic::async_trait]
impl connect_server::Connect for ConnectService {
    async fn call(&self, request: Request<ConnectCall>) -> Result<Response<ConnectReply>, Status> {
        let ConnectCall { tenant, epoch, call, client } = request.into_inner();
        let call =
            call.ok_or_else(|| Status::unimplemented("this node is too old for that call"))?;
        self.worker(&tenant, epoch)
            .await?
            .call(call, client)
            .await
            .map(Response::new)
            .ok_or_else(not_here)
    }

    type FollowStream = BoxStream<'static, Result<EventBatch, Status>>;

    async fn follow(
        &self,
        request: Request<Streaming<FollowRequest>>,
    ) -> Result<Response<Self::FollowStream>, Status> {
        let mut requests = request.into_inner();
        let first = requests.message().await?.ok_or_else(not_here)?;
        let acks = tokio_stream::StreamExt::map_while(requests, Result::ok).boxed();
        let batches = self.worker(&first.tenant, first.epoch).await?.follow(&first, acks);
        Ok(Response::new(batches.map(Ok).boxed()))
    }
}
