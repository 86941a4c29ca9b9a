//! The control plane: a Raft group that owns tenants, nodes, routes and workers, and the
//! admin API over it.
//!
//! It is off the message path. Nodes learn from it and carry on without it, and it never connects
//! to a client or to a tenant's database.
//!
//! Each module uses only those before it: `vault`, `placement`, `tenant`, `state`, `raft`, `store`,
//! `consensus`, `mailboxes`, `leader`, `key_change`, `tenant_store`, `member`, `sessions`,
//! `admin`, `members_service`, `metrics`, `server`.

mod admin;
mod consensus;
mod key_change;
mod leader;
mod mailboxes;
mod member;
mod members_service;
mod metrics;
mod placement;
mod raft;
mod server;
mod sessions;
mod state;
mod store;
mod tenant;
mod tenant_store;
#[cfg(test)]
mod testing;
mod vault;

pub use admin::{DROP_SLOTS_HEADER, REPEATED_HEADER};
pub use placement::PlacementSettings;
pub use server::{Config, ControlPlane, Error};
pub use tenant::database_setting_names;
