//! The route that says which of a tenant's keys are set, without showing any.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, State};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::openapi::Message;
use super::request::{Answer, find_tenant};
use super::view::Data;
use crate::consensus::WriteError;
use crate::member::Member;
use crate::tenant::KeysSet;

pub(super) fn routes() -> OpenApiRouter<Arc<Member>> {
    OpenApiRouter::new().routes(routes!(keys))
}

/// Show which of a tenant's keys are set.
#[utoipa::path(get, path = "/api/tenants/{id}/keys", responses(
    (status = OK, body = Data<KeysSet>),
    (status = NOT_FOUND, body = Message),
))]
async fn keys(
    State(member): State<Arc<Member>>,
    Path(id): Path<String>,
) -> Answer<Json<Data<KeysSet>>> {
    let tenant = find_tenant(&member, &id).await?.open(&member.vault).map_err(WriteError::from)?;
    Ok(Json(Data { data: tenant.keys_set() }))
}
