//! A worker, as the log records it: at most one worker of each kind per tenant, fenced by its epoch.

use belfry_proto as proto;
use serde::{Deserialize, Serialize};

use super::nodes::NodeId;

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

impl Worker {
    pub(crate) fn to_proto(&self, kind: WorkerKind) -> proto::Worker {
        let kind = match kind {
            WorkerKind::Connect => proto::WorkerKind::Connect,
            WorkerKind::Changes => proto::WorkerKind::Changes,
        };
        let Self { epoch, is_ready, .. } = *self;
        proto::Worker { kind: kind.into(), node: self.node.incarnation, epoch, is_ready }
    }
}
