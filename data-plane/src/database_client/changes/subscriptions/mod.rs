//! This node's subscriptions, and how far each has come. It does no I/O.
//!
//! A binding's position outlives any one worker. It is restated on each new stream, so a move costs
//! no change and repeats none, or else the worker reports a gap.

mod batches;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use belfry_fanout::JoinedChannel;
use belfry_proto::{ChangesRequest, DetachedBinding, Position};
use belfry_protocol::Bindings;
use belfry_workers::changes::lane::Lane;
use tokio::sync::watch;
use tokio::time::Instant;

use super::binding_state::BindingState;
use super::entry::{Entry, Progress, order};

/// A request ends with the subscription that takes it past this.
const MAX_REQUEST_BYTES: usize = 1024 * 1024;

/// Between two snapshots for one subscription's windows.
const REFRESH_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Subscriptions {
    /// By the worker's key for each.
    entries: HashMap<u64, Entry>,
    /// Those keys, by id.
    keys: HashMap<u64, u64>,
    /// The ids of those with a stale window, and when each is to be stated anew.
    refreshes: BTreeSet<(Instant, u64)>,
    /// By id, where subscriptions stood that are on their way to another node.
    pins: HashMap<u64, Position>,
    has_unpinned: bool,
    last_key: u64,
    /// Those that the stream is yet to carry, and those that have left since it did.
    unsent: BTreeSet<u64>,
    left: Vec<u64>,
    /// Those without a report in their lane of this stream. No watermark speaks for them.
    unreported: HashSet<u64>,
    /// Those in the slow lane.
    slow: HashSet<u64>,
    /// By lane.
    watermarks: [Option<Position>; 2],
}

