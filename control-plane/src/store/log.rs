//! The Raft log and vote, in redb. A write has reached the disk when it returns.

use std::fmt::Debug;
use std::io;
use std::ops::{Bound, RangeBounds};
use std::path::Path;
use std::sync::Arc;

use belfry_shared::file::replace;
use openraft::storage::{LogFlushed, RaftLogStorage};
use openraft::{
    AnyError, Entry, EntryPayload, LogId, LogState, RaftLogReader, StorageIOError, Vote,
};
use redb::backends::FileBackend;
use redb::{Database, ReadableDatabase, ReadableTable, TableDefinition, WriteTransaction};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::watch;

use super::commit_count::CommitCount;
use super::error::{StoreError, Stored};
use super::identity::{self, IdentityFile};
use crate::raft::{RaftId, Types};

const ENTRIES: TableDefinition<u64, &[u8]> = TableDefinition::new("entries");
const MARKS: TableDefinition<&str, &[u8]> = TableDefinition::new("marks");
const VOTE: &str = "vote";
const LAST_PURGED: &str = "last_purged";
const COMMITS: &str = "commits";

/// Only the log's tail is read often. redb's default is 1 GiB.
const CACHE_BYTES: usize = 16 * 1024 * 1024;

/// redb's error or serde's.
type LogError = Box<dyn std::error::Error + Send + Sync>;

#[derive(Clone)]
pub(crate) struct LogStore {
    database: Arc<Database>,
    commits: Arc<CommitCount>,
    identity: Arc<IdentityFile>,
    /// Where the snapshot on disk ends.
    pub(super) snapshot_end: watch::Receiver<Option<LogId<RaftId>>>,
}

impl LogStore {
    /// Unless the identity was on disk, the log must be new or empty.
    pub(super) fn open(
        path: &Path,
        identity: Arc<IdentityFile>,
        has_identity: bool,
        snapshot_end: watch::Receiver<Option<LogId<RaftId>>>,
    ) -> Result<Self, StoreError> {
        if !has_identity && !path.exists() {
            create(path).map_err(StoreError::io(path))?;
        }
        let saved = *snapshot_end.borrow();
        let count_path = path.with_extension("commits");
        let commits = CommitCount::read(&count_path);
        let open = || -> Result<Self, LogError> {
            // Opening to write changes the file, so look first. After a crash, redb cannot.
            if let Ok(database) = builder().open_read_only(path) {
                check(&database, has_identity, saved, commits)?;
            }
            let database = if has_identity { builder().open(path) } else { builder().create(path) };
            let database = Arc::new(database?);
            check(&*database, has_identity, saved, commits)?;
            let commits = CommitCount::open(&count_path)?.into();
            let log = Self { database, commits, identity, snapshot_end };
            if !has_identity {
                log.commit(|transaction| {
                    transaction.open_table(ENTRIES)?;
                    transaction.open_table(MARKS)?;
                    Ok(())
                })?;
            }
            Ok(log)
        };
        open().map_err(|error| StoreError::damaged(path, error))
    }

    fn mark<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, LogError> {
        mark(&*self.database, name)
    }

    fn commit(
        &self,
        change: impl FnOnce(&WriteTransaction) -> Result<(), LogError>,
    ) -> Result<(), LogError> {
        let mut transaction = self.database.begin_write()?;
        // With one phase, damage to the last commit would pass for a crash and be rolled back.
        transaction.set_two_phase_commit(true);
        change(&transaction)?;
        let before: Option<u64> = read_mark(&transaction.open_table(MARKS)?, COMMITS)?;
        let commits = before.unwrap_or(0) + 1;
        set_mark(&transaction, COMMITS, &commits)?;
        transaction.commit()?;
        Ok(self.commits.write(commits)?)
    }

    async fn write(
        &self,
        change: impl FnOnce(&WriteTransaction) -> Result<(), LogError> + Send + 'static,
    ) -> Stored<()> {
        let written = self.off_runtime(|log| log.commit(change)).await;
        written.map_err(|error| StorageIOError::write_logs(AnyError::error(error)).into())
    }

    async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Self) -> Result<T, LogError> + Send + 'static,
    ) -> Stored<T> {
        let found = self.off_runtime(read).await;
        found.map_err(|error| StorageIOError::read_logs(AnyError::error(error)).into())
    }

    async fn off_runtime<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> Result<T, LogError> + Send + 'static,
    ) -> Result<T, LogError> {
        let log = self.clone();
        tokio::task::spawn_blocking(move || work(&log)).await?
    }
}

fn builder() -> redb::Builder {
    let mut builder = Database::builder();
    builder.set_cache_size(CACHE_BYTES).set_check_integrity_on_open(true);
    builder
}

