//! The memory that clients can make a node hold: frames waiting to be written, large messages and
//! bodies half read, presence entries and unacknowledged feeds.
//!
//! It is one sum for the node. When that is used up, only the tenants that hold much of it are
//! *strained*, and get small limits until it falls.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;

/// A tenant is strained once it holds this part of a budget that is used up.
const SHARES: usize = 16;

/// An unfinished message or body counts from this size on, which is that of two full reads.
const LARGE_INPUT_BYTES: usize = 128 * 1024;

pub(crate) struct NodeBudget {
    limit: usize,
    used: AtomicUsize,
}

/// One tenant's use of its node's.
pub(crate) struct Budget {
    node: Arc<NodeBudget>,
    used: AtomicUsize,
}

/// Bytes that count until this is dropped.
pub(crate) struct Charge {
    budget: Arc<Budget>,
    bytes: usize,
}

struct ChargedFrames {
    frames: Vec<u8>,
    _charge: Charge,
}

impl NodeBudget {
    pub(crate) fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, used: AtomicUsize::new(0) })
    }

    pub(crate) fn for_tenant(self: &Arc<Self>) -> Arc<Budget> {
        Arc::new(Budget { node: self.clone(), used: AtomicUsize::new(0) })
    }

    pub(crate) fn used(&self) -> usize {
        self.used.load(Ordering::Relaxed)
    }
}

impl Budget {
    pub(crate) fn reserve(self: &Arc<Self>, bytes: usize) -> Charge {
        let mut charge = Charge { budget: self.clone(), bytes: 0 };
        charge.resize(bytes);
        charge
    }

    /// Makes `frames` shareable. They count once, until the last socket has written them.
    pub(crate) fn share(self: &Arc<Self>, frames: Vec<u8>) -> Bytes {
        Bytes::from_owner(ChargedFrames { _charge: self.reserve(frames.capacity()), frames })
    }

    /// At twice the budget, which takes many tenants, all are.
    pub(crate) fn is_strained(&self) -> bool {
        let (used, limit) = (self.node.used(), self.node.limit);
        used >= limit && (self.used.load(Ordering::Relaxed) >= limit / SHARES || used / 2 >= limit)
    }
}

impl Charge {
    /// Stands for input of which `bytes` have come. False if there is no room to go on.
    pub(crate) fn hold_input(&mut self, bytes: usize) -> bool {
        let is_large = bytes >= LARGE_INPUT_BYTES;
        self.resize(if is_large { bytes } else { 0 });
        !is_large || !self.budget.is_strained()
    }

    pub(crate) fn resize(&mut self, bytes: usize) {
        let growth = bytes.wrapping_sub(std::mem::replace(&mut self.bytes, bytes));
        if growth != 0 {
            // Atomic addition wraps, so this also subtracts.
            self.budget.used.fetch_add(growth, Ordering::Relaxed);
            self.budget.node.used.fetch_add(growth, Ordering::Relaxed);
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.resize(0);
    }
}

impl AsRef<[u8]> for ChargedFrames {
    fn as_ref(&self) -> &[u8] {
        &self.frames
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_tenant_that_used_the_budget_up_is_strained_and_only_until_it_lets_go() {
        let node = NodeBudget::new(1600);
        let (greedy, modest) = (node.for_tenant(), node.for_tenant());
        let (frames, _little) = (greedy.share(vec![0; 1550]), modest.reserve(99));
        assert_eq!((greedy.is_strained(), modest.is_strained()), (true, false));

        let copy = frames.slice(..1);
        drop(frames);
        assert_eq!(node.used(), 1649);
        drop(copy);
        assert_eq!((node.used(), greedy.is_strained()), (99, false));
    }
}
