//! Whom a policy has refused, by the values that it reads of a row. It does no I/O.
//!
//! A refusal holds until the stream shows a write to a table that was read for it.

use std::collections::HashMap;
use std::sync::Arc;

use belfry_postgres::Visibility;
use belfry_postgres::replication::Position;
use fixedbitset::FixedBitSet;

use crate::index::SubscriberId;
use crate::past::{Past, TrailingSnapshot};
use crate::subscribers::Subscribers;

/// Beyond it, no further tuple is remembered until all are forgotten.
const MAX_BYTES: usize = 16 * 1024 * 1024;

/// For a tuple's entry, besides its text and its bits.
const BYTES_PER_TUPLE: usize = 128;

#[derive(Default)]
pub(crate) struct Refusals {
    /// The tables that may have been read. `None` while nothing may be remembered.
    pub(super) streamed: Option<Arc<[u32]>>,
    by_tuple: HashMap<String, Refused>,
    bytes: usize,
    /// The tables that were read, with the stream's count of their writes.
    read: HashMap<u32, u64>,
    /// Places whose subscribers have left, and whose bits are yet to be cleared.
    vacated: FixedBitSet,
}

struct Refused {
    places: FixedBitSet,
    /// The latest snapshot in which one of them was refused.
    seen: Arc<Visibility>,
}

/// What a check's answers rest on.
pub(crate) struct Basis<'a> {
    pub tables: &'a [u32],
    pub seen: Arc<Visibility>,
    pub past: &'a dyn Past,
    pub snapshot: Option<&'a TrailingSnapshot>,
}

impl Refusals {
    pub(super) fn forget(&mut self) {
        *self = Self { streamed: self.streamed.take(), ..Self::default() };
    }

    pub(super) fn remove(&mut self, place: SubscriberId) {
        if !self.by_tuple.is_empty() {
            self.vacated.grow_and_insert(place as usize);
        }
    }

    pub(super) fn rest_on_tables(&self) -> bool {
        !self.read.is_empty()
    }

    /// Drops what no longer holds, as far as the stream has come.
    pub(super) fn revise(&mut self, past: &dyn Past) {
        let is_written = |(&table, &count): (&u32, &u64)| {
            past.count_writes(table) != count || !past.streams_whole(table)
        };
        if self.bytes >= MAX_BYTES || self.read.iter().any(is_written) {
            self.forget();
        }
        if !self.vacated.is_empty() {
            let vacated = std::mem::take(&mut self.vacated);
            self.by_tuple.values_mut().for_each(|it| it.places.difference_with(&vacated));
        }
    }

    /// Whether they also hold in the trailing snapshot.
    pub(super) fn hold_in(&self, past: &dyn Past, snapshot: Option<&TrailingSnapshot>) -> bool {
        self.read.keys().all(|&table| is_unwritten_since(past, snapshot, table))
    }

    /// Whether all that were refused this tuple were so before the commit.
    pub(super) fn precede(&self, tuple: &str, commit: u32) -> bool {
        self.by_tuple.get(tuple).is_some_and(|it| !it.seen.sees(commit))
    }

    /// Those who have not been refused, in order.
    pub(super) fn others(
        &self,
        tuple: &str,
        subscribers: &Subscribers,
    ) -> Option<Vec<SubscriberId>> {
        let refused = &self.by_tuple.get(tuple)?.places;
        let others = refused.zeroes().chain(refused.len()..subscribers.end());
        Some(others.map(|it| it as SubscriberId).filter(|&it| subscribers.has(it)).collect())
    }

    /// `refused` has each tuple with those who were refused it.
    pub(crate) fn remember(
        &mut self,
        basis: &Basis,
        refused: impl Iterator<Item = (String, Vec<SubscriberId>)>,
    ) {
        let Basis { tables, past, snapshot, .. } = *basis;
        let Some(streamed) = self.streamed.clone() else { return };
        // Counted first, so that a write which comes meanwhile is found by one or the other.
        let counts = Vec::from_iter(tables.iter().map(|&it| (it, past.count_writes(it))));
        self.revise(past);
        // A write that is in the stream may not have been visible yet.
        let is_followed = |table: &u32| {
            streamed.contains(table)
                && past.streams_whole(*table)
                && is_unwritten_since(past, snapshot, *table)
        };
        if !tables.iter().all(is_followed) {
            return;
        }
        for (table, count) in counts {
            self.read.entry(table).or_insert(count);
        }
        for (tuple, places) in refused.filter(|(_, places)| !places.is_empty()) {
            if self.bytes >= MAX_BYTES {
                return;
            }
            let entry = self.by_tuple.entry(tuple).or_insert_with_key(|tuple| {
                self.bytes += BYTES_PER_TUPLE + tuple.len();
                Refused { places: FixedBitSet::new(), seen: basis.seen.clone() }
            });
            let before = entry.places.len();
            entry.places.extend(places.into_iter().rev().map(|place| place as usize));
            entry.seen = basis.seen.clone();
            self.bytes += (entry.places.len() - before) / 8;
        }
    }
}

fn is_unwritten_since(past: &dyn Past, snapshot: Option<&TrailingSnapshot>, table: u32) -> bool {
    let writes = snapshot.and_then(|it| past.changes_since(it, table, Position::at(u64::MAX)));
    writes.is_some_and(|writes| writes.is_empty())
}
