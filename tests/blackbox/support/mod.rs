//! The pieces that tests are told with. Only `Dev` knows how the server was started.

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
mod wait;

pub(crate) use admin::Admin;
pub(crate) use channel::{note, topic};
pub(crate) use dawdler::Dawdler;
pub(crate) use dev::Dev;
pub(crate) use frame::{BYTES, Format, Frame, JSON, kind_3, kind_4, numbered};
pub(crate) use http::{Answer, Ask, Metrics, get};
pub(crate) use process::{Outcome, Process, belfry, run};
pub(crate) use socket::Socket;
pub(crate) use tenant::Tenant;
pub(crate) use token::{base64url, claims, now, sign, sign_with};
pub(crate) use wait::{eventually, within};