/// Under another name at first, since redb cannot open a file that it was cut off in setting up.
fn create(path: &Path) -> io::Result<()> {
    replace(path, |file| {
        let backend = FileBackend::new(file.try_clone()?);
        builder().create_with_backend(backend).map(drop).map_err(io::Error::other)
    })
}

/// Refuses a log whose identity, snapshot or last commit has been lost.
fn check(
    database: &impl ReadableDatabase,
    has_identity: bool,
    snapshot_end: Option<LogId<RaftId>>,
    commits: u64,
) -> Result<(), LogError> {
    if !has_identity && database.begin_read()?.list_tables()?.next().is_none() {
        Ok(())
    } else if !has_identity && mark::<Vote<RaftId>>(database, VOTE)?.is_some() {
        Err(format!("{} is missing beside it", identity::FILE_NAME).into())
    } else if mark(database, LAST_PURGED)? > snapshot_end {
        Err("the snapshot that it continues is missing".into())
    } else if mark(database, COMMITS)?.unwrap_or(0) < commits {
        Err("its last write is missing".into())
    } else {
        Ok(())
    }
}

fn mark<T: DeserializeOwned>(
    database: &impl ReadableDatabase,
    name: &str,
) -> Result<Option<T>, LogError> {
    read_mark(&database.begin_read()?.open_table(MARKS)?, name)
}

fn read_mark<T: DeserializeOwned>(
    marks: &impl ReadableTable<&'static str, &'static [u8]>,
    name: &str,
) -> Result<Option<T>, LogError> {
    Ok(marks.get(name)?.map(|json| serde_json::from_slice(json.value())).transpose()?)
}

fn set_mark(
    transaction: &WriteTransaction,
    name: &str,
    to: &impl Serialize,
) -> Result<(), LogError> {
    transaction.open_table(MARKS)?.insert(name, serde_json::to_vec(to)?.as_slice())?;
    Ok(())
}

impl RaftLogReader<Types> for LogStore {
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> Stored<Vec<Entry<Types>>> {
        let range: (Bound<u64>, Bound<u64>) =
            (range.start_bound().cloned(), range.end_bound().cloned());
        self.read(move |log| {
            let entries = log.database.begin_read()?.open_table(ENTRIES)?;
            entries.range(range)?.map(|row| Ok(serde_json::from_slice(row?.1.value())?)).collect()
        })
        .await
    }
}

impl RaftLogStorage<Types> for LogStore {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> Stored<LogState<Types>> {
        self.read(|log| {
            let last_purged_log_id = log.mark(LAST_PURGED)?;
            let last_log_id = match log.database.begin_read()?.open_table(ENTRIES)?.last()? {
                Some((_, json)) => {
                    Some(serde_json::from_slice::<Entry<Types>>(json.value())?.log_id)
                }
                None => last_purged_log_id,
            };
            Ok(LogState { last_purged_log_id, last_log_id })
        })
        .await
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, &vote: &Vote<RaftId>) -> Stored<()> {
        self.write(move |transaction| set_mark(transaction, VOTE, &vote)).await
    }

    async fn read_vote(&mut self) -> Stored<Option<Vote<RaftId>>> {
        self.read(|log| log.mark(VOTE)).await
    }

    async fn append<I>(&mut self, entries: I, flushed: LogFlushed<Types>) -> Stored<()>
    where
        I: IntoIterator<Item = Entry<Types>> + Send,
    {
        let entries: Vec<_> = entries.into_iter().collect();
        let identity = self.identity.clone();
        self.write(move |transaction| {
            let mut table = transaction.open_table(ENTRIES)?;
            for entry in entries {
                if let EntryPayload::Normal(command) = &entry.payload {
                    identity.raise_format(command.format())?;
                }
                table.insert(entry.log_id.index, serde_json::to_vec(&entry)?.as_slice())?;
            }
            Ok(())
        })
        .await?;
        flushed.log_io_completed(Ok(()));
        Ok(())
    }

    async fn truncate(&mut self, from: LogId<RaftId>) -> Stored<()> {
        self.write(move |transaction| {
            Ok(transaction.open_table(ENTRIES)?.retain_in(from.index.., |_, _| false)?)
        })
        .await
    }

    async fn purge(&mut self, through: LogId<RaftId>) -> Stored<()> {
        // openraft asks for this while a snapshot from the leader is still being written. If that
        // fails, the state machine is dropped.
        if self.snapshot_end.wait_for(|&end| end >= Some(through)).await.is_err() {
            let cause = AnyError::error("the snapshot could not be saved");
            return Err(StorageIOError::write_snapshot(None, cause).into());
        }
        self.write(move |transaction| {
            set_mark(transaction, LAST_PURGED, &through)?;
            Ok(transaction.open_table(ENTRIES)?.retain_in(..=through.index, |_, _| false)?)
        })
        .await
    }
}
