//! A histogram of latencies, cheap enough to hold every delivery and exact to within 1%.

use std::time::Duration;

use hdrhistogram::Histogram;

use crate::metric::{Figures, Metric};

const SIGNIFICANT_DIGITS: u8 = 2;

pub(crate) struct Latencies {
    nanos: Histogram<u64>,
}

impl Latencies {
    pub(crate) fn new() -> Self {
        // With room for any value, it never allocates during a measurement.
        let nanos = Histogram::new_with_max(u64::MAX, SIGNIFICANT_DIGITS);
        Self { nanos: nanos.expect("the bounds are valid") }
    }

    pub(crate) fn record(&mut self, nanos: u64) {
        self.nanos.saturating_record(nanos);
    }

    pub(crate) fn count(&self) -> u64 {
        self.nanos.len()
    }

    pub(crate) fn figures(&self) -> Figures {
        let millis = |percent| self.percentile(percent).as_secs_f64() * 1e3;
        Figures::from([(Metric::P50Millis, millis(50)), (Metric::P99Millis, millis(99))])
    }

    pub(crate) fn percentile(&self, percent: u64) -> Duration {
        let highest = self.nanos.value_at_percentile(percent as f64);
        Duration::from_nanos(self.nanos.lowest_equivalent(highest))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_within_one_percent() {
        let mut latencies = Latencies::new();
        (1..=10_000).for_each(|micros| latencies.record(micros * 1000));
        assert!((4950..=5000).contains(&latencies.percentile(50).as_micros()));
        assert!((9801..=9900).contains(&latencies.percentile(99).as_micros()));
    }
}
