//! Mints a token with which an operator sees a tenant's channels as one of its users does.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use belfry_shared::http::Failure;
use belfry_shared::jwt::{sign_as_operator, unix_now};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::openapi::{Errors, Message};
use super::request::{Answer, find_tenant, invalid, read_json};
use super::view::Data;
use crate::member::Member;
use crate::tenant::TOO_LARGE;

const LIFE_SECONDS: u64 = 3_600;

/// So that the token stays within what a node reads.
const MAX_CLAIMS_BYTES: usize = 32 * 1024;

pub(super) fn routes() -> OpenApiRouter<Arc<Member>> {
    OpenApiRouter::new().routes(routes!(mint))
}

#[derive(Deserialize, ToSchema)]
struct TokenRequest {
    /// Needs `role`. `iat` and `exp` are replaced.
    #[schema(value_type = Object)]
    claims: Map<String, Value>,
}

#[derive(Serialize, ToSchema)]
struct Token {
    token: String,
    /// Seconds.
    expires_in: u64,
}

/// Mint a token for an hour. Only this tenant's client routes accept it.
#[utoipa::path(post, path = "/api/tenants/{id}/token", request_body = TokenRequest, responses(
    (status = OK, body = Data<Token>),
    (status = NOT_FOUND, body = Message),
    (status = UNPROCESSABLE_ENTITY, body = Errors),
))]
async fn mint(
    State(member): State<Arc<Member>>,
    Path(id): Path<String>,
    body: Body,
) -> Answer<Json<Data<Token>>> {
    let tenant = find_tenant(&member, &id).await?;
    let request = serde_json::from_value::<TokenRequest>(read_json(&member, body).await?);
    let mut claims =
        Value::from(request.map_err(|_| invalid("claims", "must be an object"))?.claims);
    if claims["role"].as_str().is_none_or(|role| role.trim().is_empty()) {
        return Err(invalid("claims", "must have a role"));
    } else if claims.to_string().len() > MAX_CLAIMS_BYTES {
        return Err(invalid("claims", TOO_LARGE));
    }
    let now = unix_now().as_secs();
    claims["iat"] = now.into();
    claims["exp"] = (now + LIFE_SECONDS).into();

    let token = sign_as_operator(&claims, &member.vault.operator_secret(tenant.uuid).into())
        .map_err(|error| Failure::message(StatusCode::INTERNAL_SERVER_ERROR, error))?;
    tracing::info!(tenant = %tenant.id, role = %claims["role"], "an operator has minted a token");
    Ok(Json(Data { data: Token { token, expires_in: LIFE_SECONDS } }))
}
