//! A member's metrics.

use std::fmt;
use std::sync::Weak;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::MetricType;

use crate::consensus::Moves;
use crate::member::Member;
use crate::state::{ClusterState, WorkerKind};

#[derive(Debug)]
pub(crate) struct MemberCollector(pub(crate) Weak<Member>);

impl Collector for MemberCollector {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let Some(member) = self.0.upgrade() else { return Ok(()) };
        encode_raft(&mut encoder, &member)?;
        encode_state(&mut encoder, &member.consensus.replica.state())?;

        let help = "Workers that this member freed while their tenants had clients";
        let mut metric =
            encoder.encode_descriptor("belfry_worker_moves", help, None, MetricType::Counter)?;
        let Moves { node_down, handover } = &member.consensus.moves;
        node_down.encode(metric.encode_family(&[("cause", "node_down")])?)?;
        handover.encode(metric.encode_family(&[("cause", "handover")])?)
    }
}

fn encode_raft(encoder: &mut DescriptorEncoder, member: &Member) -> fmt::Result {
    let raft = member.consensus.raft.metrics().borrow().clone();
    let (members, last_index) =
        (raft.membership_config.membership(), raft.last_log_index.unwrap_or(0));
    let gauges = [
        (
            "belfry_raft_is_leader",
            "1 while this member leads with a quorum",
            member.leadership.is_leading().into(),
        ),
        (
            "belfry_raft_has_leader",
            "1 while it knows a leader",
            member.leadership.known_leader().is_some().into(),
        ),
        ("belfry_raft_voters", "Members that vote", members.voter_ids().count() as u64),
        ("belfry_raft_term", "Rises with each election", raft.current_term),
        ("belfry_raft_log_index", "The last log entry stored", last_index),
        (
            "belfry_raft_applied_index",
            "The last log entry applied",
            raft.last_applied.map_or(0, |id| id.index),
        ),
        (
            "belfry_raft_snapshot_index",
            "The last log entry in the snapshot",
            raft.snapshot.map_or(0, |id| id.index),
        ),
    ];
    encode_gauges(encoder, gauges)?;

    let (name, help) =
        ("belfry_raft_lag_entries", "Log entries that a member lacks, on the leader");
    let mut metric = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
    for (id, matched) in raft.replication.iter().flatten() {
        let Some(info) = members.get_node(id) else { continue };
        let lag = last_index.saturating_sub(matched.map_or(0, |id| id.index));
        metric.encode_family(&[("seat", info.id)])?.encode_gauge(&lag)?;
    }
    Ok(())
}

fn encode_state(encoder: &mut DescriptorEncoder, state: &ClusterState) -> fmt::Result {
    let gauges = [
        ("belfry_tenants", "Tenants in the cluster", state.tenants.len() as u64),
        ("belfry_nodes_up", "Nodes that are up, and not draining", state.nodes_up().count() as u64),
    ];
    encode_gauges(encoder, gauges)?;

    let help = "Workers that have a place in the cluster";
    let mut metric = encoder.encode_descriptor("belfry_workers", help, None, MetricType::Gauge)?;
    for (kind, name) in [(WorkerKind::Connect, "connect"), (WorkerKind::Changes, "changes")] {
        let workers = state.workers().filter(|worker| worker.1 == kind).count() as u64;
        metric.encode_family(&[("kind", name)])?.encode_gauge(&workers)?;
    }
    Ok(())
}

fn encode_gauges<const N: usize>(
    encoder: &mut DescriptorEncoder,
    gauges: [(&str, &str, u64); N],
) -> fmt::Result {
    gauges.into_iter().try_for_each(|(name, help, value)| {
        encoder.encode_descriptor(name, help, None, MetricType::Gauge)?.encode_gauge(&value)
    })
}
