//! Puts the routes together, behind their guards.

use std::sync::Arc;

use axum::middleware;
use axum::routing::get;
use axum::{Json, Router};
use belfry_shared::jwt::BearerGuard;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use utoipa_axum::router::OpenApiRouter;

use super::{
    access, activity, backup, channels, cluster, console, database, diagnosis, encryption, forward,
    keys, openapi, relay, search, status, tenants, token, users,
};
use crate::member::Member;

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
        .merge(users::routes())
        .merge(database::routes())
        .merge(diagnosis::routes())
        .merge(keys::routes())
        .merge(channels::routes())
        .merge(status::routes())
        .merge(cluster::routes())
        .merge(activity::routes())
        .merge(search::routes())
        .merge(token::routes())
        .merge(backup::routes())
        .merge(encryption::routes())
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
