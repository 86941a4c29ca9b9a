//! The routes that show who is on a tenant's topics. The leader asks a node's backend API, as the
//! tenant's own backend would, and the node asks the others.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Path, RawQuery, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use belfry_shared::http::Failure;
use belfry_shared::jwt::{sign_as_operator, unix_seconds};
use serde_json::{Value, json};
use url::Url;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::openapi::{Errors, Message};
use super::request::{Answer, find_tenant};
use crate::consensus::WriteError;
use crate::member::Member;
use crate::state::NodeState;
use crate::tenant::TenantRecord;

/// Long enough for a node whose clock is ahead.
const TOKEN_LIFE_SECONDS: i64 = 300;

pub(super) fn routes() -> OpenApiRouter<Arc<Member>> {
    OpenApiRouter::new().routes(routes!(channels)).routes(routes!(presence))
}

/// List the topics that have subscribers, with the query and the answer of a node's `/api/channels`.
#[utoipa::path(get, path = "/api/tenants/{id}/channels", responses(
    (status = OK, body = Object),
    (status = NOT_FOUND, body = Message),
    (status = UNPROCESSABLE_ENTITY, body = Errors),
    (status = BAD_GATEWAY, body = Message),
))]
async fn channels(
    State(member): State<Arc<Member>>,
    Path(id): Path<String>,
    RawQuery(query): RawQuery,
) -> Answer<Response> {
    ask_node(&member, &id, &[], query.as_deref()).await
}

/// Show a topic's presence entries by key. A private topic needs `?private=true`.
#[utoipa::path(get, path = "/api/tenants/{id}/channels/{topic}/presence", responses(
    (status = OK, body = Object),
    (status = NOT_FOUND, body = Message),
    (status = UNPROCESSABLE_ENTITY, body = Errors),
    (status = BAD_GATEWAY, body = Message),
))]
async fn presence(
    State(member): State<Arc<Member>>,
    Path((id, topic)): Path<(String, String)>,
    RawQuery(query): RawQuery,
) -> Answer<Response> {
    ask_node(&member, &id, &[&topic, "presence"], query.as_deref()).await
}

async fn ask_node(
    member: &Member,
    id: &str,
    path: &[&str],
    query: Option<&str>,
) -> Answer<Response> {
    let tenant = find_tenant(member, id).await?;
    let (node, mut url) = choose_node(member, &tenant)?;
    if let Ok(mut segments) = url.path_segments_mut() {
        segments.clear().extend(["api", "channels"]).extend(path);
    }
    url.set_query(query);
    let claims = json!({"role": "service_role", "exp": unix_seconds() + TOKEN_LIFE_SECONDS});
    let token = sign_as_operator(&claims, &member.vault.operator_secret(tenant.uuid).into())
        .map_err(|error| Failure::message(StatusCode::INTERNAL_SERVER_ERROR, error))?;

    let timings = &member.settings.timings;
    let asking = async {
        // A node's certificate is for the names that clients use, not for its address.
        let client = reqwest::Client::builder()
            .no_proxy()
            .tls_certs_only([])
            .tls_danger_accept_invalid_certs(true)
            .http1_only()
            .redirect(reqwest::redirect::Policy::none())
            .timeout(timings.peer_unheard + timings.control_call);
        let request = client.build()?.get(url).bearer_auth(token);
        request.header(header::HOST, format!("{}.invalid", tenant.id)).send().await
    };
    let answer = asking
        .await
        .map_err(|_| unanswered(format!("Node {node} does not answer on its clients' port")))?;
    let status = answer.status();
    if matches!(status, StatusCode::OK | StatusCode::UNPROCESSABLE_ENTITY) {
        let body = Body::new(axum::http::Response::from(answer).into_body());
        return Ok((status, [(header::CONTENT_TYPE, "application/json")], body).into_response());
    }
    // Not its own status: a 403 or a 404 would be taken for the admin API's, and a 503 tried again.
    let refusal: Value = answer.json().await.unwrap_or_default();
    let cause = refusal["message"].as_str().unwrap_or(status.as_str());
    Err(unanswered(format!("Node {node} answers: {cause}")))
}

/// Its name and its URL for clients. One that holds the tenant's clients need not load the tenant.
fn choose_node(member: &Member, tenant: &TenantRecord) -> Answer<(String, Url)> {
    let leader = member.leadership.local().ok_or(WriteError::NoQuorum)?;
    let state = member.consensus.replica.state();
    let reports = leader.reports(&state);
    let reporting = state.nodes.values().filter(|node| reports.contains_key(&node.id.incarnation));
    let chosen = reporting
        .max_by_key(|node| (node.state == NodeState::Up, node.routes.contains(&tenant.id)));
    let found = chosen.and_then(|node| {
        let address = leader.health.lock().client_address(&node.id)?.to_owned();
        let scheme = if address.starts_with("https://") { "" } else { "http://" };
        Some((node.id.name.clone(), Url::parse(&format!("{scheme}{address}")).ok()?))
    });
    found.ok_or_else(|| unanswered("No node is reporting".into()))
}

fn unanswered(cause: String) -> Failure {
    Failure::message(StatusCode::BAD_GATEWAY, cause)
}
