//! The sending end of a feed.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use belfry_proto::{FeedAck, FeedData, FeedState};
use belfry_protocol::wire;
use belfry_protocol::wire::Message;
use belfry_shared::timings::Timings;
use tokio::time::Instant;

use super::MAX_DATA_BYTES;
use crate::PeerId;

/// How often a receiver without room is told that others wait for it.
const REMINDER_INTERVAL: Duration = Duration::from_millis(200);

/// The way to a receiver.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Path {
    /// Its region, if that is not this node's.
    pub(crate) remote_region: Option<Arc<str>>,
    /// All its streams were heard a moment ago: its announcements are known,
    /// and it is worth waiting for.
    pub(crate) is_heard: bool,
    /// The link also works toward it.
    pub(crate) is_live: bool,
}

pub(crate) struct FeedSender {
    node: PeerId,
    feed: u64,
    timings: Arc<Timings>,
    /// What some receiver has not acknowledged, from number `first` on.
    buffer: VecDeque<Message>,
    first: u64,
    bytes: usize,
    /// While it is open, receivers take this node's silence for a gap.
    open: Option<Open>,
    /// Rises whenever some receiver must be told something.
    version: u64,
    published_at: Option<Instant>,
    others_wait: bool,
    receivers: BTreeMap<PeerId, Receiver>,
}

struct Open {
    version: u64,
    used_at: Instant,
    /// Publishers wait for receivers to hear of the opening, but no longer than this.
    wait_until: Option<Instant>,
}

#[derive(Default)]
struct Receiver {
    path: Path,
    acked: u64,
    sent: u64,
    /// To be sent again, directly.
    repair: Range<u64>,
    /// The representative that passes new messages on to it.
    via: Option<PeerId>,
    /// After it missed something, it is sent everything directly for a while.
    direct_until: Option<Instant>,
    version: u64,
    acked_version: u64,
    owes_state: bool,
    lost_below: u64,
    lacks_capacity: bool,
    /// It holds nothing in the buffer, and is sent only states.
    is_dropped: bool,
    /// Since when it has owed an acknowledgement and sent none that helped.
    waiting_since: Option<Instant>,
    retried_at: Option<Instant>,
    /// The last publish before it became a receiver.
    uncovered: Option<Instant>,
}

impl FeedSender {
    /// `published_at` is the latest that an earlier feed of the tenant may have published.
    pub(crate) fn new(
        node: PeerId,
        feed: u64,
        published_at: Option<Instant>,
        timings: Arc<Timings>,
    ) -> Self {
        Self {
            node,
            feed,
            timings,
            buffer: VecDeque::new(),
            first: 0,
            bytes: 0,
            open: None,
            version: 0,
            published_at,
            others_wait: false,
            receivers: BTreeMap::new(),
        }
    }

    pub(crate) fn buffered_bytes(&self) -> usize {
        self.bytes
    }

    pub(crate) fn published_at(&self) -> Option<Instant> {
        self.published_at
    }

    pub(crate) fn receivers(&self) -> impl ExactSizeIterator<Item = PeerId> {
        self.receivers.keys().copied()
    }

    /// The last publish that `peer` was not, and will not be, told of.
    pub(crate) fn uncovered(&self, peer: PeerId) -> Option<Instant> {
        self.receivers.get(&peer).map_or(self.published_at, |receiver| receiver.uncovered)
    }

    pub(crate) fn awaits_ack(&self) -> bool {
        self.receivers.values().any(|receiver| receiver.owes_ack(self.head()))
    }

    /// Whether it is closed and every receiver knows, or else, with `or_dropped`, was dropped.
    pub(crate) fn is_settled(&self, or_dropped: bool) -> bool {
        let knows = |receiver: &Receiver| {
            if receiver.is_dropped { or_dropped } else { !receiver.owes_ack(self.head()) }
        };
        self.open.is_none() && self.receivers.values().all(knows)
    }

    /// Adds a receiver at the head, changes the way to one, or for `None` removes it.
    pub(crate) fn set_receiver(&mut self, peer: PeerId, path: Option<Path>) {
        match (self.receivers.get_mut(&peer), path) {
            (None, None) => return,
            (Some(receiver), Some(path)) => receiver.path = path,
            (Some(_), None) => drop(self.receivers.remove(&peer)),
            (None, Some(path)) => {
                let (head, uncovered) = (self.head(), self.published_at);
                self.receivers.insert(
                    peer,
                    Receiver { path, acked: head, sent: head, uncovered, ..Receiver::default() },
                );
                self.restate(peer);
            }
        }
        self.trim();
        self.elect_representatives();
    }

    /// Tells a receiver where it stands, in case it has forgotten.
    pub(crate) fn restate(&mut self, peer: PeerId) {
        if let Some(receiver) = self.receivers.get_mut(&peer).filter(|_| self.open.is_some()) {
            self.version += 1;
            receiver.tell(self.version);
        }
    }

