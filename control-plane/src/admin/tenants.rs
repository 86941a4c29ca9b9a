//! The routes under `/api/tenants`.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use belfry_shared::http::Failure;
use belfry_shared::tenant::TenantId;
use serde_json::{Map, Value, json};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::headers::{drop_slots, etag, precondition};
use super::openapi::{Errors, ImportRequest, Message, TenantRequest};
use super::request::{Answer, confirm_leadership, find_tenant, invalid, read_json};
use super::view::{Data, Imported, Tenant};
use crate::consensus::WriteError;
use crate::member::Member;
use crate::tenant::{BLANK, FieldError, INVALID, misnamed_fields, useless_key_set};
use crate::tenant_store::{ImportMode, PutMode};

/// Tenants per piece of the list's body, so that 100,000 of them need no buffer for all.
const LIST_PIECE: usize = 256;

pub(super) fn routes() -> OpenApiRouter<Arc<Member>> {
    OpenApiRouter::new()
        .routes(routes!(list, create))
        .routes(routes!(show, put, patch, delete))
        .routes(routes!(import))
        .routes(routes!(reload))
}

/// List all tenants.
#[utoipa::path(get, path = "/api/tenants", responses((status = OK, body = Data<Vec<Tenant>>)))]
async fn list(State(member): State<Arc<Member>>) -> Answer<Response> {
    confirm_leadership(&member).await?;
    let records: Vec<_> = member.consensus.replica.state().tenants.values().cloned().collect();
    let pieces = (0..records.len()).step_by(LIST_PIECE).map(move |start| {
        let mut json = Vec::new();
        for (index, record) in records.iter().enumerate().skip(start).take(LIST_PIECE) {
            if index > 0 {
                json.push(b',');
            }
            serde_json::to_writer(&mut json, &Tenant::from(&**record))?;
        }
        Ok::<_, serde_json::Error>(json)
    });
    let body = [Ok(br#"{"data":["#.to_vec())].into_iter().chain(pieces).chain([Ok(b"]}".to_vec())]);
    let body = Body::from_stream(futures_util::stream::iter(body));
    Ok(([(header::CONTENT_TYPE, "application/json")], body).into_response())
}

/// Show a tenant.
#[utoipa::path(get, path = "/api/tenants/{id}", responses(
    (status = OK, body = Data<Tenant>),
    (status = NOT_FOUND, body = Message),
))]
async fn show(State(member): State<Arc<Member>>, Path(id): Path<String>) -> Answer<Response> {
    let tenant = find_tenant(&member, &id).await?;
    Ok((etag(&tenant), Json(Data { data: Tenant::from(&*tenant) })).into_response())
}

/// Create or update the tenant that the body's `external_id` names.
#[utoipa::path(post, path = "/api/tenants", request_body = TenantRequest, responses(
    (status = CREATED, body = Data<Tenant>),
    (status = OK, body = Data<Tenant>),
    (status = PRECONDITION_FAILED, body = Message),
    (status = UNPROCESSABLE_ENTITY, body = Errors),
))]
async fn create(
    State(member): State<Arc<Member>>,
    headers: HeaderMap,
    body: Body,
) -> Answer<Response> {
    let body = read_json(&member, body).await?;
    write(&member, &body["tenant"]["external_id"].clone(), &headers, body).await
}

/// Create a tenant, or update the fields given.
#[utoipa::path(put, path = "/api/tenants/{id}", request_body = TenantRequest, responses(
    (status = CREATED, body = Data<Tenant>),
    (status = OK, body = Data<Tenant>),
    (status = PRECONDITION_FAILED, body = Message),
    (status = UNPROCESSABLE_ENTITY, body = Errors),
))]
async fn put(
    State(member): State<Arc<Member>>,
    Path(id): Path<String>,
    headers: HeaderMap,
    body: Body,
) -> Answer<Response> {
    write(&member, &id.into(), &headers, read_json(&member, body).await?).await
}

/// The same as PUT.
#[utoipa::path(patch, path = "/api/tenants/{id}", request_body = TenantRequest, responses(
    (status = CREATED, body = Data<Tenant>),
    (status = OK, body = Data<Tenant>),
    (status = PRECONDITION_FAILED, body = Message),
    (status = UNPROCESSABLE_ENTITY, body = Errors),
))]
async fn patch(
    member: State<Arc<Member>>,
    Path(id): Path<String>,
    headers: HeaderMap,
    body: Body,
) -> Answer<Response> {
    put(member, Path(id), headers, body).await
}

