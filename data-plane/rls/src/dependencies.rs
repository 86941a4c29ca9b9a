//! What a table's policies rest on, so that a change in their answers can be noticed.

use std::time::Duration;

use belfry_postgres::DatabaseError;
use sqlx::PgConnection;

use crate::executor::answered;

const DEPENDENCIES: &str =
    concat!(include_str!("sql/reached.sql"), include_str!("sql/dependencies.sql"));

/// Whatever is not recognised is found by a sweep, once in this many checks.
const CHECKS_PER_SWEEP: u32 = 150;

/// The same for policies that read the clock, or hide what they read.
const CHECKS_PER_QUICK_SWEEP: u32 = 4;

/// Whose policies count.
#[derive(Clone, Copy)]
pub enum Commands {
    Select,
    SelectAndInsert,
}

pub struct Dependencies {
    /// Those that the policies may read, with their partitions. Sorted.
    pub tables: Vec<u32>,
    /// The names of those tables' columns that they may read. `None` for any.
    pub(crate) columns: Option<Vec<String>>,
    /// It differs once a policy, a function or a grant has changed, or Postgres has counted a write
    /// to one of `tables`.
    version: String,
    /// The answers can change with nothing to show for it.
    may_drift: bool,
    /// Seconds since the Unix epoch, by the database's clock.
    now: f64,
}

impl Commands {
    /// As `pg_policy.polcmd` has them.
    pub(crate) fn codes(self) -> &'static [&'static str] {
        match self {
            Self::Select => &["r"],
            Self::SelectAndInsert => &["r", "a"],
        }
    }
}

impl Dependencies {
    pub async fn read(
        connection: &mut PgConnection,
        table: u32,
        commands: Commands,
    ) -> Result<Self, DatabaseError> {
        let query = sqlx::query_as(DEPENDENCIES).bind(i64::from(table)).bind(commands.codes());
        let (tables, columns, version, may_drift, now): (Vec<i64>, _, _, _, _) =
            answered(query.fetch_one(connection)).await?;
        let tables = tables.into_iter().map(|id| id as u32).collect();
        Ok(Self { tables, columns, version, may_drift, now })
    }

    /// Of the policies that decide on private channels. `None` while the schema is missing.
    pub async fn of_private_channels(
        connection: &mut PgConnection,
    ) -> Result<Option<Self>, DatabaseError> {
        let Some(table) = messages_table(connection).await? else { return Ok(None) };
        Self::read(connection, table, Commands::SelectAndInsert).await.map(Some)
    }

    /// Differs from an earlier one whenever the policies are to be asked again, if it is read once
    /// in each `check_interval`.
    pub fn access_version(&self, check_interval: Duration) -> String {
        let checks = if self.may_drift { CHECKS_PER_QUICK_SWEEP } else { CHECKS_PER_SWEEP };
        let sweep = self.now / (check_interval * checks).as_secs_f64();
        format!("{} {}", self.version, sweep.floor())
    }
}

/// `None` while the schema is missing.
pub(crate) async fn messages_table(
    connection: &mut PgConnection,
) -> Result<Option<u32>, DatabaseError> {
    let query = sqlx::query_scalar("select to_regclass('realtime.messages')::oid::int8");
    let table: Option<i64> = answered(query.fetch_one(connection)).await?;
    Ok(table.map(|id| id as u32))
}
