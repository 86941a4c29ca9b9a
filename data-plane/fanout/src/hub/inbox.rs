//! The hub's inbox: one ordered queue, with credit counted apart for each source.
//!
//! A push always succeeds. Publishers take their turn first, and say for which topics they wait, so
//! that the hub can tell whether a slow reader holds up anyone else.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll, Waker};

use belfry_accounting::Sender;
use belfry_protocol::presence::Entry;
use belfry_protocol::{Close, Interruption, Topic};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::{
    Answer, Connection, ConnectionId, Dispatch, Grant, JoinedChannel, Mirrored, OutgoingBroadcast,
};

/// What each source may have waiting. A round of this size already fills every write.
const CREDIT_BYTES: usize = 2 * 1024 * 1024;

/// What a command costs beside the bytes that it carries.
const COMMAND_BYTES: usize = 256;

/// Who pays for a command. One source's flood does not pause another.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Source {
    Socket,
    Http,
    /// Never made to wait here: the feeds' origins are told to pause instead.
    Peer,
    /// The same: the worker's window pauses the stream.
    Database,
    /// The same, for Postgres Changes.
    Changes,
    /// Joins, leaves, presence and replies. The hub takes these even while it holds broadcasts
    /// back, so they never wait for a slow reader.
    Control,
}

/// Bytes, by source.
pub(super) type Credit = [usize; SOURCES];
const SOURCES: usize = 6;

pub(super) enum Command {
    Publish(OutgoingBroadcast),
    Dispatch(Dispatch),
    Listen { subscription: JoinedChannel, counts_on_database: bool },
    Release { subscription: JoinedChannel, answer: Answer },
    Permit { subscription: JoinedChannel, grant: Grant },
    Track { subscription: JoinedChannel, entry: Option<Arc<Entry>>, sender: Sender },
    Mirror(Mirrored),
    Gap(Option<HashSet<Topic>>, Interruption),
    Missed(Vec<JoinedChannel>, Interruption),
    Leave(JoinedChannel),
    Interrupt { subscription: JoinedChannel, cause: Interruption },
    Send { connection: Arc<Connection>, frames: Vec<u8> },
    Close { connection: Arc<Connection>, close: Close },
    Stop,
}

impl OutgoingBroadcast {
    pub(super) fn cost(&self) -> usize {
        COMMAND_BYTES + self.topic.path.len() + self.broadcast.size()
    }
}

impl Command {
    pub(super) fn cost(&self) -> (Source, usize) {
        let carried = match self {
            Self::Publish(outgoing) => return (outgoing.source, outgoing.cost()),
            Self::Dispatch(dispatch) => return (Source::Changes, dispatch.cost()),
            Self::Release { answer: Answer { frames, .. }, .. } | Self::Send { frames, .. } => {
                frames.len()
            }
            Self::Track { entry: Some(entry), .. } => entry.meta.len(),
            _ => 0,
        };
        (Source::Control, COMMAND_BYTES + carried)
    }
}

#[derive(Default)]
pub(super) struct Inbox {
    queue: Mutex<Queue>,
    accounts: [Account; SOURCES],
    waiters: Mutex<HashMap<u64, Waiter>>,
    /// When another node last said that its readers wait for this one's.
    pub(super) others_waited_at: Mutex<Option<Instant>>,
}

#[derive(Default)]
struct Queue {
    commands: VecDeque<Command>,
    hub_task: Option<Waker>,
}

#[derive(Default)]
struct Account {
    used: AtomicUsize,
    regained_capacity: Notify,
    /// Lets waiting publishers in one at a time, in the order in which they came.
    turnstile: tokio::sync::Mutex<()>,
    waiting: AtomicUsize,
}

/// A topic, and the sender who does not want its own copy.
pub(super) type Audience = (Topic, Option<ConnectionId>);

struct Waiter {
    since: Instant,
    audiences: Vec<Audience>,
}

