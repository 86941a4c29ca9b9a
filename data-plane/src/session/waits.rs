//! What a socket's topics wait for, such as a join or a policy's answer.
//!
//! A wait runs beside the socket's other traffic. Only its own topic's later messages are kept back.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Context, Poll};

use belfry_protocol::decoder::Message;
use belfry_protocol::{Bindings, ChannelId};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use super::Session;

/// The socket is not read while this much is kept back.
const MAX_DEFERRED_BYTES: usize = 1024 * 1024;

/// What a deferred message costs beside its bytes.
const DEFERRED_OVERHEAD: usize = 64;

#[derive(Default)]
pub(super) struct Waits {
    pending: Vec<Wait>,
    /// Messages whose wait is over, to be handled before any new one.
    released: VecDeque<Deferred>,
    deferred_bytes: usize,
}

pub(super) struct PendingJoin {
    /// Its token's.
    pub(super) sub: Option<Box<str>>,
    pub(super) channel_id: Arc<ChannelId>,
    pub(super) bindings: Option<Arc<Bindings>>,
}

pub(super) enum Purpose {
    Join(PendingJoin),
    Answer,
    /// For something to tell the channel. It keeps nothing back, and ends with the channel.
    Notice,
}

type Continuation = Box<dyn FnOnce(&mut Session) + Send>;

struct Wait {
    topic: Arc<str>,
    purpose: Purpose,
    future: BoxFuture<'static, Continuation>,
    deferred: Vec<Deferred>,
}

pub(super) enum Deferred {
    Text(Box<str>),
    Binary(Box<[u8]>),
}

impl Session {
    /// Runs `continuation` on what `future` gives, and only then handles what was kept back.
    pub(super) fn wait<T: Send + 'static>(
        &mut self,
        topic: &Arc<str>,
        purpose: Purpose,
        future: impl Future<Output = T> + Send + 'static,
        continuation: impl FnOnce(&mut Self, T) + Send + 'static,
    ) {
        let future = future.map(|outcome| {
            Box::new(|session: &mut Self| continuation(session, outcome)) as Continuation
        });
        self.waits.pending.push(Wait {
            topic: topic.clone(),
            purpose,
            future: future.boxed(),
            deferred: Vec::new(),
        });
    }

    pub(super) fn poll_waits(&mut self, cx: &mut Context<'_>) {
        let mut index = 0;
        while let Some(wait) = self.waits.pending.get_mut(index) {
            let Poll::Ready(continuation) = wait.future.poll_unpin(cx) else {
                index += 1;
                continue;
            };
            let Wait { deferred, .. } = self.waits.pending.remove(index);
            self.waits.pending.shrink_to(2 * self.waits.pending.len());
            // They came before any released message that has not been handled yet.
            deferred.into_iter().rev().for_each(|message| self.waits.released.push_front(message));
            continuation(self);
            // The continuation may have added waits, or cancelled some.
            index = 0;
        }
    }
}

impl Waits {
    pub(super) fn joins(&self) -> impl Iterator<Item = &PendingJoin> {
        self.pending.iter().filter_map(|wait| match &wait.purpose {
            Purpose::Join(join) => Some(join),
            _ => None,
        })
    }

    pub(super) fn deferred_bytes(&self) -> usize {
        self.deferred_bytes
    }

    pub(super) fn is_congested(&self) -> bool {
        self.deferred_bytes >= MAX_DEFERRED_BYTES
    }

    pub(super) fn cancel_notices(&mut self, topic: &str) {
        self.pending
            .retain(|wait| !matches!(wait.purpose, Purpose::Notice) || *wait.topic != *topic);
    }

    /// Keeps the message for later if its topic waits, and says whether it did.
    pub(super) fn defer(&mut self, topic: &str, message: Message) -> bool {
        let keeps_back =
            |wait: &&mut Wait| !matches!(wait.purpose, Purpose::Notice) && *wait.topic == *topic;
        let Some(wait) = self.pending.iter_mut().find(keeps_back) else { return false };
        let deferred = match message {
            Message::Text(text) => Deferred::Text(text.into()),
            Message::Binary(bytes) => Deferred::Binary(bytes.into()),
        };
        self.deferred_bytes += deferred.cost();
        wait.deferred.push(deferred);
        true
    }

    pub(super) fn next_deferred(&mut self) -> Option<Deferred> {
        let deferred = self.released.pop_front()?;
        self.deferred_bytes -= deferred.cost();
        Some(deferred)
    }
}

impl Deferred {
    pub(super) fn as_message(&self) -> Message<'_> {
        match self {
            Self::Text(text) => Message::Text(text),
            Self::Binary(bytes) => Message::Binary(bytes),
        }
    }

    fn cost(&self) -> usize {
        DEFERRED_OVERHEAD
            + match self {
                Self::Text(text) => text.len(),
                Self::Binary(bytes) => bytes.len(),
            }
    }
}
