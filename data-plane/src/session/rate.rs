//! A count of events in a fixed window.

use std::time::Duration;

use tokio::time::Instant;

/// Counts events in a fixed window that starts with the first.
#[derive(Default)]
pub(super) struct FixedWindow(Option<(Instant, u64)>);

impl FixedWindow {
    /// Returns how many there have been, with this one.
    pub(super) fn count(&mut self, length: Duration) -> u64 {
        self.0.take_if(|(start, _)| start.elapsed() >= length);
        let (_, events) = self.0.get_or_insert_with(|| (Instant::now(), 0));
        *events += 1;
        *events
    }
}
