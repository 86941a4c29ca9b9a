//! A tenant's Postgres: connections, the `realtime` schema, slots, replication and its buffer.
//!
//! Topics, claims and payloads reach SQL only as parameters. Nothing here needs a superuser.

mod answers;
mod error;
pub mod history;
pub mod json;
pub mod pgoutput;
mod replay_buffer;
pub mod replication;
mod role;
pub mod schema;
mod server;
pub mod slot;
mod timelines;
mod visibility;

use std::sync::Arc;
use std::time::Duration;

use belfry_proto::{Database, TlsMode};
use parking_lot::Mutex;
use sqlx::pool::PoolConnection;
use sqlx::postgres::{PgConnectOptions, PgPoolOptions, PgSslMode};
use sqlx::{ConnectOptions, Connection, PgConnection, PgPool, Postgres};

pub use answers::{ANSWER_TIMEOUT, answered, give_up_when, in_time};
pub use error::{DatabaseError, sqlstate};
pub use history::Origin;
pub use pgoutput::{Attribute, Datum, Relation, Row, Tuple};
pub use replay_buffer::{Entry, ReplayBuffer};
pub use role::{Access, Role};
pub use server::{Move, Survey, server_of};
pub use timelines::Timelines;
pub use visibility::{RecentSnapshots, Visibility};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// For a policy, a replay, or any lock.
const STATEMENT_TIMEOUT: &str = "5s";

/// An idle connection that takes longer is replaced. When one has fallen silent, so have the rest.
const PING_TIMEOUT: Duration = Duration::from_secs(1);

/// A connection is pinged when it is given back,
/// so one that is taken again this soon needs no ping.
const TRUSTED_IDLE: Duration = Duration::from_millis(50);

/// Values travel as text, so every connection must write and read them alike.
const TEXT_FORMS: [(&str, &str); 4] = [
    ("DateStyle", "ISO"),
    ("IntervalStyle", "postgres"),
    ("bytea_output", "hex"),
    ("extra_float_digits", "2"),
];

/// Sets every field that matters, since sqlx would take the rest from `PG*` variables.
pub fn options(database: &Database) -> PgConnectOptions {
    let options = PgConnectOptions::new_without_pgpass()
        .host(&database.host)
        .port(database.port as u16)
        .database(&database.name)
        .username(&database.user)
        .password(&database.password)
        .application_name("belfry")
        .ssl_mode(match database.tls() {
            TlsMode::Off => PgSslMode::Disable,
            TlsMode::Unverified => PgSslMode::Require,
            TlsMode::Verified => PgSslMode::VerifyFull,
        })
        .options([
            ("statement_timeout", STATEMENT_TIMEOUT),
            ("idle_in_transaction_session_timeout", "15s"),
            // A policy's function that is wrongly IMMUTABLE would keep one user's answer in a
            // generic plan.
            ("plan_cache_mode", "force_custom_plan"),
            ("jit", "off"),
        ])
        .options(TEXT_FORMS)
        .disable_statement_logging();
    match &database.ca_certificate {
        Some(pem) => options.ssl_root_cert_from_pem(pem.clone().into_bytes()),
        None => options,
    }
}

/// One connection. Unlike the pool, which retries until it times out, it says why it fails.
pub async fn connect(options: &PgConnectOptions) -> Result<PgConnection, DatabaseError> {
    let connecting = tokio::time::timeout(CONNECT_TIMEOUT, options.connect()).await;
    connecting.map_err(|_| DatabaseError::no_answer())?.map_err(DatabaseError::while_connecting)
}

/// Connects when it is first used. Connections from before `last_move` may lead to another server.
pub fn pool(
    options: PgConnectOptions,
    size: u32,
    wait: Duration,
    last_move: Arc<Mutex<Option<Move>>>,
) -> PgPool {
    let for_new = last_move.clone();
    PgPoolOptions::new()
        .max_connections(size.max(1))
        .acquire_timeout(wait)
        .test_before_acquire(false)
        .after_connect(move |connection, _| {
            let recent_move = for_new.lock().filter(|it| it.at.elapsed() < wait);
            Box::pin(async move {
                // Its age counts from now, though it may have been dialled before the move.
                if let Some(moved) = recent_move
                    && server_of(connection).await.ok() != Some(moved.to)
                {
                    return Err(std::io::Error::other("the address names another server").into());
                }
                Ok(())
            })
        })
        .before_acquire(move |connection, metadata| {
            let is_current = last_move.lock().is_none_or(|it| metadata.age < it.at.elapsed());
            Box::pin(async move {
                if is_current && metadata.idle_for >= TRUSTED_IDLE {
                    ping(connection).await?;
                }
                Ok(is_current)
            })
        })
        .connect_lazy_with(options)
}