/// A publisher's place in the line, and then its turn. It ends when dropped.
pub struct Turn<'a> {
    inbox: &'a Inbox,
    source: Source,
    number: u64,
    _inside: Option<tokio::sync::MutexGuard<'a, ()>>,
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.inbox.waiters.lock().remove(&self.number);
        self.inbox.accounts[self.source as usize].waiting.fetch_sub(1, Ordering::SeqCst);
    }
}

impl Inbox {
    pub(super) fn push(&self, command: Command) {
        self.push_all([command]);
    }

    pub(super) fn push_all(&self, commands: impl IntoIterator<Item = Command>) {
        let mut queue = self.queue.lock();
        queue.commands.extend(commands.into_iter().inspect(|command| {
            let (source, cost) = command.cost();
            self.accounts[source as usize].used.fetch_add(cost, Ordering::SeqCst);
        }));
        let is_empty = queue.commands.is_empty();
        let hub_task = queue.hub_task.take_if(|_| !is_empty);
        drop(queue);
        hub_task.into_iter().for_each(Waker::wake);
    }

    pub(super) fn waiting(&self, source: Source) -> usize {
        self.accounts[source as usize].waiting.load(Ordering::SeqCst)
    }

    pub(super) async fn turn(&self, source: Source, audiences: Vec<Audience>) -> Turn<'_> {
        let (account, number) = (&self.accounts[source as usize], rand::random());
        account.waiting.fetch_add(1, Ordering::SeqCst);
        self.waiters.lock().insert(number, Waiter { since: Instant::now(), audiences });
        let mut turn = Turn { inbox: self, source, number, _inside: None };
        turn._inside = Some(account.turnstile.lock().await);
        self.capacity(source).await;
        turn
    }

    /// Whom the publishers that wait mean to reach, and since when the first has waited.
    pub(super) fn awaited(&self) -> (Vec<Audience>, Option<Instant>) {
        let waiters = self.waiters.lock();
        let audiences = waiters.values().flat_map(|waiter| waiter.audiences.iter().cloned());
        (audiences.collect(), waiters.values().map(|waiter| waiter.since).min())
    }

    pub(super) fn has_capacity(&self, source: Source) -> bool {
        self.accounts[source as usize].used.load(Ordering::SeqCst) < CREDIT_BYTES
    }

    pub(super) async fn capacity(&self, source: Source) {
        let regained = self.accounts[source as usize].regained_capacity.notified();
        if !self.has_capacity(source) {
            regained.await;
        }
    }

    pub(super) fn has_commands(&self) -> bool {
        !self.queue.lock().commands.is_empty()
    }

    pub(super) fn poll_ready(&self, cx: &Context<'_>) -> Poll<()> {
        let mut queue = self.queue.lock();
        if !queue.commands.is_empty() {
            return Poll::Ready(());
        }
        queue.hub_task = Some(cx.waker().clone());
        Poll::Pending
    }

    /// Swaps the waiting commands for `empty`, so that both buffers are used again.
    pub(super) fn take(&self, empty: &mut VecDeque<Command>) {
        std::mem::swap(&mut self.queue.lock().commands, empty);
    }

    /// After a panic: puts `unhandled` back in front, and counts only what waits.
    pub(super) fn reset(&self, mut unhandled: VecDeque<Command>) {
        let mut queue = self.queue.lock();
        unhandled.append(&mut queue.commands);
        let mut credit = Credit::default();
        for (source, cost) in unhandled.iter().map(Command::cost) {
            credit[source as usize] += cost;
        }
        queue.commands = unhandled;
        for (account, bytes) in self.accounts.iter().zip(credit) {
            account.used.store(bytes, Ordering::SeqCst);
            account.regained_capacity.notify_waiters();
        }
    }

    pub(super) fn repay(&self, credit: Credit) {
        for (account, bytes) in self.accounts.iter().zip(credit).filter(|(_, bytes)| *bytes > 0) {
            let before = account.used.fetch_sub(bytes, Ordering::SeqCst);
            if before >= CREDIT_BYTES && before - bytes < CREDIT_BYTES {
                account.regained_capacity.notify_waiters();
            }
        }
    }
}
