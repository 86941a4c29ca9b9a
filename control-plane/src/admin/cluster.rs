//! The routes that change the cluster's members and nodes, and show a tenant's placement.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use belfry_shared::grpc::Address;
use belfry_shared::http::Failure;
use serde::Serialize;
use utoipa::ToSchema;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::openapi::{Errors, MemberRequest, Message};
use super::request::{Answer, find_tenant, invalid, read_json};
use super::view::Data;
use crate::consensus::WriteError;
use crate::member::Member;
use crate::raft::MemberInfo;
use crate::state::{ClusterState, Command, Outcome, WorkerKind};

pub(super) const STATUS_PATH: &str = "/api/cluster";

pub(super) fn routes() -> OpenApiRouter<Arc<Member>> {
    OpenApiRouter::new()
        .routes(routes!(add_member, remove_member))
        .routes(routes!(drain))
        .routes(routes!(placement))
}

#[derive(Serialize, ToSchema)]
pub(super) struct Placement {
    connect: Option<PlacedWorker>,
    changes: Option<PlacedWorker>,
    /// The nodes that hold the tenant's clients.
    routes: Vec<String>,
}

#[derive(Serialize, ToSchema)]
struct PlacedWorker {
    node: String,
    epoch: u64,
    ready: bool,
}

/// Give a seat to the running member at an address. Answers once it votes.
#[utoipa::path(put, path = "/api/cluster/members/{id}", request_body = MemberRequest, responses(
    (status = NO_CONTENT),
    (status = CONFLICT, body = Message),
    (status = UNPROCESSABLE_ENTITY, body = Errors),
))]
async fn add_member(
    State(member): State<Arc<Member>>,
    Path(id): Path<u64>,
    body: Body,
) -> Answer<StatusCode> {
    let body = read_json(&member, body).await?;
    let address = body["address"].as_str().and_then(|address| address.parse::<Address>().ok());
    let address = address.ok_or_else(|| invalid("address", "must be HOST:PORT"))?;
    member.consensus.membership.add(MemberInfo { id, address: address.to_string() }).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Remove a seat, unless the members that stay would have no quorum.
#[utoipa::path(delete, path = "/api/cluster/members/{id}", responses(
    (status = NO_CONTENT),
    (status = NOT_FOUND, body = Message),
    (status = CONFLICT, body = Message),
))]
async fn remove_member(
    State(member): State<Arc<Member>>,
    Path(id): Path<u64>,
) -> Answer<StatusCode> {
    member.consensus.membership.remove(id).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Make a node shed its sockets gradually and take no more, until it restarts.
#[utoipa::path(post, path = "/api/nodes/{name}/drain", responses(
    (status = ACCEPTED),
    (status = NOT_FOUND, body = Message),
    (status = CONFLICT, body = Message),
))]
async fn drain(State(member): State<Arc<Member>>, Path(name): Path<String>) -> Answer<StatusCode> {
    let found = member.consensus.replica.state().nodes.get(&name.to_ascii_lowercase()).cloned();
    let node = found.ok_or_else(Failure::not_found)?;
    if node.address.is_empty() {
        let cause =
            "This node runs alone, so its clients would have nowhere to go; restart it instead";
        return Err(WriteError::Refused(cause.into()).into());
    }
    match member.consensus.write(Command::DrainNode { node: node.id }).await? {
        Outcome::Conflict => Err(WriteError::Refused("The node is down".into()).into()),
        _ => Ok(StatusCode::ACCEPTED),
    }
}

/// Show where a tenant's workers and clients are.
#[utoipa::path(get, path = "/api/tenants/{id}/placement", responses(
    (status = OK, body = Data<Placement>),
    (status = NOT_FOUND, body = Message),
))]
async fn placement(
    State(member): State<Arc<Member>>,
    Path(id): Path<String>,
) -> Answer<Json<Data<Placement>>> {
    let tenant = find_tenant(&member, &id).await?;
    Ok(Json(Data { data: Placement::of(tenant.id.as_str(), &member.consensus.replica.state()) }))
}

impl Placement {
    pub(super) fn of(tenant: &str, state: &ClusterState) -> Self {
        let [connect, changes] = [WorkerKind::Connect, WorkerKind::Changes].map(|kind| {
            let worker = state.worker(tenant, kind)?;
            Some(PlacedWorker {
                node: worker.node.name.clone(),
                epoch: worker.epoch,
                ready: worker.is_ready,
            })
        });
        let routes = state.routes(tenant);
        let routes = state.nodes.values().filter(|node| routes.contains(&node.id.incarnation));
        Self { connect, changes, routes: routes.map(|node| node.id.name.clone()).collect() }
    }
}
