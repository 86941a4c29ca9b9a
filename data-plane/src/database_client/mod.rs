//! This node's side of a tenant's two workers, wherever they run.
//!
//! A worker on this node is called directly, and one on another through that node's `rpc` services.

mod changes;
mod connect;
mod locator;
mod reviews;
mod silence;

pub(crate) use changes::{Changes, Progress, Watch};
pub(crate) use connect::{Connect, Principal, Reads, Replayed, Writes};
pub(crate) use reviews::{Known, Registration, Reviews};
