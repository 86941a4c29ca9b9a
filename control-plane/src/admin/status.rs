//! The route that shows the members and the nodes, and what is wrong with them.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use serde::Serialize;
use tokio::time::Instant;
use utoipa::ToSchema;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::cluster::STATUS_PATH;
use super::view::{Data, rounded};
use crate::consensus::{Consensus, MemberState};
use crate::leader::Leader;
use crate::member::Member;
use crate::state::{ClusterState, NodeState};

pub(super) fn routes() -> OpenApiRouter<Arc<Member>> {
    OpenApiRouter::new().routes(routes!(status))
}

#[derive(Serialize, ToSchema)]
struct Cluster {
    /// A seat. Null while there is none: the rest is then what the answering member last knew.
    leader: Option<u64>,
    /// There is a problem.
    degraded: bool,
    /// Such as `member 2 is down`.
    problems: Vec<String>,
    members: Vec<ClusterMember>,
    nodes: Vec<ClusterNode>,
}

#[derive(Serialize, ToSchema)]
struct ClusterMember {
    /// Its seat.
    id: u64,
    address: String,
    /// False while it copies the state.
    voter: bool,
    state: MemberState,
}

#[derive(Serialize, ToSchema)]
struct ClusterNode {
    name: String,
    region: String,
    address: String,
    /// Where members reach its listener for clients. Null until it has told this leader.
    client_address: Option<String>,
    state: NodeState,
    /// Its heartbeats reach the leader. If not, `state` is the last known, and the figures are 0.
    reporting: bool,
    /// The share of its CPU that it used in the last five minutes.
    load: f64,
    /// Sockets that have joined a channel.
    connections: u64,
}

/// Show the members and the nodes.
#[utoipa::path(get, path = STATUS_PATH, responses((status = OK, body = Data<Cluster>)))]
async fn status(State(member): State<Arc<Member>>) -> Json<Data<Cluster>> {
    // Another member answers only when it has reached no leader.
    let local = member.leadership.local();
    let leader = local.is_some().then_some(member.settings.member_id);
    let members = members(&member.consensus);
    let nodes = nodes(&member.consensus.replica.state(), local.as_deref());
    let problems = problems(leader.is_some(), &members, &nodes);
    Json(Data {
        data: Cluster { leader, degraded: !problems.is_empty(), problems, members, nodes },
    })
}

fn members(consensus: &Consensus) -> Vec<ClusterMember> {
    let membership = consensus.raft.server_metrics().borrow().membership_config.clone();
    let (own, now) = (consensus.identity.read().raft_id, Instant::now());
    let members = membership.nodes().map(|(&id, info)| ClusterMember {
        id: info.id,
        address: info.address.clone(),
        voter: membership.voter_ids().any(|voter| voter == id),
        state: if id == own { MemberState::Up } else { consensus.contacts.state(id, now) },
    });
    let mut members: Vec<_> = members.collect();
    members.sort_by_key(|member| member.id);
    members
}

fn nodes(state: &ClusterState, leader: Option<&Leader>) -> Vec<ClusterNode> {
    let reports = leader.map(|leader| leader.reports(state)).unwrap_or_default();
    let health = leader.map(|leader| leader.health.lock());
    let nodes = state.nodes.values().map(|node| {
        let report = reports.get(&node.id.incarnation);
        let health = health.as_ref().filter(|_| node.state != NodeState::Down);
        ClusterNode {
            name: node.id.name.clone(),
            region: node.region.clone(),
            address: node.address.clone(),
            client_address: health
                .and_then(|health| health.client_address(&node.id))
                .map(Into::into),
            state: node.state,
            reporting: report.is_some(),
            load: report.map_or(0.0, |report| rounded(report.load)),
            connections: report.map_or(0, |report| report.connections),
        }
    });
    nodes.collect()
}

fn problems(has_leader: bool, members: &[ClusterMember], nodes: &[ClusterNode]) -> Vec<String> {
    let mut problems = Vec::new();
    if !has_leader {
        problems.push("there is no leader".into());
    }
    for ClusterMember { id, state, .. } in members {
        match state {
            MemberState::Up => {}
            MemberState::Down => problems.push(format!("member {id} is down")),
            MemberState::Unknown => problems.push(format!("member {id} has not been heard")),
        }
    }
    if nodes.iter().all(|node| node.state != NodeState::Up) {
        problems.push("no node is up".into());
    }
    for ClusterNode { name, state, reporting, .. } in nodes {
        if *state == NodeState::Down {
            problems.push(format!("node {name} is down"));
        } else if has_leader && !reporting {
            problems.push(format!("node {name} is not reporting"));
        }
    }
    problems
}
