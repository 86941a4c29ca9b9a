//! The `Changes` service: other nodes' way to the workers that run on this one.

use std::sync::Arc;

use belfry_proto::{ChangeBatch, ChangesRequest, changes_server};
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use tonic::{Request, Response, Status, Streaming};

use super::not_here;
use crate::tenant::Directory;

pub(crate) struct ChangesService(pub(crate) Arc<Directory>);

#[tonic::async_trait]
impl changes_server::Changes for ChangesService {
    type FollowStream = BoxStream<'static, Result<ChangeBatch, Status>>;

    async fn follow(
        &self,
        request: Request<Streaming<ChangesRequest>>,
    ) -> Result<Response<Self::FollowStream>, Status> {
        let mut requests = request.into_inner();
        let first = requests.message().await?.ok_or_else(not_here)?;
        let tenant = self.0.find_by_name(&first.tenant).await.ok_or_else(not_here)?;
        let started =
            tenant.workers.changes.started(first.epoch, tenant.node.settings.timings.heartbeat);
        let worker = started.await.ok_or_else(not_here)?;
        let requests = tokio_stream::StreamExt::map_while(requests, Result::ok).boxed();
        Ok(Response::new(worker.follow(first, requests).map(Ok).boxed()))
    }
}
