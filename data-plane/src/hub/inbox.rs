//! The hub's inbox: one ordered queue, with credit counted apart for each source.
//!
//! A push always succeeds and says whether to go on, so the limit can be passed by one message per
//! producer. In return every waiting broadcast is in plain view of the hub, which can then tell
//! whether a slow reader holds up anyone else.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll, Waker};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{Publication, Reader, Subscription};
use crate::presence::Entry;
use crate::protocol::{Close, Interruption, PresenceWish};

/// What each source may have waiting. A round of this size already fills every write.
const CREDIT_BYTES: usize = 2 * 1024 * 1024;

/// What a command costs beside the bytes that it carries.
const COMMAND_BYTES: usize = 256;

/// Who pays for a command. One source's flood does not pause another.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Source {
    Socket,
    Http,
    /// Joins, leaves, presence and replies. The hub takes these even while it holds broadcasts
    /// back, so they never wait for a slow reader.
    Control,
}

/// Bytes, by source.
pub(super) type Credit = [usize; 3];

pub(super) enum Command {
    Publish(Publication),
    Listen(Subscription),
    Release { subscription: Subscription, reply: Vec<u8>, wish: PresenceWish },
    Track { subscription: Subscription, entry: Option<Arc<Entry>> },
    Leave(Subscription),
    Interrupt { subscription: Subscription, cause: Interruption },
    Send { reader: Arc<Reader>, frames: Vec<u8> },
    Close { reader: Arc<Reader>, close: Close },
    Stop,
}

impl Publication {
    pub(super) fn cost(&self) -> usize {
        COMMAND_BYTES + self.topic.path.len() + self.broadcast.size()
    }
}

impl Command {
    pub(super) fn cost(&self) -> (Source, usize) {
        let carried = match self {
            Self::Publish(publication) => return (publication.source, publication.cost()),
            Self::Release { reply: frames, .. } | Self::Send { frames, .. } => frames.len(),
            Self::Track { entry: Some(entry), .. } => entry.meta.len(),
            _ => 0,
        };
        (Source::Control, COMMAND_BYTES + carried)
    }
}

#[derive(Default)]
pub(super) struct Inbox {
    queue: Mutex<Queue>,
    accounts: [Account; 3],
}

#[derive(Default)]
struct Queue {
    commands: Vec<Command>,
    hub_task: Option<Waker>,
}

#[derive(Default)]
struct Account {
    used: AtomicUsize,
    regained_room: Notify,
}

impl Inbox {
    /// Returns whether the command's source has room for more.
    pub(super) fn push(&self, command: Command) -> bool {
        let (source, cost) = command.cost();
        let used = self.accounts[source as usize].used.fetch_add(cost, Ordering::SeqCst) + cost;
        let hub_task = {
            let mut queue = self.queue.lock();
            queue.commands.push(command);
            queue.hub_task.take()
        };
        if let Some(hub_task) = hub_task {
            hub_task.wake();
        }
        used < CREDIT_BYTES
    }

    pub(super) fn has_room(&self, source: Source) -> bool {
        self.accounts[source as usize].used.load(Ordering::SeqCst) < CREDIT_BYTES
    }

    pub(super) async fn room(self: Arc<Self>, source: Source) {
        let regained = self.accounts[source as usize].regained_room.notified();
        if !self.has_room(source) {
            regained.await;
        }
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
    pub(super) fn take(&self, empty: &mut Vec<Command>) {
        std::mem::swap(&mut self.queue.lock().commands, empty);
    }

    pub(super) fn repay(&self, credit: Credit) {
        for (account, bytes) in self.accounts.iter().zip(credit).filter(|(_, bytes)| *bytes > 0) {
            let before = account.used.fetch_sub(bytes, Ordering::SeqCst);
            if before >= CREDIT_BYTES && before - bytes < CREDIT_BYTES {
                account.regained_room.notify_waiters();
            }
        }
    }
}
