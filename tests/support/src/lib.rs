//! The pieces that tests are told with. Only `Dev` knows how the server was started.

#![allow(clippy::unwrap_used)]

#[cfg(target_os = "linux")]
pub mod changes;
#[cfg(target_os = "linux")]
pub mod cluster;
#[cfg(target_os = "linux")]
pub mod connect;

mod admin;
mod channel;
mod dawdler;
mod dev;
mod frame;
mod http;
mod process;
mod socket;
mod tenant;
mod token;
mod transcript;
mod wait;

pub use admin::Admin;
pub use channel::{note, topic};
pub use dawdler::Dawdler;
pub use dev::Dev;
pub use frame::{BYTES, Format, Frame, JSON, kind_3, kind_4, numbered};
pub use http::{Answer, Ask, Metrics, get};
pub use process::{Outcome, Process, belfry, binary, run};
pub use socket::Socket;
pub use tenant::Tenant;
pub use token::{base64url, claims, now, sign, sign_with};
pub use wait::{eventually, within};
