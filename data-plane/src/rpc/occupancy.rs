//! The `Occupancy` service: other nodes' way to who is on this one's topics.

use std::sync::Arc;

use belfry_proto::{
    Inheritance, ListTopicsRequest, OccupancyReport, PresenceStates, ReadPresenceRequest, Received,
    TopicCounts, occupancy_server,
};
use tonic::{Request, Response, Status};

use crate::tenant::{Directory, Tenant};

pub(crate) struct OccupancyService(pub(crate) Arc<Directory>);

impl OccupancyService {
    async fn load(&self, tenant: &str) -> Result<Arc<Tenant>, Status> {
        self.0
            .find_by_name(tenant)
            .await
            .ok_or(Status::unavailable("the tenant cannot be looked up"))
    }
}

fn answer<T>(found: Option<T>) -> Result<Response<T>, Status> {
    found.map(Response::new).ok_or(Status::unavailable("the tenant's hub has failed"))
}

#[tonic::async_trait]
impl occupancy_server::Occupancy for OccupancyService {
    async fn list_topics(
        &self,
        request: Request<ListTopicsRequest>,
    ) -> Result<Response<TopicCounts>, Status> {
        let request = request.into_inner();
        let Some(tenant) = self.0.get(&request.tenant) else {
            return answer(Some(TopicCounts::default()));
        };
        answer(tenant.occupancy.topics_here(request).await)
    }

    async fn read_presence(
        &self,
        request: Request<ReadPresenceRequest>,
    ) -> Result<Response<PresenceStates>, Status> {
        let ReadPresenceRequest { tenant, topic } = request.into_inner();
        let Some(tenant) = self.0.get(&tenant) else {
            return answer(Some(PresenceStates::default()));
        };
        answer(tenant.occupancy.presence_here(topic.unwrap_or_default().into()).await)
    }

    async fn report(
        &self,
        request: Request<OccupancyReport>,
    ) -> Result<Response<Received>, Status> {
        let report = request.into_inner();
        self.load(&report.tenant).await?.webhooks.handle_report(report)?;
        Ok(Response::new(Received {}))
    }

    async fn inherit(&self, request: Request<Inheritance>) -> Result<Response<Received>, Status> {
        let inheritance = request.into_inner();
        let tenant = self.load(&inheritance.tenant).await?;
        // A tenant that was loaded only now would not be handed over again.
        if tenant.node.handing_over.is_cancelled() {
            return Err(Status::failed_precondition("this node is stopping"));
        }
        tenant.webhooks.inherit(inheritance)?;
        Ok(Response::new(Received {}))
    }
}
