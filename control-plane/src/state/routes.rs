//! The routes: which nodes hold which tenants' clients. They are stored by node, and asked for by
//! tenant.

use std::collections::HashMap;

use belfry_shared::tenant::TenantId;

use super::{Change, ClusterState, NodeId, WorkerKind};

/// The incarnations of each tenant's nodes, in ascending order.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct RouteIndex(HashMap<TenantId, Vec<u64>>);

impl RouteIndex {
    /// Returns the index's own copy of the id, for all of the tenant's routes to share.
    fn add(&mut self, tenant: TenantId, node: u64) -> TenantId {
        let entry = self.0.entry(tenant);
        let shared = entry.key().clone();
        let nodes = entry.or_default();
        nodes.insert(nodes.partition_point(|&other| other < node), node);
        shared
    }

    fn remove(&mut self, tenant: &TenantId, node: u64) {
        let Some(nodes) = self.0.get_mut(tenant) else { return };
        if let Ok(at) = nodes.binary_search(&node) {
            nodes.remove(at);
        }
        if nodes.is_empty() {
            self.0.remove(tenant);
        }
    }
}

impl ClusterState {
    /// The incarnations of the nodes that hold the tenant's clients, in ascending order.
    pub(crate) fn routes(&self, tenant: &str) -> &[u64] {
        self.route_index.0.get(tenant).map_or(&[], Vec::as_slice)
    }

    pub(crate) fn has_clients(&self, tenant: &str) -> bool {
        !self.routes(tenant).is_empty()
    }

    pub(super) fn index_routes(&mut self) {
        for node in self.nodes.values_mut() {
            let routes = std::mem::take(&mut node.routes).into_iter();
            node.routes = routes.map(|id| self.route_index.add(id, node.id.incarnation)).collect();
        }
    }

    pub(super) fn change_routes(
        &mut self,
        id: &NodeId,
        added: Vec<TenantId>,
        mut removed: Vec<TenantId>,
        changes: &mut Vec<Change>,
    ) -> Option<()> {
        self.node(id)?;
        let routes = &mut self.nodes.get_mut(&id.name)?.routes;
        removed.retain(|tenant| routes.remove(tenant));
        removed.iter().for_each(|tenant| self.route_index.remove(tenant, id.incarnation));
        let mut changed = removed;
        for tenant in added {
            if !routes.contains(&tenant) {
                let tenant = self.route_index.add(tenant, id.incarnation);
                routes.insert(tenant.clone());
                changed.push(tenant);
            }
        }
        changes.extend(changed.into_iter().map(|tenant| {
            let worker_node = |kind| Some(self.worker(tenant.as_str(), kind)?.node.incarnation);
            Change::Routes { worker_nodes: WorkerKind::ALL.map(worker_node), tenant }
        }));
        Some(())
    }
}
