//! Leaves out a member lookup that takes longer than the checks which it would spare.

use std::time::Duration;

use tokio::time::Instant;

/// A lookup may always take this long.
const QUICK: Duration = Duration::from_millis(20);

/// About what it spares: for each subscriber, and for each subscriber and version.
const TIME_PER_IDENTITY: Duration = Duration::from_micros(40);
const TIME_PER_CHECK: Duration = Duration::from_micros(1);

/// A measured time counts for this many times its own length.
const MEMORY: u32 = 50;

#[derive(Default)]
pub(super) struct LookupCost {
    /// Of the last two lookups. The first also makes the plan, and one slow time may be the machine's.
    times: [Duration; 2],
    measured_at: Option<Instant>,
}

impl LookupCost {
    pub(super) fn note(&mut self, took: Duration) {
        (self.times, self.measured_at) = ([self.times[1], took], Some(Instant::now()));
    }

    /// Asked for each batch: what was too slow for a few subscribers can pay for a crowd.
    pub(super) fn pays(&self, subscribers: usize, versions: usize) -> bool {
        let cost = self.times[0].min(self.times[1]);
        let spared = (TIME_PER_IDENTITY + TIME_PER_CHECK * versions as u32) * subscribers as u32;
        cost <= QUICK + spared || self.measured_at.is_none_or(|at| at.elapsed() >= cost * MEMORY)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lookup_that_was_slow_twice_is_left_out_only_for_a_few_and_for_a_while() {
        let (mut cost, slow) = (LookupCost::default(), Duration::from_secs(2));
        cost.note(slow);
        assert!(cost.pays(10, 1000));
        cost.note(slow);
        assert!(!cost.pays(10, 1000));
        assert!(cost.pays(10_000, 1000));

        cost.measured_at = Instant::now().checked_sub(slow * MEMORY);
        assert!(cost.pays(10, 1000));
    }
}
