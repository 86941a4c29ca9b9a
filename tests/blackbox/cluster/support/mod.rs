//! What cluster tests need beyond the support of all tests.

mod chatter;
mod cluster;
mod proxy;
mod roster;
mod site;

pub(super) use chatter::{chatter_during, with_acks};
pub(crate) use cluster::{CLUSTER_SECRET, Cluster, OTHER_SECRET, Plan, trust};
pub(super) use roster::Roster;
pub(crate) use site::{EU, Everywhere, NODES, Site, US};
