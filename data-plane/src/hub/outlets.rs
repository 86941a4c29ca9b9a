//! The outboxes that a round has filled: which are to be written, and which are full.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use tokio::task::JoinSet;

use super::{Reader, ReaderId};
use crate::budget::Budget;

/// A write never blocks, so a loop of them must give other tasks their turn by hand.
const WRITES_PER_TURN: usize = 64;

/// Below this, a second thread costs more in wake-ups than it saves.
const MIN_WRITES_PER_TASK: usize = 1000;

/// A round is cut short after this many pushes, which bounds its time and its queues' memory.
const MAX_PUSHES_PER_ROUND: usize = 64 * 1024;

pub(super) struct Outlets {
    budget: Arc<Budget>,
    unwritten: Vec<Arc<Reader>>,
    pushes: usize,
    /// Broadcasts wait while there is any.
    pub(super) full: HashMap<ReaderId, Arc<Reader>>,
    /// Since it was last taken.
    pub(super) bytes_pushed: usize,
}

impl Outlets {
    pub(super) fn new(budget: Arc<Budget>) -> Self {
        Self { budget, unwritten: Vec::new(), pushes: 0, full: HashMap::new(), bytes_pushed: 0 }
    }

    pub(super) fn share(&self, frames: Vec<u8>) -> Bytes {
        self.budget.share(frames)
    }

    /// Queues frames that only this reader gets.
    pub(super) fn send(&mut self, reader: &Arc<Reader>, frames: Vec<u8>) {
        self.push(reader, self.share(frames));
    }

    pub(super) fn push(&mut self, reader: &Arc<Reader>, frames: Bytes) {
        self.push_after(reader, None, frames);
    }

    /// Queues frames, of which the first begins in `start`.
    pub(super) fn push_after(&mut self, reader: &Arc<Reader>, start: Option<Bytes>, frames: Bytes) {
        if frames.is_empty() {
            return;
        }
        self.pushes += 1;
        self.bytes_pushed += start.as_ref().map_or(0, Bytes::len) + frames.len();
        let pushed = reader.outbox.push(start, frames);
        if pushed.needs_flush {
            self.unwritten.push(reader.clone());
        }
        if pushed.is_full {
            self.full.insert(reader.id, reader.clone());
        }
    }

    pub(super) fn is_round_over(&self) -> bool {
        self.pushes >= MAX_PUSHES_PER_ROUND || !self.full.is_empty() && self.pushes > 0
    }

    /// Writes each socket once, on several threads if there are very many.
    pub(super) async fn flush(&mut self) {
        self.pushes = 0;
        let mut readers = std::mem::take(&mut self.unwritten);
        let mut helpers = None;
        if readers.len() >= 2 * MIN_WRITES_PER_TASK {
            let threads = tokio::runtime::Handle::current().metrics().num_workers();
            let tasks = threads.min(readers.len() / MIN_WRITES_PER_TASK);
            let share = readers.len() / tasks;
            let shares = (1..tasks).map(|_| write_all(readers.split_off(readers.len() - share)));
            helpers = Some(shares.collect::<JoinSet<_>>());
        }
        self.unwritten = write_all(readers).await;
        if let Some(helpers) = helpers {
            helpers.join_all().await;
        }
        self.full.retain(|_, reader| reader.outbox.is_full());
    }
}

/// Gives back the emptied buffer.
async fn write_all(mut readers: Vec<Arc<Reader>>) -> Vec<Arc<Reader>> {
    for (index, reader) in readers.drain(..).enumerate() {
        if index % WRITES_PER_TURN == WRITES_PER_TURN - 1 {
            tokio::task::yield_now().await;
        }
        reader.outbox.flush();
    }
    readers
}
