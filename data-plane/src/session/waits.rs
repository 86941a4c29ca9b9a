//! What a socket's topics wait for, such as a join or a policy's answer.
//!
//! A wait runs beside the socket's other traffic.
//! Only its own topic's later messages are kept back.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Context, Poll};

use belfry_protocol::decoder::Message;
use belfry_protocol::{Bindings, ChannelId};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;

/// The socket is not read while this much is kept back.
const MAX_DEFERRED_BYTES: usize = 1024 * 1024;

/// What a deferred message costs beside its bytes.
const DEFERRED_OVERHEAD: usize = 64;

/// `S` is what a wait's continuation is given.
pub(super) struct Waits<S> {
    pending: Vec<Wait<S>>,
    /// The whole socket is not read until this is done.
    pub(super) pause: Option<BoxFuture<'static, ()>>,
    /// Messages whose wait is over, to be handled before any new one.
    released: VecDeque<Deferred>,
    deferred_bytes: usize,
}

pub(super) struct PendingJoin {
    pub(super) token: Arc<str>,
    /// Both are its token's.
    pub(super) sub: Option<Box<str>>,
    pub(super) issued_at: Option<i64>,
    pub(super) channel_id: Arc<ChannelId>,
    pub(super) bindings: Option<Arc<Bindings>>,
}

pub(super) enum Purpose {
    Join(PendingJoin),
    /// For the keys that a message's token needs.
    Keys,
    /// For an answer to the channel.
    Answer,
    /// The same, once that channel has ended. It must not keep a rejoin back.
    LateAnswer,
    /// For something to tell the channel. It keeps nothing back, and ends with the channel.
    Notice,
}

type Continuation<S> = Box<dyn FnOnce(&mut S) + Send>;

struct Wait<S> {
    topic: Arc<str>,
    purpose: Purpose,
    future: BoxFuture<'static, Continuation<S>>,
    deferred: Vec<Deferred>,
}

pub(super) enum Deferred {
    Text(Box<str>),
    Binary(Box<[u8]>),
}

impl<S> Default for Waits<S> {
    fn default() -> Self {
        Self { pending: Vec::new(), pause: None, released: VecDeque::new(), deferred_bytes: 0 }
    }
}

impl<S: 'static> Waits<S> {
    /// `continuation` is to run on what `future` gives, before what was kept back is handled.
    pub(super) fn add<T: Send + 'static>(
        &mut self,
        topic: &Arc<str>,
        purpose: Purpose,
        future: impl Future<Output = T> + Send + 'static,
        continuation: impl FnOnce(&mut S, T) + Send + 'static,
    ) {
        let future = future.map(|outcome| {
            Box::new(|state: &mut S| continuation(state, outcome)) as Continuation<S>
        });
        let (topic, future) = (topic.clone(), future.boxed());
        self.pending.push(Wait { topic, purpose, future, deferred: Vec::new() });
    }

    /// The continuation of the first wait that is over.
    pub(super) fn poll_finished(&mut self, cx: &mut Context<'_>) -> Option<Continuation<S>> {
        for index in 0..self.pending.len() {
            if let Poll::Ready(continuation) = self.pending[index].future.poll_unpin(cx) {
                let Wait { deferred, .. } = self.pending.remove(index);
                self.pending.shrink_to(2 * self.pending.len());
                self.release(deferred);
                return Some(continuation);
            }
        }
        None
    }

    /// They came before any released message that has not been handled yet.
    fn release(&mut self, deferred: Vec<Deferred>) {
        deferred.into_iter().rev().for_each(|message| self.released.push_front(message));
    }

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

    pub(super) fn handle_channel_end(&mut self, topic: &str) {
        self.pending
            .retain(|wait| !matches!(wait.purpose, Purpose::Notice) || *wait.topic != *topic);
        let mut deferred = Vec::new();
        for wait in &mut self.pending {
            if matches!(wait.purpose, Purpose::Answer) && *wait.topic == *topic {
                wait.purpose = Purpose::LateAnswer;
                deferred.append(&mut wait.deferred);
            }
        }
        self.release(deferred);
    }

    /// Keeps the message for later if its topic waits, and says whether it did.
    pub(super) fn defer(&mut self, topic: &str, message: Message) -> bool {
        let keeps_back = |wait: &&mut Wait<S>| {
            !matches!(wait.purpose, Purpose::Notice | Purpose::LateAnswer) && *wait.topic == *topic
        };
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

#[cfg(test)]
mod tests {
    use std::task::Waker;

    use tokio::sync::oneshot;

    use super::*;

    #[test]
    fn only_a_waiting_topics_messages_are_kept_back_and_they_follow_its_continuation() {
        let (mut waits, mut log) = (Waits::<Vec<u8>>::default(), Vec::new());
        let (answer, answered) = oneshot::channel();
        waits.add(&"a".into(), Purpose::Answer, answered, |log, answer| log.extend(answer));
        waits.add(&"b".into(), Purpose::Notice, std::future::pending(), |_, ()| {});
        let kept =
            [("a", "1"), ("b", "2"), ("a", "3")].map(|(on, it)| waits.defer(on, Message::Text(it)));
        let cx = &mut Context::from_waker(Waker::noop());
        assert_eq!(kept, [true, false, true]);
        assert!(waits.poll_finished(cx).is_none() && waits.next_deferred().is_none());

        answer.send(7).unwrap();
        waits.poll_finished(cx).unwrap()(&mut log);
        assert_eq!(log, [7]);
        for text in ["1", "3"] {
            assert_eq!(waits.next_deferred().unwrap().as_message(), Message::Text(text));
        }
        assert_eq!(waits.deferred_bytes(), 0);
    }

    #[test]
    fn an_answer_to_a_channel_that_has_ended_keeps_nothing_back_and_still_comes() {
        let (mut waits, mut log) = (Waits::<Vec<u8>>::default(), Vec::new());
        let (answer, answered) = oneshot::channel();
        waits.add(&"a".into(), Purpose::Answer, answered, |log, answer| log.extend(answer));
        waits.add(&"b".into(), Purpose::Answer, std::future::pending(), |_, ()| {});
        assert!(waits.defer("a", Message::Text("push")));

        waits.handle_channel_end("a");
        assert_eq!(waits.next_deferred().unwrap().as_message(), Message::Text("push"));
        assert_eq!(["a", "b"].map(|on| waits.defer(on, Message::Text("join"))), [false, true]);
        answer.send(7).unwrap();
        waits.poll_finished(&mut Context::from_waker(Waker::noop())).unwrap()(&mut log);
        assert_eq!(log, [7]);
    }
}
