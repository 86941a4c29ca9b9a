//! The routes that show what nodes and tenants are doing, from what heartbeats have told the leader.

use std::collections::HashMap;
use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, State};
use belfry_proto as proto;
use belfry_shared::jwt::unix_now;
use belfry_shared::tenant::TenantSettings;
use serde::Serialize;
use tokio::time::Instant;
use utoipa::ToSchema;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::openapi::Message;
use super::request::{Answer, find_tenant};
use super::view::{Data, rounded};
use crate::consensus::WriteError;
use crate::leader::LastHeartbeat;
use crate::member::Member;
use crate::state::ClusterState;
use crate::tenant::TenantRecord;

pub(super) fn routes() -> OpenApiRouter<Arc<Member>> {
    OpenApiRouter::new().routes(routes!(activity)).routes(routes!(usage))
}

#[derive(Serialize, ToSchema)]
struct Activity {
    /// The leader's clock, in milliseconds since the Unix epoch.
    now: u64,
    /// Milliseconds between two samples.
    interval: u64,
    nodes: Vec<NodeActivity>,
}

#[derive(Serialize, ToSchema)]
struct NodeActivity {
    name: String,
    /// Tenants whose clients it holds.
    routes: usize,
    workers: usize,
    /// The last 180 samples, oldest first. A new leader starts with none.
    history: Vec<Sample>,
}

#[derive(Serialize, ToSchema)]
struct Sample {
    /// By the same clock as `now`.
    at: u64,
    load: f64,
    connections: u64,
}

/// Summed over all nodes. A rate is the mean of the last minute, as its limit sees it.
#[derive(Serialize, ToSchema)]
pub(super) struct Usage {
    /// False while a node that holds the tenant's clients is not reporting. Each `used` then lacks
    /// that node's part.
    complete: bool,
    connections: Gauge,
    events_per_second: Gauge,
    joins_per_second: Gauge,
    presence_events_per_second: Gauge,
}

#[derive(Serialize, ToSchema)]
struct Gauge {
    used: f64,
    limit: u64,
}

impl Usage {
    pub(super) fn new(used: proto::Usage, limits: &TenantSettings, complete: bool) -> Self {
        let gauge = |used, limit| Gauge { used: rounded(used), limit };
        Self {
            complete,
            connections: gauge(used.connections as f64, limits.max_concurrent_users),
            events_per_second: gauge(used.events_per_second, limits.max_events_per_second),
            joins_per_second: gauge(used.joins_per_second, limits.max_joins_per_second),
            presence_events_per_second: gauge(
                used.presence_events_per_second,
                limits.max_presence_events_per_second,
            ),
        }
    }
}

/// Show each node's share of the work, and its load and connections over time.
#[utoipa::path(get, path = "/api/cluster/activity", responses((status = OK, body = Data<Activity>)))]
async fn activity(State(member): State<Arc<Member>>) -> Answer<Json<Data<Activity>>> {
    let leader = member.leadership.local().ok_or(WriteError::NoQuorum)?;
    let (state, now, instant) = (member.consensus.replica.state(), unix_now(), Instant::now());
    let mut workers = HashMap::<&str, usize>::new();
    for (.., worker) in state.workers() {
        *workers.entry(&worker.node.name).or_default() += 1;
    }
    let health = leader.health.lock();
    let nodes = state.nodes.values().map(|node| {
        let history = health.history(&node.id).map(|sample| Sample {
            at: now.saturating_sub(instant - sample.at).as_millis() as u64,
            load: rounded(sample.load),
            connections: sample.connections,
        });
        NodeActivity {
            name: node.id.name.clone(),
            routes: node.routes.len(),
            workers: workers.get(node.id.name.as_str()).copied().unwrap_or(0),
            history: history.collect(),
        }
    });
    let activity = Activity {
        now: now.as_millis() as u64,
        interval: member.settings.timings.rate_tick.as_millis() as u64,
        nodes: nodes.collect(),
    };
    Ok(Json(Data { data: activity }))
}

/// Show a tenant's connections and rates, each with its limit.
#[utoipa::path(get, path = "/api/tenants/{id}/usage", responses(
    (status = OK, body = Data<Usage>),
    (status = NOT_FOUND, body = Message),
))]
async fn usage(
    State(member): State<Arc<Member>>,
    Path(id): Path<String>,
) -> Answer<Json<Data<Usage>>> {
    let tenant = find_tenant(&member, &id).await?;
    let (used, is_complete) = usage_of(&member, &tenant)?;
    Ok(Json(Data { data: Usage::new(used, &tenant.settings, is_complete) }))
}

/// With whether it is complete.
pub(super) fn usage_of(member: &Member, tenant: &TenantRecord) -> Answer<(proto::Usage, bool)> {
    let leader = member.leadership.local().ok_or(WriteError::NoQuorum)?;
    // Under one lock, or a node's first heartbeat could come between the two.
    let totals = leader.usage.lock();
    let state = member.consensus.replica.state();
    Ok((totals.usage(&tenant.id), is_complete(tenant, &state, &leader.reports(&state))))
}

pub(super) fn is_complete(
    tenant: &TenantRecord,
    state: &ClusterState,
    reports: &HashMap<u64, LastHeartbeat>,
) -> bool {
    state.routes(tenant.id.as_str()).iter().all(|node| reports.contains_key(node))
}
