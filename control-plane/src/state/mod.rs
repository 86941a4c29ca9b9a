//! The replicated state, and the commands that change it.
//!
//! Applying a command reads no clock, no load and no randomness, so every member ends up alike.

mod deleted;
mod nodes;
mod routes;
#[cfg(test)]
mod tests;
mod workers;

use std::collections::BTreeMap;
use std::sync::Arc;

use belfry_shared::tenant::TenantId;
use serde::{Deserialize, Serialize};

use crate::tenant::TenantRecord;
use deleted::DeletedIds;
use routes::RouteIndex;

pub(crate) use nodes::{NodeId, NodeRecord, NodeState};
pub(crate) use workers::{Worker, WorkerKind};

/// The newest format of commands, snapshots and files that this release reads.
pub(crate) const FORMAT: u32 = 2;

/// The format that every release reads.
pub(crate) const FIRST_FORMAT: u32 = 1;

/// A clone for a snapshot shares the tenants. One that was stored is read by [`Self::from_json`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct ClusterState {
    pub(crate) tenants: BTreeMap<TenantId, Arc<TenantRecord>>,
    /// By name.
    pub(crate) nodes: BTreeMap<String, NodeRecord>,
    #[serde(skip)]
    route_index: RouteIndex,
    workers: BTreeMap<TenantId, BTreeMap<WorkerKind, Worker>>,
    /// Of the last worker placed. One counter for all, so that none restarts with a tenant.
    pub(crate) last_epoch: u64,
    /// The cluster whose backup this one has restored, and whose nodes it therefore takes over.
    pub(crate) restored_from: Option<u64>,
    pub(crate) deleted: DeletedIds,
    raised_format: Option<u32>,
}

