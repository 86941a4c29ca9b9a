//! Spreads a number of sends evenly in time, however slowly the server answers.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::swarm::Swarm;

pub(super) struct Schedule {
    start: Instant,
    period: Duration,
    total: usize,
    taken: usize,
}

impl Schedule {
    /// The first send is due at once, and the swarm wakes for each of the others.
    pub(super) fn start(swarm: &mut Swarm, total: usize, over: Duration) -> Result<Self> {
        let start = Instant::now();
        let period = over.div_f64(total as f64);
        swarm.tick_every(period)?;
        Ok(Self { start, period, total, taken: 0 })
    }

    /// The sends, numbered from zero, that have come due since the last call.
    pub(super) fn take_due(&mut self) -> Range<usize> {
        let periods = self.start.elapsed().div_duration_f64(self.period) as usize;
        let due = self.taken..self.total.min(periods + 1);
        self.taken = due.end;
        due
    }

    pub(super) fn is_finished(&self) -> bool {
        self.taken == self.total
    }
}
