//! The node registry, and the routes: which nodes hold which tenants' clients.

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
    pub(crate) fn routes<'a>(&'a self, tenant: &'a str) -> impl Iterator<Item = &'a NodeId> {
        self.nodes.values().filter(move |node| node.routes.contains(tenant)).map(|node| &node.id)
    }

    pub(crate) fn has_node_up(&self) -> bool {
        self.nodes.values().any(|node| node.state == NodeState::Up)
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
        let node = self.live_node(id)?;
        node.state = NodeState::Down;
        changes.extend(std::mem::take(&mut node.routes).into_iter().map(Change::Tenant));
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

    pub(super) fn change_routes(
        &mut self,
        id: &NodeId,
        added: Vec<TenantId>,
        removed: Vec<TenantId>,
        changes: &mut Vec<Change>,
    ) -> Option<()> {
        let routes = &mut self.live_node(id)?.routes;
        changes.extend(removed.into_iter().filter(|id| routes.remove(id)).map(Change::Tenant));
        changes
            .extend(added.into_iter().filter(|id| routes.insert(id.clone())).map(Change::Tenant));
        Some(())
    }
}
