//! Rates, without I/O: each is the mean of the last minute, so that short bursts pass.

use std::collections::VecDeque;
use std::time::Duration;

use belfry_shared::tenant::TenantSettings;
use tokio::time::Instant;

/// Ticks in the minute.
pub(crate) const TICKS_PER_WINDOW: usize = 12;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rate {
    /// One per broadcast sent, and one per delivery.
    Events,
    Joins,
    PresenceEvents,
    HttpRequests,
}

pub(crate) type PerRate<T> = [T; 4];

impl Rate {
    pub const ALL: PerRate<Self> =
        [Self::Events, Self::Joins, Self::PresenceEvents, Self::HttpRequests];

    /// The setting that limits it, and that setting's value.
    pub fn limit(self, settings: &TenantSettings) -> (&'static str, u64) {
        match self {
            Self::Events | Self::HttpRequests => {
                ("max_events_per_second", settings.max_events_per_second)
            }
            Self::Joins => ("max_joins_per_second", settings.max_joins_per_second),
            Self::PresenceEvents => {
                ("max_presence_events_per_second", settings.max_presence_events_per_second)
            }
        }
    }
}

pub(crate) struct Window {
    /// Running totals, at the start and at each tick since.
    samples: VecDeque<(Instant, PerRate<u64>)>,
    tick: Duration,
    /// What the means are taken over. It is shorter than a minute at first.
    pub seconds: f64,
    pub(crate) means: PerRate<f64>,
}

impl Window {
    pub(crate) fn new(now: Instant, tick: Duration) -> Self {
        Self {
            samples: [(now, PerRate::default())].into(),
            tick,
            seconds: tick.as_secs_f64(),
            means: PerRate::default(),
        }
    }

    pub(crate) fn handle_tick(&mut self, now: Instant, totals: PerRate<u64>) {
        if self.samples.len() > TICKS_PER_WINDOW {
            self.samples.pop_front();
        }
        self.samples.push_back((now, totals));
        let (since, before) = self.samples[0];
        // The first tick may come at once, and must not turn a few events into a high rate.
        let seconds = (now - since).max(self.tick).as_secs_f64();
        self.seconds = seconds;
        self.means = std::array::from_fn(|rate| (totals[rate] - before[rate]) as f64 / seconds);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_is_spread_over_the_counters_life_and_forgotten_after_a_minute() {
        let (start, tick) = (Instant::now(), Duration::from_secs(5));
        let mut window = Window::new(start, tick);
        let mut mean_at = |millis| {
            window.handle_tick(start + Duration::from_millis(millis), [600, 0, 0, 0]);
            window.means[0]
        };
        assert_eq!(mean_at(10), 120.0);
        assert_eq!(mean_at(5_000), 120.0);
        let later: Vec<_> = (2..=12).map(|ticks| mean_at(ticks * 5_000)).collect();
        assert_eq!((later[0], later[8], later[10]), (60.0, 12.0, 0.0));
    }
}
