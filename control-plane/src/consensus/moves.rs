//! Counts the workers that writes move.

use prometheus_client::metrics::counter::Counter;

use crate::state::{ClusterState, Command};

/// Workers that this member, as leader, has freed while their tenants had clients.
#[derive(Default)]
pub(crate) struct Moves {
    pub(crate) node_down: Counter,
    pub(crate) handover: Counter,
}

impl Moves {
    /// Where to count the moves that `command` would cause, and how many they are.
    pub(super) fn of(&self, command: &Command, state: &ClusterState) -> Option<(&Counter, u64)> {
        match command {
            Command::DeclareNodeDown { node } => {
                let moved =
                    state.workers_on(node).filter(|tenant| state.has_clients(tenant.as_str()));
                Some((&self.node_down, moved.count() as u64))
            }
            Command::ReleaseWorker { tenant, .. } => {
                Some((&self.handover, state.has_clients(tenant.as_str()).into()))
            }
            _ => None,
        }
    }
}
