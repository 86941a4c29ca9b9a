//! The control plane: a Raft group that owns the cluster's tenants, and the admin API over it.
//!
//! It is off the message path. Nodes learn from it and carry on without it, and it never connects
//! to a client or to a tenant's database.

mod admin;
mod member;
mod raft;
mod server;
mod sessions;
mod state;
mod store;
mod tenant;
mod vault;

pub use server::{Config, ControlPlane, Error};
