//! Holds up queries for as long as a test likes, so that their order is no matter of timing.

use sqlx::{Executor, PgConnection};

use super::Database;

/// While it is shut, the SQL function `gate()` waits. That function then returns true.
pub struct Gate {
    database: Database,
    keeper: PgConnection,
}

impl Gate {
    /// It is open, and opens when it is dropped. All gates of a database are the same one.
    pub async fn new(database: &Database) -> Self {
        let function = "create or replace function gate() returns boolean language sql
                          as $$ select true from pg_advisory_xact_lock_shared(1) $$";
        database.run(function).await;
        Self { database: database.clone(), keeper: database.connect().await.unwrap() }
    }

    pub async fn shut(&mut self) {
        self.keeper.execute("select pg_advisory_lock(1)").await.unwrap();
    }

    pub async fn open(&mut self) {
        self.keeper.execute("select pg_advisory_unlock(1)").await.unwrap();
    }

    pub async fn holds_a_query(&self) -> bool {
        self.database.text(HOLDS_A_QUERY).await == "true"
    }

    pub async fn until_it_holds_a_query(&self) {
        self.database.until(HOLDS_A_QUERY).await;
    }
}

const HOLDS_A_QUERY: &str =
    "exists (select from pg_locks where locktype = 'advisory' and not granted)";
