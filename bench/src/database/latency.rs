//! The time from a commit to its row at a subscriber, beside the time until the writer is answered.
//!
//! Both start just before `COMMIT` is handed to `psql`, with `realtime.send` already run. So they
//! include the commit's way to Postgres and its flush to disk, which are not Belfry's doing.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::psql::Psql;
use super::subscriber::Subscriber;
use super::tools::Tools;
use super::{rows, scaled};
use crate::latency::Latencies;
use crate::metric::{Figures, Metric};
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
    let (mut deliveries, mut commits) = (Latencies::new(), Latencies::new());
    for number in 0..WARM_UP_SENDS + scaled(SENDS_PER_SECOND, duration) {
        sleep(PAUSE);
        psql.run(&format!("begin; {}", rows::send(number)))?;
        let start = Instant::now();
        psql.send("commit")?;
        let (delivered, committed) = (subscriber.receive_until(number + 1)?, psql.answer()?.at);
        if number >= WARM_UP_SENDS {
            deliveries.record((delivered - start).as_nanos() as u64);
            commits.record((committed - start).as_nanos() as u64);
        }
    }
    subscriber.expect_no_more()?;
    Ok([deliveries, commits].map(|latencies| {
        let millis = |percent| latencies.percentile(percent).as_secs_f64() * 1e3;
        Figures::from([(Metric::P50Millis, millis(50)), (Metric::P99Millis, millis(99))])
    }))
}
