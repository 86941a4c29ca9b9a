//! A node, as the log records it.

use std::collections::BTreeSet;

use belfry_proto as proto;
use belfry_shared::tenant::TenantId;
use serde::{Deserialize, Serialize};

/// One life of a node. What an earlier life said cannot touch a later one.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct NodeId {
    pub(crate) name: String,
    pub(crate) incarnation: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct NodeRecord {
    pub(crate) id: NodeId,
    pub(crate) region: String,
    pub(crate) address: String,
    pub(crate) state: NodeState,
    /// The tenants whose clients it holds.
    pub(crate) routes: BTreeSet<TenantId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum NodeState {
    Up,
    Draining,
    Down,
}

impl From<&NodeRecord> for proto::Node {
    fn from(node: &NodeRecord) -> Self {
        let state = match node.state {
            NodeState::Up => proto::NodeState::Up,
            NodeState::Draining => proto::NodeState::Draining,
            NodeState::Down => proto::NodeState::Down,
        };
        Self {
            name: node.id.name.clone(),
            incarnation: node.id.incarnation,
            region: node.region.clone(),
            address: node.address.clone(),
            state: state.into(),
            ..Self::default()
        }
    }
}
