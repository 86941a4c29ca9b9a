//! Local fan-out: one task per tenant, which alone knows the tenant's rooms.
//!
//! Publishers append to its inbox and touch no subscriber. The task works in rounds: it takes the
//! whole inbox, joins neighbouring broadcasts of a topic into one shared chunk, and writes each
//! socket once. What arrives meanwhile is the next round, so batches grow with load and no timer
//! adds delay.
//!
//! Every frame of a channel passes through here, which keeps them in order. Only heartbeats do not.

mod inbox;
mod outlets;
mod presence;
mod reader;
mod room;
mod rounds;
mod run;
mod stalls;

use std::sync::Arc;

use belfry_shared::timings::Timings;

use crate::outbox::Budget;
use crate::presence::Entry;
use crate::protocol::{Address, Broadcast, Close, Interruption, PresenceWish, Topic};
use crate::tenant::Usage;
use inbox::{Command, Inbox};

pub(crate) use inbox::Source;
pub(crate) use reader::{Notice, Reader, ReaderId};

/// A broadcast on its way to a topic.
pub(crate) struct Publication {
    pub(crate) topic: Topic,
    pub(crate) broadcast: Broadcast,
    pub(crate) source: Source,
    /// A sender that does not want its own copy.
    pub(crate) except: Option<ReaderId>,
    /// A frame for the sender, which follows its own copy.
    pub(crate) ack: Option<(Arc<Reader>, Vec<u8>)>,
}

/// One join of one socket, as the hub is told of it.
#[derive(Clone)]
pub(crate) struct Subscription {
    pub(crate) reader: Arc<Reader>,
    pub(crate) address: Arc<Address>,
}

/// The way to a tenant's hub. No method waits, so callers ask for room where their work could pile up.
pub(crate) struct Hub(Arc<Inbox>);

impl Hub {
    /// The future is the hub's task. It ends once the `Hub` is dropped.
    pub(crate) fn new(
        usage: Arc<Usage>,
        budget: Arc<Budget>,
        timings: Arc<Timings>,
    ) -> (Self, impl Future<Output = ()>) {
        let inbox = Arc::new(Inbox::default());
        (Self(inbox.clone()), rounds::Rounds::new(inbox, usage, budget, timings).run())
    }

    /// Returns whether its source has room for more.
    pub(crate) fn publish(&self, publication: Publication) -> bool {
        self.0.push(Command::Publish(publication))
    }

    pub(crate) fn has_room(&self, source: Source) -> bool {
        self.0.has_room(source)
    }

    /// Resolves once `source` has had room, so that no waiter starves behind another.
    pub(crate) fn room(&self, source: Source) -> impl Future<Output = ()> + use<> {
        self.0.clone().room(source)
    }

    /// From here on the topic's broadcasts are held for the subscription.
    pub(crate) fn listen(&self, subscription: Subscription) {
        self.0.push(Command::Listen(subscription));
    }

    /// Sends the join's reply, then what was held, and lets the rest flow.
    pub(crate) fn release(&self, subscription: Subscription, reply: Vec<u8>, wish: PresenceWish) {
        self.0.push(Command::Release { subscription, reply, wish });
    }

    /// Replaces or removes the subscription's presence entry.
    pub(crate) fn track(&self, subscription: Subscription, entry: Option<Arc<Entry>>) {
        self.0.push(Command::Track { subscription, entry });
    }

    pub(crate) fn leave(&self, subscription: Subscription) {
        self.0.push(Command::Leave(subscription));
    }

    /// Drops the subscription and makes its client rejoin. Its socket gets a [`Notice`].
    pub(crate) fn interrupt(&self, subscription: Subscription, cause: Interruption) {
        self.0.push(Command::Interrupt { subscription, cause });
    }

    /// Sends frames after all that the hub was given before.
    pub(crate) fn send(&self, reader: &Arc<Reader>, frames: Vec<u8>) {
        self.0.push(Command::Send { reader: reader.clone(), frames });
    }

    /// Closes a socket after all that the hub was given before.
    pub(crate) fn close(&self, reader: &Arc<Reader>, close: Close) {
        self.0.push(Command::Close { reader: reader.clone(), close });
    }
}

impl Drop for Hub {
    fn drop(&mut self) {
        self.0.push(Command::Stop);
    }
}
