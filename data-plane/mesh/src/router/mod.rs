//! All that one tenant on this node has to do with its peers, as a state machine without I/O.
//!
//! It is told of messages, of its peers' health and of the time. Streams pull what it has to send,
//! and what must happen on this node comes out as [`Effect`]s.
//!
//! A node that holds the tenant's clients *announces* so, and joins wait for peers to *confirm*. A
//! confirmation says when the peer last published without this node, which shows whether a join
//! that could not wait has missed anything.

mod presence;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use belfry_fanout::Mirrored;
use belfry_proto::item::Message as Item;
use belfry_proto::{Announce, Confirm, Withdraw};
use belfry_protocol::presence::Entry;
use belfry_protocol::wire::Message;
use belfry_protocol::{Interruption, Topic};
use belfry_shared::timings::Timings;
use tokio::time::Instant;

use crate::PeerId;
use crate::feed::{FeedReceiver, FeedSender, Path, Received};
use presence::{Mirror, NeedsSnapshot, OwnEntries, Sending};

/// What this node knows of a peer, whatever the tenant.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct PeerStatus {
    pub path: Path,
    /// The control plane has it as up or draining.
    pub is_listed: bool,
    /// Any of them may be this tenant's.
    pub(crate) silent_streams: usize,
}

/// A peer holds the tenant's clients.
#[derive(Clone, Copy)]
pub(crate) struct Announcement {
    pub(crate) interest: u64,
    /// Random, so that the peer can tell a repeated confirmation from a fresh one.
    pub(crate) tenure: u64,
    /// The last publish that it was not sent.
    pub(crate) uncovered: Option<Instant>,
}

pub(crate) enum Effect {
    Deliver(Vec<Message>),
    Gap(Interruption),
    Presence(Mirrored),
    /// Readers elsewhere wait for what this node's slow readers hold back.
    OthersWait,
}

/// What the rest of the node says at each tick.
#[derive(Clone, Copy, Default)]
pub(crate) struct Conditions {
    pub sockets: u64,
    /// Sockets, and all publishers, that wait for room.
    pub(crate) paused_sockets: u64,
    pub(crate) paused_publishers: u64,
    /// The node is stopping, and has no sockets left.
    pub(crate) is_finishing: bool,
}

pub(crate) struct TenantRouter {
    timings: Arc<Timings>,
    pub feed_sender: FeedSender,
    interest: Option<Interest>,
    /// The control plane's table. `None` while it is out of reach.
    routes: Option<BTreeSet<PeerId>>,
    entries: OwnEntries,
    last_entry: u64,
    next_presence_check: Instant,
    has_capacity: bool,
    /// Boxed, since half of a map's places are empty and every tenant has one for every peer.
    peers: BTreeMap<PeerId, Box<PeerState>>,
    pub(crate) effects: Vec<Effect>,
}

/// This node holds the tenant's clients, or did a moment ago.
struct Interest {
    id: u64,
    wanted_at: Instant,
    /// Joins wait for confirmations, but no longer than this.
    wait_until: Option<Instant>,
    /// When the oldest channel that has not been told of a gap may have joined.
    earliest_join: Option<Instant>,
}

#[derive(Default)]
struct PeerState {
    status: PeerStatus,
    /// It is to be sent an announcement or a withdrawal, whichever is true by then.
    owes_interest: bool,
    /// The tenure of its last confirmation.
    confirmed: Option<u64>,
    owes_confirm: Option<Announcement>,
    /// While its announcement holds.
    sending: Option<Sending>,
    feed_receiver: FeedReceiver,
    mirror: Mirror,
    /// Its stream has been asked to pull.
    is_scheduled: bool,
}

impl Announcement {
    pub(crate) fn new(interest: u64, uncovered: Option<Instant>) -> Self {
        Self { interest, tenure: rand::random(), uncovered }
    }

    pub(crate) fn confirm(self, now: Instant) -> Item {
        let uncovered_age_ms = self.uncovered.map(|at| (now - at).as_millis() as u64);
        Item::Confirm(Confirm { interest: self.interest, uncovered_age_ms, tenure: self.tenure })
    }
}

impl TenantRouter {
    pub(crate) fn new(feed_sender: FeedSender, timings: Arc<Timings>, now: Instant) -> Self {
        Self {
            next_presence_check: now + timings.presence_sync,
            timings,
            feed_sender,
            interest: None,
            routes: Some(BTreeSet::new()),
            entries: OwnEntries::new(),
            last_entry: 0,
            has_capacity: true,
            peers: BTreeMap::new(),
            effects: Vec::new(),
        }
    }

    pub(crate) fn interest(&self) -> Option<u64> {
        self.interest.as_ref().map(|interest| interest.id)
    }

    pub(crate) fn has_capacity(&self) -> bool {
        self.has_capacity
    }

