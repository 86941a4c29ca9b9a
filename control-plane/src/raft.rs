//! openraft's types and settings.

use std::io::Cursor;

use openraft::{Membership, SnapshotPolicy};
use serde::{Deserialize, Serialize};

use crate::state::{Command, Outcome};

/// Random, and kept in the data directory. A wiped member that came back under its old id would
/// have forgotten its votes and entries, and could lose commits.
pub(crate) type RaftId = u64;

/// A member as operators name it. Its id outlives the Raft ids of the processes that have had it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct MemberInfo {
    #[serde(rename = "number")]
    pub(crate) id: u64,
    pub(crate) address: String,
}

openraft::declare_raft_types!(
    pub(crate) Types: D = Command, R = Outcome, NodeId = RaftId, Node = MemberInfo
);

pub(crate) type Raft = openraft::Raft<Types>;

/// Halfway through a change of members, the old voters and the new each need a majority. A newcomer
/// counts for only one of them, so it does not yet make up for the loss of another member.
pub(crate) fn votes_in_every_quorum(
    membership: &Membership<RaftId, MemberInfo>,
    id: RaftId,
) -> bool {
    membership.get_joint_config().iter().all(|voters| voters.contains(&id))
}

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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_newcomer_counts_in_full_only_once_the_old_voters_are_gone() {
        let of = |voters: &[[RaftId; 3]]| {
            Membership::new(voters.iter().map(|&ids| ids.into()).collect(), None)
        };
        let halfway = of(&[[1, 2, 3], [1, 9, 3]]);
        assert!(votes_in_every_quorum(&halfway, 1));
        assert!(!votes_in_every_quorum(&halfway, 9));
        assert!(votes_in_every_quorum(&of(&[[1, 9, 3]]), 9));
    }
}
