//! openraft's types and settings, and its calls over gRPC.

mod network;
mod service;

use std::io::Cursor;

use openraft::SnapshotPolicy;
use serde::{Deserialize, Serialize};

use crate::state::{Command, Outcome};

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

openraft::declare_raft_types!(
    pub(crate) Types: D = Command, R = Outcome, NodeId = RaftId, Node = Seat
);

pub(crate) type Raft = openraft::Raft<Types>;

/// openraft's defaults suit one rack. These suit regions 200 ms apart: it gives each call one
/// heartbeat interval to return.
pub(crate) fn config() -> openraft::Config {
    openraft::Config {
        cluster_name: "belfry".into(),
        heartbeat_interval: 400,
        election_timeout_min: 800,
        election_timeout_max: 1400,
        install_snapshot_timeout: 60_000,
        // An entry may hold 400 kB of keys and settings, and a batch must fit in one message.
        max_payload_entries: 128,
        snapshot_policy: SnapshotPolicy::LogsSinceLast(10_000),
        replication_lag_threshold: 20_000,
        max_in_snapshot_log_to_keep: 1_000,
        ..openraft::Config::default()
    }
}
