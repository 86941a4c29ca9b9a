//! Tells when a worker's stream has stopped flowing, across the worker's moves.

use std::time::Duration;

use belfry_shared::timings::Timings;
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

/// Starts with a watermark, and stops when it expires.
pub(super) struct SilenceTimer {
    limit: Duration,
    steady_after: Duration,
    /// A watermark wakes [`Self::expired`] only if it brings the expiry nearer.
    state: watch::Sender<State>,
}

#[derive(Default)]
struct State {
    /// When the stream last showed that it flows. `None` while the timer does not run.
    heard_at: Option<Instant>,
    /// A timer that runs ignores the watermarks before this.
    steady_at: Option<Instant>,
    /// No channel is owed a notice for silence before this.
    started_at: Option<Instant>,
}

impl State {
    fn silent_since(&self, silent_ms: u64) -> Instant {
        let now = Instant::now();
        let since = now.checked_sub(Duration::from_millis(silent_ms)).unwrap_or(now);
        since.max(self.started_at.unwrap_or(since))
    }
}

impl SilenceTimer {
    pub(super) fn new(timings: &Timings) -> Self {
        let (limit, steady_after) = (timings.stream_silent, timings.heartbeat / 2);
        Self { limit, steady_after, state: watch::Sender::default() }
    }

    /// Runs from now, without waiting for a watermark.
    pub(super) fn start(&self) {
        let now = Some(Instant::now());
        self.state.send_modify(|state| (state.heard_at, state.started_at) = (now, now));
    }

    /// A stream that ends at once may not have brought what channels missed before it.
    pub(super) fn note_opened(&self, may_have_missed: bool) {
        let steady_at = may_have_missed.then(|| Instant::now() + self.steady_after);
        self.state.send_modify(|state| state.steady_at = steady_at);
    }

    /// `silent_ms` is for how long, by the worker's account, the stream had not flowed.
    pub(super) fn note_watermark(&self, silent_ms: u64) {
        self.state.send_if_modified(|state| {
            if state.heard_at.is_some() && Some(Instant::now()) < state.steady_at {
                return false;
            }
            let at = state.silent_since(silent_ms);
            state.heard_at.replace(at).is_none_or(|known| at < known)
        });
    }

    /// The same without a watermark, which can only bring the expiry nearer.
    pub(super) fn note_stopped(&self, silent_ms: u64) {
        self.state.send_if_modified(|state| {
            let at = state.silent_since(silent_ms);
            let is_earlier = state.heard_at.is_some_and(|known| at < known);
            if is_earlier {
                state.heard_at = Some(at);
            }
            is_earlier
        });
    }

    /// Stops the timer as it returns.
    pub(super) async fn expired(&self) {
        let mut changes = self.state.subscribe();
        loop {
            let heard_at = changes.borrow_and_update().heard_at;
            match heard_at.map(|at| at + self.limit) {
                Some(due) if due <= Instant::now() => break,
                Some(due) => _ = timeout_at(due, changes.changed()).await,
                None => _ = changes.changed().await,
            }
        }
        self.state.send_modify(|state| state.heard_at = None);
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::{sleep, timeout};

    use super::*;

    fn timer() -> SilenceTimer {
        let (stream_silent, heartbeat) = (Duration::from_secs(10), Duration::from_secs(4));
        SilenceTimer::new(&Timings { stream_silent, heartbeat, ..Timings::default() })
    }

    async fn pass(seconds: u64) {
        sleep(Duration::from_secs(seconds)).await;
    }

    /// In seconds from now, if within a minute.
    async fn expiry(timer: &SilenceTimer, meanwhile: impl Future<Output = ()>) -> Option<u64> {
        let began_at = Instant::now();
        let expiring = timeout(Duration::from_secs(60), timer.expired());
        tokio::join!(expiring, meanwhile).0.ok().map(|()| began_at.elapsed().as_secs())
    }

    #[tokio::test(start_paused = true)]
    async fn it_expires_once_for_each_silence() {
        let timer = timer();
        assert_eq!(expiry(&timer, async {}).await, None);
        assert_eq!(expiry(&timer, async { timer.note_watermark(0) }).await, Some(10));
        assert_eq!(expiry(&timer, async {}).await, None);
        assert_eq!(expiry(&timer, async { timer.start() }).await, Some(10));
    }

    #[tokio::test(start_paused = true)]
    async fn a_watermark_moves_the_expiry_to_where_the_worker_last_heard_its_database() {
        for (silent_ms, expected) in [(0, 13), (8000, 5)] {
            let timer = timer();
            timer.note_watermark(0);
            let meanwhile = async {
                pass(3).await;
                timer.note_watermark(silent_ms);
            };
            assert_eq!(expiry(&timer, meanwhile).await, Some(expected));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn word_of_a_stop_only_brings_the_expiry_nearer() {
        for (silent_ms, expected) in [(0, 10), (8000, 5)] {
            let timer = timer();
            assert_eq!(expiry(&timer, async { timer.note_stopped(silent_ms) }).await, None);
            timer.note_watermark(0);
            let meanwhile = async {
                pass(3).await;
                timer.note_stopped(silent_ms);
            };
            assert_eq!(expiry(&timer, meanwhile).await, Some(expected));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn silence_before_the_start_does_not_count() {
        for note in [SilenceTimer::note_watermark, SilenceTimer::note_stopped] {
            let timer = timer();
            timer.start();
            let meanwhile = async {
                pass(3).await;
                note(&timer, 8000);
            };
            assert_eq!(expiry(&timer, meanwhile).await, Some(10));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_worker_that_is_reached_only_for_a_moment_does_not_put_off_the_expiry() {
        for (may_have_missed, lasts, expected) in [(true, 1, 10), (true, 2, 17), (false, 1, 16)] {
            let timer = timer();
            timer.start();
            let meanwhile = async {
                pass(5).await;
                timer.note_opened(may_have_missed);
                pass(lasts).await;
                timer.note_watermark(0);
            };
            assert_eq!(expiry(&timer, meanwhile).await, Some(expected));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn such_a_worker_does_start_the_timer() {
        let timer = timer();
        timer.note_opened(true);
        assert_eq!(expiry(&timer, async { timer.note_watermark(0) }).await, Some(10));
    }
}
