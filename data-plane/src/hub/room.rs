//! The subscribers of one topic on this node.

use std::sync::Arc;

use indexmap::IndexMap;

use super::outlets::Outlets;
use super::presence::{Listening, RoomPresence};
use super::run::Run;
use super::{Notice, ReaderId, Subscription};
use crate::presence::Entry;
use crate::protocol::{Broadcast, Format, Interruption};

/// What may wait for a channel whose join is not answered yet. It fits in an outbox.
const MAX_HELD_BYTES: usize = 8 * 1024 * 1024;

#[derive(Default)]
pub(super) struct Room {
    pub(super) subscribers: IndexMap<ReaderId, Subscriber>,
    /// Most rooms never use presence.
    pub(super) presence: Option<Box<RoomPresence>>,
}

pub(super) struct Subscriber {
    pub(super) subscription: Subscription,
    /// A copy of the address's, so that fan-out follows one pointer less.
    pub(super) format: Format,
    pub(super) listening: Listening,
    pub(super) entry: Option<Arc<Entry>>,
    /// Until the join is answered.
    held: Option<Box<Held>>,
    /// It has a gap, and is yet to be told.
    missed: Option<Interruption>,
    /// How many broadcasts of the run being delivered it sent and does not want.
    own_in_run: u32,
}

/// Broadcasts wait one by one, so that a replay can drop those that it has sent.
#[derive(Default)]
struct Held {
    broadcasts: Vec<Broadcast>,
    bytes: usize,
}

/// What became of a run.
#[derive(Default)]
pub(super) struct Delivered {
    pub(super) copies: usize,
    /// Copies of bytes for sockets whose format cannot carry them.
    pub(super) skipped: usize,
    pub(super) receivers: Vec<ReaderId>,
}

impl Room {
    pub(super) fn listen(&mut self, subscription: Subscription) {
        let subscriber = Subscriber {
            format: subscription.address.format,
            subscription,
            listening: Listening::No,
            entry: None,
            held: Some(Box::default()),
            missed: None,
            own_in_run: 0,
        };
        self.subscribers.insert(subscriber.subscription.reader.id, subscriber);
    }

    /// Sends the reply, then what was held. An error if the channel has missed messages meanwhile.
    pub(super) fn release(
        &mut self,
        reader: ReaderId,
        mut reply: Vec<u8>,
        outlets: &mut Outlets,
    ) -> Result<(), Interruption> {
        let Some(subscriber) = self.subscribers.get_mut(&reader) else { return Ok(()) };
        let held = subscriber.held.take().unwrap_or_default();
        for broadcast in &held.broadcasts {
            broadcast.append(&mut reply, subscriber.format, &subscriber.subscription.address.topic);
        }
        outlets.send(&subscriber.subscription.reader, reply);
        if held.bytes > MAX_HELD_BYTES {
            Err(Interruption::HeldTooLong)
        } else {
            subscriber.missed.map_or(Ok(()), Err)
        }
    }

    /// Marks every subscriber as having a gap, and names those that had none before.
    pub(super) fn mark_missed(&mut self, cause: Interruption) -> impl Iterator<Item = ReaderId> {
        let subscribers = self.subscribers.iter_mut();
        subscribers.filter_map(move |(&id, subscriber)| {
            subscriber.missed.replace(cause).is_none().then_some(id)
        })
    }

    /// Interrupts a subscriber if it is still the one that was marked, and its join is answered.
    pub(super) fn tell_of_gap(&mut self, id: ReaderId, outlets: &mut Outlets) {
        let answered = self.subscribers.get(&id).filter(|subscriber| subscriber.held.is_none());
        if let Some(cause) = answered.and_then(|subscriber| subscriber.missed) {
            self.interrupt(id, cause, outlets);
        }
    }

    /// Removes a subscriber and its presence entry.
    pub(super) fn remove(&mut self, reader: ReaderId) -> Option<Subscription> {
        self.track(reader, None);
        Some(self.subscribers.swap_remove(&reader)?.subscription)
    }

    /// The one place where a channel is told that it has missed, or will miss, messages.
    pub(super) fn interrupt(&mut self, id: ReaderId, cause: Interruption, outlets: &mut Outlets) {
        if let Some(Subscription { reader, address }) = self.remove(id) {
            outlets.send(&reader, address.interrupt(&cause.to_string()));
            reader.notify(Notice::Interrupted(address, cause));
        }
    }

    /// Names those who got a copy only if `lists_receivers`.
    pub(super) fn deliver(
        &mut self,
        mut run: Run,
        lists_receivers: bool,
        outlets: &mut Outlets,
    ) -> Delivered {
        for sender in run.publications.iter().filter_map(|publication| publication.except) {
            if let Some(subscriber) = self.subscribers.get_mut(&sender) {
                subscriber.own_in_run += 1;
            }
        }
        let mut delivered = Delivered::default();
        for (&id, subscriber) in &mut self.subscribers {
            let own = std::mem::take(&mut subscriber.own_in_run) as usize;
            let (wanted, reader) = (run.publications.len() - own, &subscriber.subscription.reader);
            let skipped = if let Some(held) = &mut subscriber.held {
                held.keep(&run, id);
                continue;
            } else if own == 0 {
                let (frames, skipped) = run.frames(subscriber.format, outlets);
                outlets.push(reader, frames);
                skipped
            } else if wanted > 0 {
                let (slices, skipped) = run.frames_except(id, subscriber.format, outlets);
                slices.into_iter().for_each(|frames| outlets.push(reader, frames));
                skipped
            } else {
                0
            };
            delivered.copies += wanted - skipped;
            delivered.skipped += skipped;
            if lists_receivers && wanted > skipped {
                delivered.receivers.push(id);
            }
        }
        delivered
    }

    /// Whether anyone but `sender` has read all that it was sent, and so would wait for more.
    pub(super) fn has_idle_reader(&self, sender: Option<ReaderId>) -> bool {
        self.subscribers.iter().any(|(&id, subscriber)| {
            Some(id) != sender && subscriber.subscription.reader.outbox.is_empty()
        })
    }
}

impl Held {
    fn keep(&mut self, run: &Run, reader: ReaderId) {
        for publication in run.publications.iter().filter(|sent| sent.except != Some(reader)) {
            self.bytes += publication.cost();
            if self.bytes <= MAX_HELD_BYTES {
                self.broadcasts.push(publication.broadcast.clone());
            }
        }
    }
}
