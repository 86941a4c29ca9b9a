//! The Raft group: how it forms, who its members are, and how a command is committed.
//!
//! It knows nothing of nodes' sessions, or of what a leader does.

mod contacts;
mod error;
mod joining;
mod membership;
mod moves;
mod network;
mod probe;
mod replication;
mod service;
#[cfg(test)]
pub(crate) mod testing;
#[cfg(test)]
mod tests;

pub(crate) use contacts::MemberState;
pub(crate) use error::{WRITE_TIMEOUT, WriteError};
pub(crate) use joining::Joiner;
pub(crate) use moves::Moves;
pub(crate) use replication::Consensus;
pub(crate) use service::RaftService;
