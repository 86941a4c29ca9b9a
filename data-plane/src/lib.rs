//! The data plane: a stateless node that holds clients' sockets and fans messages out to them.
//!
//! A message moves one way, and each step is a module: `socket` → `channel` → `hub` → `outbox`.
//! `protocol` and `presence` decide without I/O, and `tenant` holds what a tenant's sockets share.

mod channel;
mod control;
mod http;
mod hub;
mod metrics;
mod node;
mod outbox;
mod presence;
mod protocol;
mod server;
mod socket;
mod tenant;
#[cfg(test)]
mod testing;

pub use node::{ClientPresenceLimit, Settings};
pub use server::{Config, DataPlane};
