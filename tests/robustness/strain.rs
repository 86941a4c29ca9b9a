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

/// Spells overlap, so that a stall is not halved between two.
const SAMPLE_INTERVAL: Duration = Duration::from_millis(250);

const STARVING_SHARE: f64 = 0.75;

#[derive(Default)]
pub(crate) struct Strain(RefCell<Vec<Sample>>);

struct Sample {
    at: Instant,
    by_the_clock: Timestamp,
    /// In all, how long this thread could have run and did not.
    kept_waiting: Duration,
}

impl Strain {
    pub(crate) async fn watch(&self) -> Infallible {
        loop {
            self.note(Instant::now(), time_kept_waiting());
            sleep(SAMPLE_INTERVAL).await;
        }
    }

    /// Keeps the last spell, whose effects may be yet to come.
    pub(crate) fn forget(&self) {
        let mut samples = self.0.borrow_mut();
        let start = samples.last().and_then(|last| start_of_spell(&samples, last));
        samples.drain(..start.unwrap_or(0));
    }

    pub(crate) fn worst(&self) -> f64 {
        self.spells().into_iter().map(|(_, share)| share).fold(0.0, f64::max)
    }

    pub(crate) fn has_starved(&self) -> bool {
        self.worst() >= STARVING_SHARE
    }

    pub(crate) fn log(&self) -> String {
        let line = |(end, share): (Timestamp, f64)| {
            format!("{} kept waiting for {:.0}%\n", end.strftime("%H:%M:%S%.3f"), 100.0 * share)
        };
        self.spells().into_iter().map(line).collect()
    }

    fn note(&self, at: Instant, kept_waiting: Duration) {
        self.0.borrow_mut().push(Sample { at, by_the_clock: Timestamp::now(), kept_waiting });
    }

    /// The end of each, and the share of it that was spent waiting.
    fn spells(&self) -> Vec<(Timestamp, f64)> {
        let samples = self.0.borrow();
        let spell = |end: &Sample| {
            let start = &samples[start_of_spell(&samples, end)?];
            let waited = end.kept_waiting - start.kept_waiting;
            Some((end.by_the_clock, waited.div_duration_f64(end.at - start.at)))
        };
        samples.iter().filter_map(spell).collect()
    }
}

fn start_of_spell(samples: &[Sample], end: &Sample) -> Option<usize> {
    samples.iter().rposition(|start| start.at + SPELL <= end.at)
}

/// Zero on a kernel that does not count it, where no run is ever taken for starved.
fn time_kept_waiting() -> Duration {
    let counts = std::fs::read_to_string("/proc/thread-self/schedstat").unwrap_or_default();
    Duration::from_nanos(counts.split(' ').nth(1).map_or(0, |nanos| nanos.parse().unwrap()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stall_starves_wherever_it_falls_until_it_is_forgotten() {
        let (strain, start) = (Strain::default(), Instant::now());
        let note = |at, waited| strain.note(start + SPELL * at / 2, SPELL * waited / 2);
        [(0, 0), (1, 0), (2, 1)].into_iter().for_each(|(at, waited)| note(at, waited));
        assert!(!strain.has_starved());
        note(3, 2);
        strain.forget();
        note(4, 2);
        assert!(strain.has_starved());
        strain.forget();
        assert!(!strain.has_starved());
    }
}
