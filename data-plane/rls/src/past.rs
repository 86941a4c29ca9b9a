//! What a check may know of the time before a change.
//!
//! Postgres logs only the key of a deleted row, and a cascade removes the rows that its policy
//! reads. A snapshot from before the commit still shows both, and the stream has all that followed.

use std::sync::Arc;

use belfry_postgres::Visibility;
use belfry_postgres::replication::Position;
use futures_util::future::BoxFuture;

use crate::Change;

/// A snapshot that a connection has exported, and keeps while the stream may need it.
pub struct TrailingSnapshot {
    /// For `set transaction snapshot`. Only hexadecimal digits and hyphens.
    pub name: String,
    pub seen: Visibility,
    /// It sees every commit before this.
    pub from: Position,
}

pub trait Past: Sync {
    /// The latest that sees none of these commits. Those that are older than all do not count.
    fn snapshot_before(&self, commits: &[u32]) -> Option<Arc<TrailingSnapshot>>;

    /// The changes of a table and its partitions that `snapshot` does not see, up to `end` and in
    /// order. `None` if some are forgotten.
    fn changes_since(
        &self,
        snapshot: &TrailingSnapshot,
        table: u32,
        end: Position,
    ) -> Option<Vec<Arc<Change>>>;

    /// Of the table and its partitions, as far as the stream has come. It only ever rises.
    fn count_writes(&self, table: u32) -> u64;

    /// No change before this is asked about again.
    fn floor(&self) -> Position;

    /// Whether the stream has the table's inserts, updates and deletes, perhaps of only some rows
    /// and columns.
    fn streams_every_action(&self, table: u32) -> bool;

    /// Whether the stream has every write to the table, with all its columns.
    fn streams_whole(&self, table: u32) -> bool;

    /// Whether the stream brings all before `lsn` within `FLUSH_DELAY`. It says so at once if the
    /// stream cannot go on.
    fn reach(&self, lsn: u64) -> BoxFuture<'_, bool>;
}
