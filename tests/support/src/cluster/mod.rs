//! What cluster tests need beyond the support of all tests.

mod caller;
mod chatter;
mod damage;
mod disk;
mod editor;
mod mishaps;
mod network;
mod roster;
mod servers;
mod site;

pub use chatter::{chatter_during, with_acks};
pub use damage::{Damage, MEMBER_FILES};
pub use disk::Disk;
pub use editor::{Editor, lost_tenants};
pub use network::{Cut, Manner, Party};
pub use roster::Roster;
pub use servers::{
    ADMIN_SECRET, CLUSTER_SECRET, Cluster, ENCRYPTION_KEY, OTHER_SECRET, Plan, trust,
};
pub use site::{EU, Everywhere, NODES, Site, US};
