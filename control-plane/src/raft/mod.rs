//! openraft's types and settings, and its calls over gRPC.

mod network;
mod service;

use std::io::Cursor;
use std::sync::Arc;

use openraft::SnapshotPolicy;
use serde::{Deserialize, Serialize};

use crate::state::{Command, Outcome};
use crate::store::Identity;

pub(crate) use network::Network;
pub(crate) use service::RaftService;

/// Random, and kept in the data directory. A wiped member that came back under its old id would
/// have forgotten its votes and entries, and could lose commits.
pub(crate) type RaftId = u64;

/// A place in the cluster, as operators name it. It outlives the members that fill it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Seat {
    pub(crate) number: u64,
    pub(crate) address: String,
}

/// Changes once, when an empty member finds or forms its cluster.
pub(crate) type SharedIdentity = Arc<parking_lot::RwLock<Identity>>;

openraft::declare_raft_types!(
    pub(crate) Types: D = Command, R = Outcome, NodeId = RaftId, Node = Seat
);

pub(crate) type Raft = openraft::Raft<Types>;

/// openraft's defaults suit one rack. These suit regions 200 ms apart: it gives each call one
/// heartbeat interval to return.
pub(crate) fn config(snapshot_every: u64) -> openraft::Config {
    openraft::Config {
        cluster_name: "belfry".into(),
        heartbeat_interval: 300,
        election_timeout_min: 700,
        election_timeout_max: 1100,
        install_snapshot_timeout: 60_000,
        snapshot_policy: SnapshotPolicy::LogsSinceLast(snapshot_every),
        replication_lag_threshold: 2 * snapshot_every,
        // Kept behind a snapshot, so that a member a little behind needs none.
        max_in_snapshot_log_to_keep: snapshot_every / 10,
        ..openraft::Config::default()
    }
}
