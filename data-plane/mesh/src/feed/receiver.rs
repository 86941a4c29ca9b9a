//! The receiving end of a feed.

use std::collections::BTreeMap;

use belfry_proto::{FeedAck, FeedData, FeedState};
use belfry_protocol::wire;
use belfry_protocol::wire::Message;

use super::WINDOW_BYTES;

/// Less than this is acknowledged at the next tick, which saves a packet for each one received.
const PROMPT_ACK_BYTES: usize = WINDOW_BYTES / 8;

/// The sender's window, and one largest request beyond it. More is dropped, and sent again.
const MAX_EARLY_BYTES: usize = 3 * WINDOW_BYTES;

#[derive(Default)]
pub(crate) struct FeedReceiver {
    feed: u64,
    version: u64,
    /// `None` until a state has said where to start.
    next: Option<u64>,
    /// Messages that came before their turn.
    early: BTreeMap<u64, Message>,
    early_bytes: usize,
    is_open: bool,
    unacked_bytes: usize,
    owes_ack: bool,
}

#[derive(Default)]
pub(crate) struct Received {
    /// Messages are missing before these.
    pub(crate) has_gap: bool,
    pub messages: Vec<Message>,
}

impl FeedReceiver {
    /// Whether the sender's silence would be a gap.
    pub(crate) fn is_open(&self) -> bool {
        self.is_open
    }

    /// Counts the feed as closed until its sender says otherwise. Returns whether it was open.
    pub(crate) fn give_up(&mut self) -> bool {
        std::mem::take(&mut self.is_open)
    }

    pub(crate) fn handle_state(&mut self, state: FeedState) -> Received {
        let Some(mut received) = self.follow(state.feed) else { return Received::default() };
        if state.version >= self.version {
            (self.version, self.is_open) = (state.version, state.is_open);
        }
        let next = self.next.unwrap_or(0);
        received.has_gap |= next < state.lost_below;
        self.next = Some(next.max(state.start));
        self.take_early(&mut received.messages);
        self.owes_ack = true;
        received
    }

    pub(crate) fn handle_data(&mut self, data: FeedData) -> Received {
        let Some(mut received) = self.follow(data.feed) else { return Received::default() };
        received.messages.reserve(data.broadcasts.len());
        for (number, message) in (data.first..u64::MAX).zip(wire::decode(data.broadcasts)) {
            self.unacked_bytes += message.cost();
            match self.next {
                Some(next) if number < next => {}
                Some(next) if number == next => {
                    received.messages.push(message);
                    self.next = Some(next + 1);
                }
                _ if self.early_bytes >= MAX_EARLY_BYTES || self.early.contains_key(&number) => {}
                _ => {
                    self.early_bytes += message.cost();
                    self.early.insert(number, message);
                }
            }
        }
        self.take_early(&mut received.messages);
        self.owes_ack |= self.unacked_bytes >= PROMPT_ACK_BYTES;
        received
    }

    pub(crate) fn handle_tick(&mut self) {
        self.owes_ack |= self.unacked_bytes > 0;
    }

    /// The sender is to hear at once of a change in this node's room.
    pub(crate) fn owe_ack(&mut self) {
        self.owes_ack = true;
    }

    pub(crate) fn has_transmit(&self) -> bool {
        self.owes_ack
    }

    pub(crate) fn poll_ack(&mut self, has_capacity: bool) -> Option<FeedAck> {
        std::mem::take(&mut self.owes_ack).then(|| {
            self.unacked_bytes = 0;
            let (next, hole_end) =
                (self.next.unwrap_or(0), self.early.keys().next().copied().unwrap_or(0));
            FeedAck { feed: self.feed, version: self.version, next, hole_end, has_capacity }
        })
    }

    /// Moves on to `feed` if it is newer. `None` if it is older.
    fn follow(&mut self, feed: u64) -> Option<Received> {
        let has_gap =
            feed > self.feed && std::mem::replace(self, Self { feed, ..Self::default() }).is_open;
        (feed == self.feed).then(|| Received { has_gap, messages: Vec::new() })
    }

    fn take_early(&mut self, messages: &mut Vec<Message>) {
        let Some(next) = &mut self.next else { return };
        while let Some(entry) = self.early.first_entry().filter(|entry| entry.key() <= next) {
            let (number, message) = entry.remove_entry();
            self.early_bytes -= message.cost();
            if number == *next {
                messages.push(message);
                *next += 1;
            }
        }
    }
}
