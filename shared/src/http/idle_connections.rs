//! A limit on connections that hold a descriptor and a buffer while they have no request under way.
//!
//! A new one evicts the oldest. An honest client is idle only for a moment, so it gets through
//! however many others stall.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll};

use parking_lot::Mutex;
use tokio::sync::oneshot;

pub(super) struct IdleConnections {
    capacity: usize,
    /// In the order of arrival. Dropping a sender evicts its connection.
    permits: Mutex<BTreeMap<u64, oneshot::Sender<()>>>,
    arrivals: AtomicU64,
}

/// Given up when dropped. As a future, it ends when its connection is evicted.
pub(super) struct IdlePermit {
    idle: Arc<IdleConnections>,
    number: u64,
    evicted: oneshot::Receiver<()>,
}

impl IdleConnections {
    pub(super) fn new(capacity: usize) -> Arc<Self> {
        Arc::new(Self { capacity, permits: Mutex::default(), arrivals: AtomicU64::new(0) })
    }

    pub(super) fn enter(self: &Arc<Self>) -> IdlePermit {
        let (number, (kept, evicted)) =
            (self.arrivals.fetch_add(1, Ordering::Relaxed), oneshot::channel());
        let mut permits = self.permits.lock();
        if permits.len() >= self.capacity {
            permits.pop_first();
        }
        permits.insert(number, kept);
        IdlePermit { idle: self.clone(), number, evicted }
    }
}

impl Future for IdlePermit {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        Pin::new(&mut self.evicted).poll(cx).map(drop)
    }
}

impl Drop for IdlePermit {
    fn drop(&mut self) {
        self.idle.permits.lock().remove(&self.number);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn only_the_oldest_is_evicted_and_only_at_capacity() {
        let idle = IdleConnections::new(2);
        let mut first = idle.enter();
        drop(idle.enter());
        let mut second = idle.enter();
        assert_eq!((&mut first).now_or_never(), None);

        let mut third = idle.enter();
        let are_evicted =
            [&mut first, &mut second, &mut third].map(|it| it.now_or_never().is_some());
        assert_eq!(are_evicted, [true, false, false]);
    }
}
