//! How a part of a worker fares, and how soon it tries again.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use belfry_postgres::DatabaseError;
use belfry_shared::tenant::TenantId;
use tokio::sync::watch;
use tokio::time::Instant;

use super::RETRY;

const LONGEST: Duration = Duration::from_secs(1);

/// A try that fails after this long had worked.
const LASTING: Duration = Duration::from_secs(6);

#[derive(Clone, PartialEq)]
pub(crate) enum Status {
    Starting,
    Working,
    Failing(DatabaseError),
}

impl Status {
    /// Logs each change between working and failing, and each new cause.
    pub(crate) fn announce(self, on: &watch::Sender<Self>, tenant: &TenantId, what: &str) {
        let mut before = self.clone();
        on.send_if_modified(|known| {
            std::mem::swap(known, &mut before);
            *known != before
        });
        match (&before, &self) {
            (Self::Failing(_), Self::Working) => tracing::info!(%tenant, "{what}"),
            (_, Self::Failing(cause)) if before != self => {
                tracing::warn!(%tenant, %cause, "{what}")
            }
            _ => {}
        }
    }

    pub(crate) fn error(&self) -> Option<&DatabaseError> {
        if let Self::Failing(error) = self { Some(error) } else { None }
    }
}

/// A pause between tries that doubles from about 100 ms to at most 1 s. It has jitter, so that all
/// who failed together do not try together.
pub struct Backoff(ExponentialBackoff);

impl Default for Backoff {
    fn default() -> Self {
        // Jitter adds up to as much again.
        let doubling =
            ExponentialBuilder::new().with_min_delay(RETRY * 2 / 3).with_max_delay(LONGEST / 2);
        Self(doubling.with_jitter().without_max_times().build())
    }
}

impl Backoff {
    pub fn lengthen(&mut self) -> Duration {
        self.0.next().unwrap_or(LONGEST)
    }

    /// Starts over after a try that lasted.
    pub fn after(&mut self, tried_at: Instant) -> Duration {
        if tried_at.elapsed() > LASTING {
            *self = Self::default();
        }
        self.lengthen()
    }
}
