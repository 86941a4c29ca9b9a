//! Who may call the admin API, and from where.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use belfry_shared::http::Failure;
use belfry_shared::jwt::{Bearer, BearerGuard};
use percent_encoding::percent_decode;

use super::database;
use crate::consensus::WriteError;
use crate::member::Member;

/// The public path of Realtime on Supabase's gateway.
const GATEWAY_SEGMENTS: [&str; 2] = ["realtime", "v1"];

/// Kong sets the first two. Envoy sets the first unless the caller has, and always the last.
const FORWARDED_PATHS: [&str; 3] =
    ["x-forwarded-prefix", "x-forwarded-path", "x-envoy-original-path"];

pub(super) struct Access {
    pub(super) guard: BearerGuard,
    pub(super) member: Arc<Member>,
}

/// Any good token may ask for a tenant's health, as the compose file does with the anon key.
pub(super) async fn admit_operators(
    State(access): State<Arc<Access>>,
    mut request: Request,
    next: Next,
) -> Response {
    let is_operator = match access.guard.admit(request.headers()) {
        None => return StatusCode::FORBIDDEN.into_response(),
        Some(Bearer::Operator) => true,
        Some(Bearer::User) => false,
        Some(Bearer::WithoutRole(secret)) => {
            let timeout = access.member.settings.timings.leader_wait;
            if !access.member.consensus.wait_to_know_tenants(timeout).await {
                return Failure::from(WriteError::NoQuorum).into_response();
            }
            access.member.secrets.is_unshared(secret)
        }
    };
    if !is_operator {
        let path = request.uri().path();
        let segments: Vec<_> = path.split('/').collect();
        if !matches!(segments[..], ["", "api", "tenants", _, "health"]) {
            return StatusCode::FORBIDDEN.into_response();
        }
        *request.uri_mut() = format!("{path}?{}", database::BRIEF).parse().unwrap_or_default();
    }
    next.run(request).await
}

/// The gateway passes all of `/api` on to whoever has the public anon key, but for two prefixes.
pub(super) async fn refuse_gateway(request: Request, next: Next) -> Response {
    if is_through_gateway(request.headers()) {
        let cause = "The admin API is not served through the gateway; call Belfry's own port";
        return Failure::message(StatusCode::FORBIDDEN, cause).into_response();
    }
    next.run(request).await
}

fn is_through_gateway(headers: &HeaderMap) -> bool {
    let mut paths = FORWARDED_PATHS.iter().flat_map(|name| headers.get_all(*name));
    // Envoy passes the path on as it came, before it merged slashes and decoded it.
    paths.any(|path| {
        let path = percent_decode(path.as_bytes()).decode_utf8_lossy();
        let segments: Vec<_> = path.split(['/', '\\']).collect();
        GATEWAY_SEGMENTS.iter().all(|segment| segments.contains(segment))
    })
}
