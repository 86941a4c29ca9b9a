//! The routes about a tenant's database and its Connect worker.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, RawQuery, State};
use axum::http::StatusCode;
use belfry_proto::JobKind;
use serde::Serialize;
use utoipa::ToSchema;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::activity::usage_of;
use super::openapi::Message;
use super::request::{Answer, find_tenant};
use super::view::Data;
use crate::member::Member;
use crate::state::{Command, WorkerKind};

/// The query that leaves out `error`, which names the database's address and user.
pub(super) const BRIEF: &str = "brief";

pub(super) fn routes() -> OpenApiRouter<Arc<Member>> {
    OpenApiRouter::new().routes(routes!(health)).routes(routes!(shutdown))
}

#[derive(Serialize, ToSchema)]
struct Health {
    /// The workers have their database and their streams advance, or nothing needs them.
    healthy: bool,
    db_connected: bool,
    replication_connected: bool,
    /// Sockets that have joined a channel, on all nodes.
    connected_cluster: u64,
    /// Present while that count lacks a node that is not reporting.
    #[serde(skip_serializing_if = "Option::is_none")]
    incomplete: Option<bool>,
    /// Of the node that runs Connect.
    region: Option<String>,
    node: Option<String>,
    /// What is wrong, and its fix. Shown to operators only.
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

/// Report on a tenant's database, healthy or not. Runs migrations that are due. Any role may call it.
#[utoipa::path(get, path = "/api/tenants/{id}/health", responses(
    (status = OK, body = Data<Health>),
    (status = NOT_FOUND, body = Message),
))]
async fn health(
    State(member): State<Arc<Member>>,
    Path(id): Path<String>,
    RawQuery(query): RawQuery,
) -> Answer<Json<Data<Health>>> {
    let tenant = find_tenant(&member, &id).await?;
    let checking = member.jobs.run(JobKind::Check, &tenant, member.settings.timings.database_job);
    let (checked, workers) = tokio::join!(checking, member.jobs.ask_workers(&tenant));
    let error = checked.error.or_else(|| workers.into_iter().find_map(|report| report.error));
    let (usage, is_complete) = usage_of(&member, &tenant)?;
    let clients = usage.connections;
    let state = member.consensus.replica.state();
    let node = state
        .worker(tenant.id.as_str(), WorkerKind::Connect)
        .and_then(|worker| state.node(&worker.node));
    let is_needless = (clients == 0 && is_complete) || tenant.database.is_none();
    let health = Health {
        healthy: error.is_none() && (checked.is_connected || is_needless),
        db_connected: checked.is_connected,
        replication_connected: checked.is_streaming,
        connected_cluster: clients,
        incomplete: (!is_complete).then_some(true),
        region: node.map(|node| node.region.clone()),
        node: node.map(|node| node.id.name.clone()),
        error: error.filter(|_| query.as_deref() != Some(BRIEF)),
    };
    Ok(Json(Data { data: health }))
}

/// Stop a tenant's Connect worker. It starts again when it is next needed.
#[utoipa::path(post, path = "/api/tenants/{id}/shutdown", responses(
    (status = NO_CONTENT),
    (status = NOT_FOUND, body = Message),
))]
async fn shutdown(State(member): State<Arc<Member>>, Path(id): Path<String>) -> Answer<StatusCode> {
    let (tenant, kind) = (find_tenant(&member, &id).await?.id.clone(), WorkerKind::Connect);
    let epoch =
        member.consensus.replica.state().worker(tenant.as_str(), kind).map(|worker| worker.epoch);
    if let Some(epoch) = epoch {
        member
            .consensus
            .write(Command::ReleaseWorker { tenant: tenant.clone(), kind, epoch })
            .await?;
        member.mailboxes.settle(&tenant, member.settings.timings.receipt).await;
    }
    Ok(StatusCode::NO_CONTENT)
}
