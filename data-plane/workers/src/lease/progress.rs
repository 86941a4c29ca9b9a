//! Whether a stream follows its database. The test is progress, which no reconnection resets.

use std::time::Duration;

use belfry_postgres::DatabaseError;
use belfry_proto::DatabaseFault as Fault;
use tokio::time::Instant;

pub(super) struct Progress {
    /// When the stream last advanced, or had no more to bring.
    made_at: Instant,
    /// Where the server's WAL was last seen to end with a whole record.
    pub(super) wal_end: u64,
    /// Since when no new connection has shown that the stream's server is still the tenant's.
    pub(super) doubted_since: Option<Instant>,
    /// What it would be, while a stream is open or being opened.
    pub(super) stall: Option<Stall>,
}

/// Why a stream brings nothing, though nothing has failed.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(crate) enum Stall {
    #[error("the replication slot cannot start")]
    Starting,
    #[error("Postgres is working through a large transaction, such as a table's rewrite")]
    Busy,
    #[error("Postgres holds the stream back for a standby in synchronized_standby_slots")]
    Standby,
    #[error("the replication stream does not advance")]
    Stuck,
    #[error(
        "new connections fail, so the stream may be from a server that db_host no longer names"
    )]
    Unconfirmed,
}

impl Progress {
    pub(super) fn new() -> Self {
        Self { made_at: Instant::now(), wal_end: 0, doubted_since: None, stall: None }
    }

    pub(super) fn note(&mut self) {
        self.made_at = Instant::now();
    }

    /// The stream has said that it is at `lsn`.
    pub(super) fn note_standing(&mut self, lsn: u64) {
        if lsn >= self.wal_end {
            self.note();
        }
    }

    pub(super) fn silence(&self) -> Duration {
        self.doubted_since.map_or(self.made_at, |since| since.min(self.made_at)).elapsed()
    }
}

impl Stall {
    pub(crate) fn fix(self) -> &'static str {
        match self {
            Self::Starting => "look for a write transaction that stays open",
            Self::Busy => "wait, or skip it by setting slot_mode to temporary for a moment",
            Self::Standby => "start that standby, or take its slot out of the setting",
            Self::Unconfirmed => "let db_user connect there",
            Self::Stuck => "look at the network to Postgres, and at its log",
        }
    }
}

impl From<Stall> for DatabaseError {
    fn from(stall: Stall) -> Self {
        Self::new(Fault::Initializing, format!("{stall}; {}", stall.fix()))
    }
}

/// For a batch's `silent_ms`: all of a wait that is longer than `usual`, and nothing of another.
pub(crate) fn overdue_ms(wait: Duration, usual: Duration) -> u64 {
    if wait > usual { wait.as_millis() as u64 } else { 0 }
}
