//! A room's entries, and the net change since its channels were last told.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::payload::{Item, Side};
use super::{Entry, payload};

/// Counts a room's diffs.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd, Eq, Ord)]
pub struct Edition(u64);

impl Edition {
    /// Before any diff. Whoever got the room's state knows as much as one who listened since then.
    pub const FIRST: Self = Self(0);
}

#[derive(Default)]
pub struct Roster {
    present: HashMap<u64, Slot>,
    /// Present, and in no diff yet.
    untold: HashSet<u64>,
    /// Gone, though the last diff says otherwise.
    departed: HashMap<u64, Slot>,
    arrivals: u64,
    edition: Edition,
}

#[derive(Clone)]
struct Slot {
    entry: Arc<Entry>,
    /// Orders the metas of one key, oldest first.
    arrival: u64,
    /// The diff that announces it.
    joined_in: Edition,
}

pub struct Diff {
    joins: Vec<Slot>,
    /// The latest to have joined come first.
    leaves: Vec<Slot>,
}

impl Roster {
    pub fn size(&self) -> usize {
        self.present.len()
    }

    /// The last diff taken.
    pub fn edition(&self) -> Edition {
        self.edition
    }

    pub fn insert(&mut self, entry: Arc<Entry>) {
        let phx_ref = entry.phx_ref;
        if self.present.contains_key(&phx_ref) {
            return;
        }
        let slot = self.departed.remove(&phx_ref).unwrap_or_else(|| {
            self.untold.insert(phx_ref);
            self.arrivals += 1;
            Slot { entry, arrival: self.arrivals, joined_in: Edition(self.edition.0 + 1) }
        });
        self.present.insert(phx_ref, slot);
    }

    pub fn remove(&mut self, phx_ref: u64) {
        if let Some(slot) = self.present.remove(&phx_ref)
            && !self.untold.remove(&phx_ref)
        {
            self.departed.insert(phx_ref, slot);
        }
    }

    pub fn take_diff(&mut self) -> Diff {
        self.edition.0 += 1;
        let untold = std::mem::take(&mut self.untold);
        let joins =
            untold.iter().filter_map(|phx_ref| self.present.get(phx_ref)).cloned().collect();
        let mut leaves: Vec<_> = std::mem::take(&mut self.departed).into_values().collect();
        leaves.sort_unstable_by_key(|slot| std::cmp::Reverse(slot.joined_in));
        Diff { joins, leaves }
    }

    /// The payload of `presence_state`, then those of the diffs that carry what did not fit.
    pub fn state(&self) -> (String, Vec<String>) {
        payload::state(self.present.values().map(|slot| slot.item(Side::Joins)).collect())
    }
}

impl Diff {
    /// How many of the leaves concern a channel that has heard the diffs after `since`.
    pub fn leaves_known(&self, since: Edition) -> usize {
        self.leaves.partition_point(|slot| slot.joined_in > since)
    }

    /// The payloads of `presence_diff` for such a channel. None if nothing changes for it.
    pub fn payloads(&self, leaves_known: usize) -> Vec<String> {
        let joins = self.joins.iter().map(|slot| slot.item(Side::Joins));
        let leaves = self.leaves.iter().take(leaves_known).map(|slot| slot.item(Side::Leaves));
        payload::diffs(joins.chain(leaves).collect())
    }
}

impl Slot {
    fn item(&self, side: Side) -> Item<'_> {
        Item { key: &self.entry.key, side, arrival: self.arrival, meta: &self.entry.meta }
    }
}
