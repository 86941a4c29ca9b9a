//! The admin API. Any member checks the token, and the leader answers.

mod access;
mod activity;
mod backup;
mod cluster;
mod console;
mod database;
mod diagnosis;
mod forward;
mod openapi;
mod relay;
mod search;
mod tenants;
mod token;
mod view;

use std::sync::Arc;

use axum::body::Body;
use axum::http::StatusCode;
use axum::middleware;
use axum::routing::get;
use axum::{Json, Router};
use belfry_shared::http::{Failure, read_body};
use belfry_shared::jwt::BearerGuard;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use utoipa_axum::router::OpenApiRouter;

use crate::member::{Member, WriteError};
use crate::tenant::TenantRecord;

pub(crate) use forward::answer_forwarded;

type Answer<T> = Result<T, Failure>;

pub(crate) struct Routers {
    pub(crate) for_operators: Router,
    /// For requests that another member has admitted.
    pub(crate) for_members: Router,
}

pub(crate) fn routers(
    member: &Arc<Member>,
    guard: BearerGuard,
    stop: &CancellationToken,
    tasks: &TaskTracker,
) -> Routers {
    let (routes, document) = OpenApiRouter::with_openapi(openapi::base())
        .merge(tenants::routes())
        .merge(database::routes())
        .merge(diagnosis::routes())
        .merge(cluster::routes())
        .merge(activity::routes())
        .merge(search::routes())
        .merge(token::routes())
        .merge(backup::routes())
        .with_state(member.clone())
        .split_for_parts();
    let forwarder = Arc::new(forward::Forwarder::new(member.clone(), routes.clone()));
    let access = Arc::new(access::Access { guard, member: member.clone() });
    let for_operators = routes
        .clone()
        .route_layer(middleware::from_fn_with_state(forwarder, forward::to_leader))
        .route_layer(middleware::from_fn_with_state(access, access::admit_operators))
        .route("/api/openapi", get(Json(document)));
    let relay = relay::router(member, for_operators.clone(), stop, tasks);
    let for_operators = for_operators
        .merge(relay)
        .merge(console::router())
        .route_layer(middleware::from_fn(access::refuse_gateway));
    Routers { for_operators, for_members: routes }
}

async fn read_json(member: &Member, body: Body) -> Answer<Value> {
    let body = read_body(body, &member.settings.timings).await?;
    serde_json::from_slice(&body).map_err(Failure::bad_json)
}

/// The 422 for one field.
fn invalid(field: &str, fault: &str) -> Failure {
    Failure::invalid(json!({field: [fault]}))
}

async fn find_tenant(member: &Member, id: &str) -> Answer<Arc<TenantRecord>> {
    confirm_leadership(member).await?;
    member.tenant(&id.to_ascii_lowercase()).ok_or_else(Failure::not_found)
}

/// Makes sure that no other leader has taken writes that this one's reads would miss.
async fn confirm_leadership(member: &Member) -> Result<(), WriteError> {
    member.raft.ensure_linearizable().await.map(drop).map_err(|_| WriteError::NoQuorum)
}

impl From<WriteError> for Failure {
    fn from(error: WriteError) -> Self {
        match error {
            WriteError::NotFound => Self::not_found(),
            WriteError::Invalid(errors) => Self::invalid(errors),
            WriteError::Refused(_) => Self::message(StatusCode::CONFLICT, error),
            WriteError::NoQuorum | WriteError::Unconfirmed(_) => {
                Self::message(StatusCode::SERVICE_UNAVAILABLE, error)
            }
            WriteError::Unopenable(_) => Self::message(StatusCode::INTERNAL_SERVER_ERROR, error),
        }
    }
}
