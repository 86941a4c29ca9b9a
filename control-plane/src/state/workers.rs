//! The singleton registry: at most one worker of each kind per tenant, fenced by its epoch.

use belfry_shared::tenant::TenantId;
use serde::{Deserialize, Serialize};

use super::{Change, ClusterState, NodeId, NodeState};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum WorkerKind {
    Connect,
    Changes,
}

impl WorkerKind {
    pub(crate) const ALL: [Self; 2] = [Self::Connect, Self::Changes];
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Worker {
    pub(crate) node: NodeId,
    /// Above that of every earlier worker, so that a replaced one can be told apart.
    pub(crate) epoch: u64,
    pub(crate) is_ready: bool,
}

impl ClusterState {
    pub(crate) fn worker(&self, tenant: &str, kind: WorkerKind) -> Option<&Worker> {
        self.workers.get(tenant)?.get(&kind)
    }

    pub(crate) fn workers(&self) -> impl Iterator<Item = (&TenantId, WorkerKind, &Worker)> {
        self.workers.iter().flat_map(|(tenant, workers)| {
            workers.iter().map(move |(&kind, worker)| (tenant, kind, worker))
        })
    }

    /// The tenant of each worker that the node runs.
    pub(crate) fn workers_on(&self, node: &NodeId) -> impl Iterator<Item = &TenantId> {
        self.workers().filter(move |(.., worker)| worker.node == *node).map(|(tenant, ..)| tenant)
    }

    /// `None` if the tenant has gone, or the node is no longer up.
    pub(super) fn claim_worker(
        &mut self,
        tenant: TenantId,
        kind: WorkerKind,
        node: NodeId,
        changes: &mut Vec<Change>,
    ) -> Option<Worker> {
        if let Some(worker) = self.worker(tenant.as_str(), kind) {
            return Some(worker.clone());
        }
        self.tenants.get(&tenant)?;
        self.node(&node).filter(|node| node.state == NodeState::Up)?;
        self.last_epoch += 1;
        let worker = Worker { node, epoch: self.last_epoch, is_ready: false };
        self.workers.entry(tenant.clone()).or_default().insert(kind, worker.clone());
        changes.extend([
            Change::Assigned(tenant.clone(), worker.node.clone()),
            Change::Tenant(tenant),
        ]);
        Some(worker)
    }

    pub(super) fn worker_at_epoch(
        &mut self,
        tenant: &TenantId,
        kind: WorkerKind,
        epoch: u64,
    ) -> Option<&mut Worker> {
        self.workers.get_mut(tenant)?.get_mut(&kind).filter(|worker| worker.epoch == epoch)
    }

    pub(super) fn release_worker(
        &mut self,
        tenant: &TenantId,
        kind: WorkerKind,
        epoch: u64,
    ) -> Option<()> {
        self.worker_at_epoch(tenant, kind, epoch)?;
        let workers = self.workers.get_mut(tenant)?;
        workers.remove(&kind);
        if workers.is_empty() {
            self.workers.remove(tenant);
        }
        Some(())
    }

    pub(super) fn free_workers(&mut self, node: &NodeId, changes: &mut Vec<Change>) {
        self.workers.retain(|tenant, workers| {
            if workers.extract_if(.., |_, worker| worker.node == *node).count() > 0 {
                changes.push(Change::Tenant(tenant.clone()));
            }
            !workers.is_empty()
        });
    }
}
