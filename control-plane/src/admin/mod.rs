//! The admin API. Any member checks the token, and the leader answers.

mod access;
mod activity;
mod backup;
mod channels;
mod cluster;
mod console;
mod database;
mod diagnosis;
mod encryption;
mod forward;
mod headers;
mod keys;
mod openapi;
mod relay;
mod request;
mod router;
mod search;
mod status;
mod tenants;
mod token;
mod users;
mod view;

pub(crate) use forward::answer_forwarded;
pub use headers::{DROP_SLOTS_HEADER, REPEATED_HEADER};
pub(crate) use router::routers;