/// An entry of the Raft log. Its JSON is a stored format: add variants, and never change one. A new
/// one raises [`FORMAT`], and says so in [`Command::format`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Command {
    /// Changes nothing. Once a new leader has applied it, it has applied all that came before.
    Barrier,
    /// Records that every member reads this format, which allows its commands.
    RaiseFormat {
        to: u32,
    },
    /// Applies only if the tenant's revision is still `replaces`, or for `None` if it is new.
    PutTenant {
        record: Arc<TenantRecord>,
        replaces: Option<u64>,
    },
    DeleteTenant {
        id: TenantId,
    },
    /// Deletes those that exist, and remembers all as deleted.
    RetireTenants {
        ids: Vec<TenantId>,
    },
    /// Adds those of a backup's tenants that are absent.
    Restore {
        tenants: Vec<Arc<TenantRecord>>,
        epoch_floor: u64,
        /// The backup's cluster, in the last entry of a restore.
        completes: Option<u64>,
    },

    /// Replaces an earlier incarnation, or brings this one back up.
    RegisterNode {
        node: NodeId,
        region: String,
        address: String,
    },
    DrainNode {
        node: NodeId,
    },
    /// Also drops its routes and frees its workers.
    DeclareNodeDown {
        node: NodeId,
    },
    ForgetNode {
        node: NodeId,
    },
    ChangeRoutes {
        node: NodeId,
        added: Vec<TenantId>,
        removed: Vec<TenantId>,
    },

    /// The first to commit wins.
    ClaimWorker {
        tenant: TenantId,
        kind: WorkerKind,
        node: NodeId,
    },
    MarkWorkerReady {
        tenant: TenantId,
        kind: WorkerKind,
        epoch: u64,
    },
    ReleaseWorker {
        tenant: TenantId,
        kind: WorkerKind,
        epoch: u64,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Outcome {
    Done,
    /// The worker that a claim made or found.
    Claimed(Worker),
    /// Another write came first, and nothing changed.
    Conflict,
}

/// What a command changed, for the nodes that watch it.
#[derive(Debug, PartialEq)]
pub(crate) enum Change {
    /// Its record or workers.
    Tenant(TenantId),
    /// With the incarnations of the nodes that run the tenant's workers.
    Routes { tenant: TenantId, worker_nodes: [Option<u64>; WorkerKind::ALL.len()] },
    /// A worker of this tenant was placed on this node.
    Assigned(TenantId, NodeId),
    /// The nodes or the members.
    Cluster,
    /// A snapshot has replaced the whole state.
    Everything,
}

impl Command {
    /// The oldest format whose members read and apply it as this one does.
    pub(crate) fn format(&self) -> u32 {
        match self {
            Self::RaiseFormat { to } => *to,
            Self::RetireTenants { .. } => 2,
            Self::PutTenant { record, .. } => record.format(),
            Self::Restore { tenants, .. } => {
                tenants.iter().map(|record| record.format()).fold(FIRST_FORMAT, u32::max)
            }
            Self::Barrier
            | Self::DeleteTenant { .. }
            | Self::RegisterNode { .. }
            | Self::DrainNode { .. }
            | Self::DeclareNodeDown { .. }
            | Self::ForgetNode { .. }
            | Self::ChangeRoutes { .. }
            | Self::ClaimWorker { .. }
            | Self::MarkWorkerReady { .. }
            | Self::ReleaseWorker { .. } => FIRST_FORMAT,
        }
    }
}

impl ClusterState {
    /// The format that every member is known to read.
    pub(crate) fn format(&self) -> u32 {
        self.raised_format.unwrap_or(FIRST_FORMAT)
    }

    fn delete_tenant(&mut self, id: TenantId, changes: &mut Vec<Change>) {
        self.tenants.remove(&id);
        self.workers.remove(&id);
        changes.push(Change::Tenant(id));
    }
    pub(crate) fn from_json(json: &[u8]) -> serde_json::Result<Self> {
        let mut state: Self = serde_json::from_slice(json)?;
        state.index_routes();
        Ok(state)
    }

    pub(crate) fn apply(&mut self, command: Command, changes: &mut Vec<Change>) -> Outcome {
        self.try_apply(command, changes).unwrap_or(Outcome::Conflict)
    }

    fn try_apply(&mut self, command: Command, changes: &mut Vec<Change>) -> Option<Outcome> {
        match command {
            Command::Barrier => {}
            Command::RaiseFormat { to } => self.raised_format = Some(self.format().max(to)),
            Command::PutTenant { record, replaces } => {
                if self.tenants.get(&record.id).map(|known| known.revision) != replaces {
                    return None;
                }
                changes.push(Change::Tenant(record.id.clone()));
                self.deleted.remove(&record.id);
                let generation = record.workers_generation;
                let replaced = self.tenants.insert(record.id.clone(), record);
                if let Some(replaced) =
                    replaced.filter(|replaced| replaced.workers_generation != generation)
                {
                    self.workers.remove(&replaced.id);
                }
            }
            Command::DeleteTenant { id } => self.delete_tenant(id, changes),
            Command::RetireTenants { ids } => {
                for id in ids {
                    changes.extend(self.deleted.insert(id.clone()).map(Change::Tenant));
                    self.delete_tenant(id, changes);
                }
            }
            Command::Restore { tenants, epoch_floor, completes } => {
                self.restored_from = completes.or(self.restored_from);
                self.last_epoch = self.last_epoch.max(epoch_floor);
                for record in tenants {
                    changes.push(Change::Tenant(record.id.clone()));
                    self.deleted.remove(&record.id);
                    self.tenants.entry(record.id.clone()).or_insert(record);
                }
            }
            Command::RegisterNode { node, region, address } => {
                self.register_node(node, region, address, changes);
            }
            Command::DrainNode { node } => {
                self.live_node(&node)?.state = NodeState::Draining;
                changes.push(Change::Cluster);
            }
            Command::DeclareNodeDown { node } => self.declare_down(&node, changes)?,
            Command::ForgetNode { node } => self.forget_node(&node, changes)?,
            Command::ChangeRoutes { node, added, removed } => {
                self.change_routes(&node, added, removed, changes)?;
            }
            Command::ClaimWorker { tenant, kind, node } => {
                return self.claim_worker(tenant, kind, node, changes).map(Outcome::Claimed);
            }
            Command::MarkWorkerReady { tenant, kind, epoch } => {
                self.worker_at_epoch(&tenant, kind, epoch)?.is_ready = true;
                changes.push(Change::Tenant(tenant));
            }
            Command::ReleaseWorker { tenant, kind, epoch } => {
                self.release_worker(&tenant, kind, epoch)?;
                changes.push(Change::Tenant(tenant));
            }
        }
        Some(Outcome::Done)
    }
}
