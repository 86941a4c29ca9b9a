//! How a part of a worker fares, and how soon it tries again.

use std::time::Duration;

use belfry_shared::tenant::TenantId;
use tokio::sync::watch;
use tokio::time::Instant;

use super::RETRY;
use crate::postgres::Trouble;

#[derive(Clone, PartialEq)]
pub(crate) enum Status {
    Starting,
    Working,
    Failing(Trouble),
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

    pub(crate) fn trouble(&self) -> Option<&Trouble> {
        if let Self::Failing(trouble) = self { Some(trouble) } else { None }
    }
}

/// Doubles from 100 ms to 3 s, and starts over after a try that lasted.
#[derive(Default)]
pub(crate) struct Backoff(Duration);

impl Backoff {
    pub(crate) fn after(&mut self, tried_at: Instant) -> Duration {
        const MAX: Duration = Duration::from_secs(3);
        self.0 = if tried_at.elapsed() > 2 * MAX { RETRY } else { (2 * self.0).clamp(RETRY, MAX) };
        self.0
    }
}
