//! Whether the machine kept a run from running, by the kernel's own account.
//!
//! A run's thread has the priority of its servers, and carries all their traffic. While it waits for
//! a processor they do too, and their shortened waits run out with no fault to blame.

use std::cell::RefCell;
use std::convert::Infallible;
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::{Instant, sleep};

const SPELL: Duration = Duration::from_secs(2);

const STARVING_SHARE: f64 = 0.75;

/// For each spell, its end and the share of it in which this thread could run and did not.
#[derive(Default)]
pub(crate) struct Strain(RefCell<Vec<(Timestamp, f64)>>);

impl Strain {
    pub(crate) async fn watch(&self) -> Infallible {
        loop {
            let (start, before) = (Instant::now(), time_kept_waiting());
            sleep(SPELL).await;
            let share = (time_kept_waiting() - before).div_duration_f64(start.elapsed());
            self.0.borrow_mut().push((Timestamp::now(), share));
        }
    }

    pub(crate) fn worst(&self) -> f64 {
        self.0.borrow().iter().map(|&(_, share)| share).fold(0.0, f64::max)
    }

    pub(crate) fn has_starved(&self) -> bool {
        self.worst() >= STARVING_SHARE
    }

    pub(crate) fn log(&self) -> String {
        let line = |(end, share): &(Timestamp, f64)| {
            format!("{} kept waiting for {:.0}%\n", end.strftime("%H:%M:%S%.3f"), 100.0 * share)
        };
        self.0.borrow().iter().map(line).collect()
    }
}

/// Zero on a kernel that does not count it, where no run is ever taken for starved.
fn time_kept_waiting() -> Duration {
    let counts = std::fs::read_to_string("/proc/thread-self/schedstat").unwrap_or_default();
    Duration::from_nanos(counts.split(' ').nth(1).map_or(0, |nanos| nanos.parse().unwrap()))
}
