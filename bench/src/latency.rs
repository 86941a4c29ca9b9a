//! A histogram of latencies, cheap enough to hold every delivery and exact to within 1%.

use std::time::Duration;

use crate::metric::{Figures, Metric};

/// Each doubling is split into 2^7 buckets.
const PRECISION_BITS: u32 = 7;

pub(crate) struct Latencies {
    counts: Vec<u64>,
}

impl Latencies {
    pub(crate) fn new() -> Self {
        Self { counts: vec![0; bucket_of(u64::MAX) + 1] }
    }

    pub(crate) fn record(&mut self, nanos: u64) {
        self.counts[bucket_of(nanos)] += 1;
    }

    pub(crate) fn count(&self) -> u64 {
        self.counts.iter().sum()
    }

    pub(crate) fn figures(&self) -> Figures {
        let millis = |percent| self.percentile(percent).as_secs_f64() * 1e3;
        Figures::from([(Metric::P50Millis, millis(50)), (Metric::P99Millis, millis(99))])
    }

    pub(crate) fn percentile(&self, percent: u64) -> Duration {
        let rank = (self.count() * percent).div_ceil(100);
        let mut seen = 0;
        let bucket = self.counts.iter().position(|count| {
            seen += count;
            seen >= rank
        });
        Duration::from_nanos(bucket.map_or(0, floor_of))
    }
}

fn bucket_of(nanos: u64) -> usize {
    let shift = (nanos | 1).ilog2().saturating_sub(PRECISION_BITS);
    ((shift as usize) << PRECISION_BITS) + (nanos >> shift) as usize
}

fn floor_of(bucket: usize) -> u64 {
    let shift = (bucket >> PRECISION_BITS).saturating_sub(1);
    ((bucket - (shift << PRECISION_BITS)) as u64) << shift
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
