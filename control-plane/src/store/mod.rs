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
mod identity;
mod log;
mod machine;
mod snapshot;
#[cfg(test)]
mod tests;

use std::fs::{DirBuilder, File, TryLockError};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::raft::RaftId;
use crate::state::{FIRST_FORMAT, FORMAT};
use crate::vault::KeyFingerprint;

pub(crate) use identity::{Identity, IdentityFile};
pub(crate) use log::LogStore;
pub(crate) use machine::{Replica, StateMachine};

/// What openraft's calls to the log and the state machine return.
type Stored<T> = Result<T, openraft::StorageError<RaftId>>;

#[derive(Debug, thiserror::Error)]
pub(crate) enum StoreError {
    #[error("cannot use {}: {cause}", path.display())]
    Io { path: PathBuf, cause: std::io::Error },
    #[error("{} is in use by another Belfry process", .0.display())]
    InUse(PathBuf),
    #[error("{} is damaged: {detail}", path.display())]
    Damaged { path: PathBuf, detail: String },
    #[error(
        "{} has format {found}, from a newer Belfry; this one reads up to format {FORMAT}",
        path.display()
    )]
    Newer { path: PathBuf, found: u32 },
    #[error("BELFRY_ENCRYPTION_KEY is not the key that {} was written with", .0.display())]
    WrongKey(PathBuf),
    #[error("{} belongs to member {found}, but --id is {given}", path.display())]
    WrongSeat { path: PathBuf, found: u64, given: u64 },
}

impl StoreError {
    fn io(path: &Path) -> impl FnOnce(std::io::Error) -> Self {
        |cause| Self::Io { path: path.to_owned(), cause }
    }

    fn damaged(path: &Path, detail: impl ToString) -> Self {
        Self::Damaged { path: path.to_owned(), detail: detail.to_string() }
    }
}

pub(crate) struct Store {
    pub(crate) identity: Arc<IdentityFile>,
    pub(crate) log: LogStore,
    pub(crate) machine: StateMachine,
    /// Keeps other processes out for as long as it is open.
    pub(crate) lock: File,
}

impl Store {
    /// Opens `directory`, or sets it up if it is new. Blocks.
    pub(crate) fn open(
        directory: &Path,
        seat: u64,
        key: &KeyFingerprint,
    ) -> Result<Self, StoreError> {
        let lock = lock(directory)?;
        let (identity, is_known) = IdentityFile::open(directory, seat, key)?;
        let identity = Arc::new(identity);
        let machine = StateMachine::load(directory.join("snapshot"), identity.clone())?;
        let (path, snapshot_end) = (directory.join("log.redb"), machine.replica().last_applied());
        let log = LogStore::open(&path, identity.clone(), is_known, snapshot_end)?;
        if !is_known {
            // The identity is written last, so without it the log is empty or orphaned.
            identity.save()?;
        }
        Ok(Self { identity, log, machine, lock })
    }
}

fn lock(directory: &Path) -> Result<File, StoreError> {
    let created = DirBuilder::new().recursive(true).mode(0o700).create(directory);
    let lock = created.and_then(|()| File::open(directory)).map_err(StoreError::io(directory))?;
    match lock.try_lock() {
        Ok(()) => Ok(lock),
        Err(TryLockError::WouldBlock) => Err(StoreError::InUse(directory.to_owned())),
        Err(TryLockError::Error(cause)) => Err(StoreError::io(directory)(cause)),
    }
}

/// Parses a JSON object that has a `format`, which is checked first: a newer one may have any shape.
fn parse_versioned<T: serde::de::DeserializeOwned>(
    json: &[u8],
    path: &Path,
) -> Result<T, StoreError> {
    #[derive(serde::Deserialize)]
    struct Versioned {
        format: u32,
    }
    let damaged = |error| StoreError::damaged(path, error);
    match serde_json::from_slice::<Versioned>(json).map_err(damaged)?.format {
        ..FIRST_FORMAT => Err(StoreError::damaged(path, "no release has written its format")),
        FIRST_FORMAT..=FORMAT => serde_json::from_slice(json).map_err(damaged),
        found => Err(StoreError::Newer { path: path.to_owned(), found }),
    }
}

fn read_if_present(path: &Path) -> Result<Option<Vec<u8>>, StoreError> {
    match std::fs::read(path) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(None),
        read => read.map(Some).map_err(StoreError::io(path)),
    }
}
