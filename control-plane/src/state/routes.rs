//! The routes: which nodes hold which tenants' clients. They are stored by node, and asked for by
//! tenant.

use std::collections::HashMap;

use belfry_shared::tenant::TenantId;

/// The incarnations of each tenant's nodes, in ascending order.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct RouteIndex(HashMap<TenantId, Vec<u64>>);

impl RouteIndex {
    pub(super) fn nodes(&self, tenant: &str) -> &[u64] {
        self.0.get(tenant).map_or(&[], Vec::as_slice)
    }

    /// Returns the index's own copy of the id, for all of the tenant's routes to share.
    pub(super) fn add(&mut self, tenant: TenantId, node: u64) -> TenantId {
        let entry = self.0.entry(tenant);
        let shared = entry.key().clone();
        let nodes = entry.or_default();
        nodes.insert(nodes.partition_point(|&other| other < node), node);
        shared
    }

    pub(super) fn remove(&mut self, tenant: &TenantId, node: u64) {
        let Some(nodes) = self.0.get_mut(tenant) else { return };
        if let Ok(at) = nodes.binary_search(&node) {
            nodes.remove(at);
        }
        if nodes.is_empty() {
            self.0.remove(tenant);
        }
    }
}