/// Delete a tenant, if it exists, and close its sockets.
#[utoipa::path(delete, path = "/api/tenants/{id}", responses(
    (status = NO_CONTENT, headers(
        ("x-drop-slots" = String, description = "If its replication slots remain, the SQL that drops them"),
    )),
))]
async fn delete(State(member): State<Arc<Member>>, Path(id): Path<String>) -> Answer<Response> {
    let left = match id.parse() {
        Ok(id) => member.tenants.delete(&id).await?,
        Err(_) => None,
    };
    Ok((StatusCode::NO_CONTENT, drop_slots(left), ()).into_response())
}

/// Take in a tenant from Supabase Realtime, as `belfry tenant import` does.
#[utoipa::path(post, path = "/api/tenants/{id}/import", request_body = ImportRequest, responses(
    (status = OK, body = Data<Imported>),
    (status = UNPROCESSABLE_ENTITY, body = Errors),
))]
async fn import(
    State(member): State<Arc<Member>>,
    Path(id): Path<String>,
    body: Body,
) -> Answer<Json<Data<Imported>>> {
    let mut body = read_json(&member, body).await?;
    let mode = ImportMode {
        overwrites: switch(&body, "overwrite")?,
        is_dry_run: switch(&body, "dry_run")?,
    };
    let fields = take_fields(&mut body)?;
    let id = read_id(&member, &id.into(), &fields)?;
    confirm_leadership(&member).await?;
    let (outcome, left) = member.tenants.import(&id, &fields, mode).await?;
    Ok(Json(Data { data: Imported { outcome, drop_slots: left.map(|left| left.sql) } }))
}

/// Close a tenant's sockets on every node, and stop its workers. Its clients reconnect.
#[utoipa::path(post, path = "/api/tenants/{id}/reload", responses(
    (status = NO_CONTENT),
    (status = NOT_FOUND, body = Message),
))]
async fn reload(State(member): State<Arc<Member>>, Path(id): Path<String>) -> Answer<StatusCode> {
    let id = find_tenant(&member, &id).await?.id.clone();
    let reloaded = member.tenants.edit(&id, |known| {
        let mut tenant = known.ok_or(WriteError::NotFound)?;
        tenant.close_sockets();
        tenant.stop_workers();
        Ok(tenant)
    });
    reloaded.await?;
    Ok(StatusCode::NO_CONTENT)
}

fn switch(body: &Value, name: &str) -> Answer<bool> {
    match body[name] {
        Value::Null => Ok(false),
        Value::Bool(is_set) => Ok(is_set),
        _ => Err(invalid(name, INVALID)),
    }
}

fn non_blank(value: &Value) -> Result<&str, FieldError> {
    match value {
        Value::String(text) if !text.trim().is_empty() => Ok(text),
        Value::String(_) | Value::Null => Err(BLANK),
        _ => Err(INVALID),
    }
}

fn take_fields(body: &mut Value) -> Answer<Map<String, Value>> {
    match body.get_mut("tenant").map(Value::take) {
        Some(Value::Object(fields)) => Ok(fields),
        _ => Err(Failure::message(StatusCode::BAD_REQUEST, r#"The body must be {"tenant": {…}}"#)),
    }
}

fn read_id(member: &Member, id: &Value, fields: &Map<String, Value>) -> Answer<TenantId> {
    let id = non_blank(id)
        .map_err(str::to_owned)
        .and_then(|id| id.trim().parse::<TenantId>().map_err(|error| error.to_string()));
    id.map_err(|error| {
        // One answer lists every error, so the other fields are checked all the same.
        let mut errors = member.tenants.errors_of_new_tenant(fields);
        errors["external_id"] = json!([error]);
        Failure::invalid(errors)
    })
}

async fn write(member: &Member, id: &Value, headers: &HeaderMap, body: Value) -> Answer<Response> {
    let precondition = precondition(headers)?;
    let fields = take_fields(&mut body.clone())?;
    let mode = PutMode { precondition, names_new_tenant: switch(&body, "keep_name")? };
    let id = read_id(member, id, &fields)?;
    let known = member.consensus.replica.tenant(id.as_str());
    let stored = known.as_ref().and_then(|known| Some(&known.database.as_ref()?.settings));
    if let Some(errors) = misnamed_fields(&body, stored).or_else(|| useless_key_set(&fields)) {
        return Err(Failure::invalid(errors));
    }
    let written = member.tenants.put(&id, &fields, mode).await?;
    let left =
        member.jobs.follow_database(written.replaced.as_deref(), Some(&written.record)).await;
    let status = if written.replaced.is_none() { StatusCode::CREATED } else { StatusCode::OK };
    let location = [(header::LOCATION, format!("/api/tenants/{id}"))];
    let shown = Json(Data { data: Tenant::from(&*written.record) });
    Ok((status, location, etag(&written.record), drop_slots(left), shown).into_response())
}