impl Subscriptions {
    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty() && self.pins.is_empty()
    }

    pub(super) fn bindings(&self) -> usize {
        self.entries.values().map(|entry| entry.states.len()).sum()
    }

    pub(super) fn has_promised(&self) -> bool {
        self.entries.values().any(Entry::is_promised)
    }

    pub(super) fn has_news(&self) -> bool {
        !self.unsent.is_empty() || !self.left.is_empty() || self.has_unpinned
    }

    /// `states` are those of its bindings that have been served before. Returns its id.
    pub(super) fn insert(
        &mut self,
        subscription: JoinedChannel,
        (bindings, states): (Arc<Bindings>, Vec<BindingState>),
        claims: String,
    ) -> (u64, watch::Receiver<Progress>) {
        let (progress, receiver) = watch::channel(Progress::Waiting);
        let states = states.into_iter().chain(std::iter::repeat_with(BindingState::default));
        let states = bindings.distinct().map(|(id, _)| id).zip(states).collect();
        let (id, is_held, refresh_at) = (self.last_key + 1, false, None);
        self.list(Entry {
            id,
            subscription,
            bindings,
            claims,
            states,
            progress,
            is_held,
            refresh_at,
        });
        (id, receiver)
    }

    /// `None` if it has ended.
    pub(super) fn get_mut(&mut self, id: u64) -> Option<&mut Entry> {
        self.entries.get_mut(self.keys.get(&id)?)
    }

    pub(super) fn renew(&mut self, id: u64, claims: String) {
        self.state_anew(id, |entry| {
            entry.claims = claims;
            entry.states.iter_mut().for_each(|(_, state)| state.told = None);
        });
    }

    pub(super) fn next_refresh(&self) -> Option<Instant> {
        self.refreshes.first().map(|&(at, _)| at)
    }

    /// Asks for the snapshots of stale windows that are due.
    pub(super) fn refresh(&mut self, now: Instant) {
        while self.next_refresh().is_some_and(|at| at <= now)
            && let Some((_, id)) = self.refreshes.pop_first()
        {
            self.state_anew(id, |_| {});
        }
    }

    pub(super) fn remove(&mut self, id: u64) {
        self.keys.get(&id).copied().and_then(|key| self.take(key));
    }

    /// Removes it, for another node to go on with. The worker keeps its changes until `unpin`.
    pub(super) fn detach(&mut self, id: u64) -> Option<Vec<DetachedBinding>> {
        let key = *self.keys.get(&id)?;
        self.settle(key);
        let entry = self.take(key)?;
        let stated = entry.to_proto(key).bindings;
        let starts = stated.iter().filter_map(|binding| binding.start.as_ref()?.position);
        self.pins.extend(starts.min_by_key(order).map(|position| (id, position)));
        Some(entry.states.iter().zip(stated).map(|((_, state), it)| state.to_proto(it)).collect())
    }

    pub(super) fn unpin(&mut self, id: u64) {
        self.has_unpinned |= self.pins.remove(&id).is_some();
    }

    /// `is_ended` is given whether a subscription has been promised any changes.
    pub(super) fn remove_if(&mut self, is_ended: impl Fn(bool) -> bool) -> Vec<JoinedChannel> {
        let ended = self.entries.iter().filter(|(_, entry)| is_ended(entry.is_promised()));
        let keys: Vec<_> = ended.map(|(&key, _)| key).collect();
        keys.into_iter().filter_map(|key| Some(self.take(key)?.subscription)).collect()
    }

    /// For a new stream, whose worker knows nothing of this node.
    pub(super) fn restate(&mut self) {
        Lane::ALL.into_iter().for_each(|lane| self.settle_lane(lane));
        self.watermarks = Default::default();
        self.slow.clear();
        self.left.clear();
        self.unsent = self.entries.keys().copied().collect();
        self.unreported = self.entries.keys().copied().collect();
        let states = self.entries.values_mut().flat_map(|entry| &mut entry.states);
        states.for_each(|(_, state)| state.restart());
    }

    pub(super) fn next_request(&mut self) -> ChangesRequest {
        let (mut subscribe, mut bytes) = (Vec::new(), 0);
        while bytes < MAX_REQUEST_BYTES
            && let Some(key) = self.unsent.pop_first()
        {
            subscribe.extend(self.entries.get(&key).map(|entry| entry.to_proto(key)));
            bytes += subscribe.last().map_or(0, prost::Message::encoded_len);
        }
        let unreported = self.unreported.iter().filter_map(|key| self.entries.get(key));
        let starts = unreported
            .flat_map(|entry| &entry.states)
            .filter_map(|(_, state)| state.start.as_ref()?.position);
        let [fast, slow] = self.watermarks;
        let slow = slow.filter(|_| !self.slow.is_subset(&self.unreported));
        self.has_unpinned = false;
        ChangesRequest {
            position: starts
                .chain(self.pins.values().copied())
                .chain(fast)
                .chain(slow)
                .min_by_key(order),
            subscribe,
            unsubscribe: std::mem::take(&mut self.left),
            ..ChangesRequest::default()
        }
    }

    fn schedule_refresh(&mut self, key: u64) {
        let (now, Some(entry)) = (Instant::now(), self.entries.get_mut(&key)) else { return };
        if entry.refresh_at.is_none_or(|at| !self.refreshes.contains(&(at, entry.id))) {
            let at = entry.refresh_at.map_or(now, |last| now.max(last + REFRESH_INTERVAL));
            entry.refresh_at = Some(at);
            self.refreshes.insert((at, entry.id));
        }
    }

    /// Gives the subscription a new key, so that what is on its way under the old one is dropped.
    /// The worker checks that again, since this node has not acknowledged it.
    fn state_anew(&mut self, id: u64, edit: impl FnOnce(&mut Entry)) {
        let Some(&key) = self.keys.get(&id) else { return };
        self.settle(key);
        let Some(mut entry) = self.take(key) else { return };
        entry.states.iter_mut().for_each(|(_, state)| state.restart());
        edit(&mut entry);
        self.list(entry);
    }

    fn list(&mut self, entry: Entry) {
        self.last_key += 1;
        self.keys.insert(entry.id, self.last_key);
        self.entries.insert(self.last_key, entry);
        self.unsent.insert(self.last_key);
        self.unreported.insert(self.last_key);
    }

    fn take(&mut self, key: u64) -> Option<Entry> {
        let entry = self.entries.remove(&key)?;
        self.keys.remove(&entry.id);
        self.unreported.remove(&key);
        self.slow.remove(&key);
        if !self.unsent.remove(&key) {
            self.left.push(key);
        }
        Some(entry)
    }

    fn lane_of(&self, key: u64) -> Lane {
        if self.slow.contains(&key) { Lane::Slow } else { Lane::Fast }
    }

    fn change_lane(&mut self, key: u64, to: Lane) {
        self.settle(key);
        let Some(entry) = self.entries.get_mut(&key) else { return };
        entry.states.iter_mut().for_each(|(_, state)| state.restart());
        self.unreported.insert(key);
        match to {
            Lane::Fast => self.slow.remove(&key),
            Lane::Slow => self.slow.insert(key),
        };
    }

    /// Writes down how far its lane's watermark says that a subscription has come.
    fn settle(&mut self, key: u64) {
        let watermark = self.watermarks[self.lane_of(key) as usize];
        if let Some(entry) = self.entries.get_mut(&key).filter(|_| !self.unreported.contains(&key))
        {
            entry.settle(watermark);
        }
    }

    fn settle_lane(&mut self, lane: Lane) {
        let keys = self.entries.keys().copied().filter(|&key| self.lane_of(key) == lane);
        Vec::from_iter(keys).into_iter().for_each(|key| self.settle(key));
    }
}
