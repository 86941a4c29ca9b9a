//! The replicated state, and the commands that change it.
//!
//! Applying a command reads no clock, no load and no randomness, so every member ends up alike.

use std::collections::BTreeMap;
use std::sync::Arc;

use belfry_shared::tenant::TenantId;
use serde::{Deserialize, Serialize};

use crate::tenant::TenantRecord;

/// Cheap to clone for a snapshot, since records are shared.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct ClusterState {
    pub(crate) tenants: BTreeMap<TenantId, Arc<TenantRecord>>,
}

/// An entry of the Raft log. Its JSON is a stored format: add variants, and never change one.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Command {
    /// Changes nothing. Once a new leader has applied it, it has applied all that came before.
    Barrier,
    /// Applies only if the tenant's revision is still `replaces`, or for `None` if it is new.
    PutTenant {
        record: Arc<TenantRecord>,
        replaces: Option<u64>,
    },
    DeleteTenant {
        id: TenantId,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Outcome {
    Done,
    /// Another write came first, and nothing changed.
    Conflict,
}

/// What a command changed, for the nodes that watch it.
#[derive(Debug, PartialEq)]
pub(crate) enum Change {
    Tenant(TenantId),
}

impl ClusterState {
    pub(crate) fn apply(&mut self, command: Command, changes: &mut Vec<Change>) -> Outcome {
        match command {
            Command::Barrier => {}
            Command::PutTenant { record, replaces } => {
                if self.tenants.get(&record.id).map(|known| known.revision) != replaces {
                    return Outcome::Conflict;
                }
                changes.push(Change::Tenant(record.id.clone()));
                self.tenants.insert(record.id.clone(), record);
            }
            Command::DeleteTenant { id } => {
                if self.tenants.remove(&id).is_some() {
                    changes.push(Change::Tenant(id));
                }
            }
        }
        Outcome::Done
    }
}

#[cfg(test)]
mod tests;
