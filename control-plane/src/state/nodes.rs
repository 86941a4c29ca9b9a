//! The node registry.

use std::collections::BTreeSet;

use belfry_shared::tenant::TenantId;
use serde::{Deserialize, Serialize};

use super::{Change, ClusterState};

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

impl ClusterState {
    /// In the order of their names.
    pub(crate) fn nodes_up(&self) -> impl Iterator<Item = &NodeRecord> {
        self.nodes.values().filter(|node| node.state == NodeState::Up)
    }

    pub(crate) fn has_node_up(&self) -> bool {
        self.nodes_up().next().is_some()
    }

    /// Unless it is down or replaced.
    pub(crate) fn node(&self, id: &NodeId) -> Option<&NodeRecord> {
        self.nodes.get(&id.name).filter(|node| node.id == *id && node.state != NodeState::Down)
    }

    pub(super) fn live_node(&mut self, id: &NodeId) -> Option<&mut NodeRecord> {
        self.node(id)?;
        self.nodes.get_mut(&id.name)
    }

    pub(super) fn register_node(
        &mut self,
        id: NodeId,
        region: String,
        address: String,
        changes: &mut Vec<Change>,
    ) {
        if self.node(&id).is_some() {
            return;
        }
        if let Some(earlier) = self.nodes.get(&id.name).map(|node| node.id.clone()) {
            self.declare_down(&earlier, changes);
        }
        let node =
            NodeRecord { id, region, address, state: NodeState::Up, routes: BTreeSet::new() };
        self.nodes.insert(node.id.name.clone(), node);
        changes.push(Change::Cluster);
    }

    pub(super) fn declare_down(&mut self, id: &NodeId, changes: &mut Vec<Change>) -> Option<()> {
        let routes = self.node(id)?.routes.iter().cloned().collect();
        self.change_routes(id, Vec::new(), routes, changes)?;
        self.live_node(id)?.state = NodeState::Down;
        changes.push(Change::Cluster);
        self.free_workers(id, changes);
        Some(())
    }

    pub(super) fn forget_node(&mut self, id: &NodeId, changes: &mut Vec<Change>) -> Option<()> {
        self.nodes.get(&id.name).filter(|node| node.id == *id && node.state == NodeState::Down)?;
        self.nodes.remove(&id.name);
        changes.push(Change::Cluster);
        Some(())
    }
}
