//! The data plane: a stateless node that holds clients' sockets and fans messages out to them.
//!
//! A message moves one way, and each step is a module: `socket` → `channel` → `hub` → `outbox`,
//! and from `channel` through `mesh` to the hubs of other nodes. `connect` and `changes` stand on
//! `worker` and `postgres`.
//! `protocol` and `presence` decide without I/O, and `tenant` holds what a tenant's sockets share.

mod budget;
mod changes;
mod channel;
mod connect;
mod control;
mod diagnosis;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzz;
mod http;
mod hub;
mod load;
mod mesh;
mod metrics;
mod node;
mod outbox;
mod postgres;
mod presence;
mod protocol;
mod server;
mod socket;
mod tenant;
#[cfg(test)]
mod testing;
mod worker;

pub use mesh::MAX_LANES;
pub use node::{ClientPresenceLimit, Settings};
pub use server::{Config, DataPlane, PeerConfig, Refused};
