//! The `Members` service.

use std::sync::Arc;

use axum::Router;
use belfry_proto::{HttpPart, ProbeReply, ProbeRequest, SeatReply, SeatRequest, members_server};
use futures_util::stream::BoxStream;
use tonic::{Request, Response, Status, Streaming};

use crate::admin;
use crate::member::Member;
use crate::raft::Seat;

pub(crate) struct MembersService {
    pub(crate) member: Arc<Member>,
    /// The admin routes, without their guard.
    pub(crate) admin: Router,
}

#[tonic::async_trait]
impl members_server::Members for MembersService {
    async fn probe(&self, _: Request<ProbeRequest>) -> Result<Response<ProbeReply>, Status> {
        Ok(Response::new(self.member.describe_self()))
    }

    async fn take_seat(
        &self,
        request: Request<SeatRequest>,
    ) -> Result<Response<SeatReply>, Status> {
        self.member.term_or_redirect()?;
        let SeatRequest { seat: number, address } = request.into_inner();
        // A mistyped --id, or a removed member that was wiped, must not change the quorum.
        if !self.member.has_seat(number) {
            let advice = format!("run `belfry cluster add-member {number} {address}`");
            return Err(Status::failed_precondition(format!(
                "the cluster has no seat {number}; {advice}"
            )));
        }
        self.member.fill_seat(Seat { number, address }).await?;
        Ok(Response::new(SeatReply {}))
    }

    type ForwardStream = BoxStream<'static, Result<HttpPart, Status>>;

    async fn forward(
        &self,
        request: Request<Streaming<HttpPart>>,
    ) -> Result<Response<Self::ForwardStream>, Status> {
        self.member.term_or_redirect()?;
        admin::answer_forwarded(self.admin.clone(), request.into_inner()).await.map(Response::new)
    }
}
