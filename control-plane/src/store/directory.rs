//! Locks a data directory, and opens its files.

use std::fs::{File, TryLockError};
use std::path::Path;
use std::sync::Arc;

use belfry_shared::file::{create_private_directory, remove_unfinished};

use super::error::StoreError;
use super::identity::IdentityFile;
use super::log::LogStore;
use super::machine::StateMachine;
use crate::vault::KeyFingerprint;

pub(crate) struct Store {
    pub(crate) identity: Arc<IdentityFile>,
    pub(crate) log: LogStore,
    pub(crate) machine: StateMachine,
    /// Keeps other processes out for as long as it is open.
    pub(crate) lock: File,
}

impl Store {
    /// Opens `directory`, or sets it up if it is new, for the first of `keys`. Blocks.
    pub(crate) fn open(
        directory: &Path,
        member_id: u64,
        keys: &[KeyFingerprint],
    ) -> Result<Self, StoreError> {
        let lock = lock(directory)?;
        let (identity, is_known) = IdentityFile::open(directory, member_id, keys)?;
        let identity = Arc::new(identity);
        let machine = StateMachine::load(directory.join("snapshot"), identity.clone())?;
        let path = directory.join("log.redb");
        let log = LogStore::open(&path, identity.clone(), is_known, machine.snapshot_end())?;
        remove_unfinished(directory).map_err(StoreError::io(directory))?;
        // The last process may have died between renaming a file and syncing that.
        lock.sync_all().map_err(StoreError::io(directory))?;
        if !is_known {
            // The identity is written last, so without it the log is empty or orphaned.
            identity.save()?;
        }
        Ok(Self { identity, log, machine, lock })
    }
}

fn lock(directory: &Path) -> Result<File, StoreError> {
    let created = create_private_directory(directory);
    let lock = created.and_then(|()| File::open(directory)).map_err(StoreError::io(directory))?;
    match lock.try_lock() {
        Ok(()) => Ok(lock),
        Err(TryLockError::WouldBlock) => Err(StoreError::InUse(directory.to_owned())),
        Err(TryLockError::Error(cause)) => Err(StoreError::io(directory)(cause)),
    }
}