    /// Announces this node if need be, and says whether a join may be acknowledged now.
    pub(crate) fn is_reachable(&mut self, now: Instant) -> bool {
        let interest = self.interest.get_or_insert_with(|| {
            for peer_state in self.peers.values_mut() {
                (peer_state.owes_interest, peer_state.confirmed) = (true, None);
            }
            let wait_until = Some(now + self.timings.peer_wait);
            Interest { id: rand::random(), wanted_at: now, wait_until, earliest_join: None }
        });
        interest.wanted_at = now;
        let is_heard_of = |peer_state: &PeerState| {
            peer_state.confirmed.is_some() || !peer_state.status.path.is_heard
        };
        interest.wait_until.take_if(|until| {
            now >= *until || self.peers.values().map(Box::as_ref).all(is_heard_of)
        });
        if interest.wait_until.is_none() {
            interest.earliest_join.get_or_insert(now);
        }
        interest.wait_until.is_none()
    }

    /// Returns the number by which to remove it.
    pub(crate) fn add_entry(&mut self, topic: Topic, entry: Arc<Entry>) -> u64 {
        self.last_entry += 1;
        self.entries.insert(self.last_entry, (topic, entry));
        self.last_entry
    }

    pub(crate) fn remove_entry(&mut self, number: u64) {
        let Some((_, entry)) = self.entries.remove(&number) else { return };
        for sending in self.peers.values_mut().filter_map(|peer_state| peer_state.sending.as_mut())
        {
            sending.handle_leave(number, entry.phx_ref);
        }
    }

    pub(crate) fn set_routes(&mut self, routes: Option<BTreeSet<PeerId>>) {
        if std::mem::replace(&mut self.routes, routes) != self.routes {
            Vec::from_iter(self.peers.keys().copied())
                .into_iter()
                .for_each(|peer| self.route(peer));
        }
    }

    pub(crate) fn set_capacity(&mut self, has_capacity: bool) {
        if std::mem::replace(&mut self.has_capacity, has_capacity) != has_capacity {
            let cursors = self.peers.values_mut().map(|peer_state| &mut peer_state.feed_receiver);
            cursors.filter(|feed_receiver| feed_receiver.is_open()).for_each(FeedReceiver::owe_ack);
        }
    }

    pub(crate) fn set_peer(&mut self, peer: PeerId, status: PeerStatus) {
        let peer_state = self.peers.entry(peer).or_default();
        let were_silent = std::mem::replace(&mut peer_state.status, status).silent_streams;
        let are_silent = peer_state.status.silent_streams;
        if are_silent > were_silent {
            self.lose_touch(peer);
        }
        if are_silent != were_silent {
            // If the tenant's stream works,
            // this brings back the peer's presence and its feed's state.
            self.announce_again(peer);
        }
        self.route(peer);
    }

    pub(crate) fn remove_peer(&mut self, peer: PeerId) {
        self.lose_touch(peer);
        self.peers.remove(&peer);
        self.route(peer);
    }

    /// The tenant is leaving this node, and has no channel left to tell of anything.
    pub(crate) fn close(&mut self) {
        std::mem::take(&mut self.peers).into_keys().for_each(|peer| self.route(peer));
    }

    /// The peer's answers may have been lost, or its snapshot is needed.
    pub(crate) fn announce_again(&mut self, peer: PeerId) {
        if let Some(peer_state) = self.peers.get_mut(&peer) {
            peer_state.owes_interest |= self.interest.is_some();
        }
    }

    /// A peer announces itself, or for `None` withdraws.
    pub(crate) fn set_announcement(&mut self, peer: PeerId, announcement: Option<Announcement>) {
        let Some(peer_state) = self.peers.get_mut(&peer) else { return };
        (peer_state.owes_confirm, peer_state.sending) =
            (announcement, announcement.map(|_| Sending::default()));
        self.route(peer);
        if announcement.is_some() {
            self.feed_sender.restate(peer);
        }
    }

    /// Takes anything but an announcement or a withdrawal. For data, `peer` is its sender.
    pub(crate) fn handle_item(&mut self, peer: PeerId, item: Item, now: Instant) {
        let Some(peer_state) = self.peers.get_mut(&peer) else { return };
        let received = match (item, &self.interest) {
            (Item::FeedAck(ack), _) => return self.feed_sender.handle_ack(peer, ack),
            (Item::Announce(_) | Item::Withdraw(_), _) => return,
            (_, None) => return peer_state.owes_interest = true,
            (Item::Confirm(confirm), Some(interest)) => {
                let is_fresh = confirm.interest == interest.id
                    && peer_state.confirmed.replace(confirm.tenure) != Some(confirm.tenure);
                // The time that it spent on its way makes the publish look later, which is safe.
                let age = confirm.uncovered_age_ms.map(Duration::from_millis);
                let has_missed = age
                    .zip(interest.earliest_join)
                    .is_some_and(|(age, joined)| age <= now - joined);
                Received { has_gap: is_fresh && has_missed, messages: Vec::new() }
            }
            (Item::FeedState(state), _) => {
                self.effects.extend(state.others_wait.then_some(Effect::OthersWait));
                peer_state.feed_receiver.handle_state(state)
            }
            (Item::FeedData(data), _) => peer_state.feed_receiver.handle_data(data),
            (Item::Presence(delta), _) => {
                return match peer_state.mirror.handle_delta(delta) {
                    Ok(changes) => self.effects.push(Effect::Presence(changes)),
                    Err(NeedsSnapshot) => peer_state.owes_interest = true,
                };
            }
        };
        if received.has_gap {
            self.report_gap(Interruption::MissedFromPeer);
        }
        if !received.messages.is_empty() {
            self.effects.push(Effect::Deliver(received.messages));
        }
    }

