//! The admin API.

mod openapi;
mod tenants;
mod view;

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use belfry_shared::http::{Failure, read_body};
use belfry_shared::jwt::BearerGuard;
use serde_json::Value;
use utoipa_axum::router::OpenApiRouter;

use crate::member::{Member, WriteError};

type Answer<T> = Result<T, Failure>;

pub(crate) fn router(member: Arc<Member>, guard: BearerGuard) -> Router {
    let (routes, document) =
        OpenApiRouter::with_openapi(openapi::base()).merge(tenants::routes()).split_for_parts();
    routes
        .route_layer(middleware::from_fn_with_state(Arc::new(guard), admit_operators))
        .route("/api/openapi", get(Json(document)))
        .with_state(member)
}

/// Self-hosted Supabase signs its public anon key and its users' tokens with the admin secret, so
/// a good signature alone does not make an operator.
async fn admit_operators(
    State(guard): State<Arc<BearerGuard>>,
    request: Request,
    next: Next,
) -> Response {
    let is_operator = guard.admit(request.headers()).is_some_and(|claims| {
        claims.get("role").is_none_or(|role| role == "service_role" || role == "supabase_admin")
    });
    if is_operator { next.run(request).await } else { StatusCode::FORBIDDEN.into_response() }
}

async fn read_json(member: &Member, body: Body) -> Answer<Value> {
    serde_json::from_slice(&read_body(body, &member.timings).await?).map_err(Failure::bad_json)
}

impl From<WriteError> for Failure {
    fn from(error: WriteError) -> Self {
        match error {
            WriteError::NotFound => Self::not_found(),
            WriteError::Invalid(errors) => Self::invalid(errors),
            WriteError::NoQuorum => Self::message(StatusCode::SERVICE_UNAVAILABLE, error),
            WriteError::Unopenable(_) => Self::message(StatusCode::INTERNAL_SERVER_ERROR, error),
        }
    }
}
