//! What cluster tests need beyond the support of all tests.

mod caller;
mod chatter;
mod cluster;
mod network;
mod roster;
mod site;

pub(super) use chatter::{chatter_during, with_acks};
pub(crate) use cluster::{ADMIN_SECRET, CLUSTER_SECRET, Cluster, OTHER_SECRET, Plan, trust};
#[allow(unused_imports, reason = "the robustness suite makes cuts of its own")]
pub(crate) use network::{Cut, Manner, Party};
pub(super) use roster::Roster;
pub(crate) use site::{EU, Everywhere, NODES, Site, US};
