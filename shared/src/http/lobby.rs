//! A limit on connections that hold a descriptor and a buffer, and have earned neither.
//!
//! A newcomer pushes the oldest out. An honest client needs its place only for a moment, so it gets
//! through however many others stall.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll};

use parking_lot::Mutex;
use tokio::sync::oneshot;

pub(super) struct Lobby {
    capacity: usize,
    /// In the order of arrival. Dropping a sender pushes its connection out.
    places: Mutex<BTreeMap<u64, oneshot::Sender<()>>>,
    arrivals: AtomicU64,
}

/// Given up when dropped. As a future, it ends when it has been pushed out.
pub(super) struct Place {
    lobby: Arc<Lobby>,
    number: u64,
    lost: oneshot::Receiver<()>,
}

impl Lobby {
    pub(super) fn new(capacity: usize) -> Arc<Self> {
        Arc::new(Self { capacity, places: Mutex::default(), arrivals: AtomicU64::new(0) })
    }

    pub(super) fn enter(self: &Arc<Self>) -> Place {
        let (number, (kept, lost)) =
            (self.arrivals.fetch_add(1, Ordering::Relaxed), oneshot::channel());
        let mut places = self.places.lock();
        if places.len() >= self.capacity {
            places.pop_first();
        }
        places.insert(number, kept);
        Place { lobby: self.clone(), number, lost }
    }
}

impl Future for Place {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        Pin::new(&mut self.lost).poll(cx).map(drop)
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.lobby.places.lock().remove(&self.number);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn only_the_oldest_is_pushed_out_and_only_when_there_is_no_room() {
        let lobby = Lobby::new(2);
        let mut first = lobby.enter();
        drop(lobby.enter());
        let mut second = lobby.enter();
        assert_eq!((&mut first).now_or_never(), None);

        let mut third = lobby.enter();
        let are_out = [&mut first, &mut second, &mut third].map(|it| it.now_or_never().is_some());
        assert_eq!(are_out, [true, false, false]);
    }
}
