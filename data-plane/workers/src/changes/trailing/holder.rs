//! A connection that keeps the snapshots which it exports, until its transaction ends.
//!
//! The transaction has no id and locks no table. Its `application_name` says where a worker that
//! takes over can find its first snapshot.

use std::time::Duration;

use belfry_postgres::replication::Position;
use belfry_postgres::{self as postgres, DatabaseError, Visibility, answered};
use belfry_proto::Database;
use sqlx::{AssertSqlSafe, Connection, Executor, FromRow, PgConnection};
use tokio::time::{Instant, timeout};

const NAME: &str = "belfry past";

/// Of a slot's name, which ends in a hash.
const SLOT_HASH_LEN: usize = 12;

/// What follows the snapshot's name.
const EXPORTED: &str = "
    pg_current_snapshot()::text, (pg_current_wal_insert_lsn() - '0/0')::int8,
    (pg_current_wal_flush_lsn() - '0/0')::int8";

const OTHERS: &str = "
    from pg_stat_activity
    where usename = session_user and datname = current_database() and pid <> pg_backend_pid()
      and starts_with(application_name, $1)";

/// A backend that sleeps does not notice that its client has gone.
const LINGER: &str = "
    set local client_connection_check_interval = 0; set local statement_timeout = 0; select pg_sleep(10)";

/// For an answer that is still due, which would keep that from being sent. It fits in `last_words`.
const PING_TIMEOUT: Duration = Duration::from_secs(1);

/// For `LINGER` to be sent.
const LINGER_TIMEOUT: Duration = Duration::from_millis(20);

pub(crate) struct Holder {
    connection: PgConnection,
    /// Its server, and when it was opened.
    pub(super) opened: (i64, Instant),
}

pub(crate) struct Exported {
    pub(crate) name: String,
    pub(super) seen: Visibility,
    pub(super) wal_inserted: u64,
    /// With when it was asked for.
    pub(super) wal_flushed: (u64, Instant),
}

impl Holder {
    /// Postgres ends it after `max_age` without a word from Belfry.
    pub(crate) async fn open(
        database: &Database,
        max_age: Duration,
    ) -> Result<Self, DatabaseError> {
        let options = postgres::options(database)
            .application_name(NAME)
            .options([("idle_in_transaction_session_timeout", max_age.as_millis().to_string())]);
        let (opened_at, mut connection) = (Instant::now(), postgres::connect(&options).await?);
        let server = postgres::server_of(&mut connection).await?;
        Ok(Self { connection, opened: (server, opened_at) })
    }

    /// Exports the first snapshot of a transaction in which each statement has one of its own. It
    /// is advertised as seeing every commit before `from`.
    pub(crate) async fn begin(
        &mut self,
        slot: &str,
        from: Position,
    ) -> Result<Exported, DatabaseError> {
        let advertised =
            format!("set_config('application_name', '{}' || name, true)", offer(slot, from));
        self.run_export(format!(
            "begin isolation level read committed read only;
             select name, {EXPORTED}, {advertised} from pg_export_snapshot() as name"
        ))
        .await
    }

    pub(super) async fn end(&mut self) -> Result<(), DatabaseError> {
        self.run("rollback".into()).await
    }

    pub(super) async fn export(&mut self) -> Result<Exported, DatabaseError> {
        self.run_export(format!("select pg_export_snapshot(), {EXPORTED}")).await
    }

    async fn run_export(&mut self, sql: String) -> Result<Exported, DatabaseError> {
        let asked_at = Instant::now();
        let rows = answered(self.connection.fetch_all(AssertSqlSafe(sql))).await?;
        let (name, snapshot, inserted, flushed): (String, String, i64, i64) =
            FromRow::from_row(rows.first().ok_or(sqlx::Error::RowNotFound)?)?;
        Ok(Exported {
            name,
            seen: Visibility::read(&snapshot)?,
            wal_inserted: inserted.unsigned_abs(),
            wal_flushed: (flushed.unsigned_abs(), asked_at),
        })
    }

    /// Until the transaction ends. The snapshot `name` sees every commit before `from`.
    pub(super) async fn advertise(
        &mut self,
        slot: &str,
        name: &str,
        from: Position,
    ) -> Result<(), DatabaseError> {
        let text = offer(slot, from) + name;
        let query = sqlx::query("select set_config('application_name', $1, true)").bind(text);
        answered(query.execute(&mut self.connection)).await.map(drop)
    }

    /// Begins in the oldest snapshot of the slot's last worker that sees every commit before
    /// `start`, and gives the position that it was advertised with. `None` if there is none.
    pub(super) async fn inherit(
        &mut self,
        slot: &str,
        start: Position,
    ) -> Result<Option<Position>, DatabaseError> {
        let sql = format!("select substr(application_name, length($1) + 1) {OTHERS}");
        let query = sqlx::query_scalar(AssertSqlSafe(sql)).bind(prefix(slot));
        let advertised: Vec<String> = answered(query.fetch_all(&mut self.connection)).await?;
        let mut offers: Vec<_> = advertised.iter().filter_map(|text| parse_offer(text)).collect();
        offers.retain(|&(from, _)| from >= start);
        offers.sort_unstable();
        for (from, name) in offers {
            let sql = format!(
                "begin isolation level repeatable read read only; set transaction snapshot '{name}'"
            );
            match self.run(sql).await {
                Ok(()) => return Ok(Some(from)),
                // Postgres has answered that the snapshot is gone.
                Err(error) if error.sqlstate.is_some() => self.end().await?,
                Err(error) => return Err(error),
            }
        }
        Ok(None)
    }

    /// Ends the holders that the slot's last worker has left.
    pub(super) async fn end_others(&mut self, slot: &str) -> Result<(), DatabaseError> {
        let sql = format!("select pg_terminate_backend(pid) {OTHERS}");
        let query = sqlx::query(AssertSqlSafe(sql)).bind(prefix(slot));
        answered(query.execute(&mut self.connection)).await.map(drop)
    }

    /// Leaves the transaction open for a moment without this process, for a successor.
    pub(super) async fn linger(mut self) {
        let _ = timeout(PING_TIMEOUT, self.connection.ping()).await;
        let _ = timeout(LINGER_TIMEOUT, self.connection.execute(LINGER)).await;
    }

    async fn run(&mut self, sql: String) -> Result<(), DatabaseError> {
        answered(self.connection.execute(AssertSqlSafe(sql))).await.map(drop)
    }
}

/// All of an advertisement must fit in 63 bytes.
fn prefix(slot: &str) -> String {
    format!("{NAME} {} ", &slot[slot.len().saturating_sub(SLOT_HASH_LEN)..])
}

/// The snapshot's name follows it.
fn offer(slot: &str, from: Position) -> String {
    format!("{}{:x} ", prefix(slot), from.lsn)
}

fn parse_offer(text: &str) -> Option<(Position, &str)> {
    let (lsn, name) = text.split_once(' ')?;
    let is_name = name.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-');
    is_name.then_some((Position::at(u64::from_str_radix(lsn, 16).ok()?), name))
}
