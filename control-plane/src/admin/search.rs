//! Finds tenants a page at a time, for callers to whom the whole list is too long.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::sync::Arc;

use axum::Json;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use axum::http::StatusCode;
use belfry_shared::http::Failure;
use belfry_shared::tenant::TenantId;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::activity::{Usage, is_complete};
use super::cluster::Placement;
use super::openapi::Message;
use super::request::{Answer, confirm_leadership};
use super::view::Data;
use crate::consensus::WriteError;
use crate::member::Member;
use crate::state::ClusterState;
use crate::tenant::{Database, TenantRecord};

const DEFAULT_PAGE: usize = 50;
const MAX_PAGE: usize = 1_000;

pub(super) fn routes() -> OpenApiRouter<Arc<Member>> {
    OpenApiRouter::new().routes(routes!(search))
}

#[derive(Default, Deserialize, IntoParams)]
#[serde(default)]
#[into_params(parameter_in = Query)]
struct Search {
    /// Part of an id or a name, in any letter case. The tenant with this very id comes first.
    search: String,
    /// Only tenants that have a route or a worker, with the most connections first.
    active: bool,
    /// The same, on this node.
    node: Option<String>,
    offset: usize,
    /// 50 by default, and 1,000 at most.
    limit: Option<usize>,
}

#[derive(Serialize, ToSchema)]
struct Page {
    /// Of all pages.
    total: usize,
    tenants: Vec<Found>,
}

#[derive(Serialize, ToSchema)]
struct Found {
    external_id: String,
    name: String,
    suspend: bool,
    /// As `HOST:PORT/NAME`. Null if it has none.
    database: Option<String>,
    /// Of its database.
    region: Option<String>,
    usage: Usage,
    placement: Placement,
}

/// Find tenants, in the order of their ids, with their usage and placement.
#[utoipa::path(get, path = "/api/cluster/tenants", params(Search), responses(
    (status = OK, body = Data<Page>),
    (status = BAD_REQUEST, body = Message),
))]
async fn search(
    State(member): State<Arc<Member>>,
    query: Result<Query<Search>, QueryRejection>,
) -> Answer<Json<Data<Page>>> {
    let Query(query) = query.map_err(|error| Failure::message(StatusCode::BAD_REQUEST, error))?;
    let limit = query.limit.unwrap_or(DEFAULT_PAGE);
    if limit > MAX_PAGE {
        let error = format!("limit is over {MAX_PAGE}; ask for the rest with offset");
        return Err(Failure::message(StatusCode::BAD_REQUEST, error));
    }
    confirm_leadership(&member).await?;
    let leader = member.leadership.local().ok_or(WriteError::NoQuorum)?;
    let (usages, reports) = {
        let totals = leader.usage.lock();
        (totals.usages(), leader.reports(&member.consensus.replica.state()))
    };
    let usage = |tenant: &TenantRecord| usages.get(&tenant.id).copied().unwrap_or_default();

    // Copied, so that no write waits for the search.
    let node = query.node.map(|name| name.trim().to_ascii_lowercase());
    let is_by_activity = query.active || node.is_some();
    let mut tenants: Vec<_> = if is_by_activity {
        active(&member.consensus.replica.state(), node.as_deref())
    } else {
        member.consensus.replica.state().tenants.values().cloned().collect()
    };
    if is_by_activity {
        tenants
            .sort_by_cached_key(|tenant| (Reverse(usage(tenant).connections), tenant.id.clone()));
    }
    keep_matches(&mut tenants, &query.search.trim().to_lowercase());

    let state = member.consensus.replica.state();
    let page = tenants.iter().skip(query.offset).take(limit).map(|tenant| Found {
        external_id: tenant.id.to_string(),
        name: tenant.name.clone(),
        suspend: tenant.settings.suspend,
        database: tenant.database.as_ref().map(Database::address),
        region: tenant.region().map(Into::into),
        usage: Usage::new(usage(tenant), &tenant.settings, is_complete(tenant, &state, &reports)),
        placement: Placement::of(tenant.id.as_str(), &state),
    });
    Ok(Json(Data { data: Page { total: tenants.len(), tenants: page.collect() } }))
}

fn active(state: &ClusterState, node: Option<&str>) -> Vec<Arc<TenantRecord>> {
    let is_wanted = |name: &str| node.is_none_or(|node| node == name);
    let routed = state.nodes.values().filter(|node| is_wanted(&node.id.name));
    let working = state.workers().filter(|(.., worker)| is_wanted(&worker.node.name));
    let ids: HashSet<&TenantId> =
        routed.flat_map(|node| &node.routes).chain(working.map(|(id, ..)| id)).collect();
    ids.into_iter().filter_map(|id| state.tenants.get(id)).cloned().collect()
}

/// `text` is in lower case, as ids are.
fn keep_matches(tenants: &mut Vec<Arc<TenantRecord>>, text: &str) {
    if text.is_empty() {
        return;
    }
    tenants.retain(|tenant| {
        let (id, name) = (tenant.id.as_str(), &tenant.name);
        id.contains(text) || name != id && name.to_lowercase().contains(text)
    });
    if let Some(exact) = tenants.iter().position(|tenant| tenant.id.as_str() == text) {
        tenants[..=exact].rotate_right(1);
    }
}
