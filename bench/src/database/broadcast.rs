//! The rate at which one large transaction's rows reach a subscriber, and then `pg_recvlogical`.
//!
//! Postgres gathers a transaction from the WAL before it sends any of it. That is in neither
//! timing: Belfry's starts before the commit, and `pg_recvlogical`'s only with its first output.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::psql::Psql;
use super::subscriber::Subscriber;
use super::tools::Tools;
use super::{recvlogical, rows, scaled};
use crate::metric::{Figures, Metric};
use crate::server::Endpoint;

const WARM_UP_ROWS: usize = 2000;
const ROWS_PER_SECOND_ASKED: usize = 50_000;
const PUBLICATION: &str = "supabase_realtime_messages_publication";

/// Switching to a new WAL file flushes the old one, and only flushed WAL is read.
const AWAIT_GATHERING: &str = "
    do $$ declare written pg_lsn := pg_switch_wal(); begin
      while exists (select from pg_stat_replication where sent_lsn < written) loop
        perform pg_sleep(0.01);
      end loop;
    end $$";

pub(super) fn measure(
    endpoint: &Endpoint,
    tools: &Tools,
    duration: Duration,
) -> Result<[Figures; 2]> {
    let (mut subscriber, mut psql) = (Subscriber::join(endpoint)?, Psql::open(tools)?);
    psql.run(&rows::insert(0..WARM_UP_ROWS))?;
    subscriber.receive_until(WARM_UP_ROWS)?;

    let numbers = WARM_UP_ROWS..WARM_UP_ROWS + scaled(ROWS_PER_SECOND_ASKED, duration);
    recvlogical::create_slot(&mut psql)?;
    psql.run(&format!("begin; {}; {AWAIT_GATHERING}", rows::insert(numbers.clone())))?;
    let start = Instant::now();
    psql.send("commit")?;
    let own = subscriber.receive_until(numbers.end)? - start;
    psql.answer()?;
    subscriber.expect_no_more()?;

    let baseline = recvlogical::drain(tools, &mut psql, PUBLICATION, numbers.clone())?;
    let rate = |elapsed: Duration| numbers.len() as f64 / elapsed.as_secs_f64();
    Ok([own, baseline].map(|elapsed| Figures::from([(Metric::RowsPerSecond, rate(elapsed))])))
}
