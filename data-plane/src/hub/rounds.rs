//! The hub's task: takes the inbox, carries out its commands, and writes the sockets.

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};
use std::future::poll_fn;
use std::ops::ControlFlow;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;

use belfry_shared::timings::Timings;
use tokio::time::{Instant, sleep_until};

use super::inbox::{Command, Credit, Inbox, Source};
use super::outlets::Outlets;
use super::room::Room;
use super::run::Run;
use super::stalls::Stalls;
use super::{Publication, Subscription};
use crate::outbox::Budget;
use crate::protocol::{Interruption, Topic};
use crate::tenant::{Count, Rate, Usage};

/// An idle hub's buffers keep room for this many commands at most.
const IDLE_CAPACITY: usize = 1024;

pub(super) struct Rounds {
    inbox: Arc<Inbox>,
    usage: Arc<Usage>,
    rooms: HashMap<Topic, Room>,
    /// Broadcasts not yet delivered. It outlasts a round only while an outbox is full.
    backlog: VecDeque<Publication>,
    /// The run being delivered, kept for its buffer.
    run: Vec<Publication>,
    /// Rooms whose presence waits out a pause.
    presence_due: BTreeSet<(Instant, Topic)>,
    outlets: Outlets,
    stalls: Stalls,
    /// Owed to the inbox for what has been done.
    credit: Credit,
}

impl Rounds {
    pub(super) fn new(
        inbox: Arc<Inbox>,
        usage: Arc<Usage>,
        budget: Arc<Budget>,
        timings: Arc<Timings>,
    ) -> Self {
        Self {
            inbox,
            usage,
            rooms: HashMap::new(),
            backlog: VecDeque::new(),
            run: Vec::new(),
            presence_due: BTreeSet::new(),
            outlets: Outlets::new(budget),
            stalls: Stalls::new(timings, Instant::now()),
            credit: Credit::default(),
        }
    }

    pub(super) async fn run(mut self) {
        let mut commands = Vec::new();
        loop {
            self.wait_for_work().await;
            self.inbox.take(&mut commands);
            for command in commands.drain(..) {
                if !matches!(command, Command::Publish(_)) {
                    self.credit[Source::Control as usize] += command.cost().1;
                    self.deliver_backlog().await;
                }
                if self.handle(command).is_break() {
                    return;
                }
            }
            commands.shrink_to(IDLE_CAPACITY);
            self.deliver_backlog().await;
            self.send_due_presence();
            self.end_round().await;
        }
    }

