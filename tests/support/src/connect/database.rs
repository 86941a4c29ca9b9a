//! SQL on a database at a URL. Each call connects anew, so none minds a restart.

use sqlx::postgres::{PgConnectOptions, PgSslMode};
use sqlx::{AssertSqlSafe, ConnectOptions, Executor, PgConnection};

use crate::eventually;

pub const ROOM: &str = "room";

const DEADLOCK: &str = "40P01";

#[derive(Clone)]
pub struct Database {
    pub url: String,
}

impl Database {
    pub fn at(url: &str) -> Self {
        Self { url: url.into() }
    }

    pub async fn connect(&self) -> sqlx::Result<PgConnection> {
        let options: PgConnectOptions = self.url.parse()?;
        options.ssl_mode(PgSslMode::Disable).application_name("test").connect().await
    }

    /// Several statements are one transaction.
    pub async fn run(&self, sql: &str) {
        let done = self.connect().await.unwrap().execute(AssertSqlSafe(sql)).await;
        done.unwrap_or_else(|error| panic!("{error}, from {sql}"));
    }

    /// For DDL that locks several of the tables that Belfry writes, and may lose a deadlock.
    pub async fn run_until_no_deadlock(&self, sql: &str) {
        let done = eventually(sql, async || {
            match self.connect().await.unwrap().execute(AssertSqlSafe(sql)).await {
                Err(sqlx::Error::Database(error)) if error.code().as_deref() == Some(DEADLOCK) => {
                    Err(error)
                }
                done => Ok(done),
            }
        });
        done.await.unwrap_or_else(|error| panic!("{error}, from {sql}"));
    }

    /// Of an expression, or a query for one value. Null is the empty text.
    pub async fn text(&self, sql: &str) -> String {
        let text = async { text_of(&mut self.connect().await?, sql).await };
        text.await.unwrap_or_else(|error| panic!("{error}, from {sql}"))
    }

    pub async fn major_version(&self) -> u32 {
        self.text("current_setting('server_version_num')::int / 10000").await.parse().unwrap()
    }

    /// Row filters, column lists and published schemas came with Postgres 15.
    pub async fn can_publish_parts(&self) -> bool {
        self.major_version().await >= 15
    }

    pub async fn until(&self, condition: &str) {
        // A new backend for every look would take much of the machine.
        let mut kept = None;
        let mut look = async || -> sqlx::Result<String> {
            let mut connection = match kept.take() {
                Some(connection) => connection,
                None => self.connect().await?,
            };
            let found = text_of(&mut connection, condition).await?;
            kept = Some(connection);
            Ok(found)
        };
        eventually(condition, async || match look().await {
            Ok(found) if found == "true" => Ok(()),
            other => Err(other),
        })
        .await;
    }

    /// Once Belfry has migrated, lets everyone read and write every private channel.
    pub async fn allow_all(&self) {
        self.until("to_regclass('realtime.messages') is not null").await;
        self.run("create policy everyone on realtime.messages using (true) with check (true)")
            .await;
    }

    /// To the private channel `ROOM`.
    pub async fn send(&self, number: u64) {
        self.run(&format!(r#"select realtime.send('{{"n": {number}}}', 'count', '{ROOM}')"#)).await;
    }

    /// Until every writer that is older than the last commit has ended.
    pub async fn until_writers_end(&self) {
        let next = self.text("pg_snapshot_xmax(pg_current_snapshot())").await;
        self.until(&format!("pg_snapshot_xmin(pg_current_snapshot()) >= '{next}'")).await;
    }

    /// Afterwards the day in UTC, and with it the set of partitions, stays the same for a minute.
    pub async fn avoid_midnight(&self) {
        self.run("select pg_sleep_until(date_trunc('day', now() + '1 minute', 'UTC'))").await;
    }

    /// `days` counts from today, in UTC.
    pub async fn add_partition(&self, days: i32) -> String {
        let day = format!("(now() at time zone 'utc')::date + {days}");
        let name =
            self.text(&format!("'realtime.messages_' || to_char({day}, 'YYYY_MM_DD')")).await;
        self.run(&format!(
            "create table {name} partition of realtime.messages
             for values from ({day}) to ({day} + 1)"
        ))
        .await;
        name
    }
}

async fn text_of(connection: &mut PgConnection, sql: &str) -> sqlx::Result<String> {
    let query = sqlx::query_scalar(AssertSqlSafe(format!("select coalesce(({sql})::text, '')")));
    query.persistent(false).fetch_one(connection).await
}
