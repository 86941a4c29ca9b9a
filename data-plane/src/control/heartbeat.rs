//! Makes a node's heartbeats, which carry only what has changed within their session.

use std::collections::{HashMap, HashSet};

use belfry_proto::{Heartbeat, Usage};
use belfry_shared::tenant::TenantId;

use crate::tenant::Directory;

/// What one session has been told.
#[derive(Default)]
pub(super) struct Reported {
    routes: HashSet<TenantId>,
    usage: HashMap<TenantId, Usage>,
}

impl Reported {
    pub(super) fn next_heartbeat(&mut self, directory: &Directory) -> Heartbeat {
        let mut now = Self::default();
        for tenant in directory.all() {
            now.routes.extend(tenant.tenant_mesh.is_route().then(|| tenant.id.clone()));
            let usage = Some(tenant.usage.here()).filter(|usage| *usage != Usage::default());
            now.usage.extend(usage.map(|usage| (tenant.id.clone(), usage)));
        }
        let before = std::mem::replace(self, now);
        let ended = before
            .usage
            .keys()
            .filter(|&id| !self.usage.contains_key(id))
            .map(|id| (id, Usage::default()));
        let changed = self.usage.iter().filter(|&(id, usage)| before.usage.get(id) != Some(usage));
        Heartbeat {
            routes_added: self.routes.difference(&before.routes).map(TenantId::to_string).collect(),
            routes_removed: before
                .routes
                .difference(&self.routes)
                .map(TenantId::to_string)
                .collect(),
            usage: changed
                .map(|(id, &usage)| (id, usage))
                .chain(ended)
                .map(|(id, usage)| (id.to_string(), usage))
                .collect(),
            ..Heartbeat::default()
        }
    }
}