    /// Waits for a command, for presence to be due, or for the full outboxes to have room.
    async fn wait_for_work(&mut self) {
        // A busy hub never waits below, and must still let other tenants' tasks run.
        tokio::task::coop::consume_budget().await;
        let stalled_at = (!self.outlets.full.is_empty()).then(Instant::now);
        if stalled_at.is_none() && !self.backlog.is_empty() {
            return;
        }
        let next_presence = self.presence_due.first().map(|&(due, _)| due);
        let next_review = stalled_at.map(|_| self.stalls.next_review());
        let mut timer = pin!(next_presence.into_iter().chain(next_review).min().map(sleep_until));
        poll_fn(|cx| {
            self.outlets.full.retain(|_, reader| reader.outbox.poll_room(cx).is_pending());
            let is_ready = self.inbox.poll_ready(cx).is_ready()
                || stalled_at.is_some() && self.outlets.full.is_empty()
                || timer.as_mut().as_pin_mut().is_some_and(|timer| timer.poll(cx).is_ready());
            if is_ready { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
        if let Some(stalled_at) = stalled_at {
            self.stalls.handle_wait(stalled_at.elapsed());
        }
    }

    fn handle(&mut self, command: Command) -> ControlFlow<()> {
        match command {
            Command::Publish(publication) => self.backlog.push_back(publication),
            Command::Listen(subscription) => {
                let topic = subscription.address.topic.clone();
                self.rooms.entry(topic).or_default().listen(subscription);
            }
            Command::Release { subscription, reply, wish } => {
                let id = subscription.reader.id;
                self.in_room(&subscription, |room, outlets| {
                    match room.release(id, reply, outlets) {
                        Ok(()) => room.listen_to_presence(id, wish),
                        Err(cause) => room.interrupt(id, cause, outlets),
                    }
                });
            }
            Command::Track { subscription, entry } => {
                self.in_room(&subscription, |room, _| room.track(subscription.reader.id, entry));
            }
            Command::Leave(subscription) => {
                self.in_room(&subscription, |room, _| drop(room.remove(subscription.reader.id)));
            }
            Command::Interrupt { subscription, cause } => {
                let id = subscription.reader.id;
                self.in_room(&subscription, |room, outlets| room.interrupt(id, cause, outlets));
            }
            Command::Send { reader, frames } => self.outlets.send(&reader, frames),
            Command::Close { reader, close } => reader.outbox.close(close),
            Command::Stop => return ControlFlow::Break(()),
        }
        ControlFlow::Continue(())
    }

    fn in_room(&mut self, of: &Subscription, change: impl FnOnce(&mut Room, &mut Outlets)) {
        if let Some(room) = self.rooms.get_mut(&of.address.topic) {
            change(room, &mut self.outlets);
            self.settle(&of.address.topic);
        }
    }

    /// After a change to a room: forgets it if it is empty, or sees that its presence goes out.
    fn settle(&mut self, topic: &Topic) {
        let Some(room) = self.rooms.get_mut(topic) else { return };
        if room.subscribers.is_empty() {
            self.rooms.remove(topic);
        } else if let Some(due) = room.presence_due() {
            if due <= Instant::now() {
                self.usage.add(Count::PresenceEvents, room.send_presence(topic, &mut self.outlets));
            } else {
                self.presence_due.insert((due, topic.clone()));
            }
        }
    }

    fn send_due_presence(&mut self) {
        while self.presence_due.first().is_some_and(|&(due, _)| due <= Instant::now())
            && let Some((_, topic)) = self.presence_due.pop_first()
        {
            self.settle(&topic);
        }
    }

    /// Delivers broadcasts until none is left or an outbox stays full.
    async fn deliver_backlog(&mut self) {
        loop {
            if self.outlets.is_round_over() {
                self.end_round().await;
            }
            if self.backlog.is_empty() || !self.outlets.full.is_empty() {
                return;
            }
            self.deliver_run();
        }
    }

    fn deliver_run(&mut self) {
        self.run.extend(self.backlog.drain(..Run::length(&self.backlog)));
        if let Some(Publication { topic, .. }) = self.run.first()
            && let Some(room) = self.rooms.get_mut(topic)
        {
            let is_over_rate = self.usage.is_tripped(Rate::Events);
            let delivered = room.deliver(Run::new(&self.run), is_over_rate, &mut self.outlets);
            self.usage.add(Count::Events, delivered.copies);
            self.usage.add(Count::UndeliverableBytes, delivered.skipped);
            if is_over_rate {
                for reader in delivered.receivers {
                    room.interrupt(reader, Interruption::EventRate, &mut self.outlets);
                }
                self.settle(&topic.clone());
            }
        }
        for publication in self.run.drain(..) {
            self.credit[publication.source as usize] += publication.cost();
            if let Some((sender, ack)) = publication.ack {
                self.outlets.send(&sender, ack);
            }
        }
    }

    async fn end_round(&mut self) {
        // Repaid first, so that publishers fill the next round while this one is written.
        self.inbox.repay(std::mem::take(&mut self.credit));
        self.usage.add(Count::OutputBytes, std::mem::take(&mut self.outlets.bytes_pushed));
        self.outlets.flush().await;
        if self.backlog.is_empty() {
            self.backlog.shrink_to(IDLE_CAPACITY);
        }
        if !self.outlets.full.is_empty() && self.stalls.next_review() <= Instant::now() {
            self.close_slow_readers();
        }
    }

    fn close_slow_readers(&mut self) {
        let waiting: HashSet<_> =
            self.backlog.iter().map(|sent| (&sent.topic, sent.except)).collect();
        let others_wait = waiting.into_iter().any(|(topic, sender)| {
            self.rooms.get(topic).is_some_and(|room| room.has_idle_reader(sender))
        });
        let full = self.outlets.full.iter().map(|(&id, reader)| (id, reader.outbox.written()));
        for id in self.stalls.review(Instant::now(), full, others_wait) {
            if let Some(reader) = self.outlets.full.remove(&id) {
                reader.outbox.close_as_too_slow();
            }
        }
    }
}
