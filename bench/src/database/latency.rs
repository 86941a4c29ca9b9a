//! The time from a commit to its row at a subscriber, beside the time until the writer is answered.
//!
//! Both start just before `COMMIT` is handed to `psql`, with the row already written. So they
//! include the commit's way to Postgres and its flush to disk, which are not Belfry's doing.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::psql::Psql;
use super::subscriber::Subscriber;
use super::tools::Tools;
use super::{rows, scaled};
use crate::latency::Latencies;
use crate::metric::Figures;
use crate::server::Endpoint;

const WARM_UP_SENDS: usize = 10;
const SENDS_PER_SECOND: usize = 50;
const PAUSE: Duration = Duration::from_millis(1000 / SENDS_PER_SECOND as u64);

pub(super) fn measure(
    endpoint: &Endpoint,
    tools: &Tools,
    duration: Duration,
) -> Result<[Figures; 2]> {
    let (mut subscriber, mut psql) = (Subscriber::join(endpoint)?, Psql::open(tools)?);
    let receive = |number| subscriber.receive_until(number + 1);
    let figures = time_commits(&mut psql, duration, rows::send, receive)?;
    subscriber.expect_no_more()?;
    Ok(figures)
}

/// `write` gives the SQL for a numbered row, and `receive` waits for it and says when it came.
pub(super) fn time_commits(
    psql: &mut Psql,
    duration: Duration,
    write: impl Fn(usize) -> String,
    mut receive: impl FnMut(usize) -> Result<Instant>,
) -> Result<[Figures; 2]> {
    let (mut deliveries, mut commits) = (Latencies::new(), Latencies::new());
    for number in 0..WARM_UP_SENDS + scaled(SENDS_PER_SECOND, duration) {
        sleep(PAUSE);
        psql.run(&format!("begin; {}", write(number)))?;
        let start = Instant::now();
        psql.send("commit")?;
        let (delivered, committed) = (receive(number)?, psql.answer()?.at);
        if number >= WARM_UP_SENDS {
            deliveries.record((delivered - start).as_nanos() as u64);
            commits.record((committed - start).as_nanos() as u64);
        }
    }
    Ok([deliveries, commits].map(|latencies| latencies.figures()))
}