    pub(crate) fn handle_tick(&mut self, now: Instant, conditions: Conditions) {
        let Conditions { sockets, paused_sockets, paused_publishers, is_finishing } = conditions;
        let has_other_readers = sockets > paused_sockets || self.feed_sender.receivers().len() > 1;
        self.feed_sender.handle_tick(now, is_finishing, paused_publishers > 0 && has_other_readers);

        let is_check_due = now >= self.next_presence_check;
        if is_check_due {
            self.next_presence_check = now + self.timings.presence_sync;
        }
        for peer_state in self.peers.values_mut() {
            peer_state.feed_receiver.handle_tick();
            peer_state.sending.iter_mut().filter(|_| is_check_due).for_each(Sending::check);
        }

        match &mut self.interest {
            Some(interest) if sockets > 0 => interest.wanted_at = now,
            Some(interest) if now - interest.wanted_at >= self.timings.route_cooldown => {
                self.withdraw()
            }
            _ => {}
        }
    }

    /// The peers that have come to have something to pull since they last pulled.
    pub(crate) fn schedule(&mut self, mut schedule: impl FnMut(PeerId)) {
        for (&peer, peer_state) in
            self.peers.iter_mut().filter(|(_, peer_state)| !peer_state.is_scheduled)
        {
            peer_state.is_scheduled = peer_state.owes_interest
                || peer_state.owes_confirm.is_some()
                || peer_state.feed_receiver.has_transmit()
                || peer_state
                    .sending
                    .as_ref()
                    .is_some_and(|sending| sending.has_transmit(&self.entries))
                || self.feed_sender.has_transmit(peer);
            if peer_state.is_scheduled {
                schedule(peer);
            }
        }
    }

    /// One turn's worth for a peer. Its order matters: by the time a join is let go by the
    /// confirmation, the peer's feed and presence are known.
    pub(crate) fn poll_transmit(&mut self, peer: PeerId, now: Instant) -> Vec<Item> {
        let interest = self.interest();
        let Some(peer_state) = self.peers.get_mut(&peer) else { return Vec::new() };
        peer_state.is_scheduled = false;
        let announce = |interest| Item::Announce(Announce { interest });
        let items = [
            std::mem::take(&mut peer_state.owes_interest)
                .then(|| interest.map_or(Item::Withdraw(Withdraw {}), announce)),
            peer_state.feed_receiver.poll_ack(self.has_capacity).map(Item::FeedAck),
            self.feed_sender.poll_state(peer).map(Item::FeedState),
            peer_state
                .sending
                .as_mut()
                .and_then(|sending| sending.poll_delta(&self.entries))
                .map(Item::Presence),
            (peer_state.owes_confirm)
                .take_if(|_| !peer_state.sending.as_ref().is_some_and(Sending::is_in_snapshot))
                .map(|announcement| announcement.confirm(now)),
            self.feed_sender.poll_data(peer).map(Item::FeedData),
        ];
        items.into_iter().flatten().collect()
    }

    /// Routes err only toward too many nodes. A peer's own word counts while its link is whole, and
    /// else the table too, or without a table the mere fact that it exists.
    fn route(&mut self, peer: PeerId) {
        let is_route = |peer_state: &&PeerState| {
            let might_be = self
                .routes
                .as_ref()
                .map_or(peer_state.status.is_listed, |routes| routes.contains(&peer));
            peer_state.sending.is_some() || !peer_state.status.path.is_heard && might_be
        };
        let path = self
            .peers
            .get(&peer)
            .map(Box::as_ref)
            .filter(is_route)
            .map(|peer_state| peer_state.status.path.clone());
        self.feed_sender.set_receiver(peer, path);
    }

    fn lose_touch(&mut self, peer: PeerId) {
        let Some(peer_state) = self.peers.get_mut(&peer) else { return };
        self.effects.push(Effect::Presence(peer_state.mirror.clear()));
        if peer_state.feed_receiver.give_up() {
            self.report_gap(Interruption::PeerSilent);
        }
    }

    fn report_gap(&mut self, cause: Interruption) {
        if let Some(interest) = &mut self.interest {
            interest.earliest_join = None;
            self.effects.push(Effect::Gap(cause));
        }
    }

    fn withdraw(&mut self) {
        self.interest = None;
        for peer_state in self.peers.values_mut() {
            (peer_state.owes_interest, peer_state.feed_receiver) = (true, FeedReceiver::default());
            self.effects.push(Effect::Presence(peer_state.mirror.clear()));
        }
    }
}
