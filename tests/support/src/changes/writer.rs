//! An app that keeps committing numbers, each as a row of Ann's in `notes` and as a broadcast.

use std::time::Duration;

use sqlx::{AssertSqlSafe, Executor};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::stage::create_owned_table;
use crate::connect::{Database, ROOM};
use crate::within;

/// Leaves the machine time for whatever is being done meanwhile.
const PACE: Duration = Duration::from_millis(10);

pub struct Writer {
    /// It starts at 1, and skips only a number whose commit failed.
    last: watch::Receiver<u64>,
    _task: JoinSet<()>,
}

impl Writer {
    /// Makes `notes`, in a database that is furnished.
    pub async fn prepare(database: &Database) {
        create_owned_table(database, "notes").await;
    }

    pub fn start(database: Database) -> Self {
        let (committed, last) = watch::channel(0);
        Self { last, _task: JoinSet::from_iter([write(database, committed)]) }
    }

    pub fn last(&self) -> u64 {
        *self.last.borrow()
    }

    /// Returns the last of them.
    pub async fn until_more(&self, count: usize) -> u64 {
        let mut last = self.last.clone();
        last.mark_unchanged();
        for _ in 0..count {
            within("a commit", last.changed()).await.unwrap();
        }
        self.last()
    }
}

async fn write(database: Database, committed: watch::Sender<u64>) {
    let mut number = 0;
    loop {
        sleep(PACE).await;
        let Ok(mut connection) = database.connect().await else { continue };
        loop {
            number += 1;
            let sql = format!(
                r#"insert into notes values ({number}, ann());
                   select realtime.send('{{"n": {number}}}', 'count', '{ROOM}')"#
            );
            if connection.execute(AssertSqlSafe(sql)).await.is_err() {
                break;
            }
            committed.send_replace(number);
            sleep(PACE).await;
        }
    }
}
