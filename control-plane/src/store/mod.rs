//! A member's data directory.
//!
//! | File | Holds |
//! | --- | --- |
//! | `member.json` | The directory's format, and who this member is |
//! | `log.redb` | The vote, and the log's entries as JSON |
//! | `log.commits` | How many commits the log has had, to tell if it loses one |
//! | `snapshot` | The state up to some entry. The state lives in memory, and is rebuilt at start |
//!
//! A directory that is damaged, newer or another member's is refused before anything is written.

pub(crate) mod backup;
mod commit_count;
mod directory;
mod error;
mod file;
mod identity;
mod log;
mod machine;
mod snapshot;
#[cfg(test)]
mod tests;

pub(crate) use directory::Store;
pub(crate) use identity::{Identity, IdentityFile};
pub(crate) use machine::Replica;
