//! A worker's replication slot, and the fencing of whoever reads it.
//!
//! Postgres allows one reader per slot. Each puts its epoch in its `application_name`, and evicts
//! only a lower epoch or its own stale backend.

use belfry_proto::{Database, DatabaseFault as Fault, SlotMode, WorkerKind};
use belfry_shared::slot::slot_name;
use sqlx::PgConnection;

use crate::{DatabaseError, sqlstate};

/// The first Postgres that can copy a slot to its standbys.
const FAILOVER_SINCE: u32 = 170_000;

pub struct Slot {
    pub name: String,
}

/// How a slot is to be had.
pub struct Plan {
    pub exists: bool,
    pub is_durable: bool,
    /// It is to be a failover slot, which standbys can keep a copy of.
    pub wants_failover: bool,
    pub has_failover: bool,
}

/// The bytes of WAL that a slot has not confirmed, and those that it holds.
#[derive(Clone, Copy, Default)]
pub struct Wal {
    pub lag: u64,
    pub retained: u64,
}

impl Slot {
    pub fn of(kind: WorkerKind, tenant: &str, database: &Database) -> Self {
        let kind = if kind == WorkerKind::Connect { "connect" } else { "changes" };
        Self { name: slot_name(kind, tenant, &database.name) }
    }

    /// The slot is lost, or stands at WAL from before its publication, and will never pass it.
    pub fn is_spoiled_by(error: &DatabaseError) -> bool {
        let codes = [sqlstate::NOT_IN_PREREQUISITE_STATE, sqlstate::UNDEFINED_OBJECT];
        error.fault != Fault::Unavailable && codes.into_iter().any(|code| error.is(code))
    }

    pub fn reader_name(epoch: u64) -> String {
        format!("belfry epoch {epoch}")
    }

    /// Frees the slot for `epoch`, and drops it if it is lost or of the wrong kind.
    pub async fn prepare(
        &self,
        connection: &mut PgConnection,
        mode: SlotMode,
        epoch: u64,
    ) -> Result<Plan, DatabaseError> {
        let (wal_level, is_bounded, is_standby): (String, bool, bool) = sqlx::query_as(
            "select current_setting('wal_level'), current_setting('max_slot_wal_keep_size') <> '-1',
                    pg_is_in_recovery()",
        )
        .fetch_one(&mut *connection)
        .await?;
        // It would refuse its copy of the slot with the error of one that is lost.
        if is_standby {
            let cause = "db_host names a standby; promote it, or name the primary";
            return Err(DatabaseError::new(Fault::Unavailable, cause));
        }
        if wal_level != "logical" {
            return Err(DatabaseError::new(
                Fault::Unavailable,
                format!("wal_level is {wal_level}; set it to logical and restart Postgres"),
            ));
        }
        // An abandoned durable slot holds WAL, so it needs the server's cap on that.
        let is_durable = mode == SlotMode::Durable || mode == SlotMode::Auto && is_bounded;
        self.evict(connection, epoch).await?;
        // Through to_jsonb, since older versions lack the column.
        let found: Option<(bool, bool)> = sqlx::query_as(
            "select not temporary and wal_status is distinct from 'lost', to_jsonb(slot) @> '{\"failover\": true}'
             from pg_replication_slots slot where slot_name = $1",
        )
        .bind(&self.name)
        .fetch_optional(&mut *connection)
        .await?;
        let (is_sound, has_failover) = found.unwrap_or_default();
        let exists = is_sound && is_durable;
        if found.is_some() && !exists {
            self.drop(connection, epoch).await?;
        }
        let wants_failover = is_durable && connection.server_version_num() >= Some(FAILOVER_SINCE);
        Ok(Plan { exists, is_durable, wants_failover, has_failover: exists && has_failover })
    }

    /// Fails if a later epoch reads it.
    pub async fn drop(
        &self,
        connection: &mut PgConnection,
        epoch: u64,
    ) -> Result<(), DatabaseError> {
        self.evict(connection, epoch).await?;
        sqlx::query("select pg_drop_replication_slot(slot_name) from pg_replication_slots where slot_name = $1")
            .bind(&self.name)
            .execute(connection)
            .await?;
        Ok(())
    }

    /// Where its stream starts.
    pub async fn confirmed(&self, connection: &mut PgConnection) -> Result<u64, DatabaseError> {
        let confirmed: i64 = sqlx::query_scalar(
            "select (confirmed_flush_lsn - '0/0')::int8 from pg_replication_slots where slot_name = $1",
        )
        .bind(&self.name)
        .fetch_one(connection)
        .await?;
        Ok(confirmed.unsigned_abs())
    }

    async fn evict(&self, connection: &mut PgConnection, epoch: u64) -> Result<(), DatabaseError> {
        sqlx::query(
            "select pg_terminate_backend(pid, 3000)
             from pg_replication_slots join pg_stat_activity on pid = active_pid
             where slot_name = $1 and substring(application_name from '^belfry epoch (\\d+)$')::numeric <= $2::numeric",
        )
        .bind(&self.name)
        .bind(epoch.to_string())
        .execute(connection)
        .await?;
        Ok(())
    }
}
