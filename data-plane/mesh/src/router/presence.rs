//! Presence between nodes. Each is the authority for its own clients' entries, and sends the others
//! numbered deltas. One that has missed any asks for a snapshot.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use belfry_fanout::Mirrored;
use belfry_proto::{PresenceDelta, PresenceEntry};
use belfry_protocol::Topic;
use belfry_protocol::presence::Entry;

/// Of one delta, so that tenants on a stream take turns.
const MAX_DELTA_BYTES: usize = 256 * 1024;

/// A peer for which more leaves wait is sent a snapshot instead.
const MAX_WAITING_LEAVES: usize = 100_000;

/// This node's own entries, numbered as they came.
pub(super) type OwnEntries = BTreeMap<u64, (Topic, Arc<Entry>)>;

/// What one peer has been sent of them.
#[derive(Default)]
pub(super) struct Sending {
    version: u64,
    /// The first entry not yet sent. Zero starts a snapshot.
    next: u64,
    has_ended_snapshot: bool,
    leaves: Vec<u64>,
    owes_check: bool,
}

/// One peer's entries, as this node has them.
#[derive(Default)]
pub(super) struct Mirror {
    /// `None` while it waits for a snapshot.
    version: Option<u64>,
    entries: HashMap<u64, Topic>,
    /// Known before the snapshot under way, and not in it so far.
    unconfirmed: HashMap<u64, Topic>,
}

/// Deltas were missed.
pub(super) struct NeedsSnapshot;

impl Sending {
    pub(super) fn is_in_snapshot(&self) -> bool {
        !self.has_ended_snapshot
    }

    pub(super) fn handle_leave(&mut self, number: u64, phx_ref: u64) {
        if self.leaves.len() >= MAX_WAITING_LEAVES {
            *self = Self::default();
        } else if number < self.next {
            self.leaves.push(phx_ref);
        }
    }

    /// Owes an empty delta, whose version shows a peer that it has missed one.
    pub(super) fn check(&mut self) {
        self.owes_check = self.next > 1;
    }

    pub(super) fn has_transmit(&self, entries: &OwnEntries) -> bool {
        let has_unsent = entries.last_key_value().is_some_and(|(&last, _)| last >= self.next);
        has_unsent || self.is_in_snapshot() || self.owes_check || !self.leaves.is_empty()
    }

    pub(super) fn poll_delta(&mut self, entries: &OwnEntries) -> Option<PresenceDelta> {
        if !self.has_transmit(entries) {
            return None;
        }
        (self.version, self.owes_check) = (self.version + 1, false);
        let mut delta = PresenceDelta {
            version: self.version,
            starts_snapshot: self.next == 0,
            ..PresenceDelta::default()
        };
        self.next = self.next.max(1);
        let mut bytes = 0;
        for (&number, (topic, entry)) in entries.range(self.next..) {
            // Leaves wait for the joins, so that an entry being replaced is never absent.
            if bytes >= MAX_DELTA_BYTES {
                return Some(delta);
            }
            bytes += topic.path.len() + entry.key.len() + entry.meta.len();
            let (key, meta) = (entry.key.to_string(), entry.meta.to_string());
            delta.joins.push(PresenceEntry {
                topic: Some(topic.into()),
                key,
                phx_ref: entry.phx_ref,
                meta,
            });
            self.next = number + 1;
        }
        delta.leaves = std::mem::take(&mut self.leaves);
        delta.ends_snapshot = !std::mem::replace(&mut self.has_ended_snapshot, true);
        Some(delta)
    }
}

impl Mirror {
    pub(super) fn handle_delta(&mut self, delta: PresenceDelta) -> Result<Mirrored, NeedsSnapshot> {
        if delta.starts_snapshot {
            self.unconfirmed.extend(self.entries.drain());
        } else if self.version != Some(delta.version.wrapping_sub(1)) {
            // Asks once, and again at each check, rather than for every delta still on its way.
            let is_check = delta.joins.is_empty() && delta.leaves.is_empty();
            return if self.version.take().is_some() || is_check {
                Err(NeedsSnapshot)
            } else {
                Ok(Mirrored::default())
            };
        }
        self.version = Some(delta.version);
        let mut changes = Mirrored::default();
        for PresenceEntry { topic, key, phx_ref, meta } in delta.joins {
            let topic = Topic::from(topic.unwrap_or_default());
            self.entries.insert(phx_ref, topic.clone());
            if self.unconfirmed.remove(&phx_ref).is_none() {
                changes
                    .joins
                    .push((topic, Arc::new(Entry { key: key.into(), phx_ref, meta: meta.into() })));
            }
        }
        changes
            .leaves
            .extend(delta.leaves.iter().filter_map(|phx_ref| self.entries.remove_entry(phx_ref)));
        if delta.ends_snapshot {
            changes.leaves.extend(std::mem::take(&mut self.unconfirmed));
        }
        Ok(changes)
    }

    pub(super) fn clear(&mut self) -> Mirrored {
        let Self { entries, unconfirmed, .. } = std::mem::take(self);
        Mirrored { joins: Vec::new(), leaves: entries.into_iter().chain(unconfirmed).collect() }
    }
}
