//! The routes that show who is on a tenant's topics. The leader asks a node, which asks the others.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Json;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use belfry_proto::{Job, JobKind, NamedTopic, TopicAnswer, TopicQuery};
use belfry_shared::http::Failure;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tokio::time::timeout;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::openapi::{Errors, Message};
use super::request::{Answer, find_tenant, invalid};
use crate::consensus::WriteError;
use crate::member::Member;
use crate::state::{NodeId, NodeState};
use crate::tenant::TenantRecord;

const DEFAULT_PAGE: u32 = 100;
const MAX_PAGE: u32 = 1_000;

pub(super) fn routes() -> OpenApiRouter<Arc<Member>> {
    OpenApiRouter::new().routes(routes!(channels)).routes(routes!(presence))
}

#[derive(Default, Deserialize, IntoParams)]
#[serde(default)]
#[into_params(parameter_in = Query)]
struct WhichPage {
    /// Of a topic's name.
    prefix: String,
    /// The `next` of the page before.
    after: Option<String>,
    /// 100 by default, and 1,000 at most.
    limit: Option<u32>,
}

#[derive(Serialize, ToSchema)]
struct TopicPage {
    data: Vec<ListedTopic>,
    /// Null on the last page.
    next: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct ListedTopic {
    topic: String,
    private: bool,
    subscribers: u64,
}

/// In the query, since URLs rewrite a path's `.` and `..`.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct WhichTopic {
    topic: String,
    #[serde(default)]
    private: bool,
}

#[derive(Serialize, ToSchema)]
struct TopicPresence {
    /// The entries by key.
    #[schema(value_type = Object)]
    data: BTreeMap<String, Vec<Box<RawValue>>>,
    /// The entries after the first MiB.
    left_out: u64,
}

/// List the topics that have subscribers.
#[utoipa::path(get, path = "/api/tenants/{id}/channels", params(WhichPage), responses(
    (status = OK, body = TopicPage),
    (status = BAD_REQUEST, body = Message),
    (status = NOT_FOUND, body = Message),
    (status = UNPROCESSABLE_ENTITY, body = Errors),
    (status = BAD_GATEWAY, body = Message),
))]
async fn channels(
    State(member): State<Arc<Member>>,
    Path(id): Path<String>,
    query: Result<Query<WhichPage>, QueryRejection>,
) -> Answer<Json<TopicPage>> {
    let Query(WhichPage { prefix, after, limit }) = query.map_err(bad_query)?;
    let limit = limit.unwrap_or(DEFAULT_PAGE);
    if !(1..=MAX_PAGE).contains(&limit) {
        return Err(invalid("limit", &format!("must be from 1 to {MAX_PAGE}")));
    }
    let query = TopicQuery { topic: after.as_deref().map(read_cursor).transpose()?, prefix, limit };
    let answer = ask_node(&member, &id, JobKind::Topics, query).await?;
    let listed = answer.topics.into_iter().map(|live| {
        let NamedTopic { name, is_private } = live.topic.unwrap_or_default();
        ListedTopic { topic: name, private: is_private, subscribers: live.subscribers }
    });
    let data: Vec<_> = listed.collect();
    let next = data.last().filter(|_| answer.left_out > 0).map(cursor);
    Ok(Json(TopicPage { data, next }))
}

/// Show a topic's presence entries.
#[utoipa::path(get, path = "/api/tenants/{id}/presence", params(WhichTopic), responses(
    (status = OK, body = TopicPresence),
    (status = BAD_REQUEST, body = Message),
    (status = NOT_FOUND, body = Message),
    (status = BAD_GATEWAY, body = Message),
))]
async fn presence(
    State(member): State<Arc<Member>>,
    Path(id): Path<String>,
    query: Result<Query<WhichTopic>, QueryRejection>,
) -> Answer<Json<TopicPresence>> {
    let Query(WhichTopic { topic, private }) = query.map_err(bad_query)?;
    let topic = Some(NamedTopic { name: topic, is_private: private });
    let query = TopicQuery { topic, ..TopicQuery::default() };
    let answer = ask_node(&member, &id, JobKind::Presence, query).await?;
    let mut data = BTreeMap::<_, Vec<_>>::new();
    for entry in answer.presence {
        let state = RawValue::from_string(entry.state).map_err(unanswered)?;
        data.entry(entry.key).or_default().push(state);
    }
    Ok(Json(TopicPresence { data, left_out: answer.left_out }))
}

fn cursor(last: &ListedTopic) -> String {
    format!("{}:{}", last.private, last.topic)
}

fn read_cursor(text: &str) -> Answer<NamedTopic> {
    let topic = text.split_once(':').and_then(|(is_private, name)| {
        Some(NamedTopic { name: name.into(), is_private: is_private.parse().ok()? })
    });
    topic.ok_or_else(|| invalid("after", "must be the next of an earlier page"))
}

async fn ask_node(
    member: &Member,
    id: &str,
    kind: JobKind,
    query: TopicQuery,
) -> Answer<TopicAnswer> {
    let tenant = find_tenant(member, id).await?;
    let node = choose_node(member, &tenant)?;
    let job = Job {
        id: rand::random(),
        kind: kind.into(),
        tenant: tenant.id.to_string(),
        topic_query: Some(query),
        ..Job::default()
    };
    let timings = &member.settings.timings;
    let limit = timings.peer_unheard + timings.control_call;
    let result = timeout(limit, member.mailboxes.run_job(&node, job)).await.ok().flatten();
    let result = result.ok_or_else(|| unanswered(format!("Node {} does not answer", node.name)))?;
    let older = || format!("Node {} runs an older release; finish the upgrade", node.name);
    result.topic_answer.ok_or_else(|| unanswered(result.error.unwrap_or_else(older)))
}

/// One that holds the tenant's clients need not load the tenant.
fn choose_node(member: &Member, tenant: &TenantRecord) -> Answer<NodeId> {
    let leader = member.leadership.local().ok_or(WriteError::NoQuorum)?;
    let state = member.consensus.replica.state();
    let reports = leader.reports(&state);
    let reporting = state.nodes.values().filter(|node| reports.contains_key(&node.id.incarnation));
    let chosen = reporting
        .max_by_key(|node| (node.state == NodeState::Up, node.routes.contains(&tenant.id)));
    chosen.map(|node| node.id.clone()).ok_or_else(|| unanswered("No node is reporting"))
}

fn bad_query(rejection: QueryRejection) -> Failure {
    Failure::message(StatusCode::BAD_REQUEST, rejection.body_text())
}

/// Not 503, which the forwarder would try again.
fn unanswered(cause: impl ToString) -> Failure {
    Failure::message(StatusCode::BAD_GATEWAY, cause)
}
