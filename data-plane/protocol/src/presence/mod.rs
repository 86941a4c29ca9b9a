//! Presence, without I/O: who is in a room, and what its channels have yet to be told.
//!
//! Clients apply a diff's joins before its leaves, and match entries by `phx_ref`. So a diff is the
//! net change since the last one: no ref is in both halves, and none leaves that never joined.

mod entry;
mod payload;
mod roster;
#[cfg(test)]
mod tests;

pub use entry::Entry;
pub use roster::{Edition, Roster};