/// For a connection that has been idle, and may have fallen silent meanwhile.
pub async fn ping(connection: &mut PgConnection) -> sqlx::Result<()> {
    tokio::time::timeout(PING_TIMEOUT, connection.ping()).await.map_err(std::io::Error::from)?
}

pub async fn with_connection<T>(
    pool: &PgPool,
    work: impl AsyncFnOnce(&mut PgConnection) -> Result<T, DatabaseError>,
) -> Result<T, DatabaseError> {
    PooledConnection::take(pool).await?.run(work).await
}

/// Why no connection came in time.
pub fn none_came_free(pool: &PgPool) -> DatabaseError {
    if pool.size() == 0 { DatabaseError::no_answer() } else { sqlx::Error::PoolTimedOut.into() }
}

/// Gives its connection back. sqlx pings it then, and would wait for ever on one that has fallen
/// silent, which would keep its place in the pool.
pub struct PooledConnection(Option<PoolConnection<Postgres>>);

impl PooledConnection {
    pub async fn take(pool: &PgPool) -> Result<Self, DatabaseError> {
        match pool.acquire().await {
            Ok(connection) => Ok(Self(Some(connection))),
            Err(sqlx::Error::PoolTimedOut) => Err(none_came_free(pool)),
            Err(error) => Err(DatabaseError::while_connecting(error)),
        }
    }

    /// A connection that falls silent is closed rather than given back.
    pub async fn run<T>(
        mut self,
        work: impl AsyncFnOnce(&mut PgConnection) -> Result<T, DatabaseError>,
    ) -> Result<T, DatabaseError> {
        let connection = self.0.as_mut().ok_or_else(DatabaseError::no_answer)?;
        tokio::time::timeout(ANSWER_TIMEOUT, work(connection)).await.unwrap_or_else(|_| {
            drop(self.0.take().map(PoolConnection::detach));
            Err(DatabaseError::no_answer())
        })
    }
}

impl Drop for PooledConnection {
    #[expect(clippy::disallowed_methods, reason = "it stands in for a task that sqlx would spawn")]
    fn drop(&mut self) {
        if let Some(mut connection) = self.0.take() {
            let returning = connection.return_to_pool();
            tokio::spawn(async { tokio::time::timeout(CONNECT_TIMEOUT, returning).await });
        }
    }
}

/// A name as SQL spells it.
pub fn quote_identifier(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpListener;

    use super::*;

    const AUTHENTICATED_AND_READY: &[u8] = b"R\0\0\0\x08\0\0\0\0Z\0\0\0\x05I";

    const READY: &[u8] = b"Z\0\0\0\x05I";

    /// The server answers nothing after the login but so many pings.
    async fn use_twice(pings: usize, wait: Duration) {
        let server = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let options = PgConnectOptions::new_without_pgpass()
            .host("127.0.0.1")
            .port(server.local_addr().unwrap().port())
            .ssl_mode(PgSslMode::Disable);
        let pool = pool(options, 1, wait, Arc::default());
        let admitting = async {
            let mut silent = Vec::new();
            loop {
                let (mut connection, _) = server.accept().await.unwrap();
                connection.read_u32().await.unwrap();
                connection.write_all(AUTHENTICATED_AND_READY).await.unwrap();
                connection.write_all(&READY.repeat(pings)).await.unwrap();
                silent.push(connection);
            }
        };
        let using = async {
            for _ in 0..2 {
                assert!(with_connection(&pool, async |_| Ok(())).await.is_ok());
                tokio::time::sleep(2 * TRUSTED_IDLE).await;
            }
        };
        tokio::select! {
            () = using => {}
            () = admitting => {}
        }
    }

    #[tokio::test]
    async fn a_connection_that_falls_silent_as_it_is_given_back_frees_its_place() {
        use_twice(0, 4 * CONNECT_TIMEOUT).await;
    }

    #[tokio::test]
    async fn one_that_has_fallen_silent_in_the_pool_is_replaced_within_the_same_wait() {
        use_twice(1, 4 * PING_TIMEOUT).await;
    }
}
