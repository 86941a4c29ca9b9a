//! What both planes need: the tenant model, tokens, timings, and how a process listens.
//!
//! Something that only one plane uses does not belong here.

pub mod backlog;
pub mod file;
pub mod grpc;
pub mod http;
pub mod jwt;
pub mod revocation;
pub mod roster;
pub mod slot;
pub mod tasks;
pub mod telemetry;
pub mod tenant;
pub mod timings;
pub mod trace;
pub mod usage;
