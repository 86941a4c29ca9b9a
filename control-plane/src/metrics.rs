//! A member's metrics.

use std::fmt;
use std::sync::Weak;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::metrics::MetricType;

use crate::member::Member;
use crate::state::NodeState;

#[derive(Debug)]
pub(crate) struct MemberCollector(pub(crate) Weak<Member>);

impl Collector for MemberCollector {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let Some(member) = self.0.upgrade() else { return Ok(()) };
        let raft = member.raft.metrics().borrow().clone();
        let (tenants, nodes_up) = {
            let state = member.replica.state();
            (
                state.tenants.len(),
                state.nodes.values().filter(|node| node.state == NodeState::Up).count(),
            )
        };
        for (name, help, value) in [
            (
                "belfry_raft_is_leader",
                "1 while this member leads with a quorum",
                member.term().is_some().into(),
            ),
            ("belfry_raft_term", "Rises with each election", raft.current_term),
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
            ("belfry_tenants", "Tenants in the cluster", tenants as u64),
            ("belfry_nodes_up", "Nodes that are up, and not draining", nodes_up as u64),
        ] {
            encoder.encode_descriptor(name, help, None, MetricType::Gauge)?.encode_gauge(&value)?;
        }
        Ok(())
    }
}
