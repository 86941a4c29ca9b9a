//! The nodes' RPC: each node's session with the leader, and its calls about workers.

mod inbound;
mod outbound;
mod reported;
mod service;
mod session;
// It drives private parts, so it cannot be a test binary of its own.
#[cfg(test)]
#[path = "../../../tests/sizing/leader.rs"]
mod simulation;

pub(crate) use service::ControlService;
