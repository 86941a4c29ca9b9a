//! The commands that run a server, and what they have in common.

pub(crate) mod dev;
mod flags;
mod process;