    /// Whatever was on the old connection may be lost.
    pub(crate) fn handle_reconnect(&mut self, peer: PeerId) {
        self.restate(peer);
        let head = self.head();
        if let Some(receiver) = self.receivers.get_mut(&peer) {
            // Now, and not at its next ack: its channels rejoin as soon as they hear of their loss.
            if receiver.is_dropped {
                self.version += 1;
                receiver.take_back(self.first, self.version);
            }
            receiver.owes_state |= receiver.owes_ack(head);
            receiver.repair = receiver.acked..receiver.sent;
        }
    }

    /// Opens the feed if it is closed, and says whether a publisher may go ahead.
    pub(crate) fn is_ready(&mut self, now: Instant, window: usize) -> bool {
        self.keep_open(now);
        let mut present = self.receivers.values().filter(|receiver| !receiver.is_dropped);
        let is_announced = self.open.as_mut().is_some_and(|open| {
            let knows = |receiver: &Receiver| {
                !receiver.path.is_heard || receiver.acked_version >= open.version
            };
            let version_is_known = open.wait_until.is_some() && present.clone().all(knows);
            open.wait_until.take_if(|until| version_is_known || now >= *until);
            open.wait_until.is_none()
        });
        is_announced && self.bytes < window && present.all(|receiver| !receiver.lacks_capacity)
    }

    /// `message` is made only if someone is to get it.
    pub(crate) fn publish(&mut self, now: Instant, message: impl FnOnce() -> Message) {
        self.keep_open(now);
        self.published_at = Some(now);
        if self.buffer.is_empty() && self.receivers.values().all(|receiver| receiver.is_dropped) {
            self.first += 1;
        } else {
            let message = message();
            self.bytes += message.cost();
            self.buffer.push_back(message);
        }
    }

    pub(crate) fn handle_ack(&mut self, peer: PeerId, ack: FeedAck) {
        let head = self.head();
        let Some(receiver) = self.receivers.get_mut(&peer).filter(|_| ack.feed == self.feed) else {
            return;
        };
        let next = ack.next.min(head);
        let has_helped = next > receiver.acked || ack.version > receiver.acked_version;
        receiver.acked = receiver.acked.max(next);
        receiver.sent = receiver.sent.max(next);
        receiver.acked_version = receiver.acked_version.max(ack.version);
        receiver.lacks_capacity = !ack.has_capacity;
        if next >= receiver.lost_below {
            receiver.lost_below = 0;
        }
        if has_helped || next == head {
            (receiver.waiting_since, receiver.retried_at) = (None, None);
        }
        if receiver.is_dropped {
            self.version += 1;
            receiver.take_back(self.first, self.version);
        } else if ack.version == 0 {
            // It has messages, and has forgotten where they start.
            receiver.owes_state = true;
        } else if ack.hole_end > receiver.repair.end.max(receiver.acked) {
            // Each hole is filled once on request. If that is lost too, the timer takes over.
            receiver.repair =
                receiver.repair.start.max(receiver.acked)..ack.hole_end.min(receiver.sent);
        }
        self.trim();
    }

    /// `others_wait` says that a publisher is held back whose readers are not all on one receiver.
    pub(crate) fn handle_tick(&mut self, now: Instant, is_finishing: bool, others_wait: bool) {
        let head = self.head();
        self.others_wait = others_wait;
        for receiver in self.receivers.values_mut() {
            receiver.handle_tick(now, head, others_wait, &self.timings);
        }
        self.trim();
        self.elect_representatives();
        let is_idle =
            |open: &mut Open| is_finishing || now - open.used_at >= self.timings.feed_idle;
        if self.buffer.is_empty() && self.open.take_if(is_idle).is_some() {
            self.buffer = VecDeque::new();
            self.tell_all();
        }
    }

    pub(crate) fn has_transmit(&self, peer: PeerId) -> bool {
        self.receivers
            .get(&peer)
            .is_some_and(|receiver| receiver.owes_state || !self.unsent(receiver).is_empty())
    }

    pub(crate) fn poll_state(&mut self, peer: PeerId) -> Option<FeedState> {
        let head = self.head();
        let receiver = self.receivers.get_mut(&peer).filter(|receiver| receiver.owes_state)?;
        receiver.owes_state = false;
        let has_lost = receiver.is_dropped && receiver.acked < head;
        let (start, lost_below) =
            if has_lost { (head, head) } else { (receiver.acked, receiver.lost_below) };
        Some(FeedState {
            feed: self.feed,
            version: receiver.version,
            start,
            lost_below,
            is_open: self.open.is_some(),
            others_wait: self.others_wait && receiver.lacks_capacity,
        })
    }

