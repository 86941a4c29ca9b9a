//! How a part of a worker fares, and how soon it tries again.

use std::time::Duration;

use belfry_shared::tenant::TenantId;
use tokio::sync::watch;
use tokio::time::Instant;

use super::RETRY;
use crate::postgres::Trouble;

/// A try that fails after this long had worked.
const LASTING: Duration = Duration::from_secs(6);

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

/// A pause between tries that doubles from 100 ms, by default to 1 s.
pub(crate) struct Backoff {
    last: Duration,
    longest: Duration,
}

impl Default for Backoff {
    fn default() -> Self {
        Self::up_to(Duration::from_secs(1))
    }
}

impl Backoff {
    pub(crate) fn up_to(longest: Duration) -> Self {
        Self { last: Duration::ZERO, longest }
    }

    pub(crate) fn lengthen(&mut self) -> Duration {
        self.last = (2 * self.last).clamp(RETRY, self.longest);
        self.last
    }

    /// Starts over after a try that lasted.
    pub(crate) fn after(&mut self, tried_at: Instant) -> Duration {
        if tried_at.elapsed() > LASTING {
            self.last = Duration::ZERO;
        }
        self.lengthen()
    }
}
