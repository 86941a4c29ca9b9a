//! The memory that all of a node's outboxes hold together.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;

/// Counts a frame once, however many outboxes share it.
#[derive(Debug)]
pub(crate) struct Budget {
    limit: usize,
    used: AtomicUsize,
}

struct Charged {
    frames: Vec<u8>,
    budget: Arc<Budget>,
}

impl Budget {
    pub(crate) fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, used: AtomicUsize::new(0) })
    }

    /// Makes `frames` shareable. They count until the last socket has written them.
    pub(crate) fn charge(self: &Arc<Self>, frames: Vec<u8>) -> Bytes {
        self.used.fetch_add(frames.capacity(), Ordering::Relaxed);
        Bytes::from_owner(Charged { frames, budget: self.clone() })
    }

    pub(crate) fn used(&self) -> usize {
        self.used.load(Ordering::Relaxed)
    }

    pub(super) fn is_exhausted(&self) -> bool {
        self.used() >= self.limit
    }
}

impl AsRef<[u8]> for Charged {
    fn as_ref(&self) -> &[u8] {
        &self.frames
    }
}

impl Drop for Charged {
    fn drop(&mut self) {
        self.budget.used.fetch_sub(self.frames.capacity(), Ordering::Relaxed);
    }
}