    pub(crate) fn poll_data(&mut self, peer: PeerId) -> Option<FeedData> {
        let receiver = self.receivers.get(&peer)?;
        let Range { start, mut end } =
            Some(self.unsent(receiver)).filter(|unsent| !unsent.is_empty())?;
        let is_repair = start < receiver.sent;
        let is_consumer = |other: &Receiver| !is_repair && other.via == Some(peer);
        // Stops where a consumer that is ahead can fall in.
        let ahead =
            self.receivers.values().filter(|other| is_consumer(other) && other.sent > start);
        end = ahead.map(|other| other.sent).fold(end, u64::min);

        let mut bytes = 0;
        let fits = |message: &&Message| {
            let had_capacity = bytes < MAX_DATA_BYTES;
            bytes += message.cost();
            had_capacity
        };
        let indices = (start - self.first) as usize..(end - self.first) as usize;
        let broadcasts = wire::encode(self.buffer.range(indices).take_while(fits));
        end = start + broadcasts.len() as u64;

        let mut relay_to = Vec::new();
        for (&id, other) in &mut self.receivers {
            if id == peer && is_repair {
                other.repair.start = end;
            } else if id == peer || is_consumer(other) && other.sent == start {
                other.sent = end;
                relay_to.extend((id != peer).then_some(id.0));
            }
        }
        Some(FeedData { origin: self.node.0, feed: self.feed, first: start, broadcasts, relay_to })
    }

    fn head(&self) -> u64 {
        self.first + self.buffer.len() as u64
    }

    /// What this node must itself send to a receiver next.
    fn unsent(&self, receiver: &Receiver) -> Range<u64> {
        let repair = receiver.repair.start.max(receiver.acked)..receiver.repair.end;
        if receiver.is_dropped {
            0..0
        } else if !repair.is_empty() {
            repair
        } else {
            let representative = receiver.via.and_then(|via| self.receivers.get(&via));
            receiver.sent..representative.map_or(self.head(), |representative| representative.sent)
        }
    }

    fn keep_open(&mut self, now: Instant) {
        match &mut self.open {
            Some(open) => open.used_at = now,
            None => {
                self.tell_all();
                let wait_until = Some(now + self.timings.peer_wait);
                self.open = Some(Open { version: self.version, used_at: now, wait_until });
            }
        }
    }

    fn tell_all(&mut self) {
        self.version += 1;
        self.receivers.values_mut().for_each(|receiver| receiver.tell(self.version));
    }

    fn trim(&mut self) {
        let holding = self.receivers.values().filter(|receiver| !receiver.is_dropped);
        let keep_from = holding.map(|receiver| receiver.acked).fold(self.head(), u64::min);
        let acknowledged = self.buffer.drain(..(keep_from - self.first) as usize);
        self.bytes -= acknowledged.map(|message| message.cost()).sum::<usize>();
        self.first = keep_from;
    }

    /// One receiver of each remote region gets new messages, and passes them on to the others.
    fn elect_representatives(&mut self) {
        let mut regions = BTreeMap::<Arc<str>, Vec<(PeerId, &mut Receiver)>>::new();
        for (&id, receiver) in &mut self.receivers {
            receiver.via = None;
            let is_sound =
                receiver.path.is_live && !receiver.is_dropped && receiver.direct_until.is_none();
            if let Some(region) = receiver.path.remote_region.clone().filter(|_| is_sound) {
                regions.entry(region).or_default().push((id, receiver));
            }
        }
        for mut receivers in regions.into_values() {
            // By the feed's number, so that tenants spread over the region's nodes.
            let (representative, _) = receivers.swap_remove(self.feed as usize % receivers.len());
            receivers.into_iter().for_each(|(_, receiver)| receiver.via = Some(representative));
        }
    }
}

impl Receiver {
    fn tell(&mut self, version: u64) {
        (self.version, self.owes_state) = (version, true);
    }

    /// Goes on from what the buffer still has, which starts at `first`.
    fn take_back(&mut self, first: u64, version: u64) {
        if self.acked < first {
            (self.acked, self.lost_below) = (first, first);
        }
        (self.is_dropped, self.sent, self.repair) = (false, self.acked, 0..0);
        (self.waiting_since, self.retried_at) = (None, None);
        self.tell(version);
    }

    fn owes_ack(&self, head: u64) -> bool {
        self.is_dropped
            || self.lacks_capacity
            || self.lost_below > 0
            || self.acked < head
            || self.acked_version < self.version
    }

    fn handle_tick(&mut self, now: Instant, head: u64, others_wait: bool, timings: &Timings) {
        self.direct_until.take_if(|until| now >= *until);
        if !self.owes_ack(head) {
            (self.waiting_since, self.retried_at) = (None, None);
            return;
        }
        let waiting_since = *self.waiting_since.get_or_insert(now);
        let since_retry = now - self.retried_at.unwrap_or(waiting_since);
        self.is_dropped |= now - waiting_since >= timings.feed_drop;
        self.owes_state |= others_wait
            && self.lacks_capacity
            && !self.is_dropped
            && since_retry >= REMINDER_INTERVAL;
        if since_retry >= timings.feed_resend {
            (self.retried_at, self.owes_state) = (Some(now), true);
            if self.acked < head {
                self.repair = self.acked..self.sent;
                self.direct_until = Some(now + timings.feed_drop);
            }
        }
    }
}
