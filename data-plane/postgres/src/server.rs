//! The server that a tenant's address names at this moment, which only a new connection can tell.

use belfry_proto::Database;
use sqlx::{AssertSqlSafe, Connection, PgConnection};
use tokio::time::Instant;

use crate::slot::Wal;
use crate::{DatabaseError, answered};

/// Tells servers apart, even copies of each other, and one server's runs.
pub(crate) const STARTED_AT: &str =
    "(extract(epoch from pg_catalog.pg_postmaster_start_time()) * 1000000)::int8";

/// Postgres flushes whole pages by itself, and so may stop within a record. If a record ends with
/// the page, the next would begin after a page's header: 24 bytes, or 40 in a segment's first.
const RECORD_END: &str = "
    case when pg_is_in_recovery() then 0
      when wal_end % current_setting('wal_block_size')::int <> 0 then wal_end
      when pg_current_wal_insert_lsn() - '0/0' - wal_end
        = case wal_end % pg_size_bytes(current_setting('wal_segment_size')) when 0 then 40 else 24 end
      then wal_end end";

/// A walsender that waits for its client or for WAL has nothing to do.
const OF_SLOT: &str = "
    greatest(wal_end - (confirmed_flush_lsn - '0/0'), 0)::int8,
    greatest(wal_end - (restart_lsn - '0/0'), 0)::int8,
    coalesce(wait_event_type not in ('Client', 'Activity'), state = 'active', false),
    coalesce(wait_event = 'WaitForStandbyConfirmation', false)
    from (
      select case when pg_is_in_recovery() then 0 else (pg_current_wal_flush_lsn() - '0/0')::int8 end
    ) as server (wal_end)
    left join pg_replication_slots on slot_name = $1
    left join pg_stat_activity on pid = active_pid";

#[derive(Clone, Copy)]
pub struct Survey {
    pub server: i64,
    /// `None` if the WAL may end within a record, which no stream can reach yet.
    pub wal_end: Option<u64>,
    pub wal: Wal,
    /// The slot's walsender is at work, though it may send nothing.
    pub is_reader_busy: bool,
    /// It sends nothing that a standby in `synchronized_standby_slots` lacks.
    pub awaits_standby: bool,
}

/// When the address was first found to name the server that it names now.
#[derive(Clone, Copy)]
pub struct Move {
    pub at: Instant,
    pub to: i64,
}

/// As a [`Survey`] names it.
pub async fn server_of(connection: &mut PgConnection) -> Result<i64, DatabaseError> {
    let sql = AssertSqlSafe(format!("select {STARTED_AT}"));
    answered(sqlx::query_scalar(sql).fetch_one(connection)).await
}

impl Survey {
    pub async fn take(database: &Database, slot: &str) -> Result<Self, DatabaseError> {
        let options = super::options(database).application_name("belfry survey");
        let mut connection = super::connect(&options).await?;
        let survey = Self::read(&mut connection, slot).await?;
        let _ = answered(connection.close()).await;
        Ok(survey)
    }

    pub async fn read(connection: &mut PgConnection, slot: &str) -> Result<Self, DatabaseError> {
        let sql = AssertSqlSafe(format!("select {STARTED_AT}, {RECORD_END}, {OF_SLOT}"));
        let (server, wal_end, lag, retained, is_reader_busy, awaits_standby) =
            answered(sqlx::query_as(sql).bind(slot).fetch_one(connection)).await?;
        let wal_end = Option::map(wal_end, i64::unsigned_abs);
        let [lag, retained] = [lag, retained].map(i64::unsigned_abs);
        Ok(Self { server, wal_end, wal: Wal { lag, retained }, is_reader_busy, awaits_standby })
    }
}
