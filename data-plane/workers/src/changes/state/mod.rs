//! What one lane knows: its subscriptions, its place in the stream, and what it has to tell.

mod moves;

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;

use belfry_postgres::replication::Position;
use belfry_proto as proto;
use belfry_rls::{Delivery, Recipient, SubscriptionId};

use super::Worker;
use super::cursor::Cursor;
use super::lane::Lane;
use super::outgoing::Outgoing;
use super::publication::Publication;
use super::registry::Registry;
use super::warnings::Exclusions;

pub(super) struct LaneState {
    pub(super) worker: Arc<Worker>,
    pub(super) lane: Lane,
    /// The links that it has taken requests from, and has not seen close.
    links: HashSet<u64>,
    pub(super) registry: Registry,
    /// Subscriptions that are yet to be admitted, and their order.
    pub(super) waiting: HashMap<SubscriptionId, proto::Subscription>,
    pub(super) queue: VecDeque<SubscriptionId>,
    /// Bindings that are yet to have their snapshot.
    pub(super) snapshot_queue: VecDeque<Recipient>,
    /// Live queries that come from another worker or lane, which may have owed them a verification.
    pub(super) resumed_lists: Vec<Recipient>,
    pub(super) outgoing: Outgoing,
    pub(super) publication: Publication,
    pub(super) cursor: Cursor,
    pub(super) exclusions: Exclusions,
}

impl LaneState {
    pub(super) fn new(worker: Arc<Worker>, lane: Lane) -> Self {
        Self {
            worker,
            lane,
            links: HashSet::new(),
            registry: Registry::default(),
            waiting: HashMap::new(),
            queue: VecDeque::new(),
            snapshot_queue: VecDeque::new(),
            resumed_lists: Vec::new(),
            outgoing: Outgoing::default(),
            publication: Publication::default(),
            cursor: Cursor::default(),
            exclusions: Exclusions::default(),
        }
    }

    pub(super) fn has_capacity(&self) -> bool {
        !self.worker.links.lock().iter().any(|link| link.is_full())
    }

    pub(super) fn take_requests(&mut self) {
        let worker = self.worker.clone();
        let mut links = worker.links.lock();
        let is_fast = self.lane == Lane::Fast;
        let closed: Vec<_> =
            links.extract_if(.., |it| is_fast && it.closed.is_cancelled()).collect();
        for link in links.iter().chain(&closed) {
            self.links.insert(link.id);
            let requests = link.take_requests(self.lane);
            for subscription in requests.subscribe {
                let id = SubscriptionId { link: link.id, key: subscription.key };
                // Those that have a position hold the replay buffer back until they are admitted.
                if has_start(&subscription) {
                    self.queue.push_front(id)
                } else {
                    self.queue.push_back(id)
                }
                self.waiting.insert(id, subscription);
            }
            requests
                .unsubscribe
                .into_iter()
                .for_each(|key| self.remove(SubscriptionId { link: link.id, key }));
        }
        let gone = self.links.extract_if(|&id| links.iter().all(|link| link.id != id));
        for gone in Vec::from_iter(gone) {
            let waiting = self.waiting.keys().copied().filter(|id| id.link == gone);
            let ended: Vec<_> = waiting.chain(self.registry.of_link(gone)).collect();
            // Otherwise the replay buffer keeps the node's place for a while.
            if let Some(link) = closed.iter().find(|link| link.id == gone)
                && ended.is_empty()
                && !link.has_slow_subscriptions()
                && links.iter().all(|other| other.node != link.node)
            {
                worker.lease.replay_buffer.lock().forget(link.node);
            }
            if !ended.is_empty() {
                worker.trailing.keep_for(worker.lease.timings().peer_forgotten);
            }
            ended.into_iter().for_each(|id| self.remove(id));
        }
        if self.queue.len() > 2 * self.waiting.len() {
            self.queue.retain(|id| self.waiting.contains_key(id));
        }
    }

    pub(super) fn remove(&mut self, id: SubscriptionId) {
        self.waiting.remove(&id);
        self.registry.remove(id, &self.worker.subscription_table);
    }

    /// Sends what there is to tell, with `deliveries`, which are all those since `from`.
    pub(super) fn flush(&mut self, deliveries: &[Delivery], from: Position) {
        let (outgoing, to) = (std::mem::take(&mut self.outgoing), self.cursor.position());
        outgoing.gaps.0.keys().for_each(|&id| self.remove(id));
        let mut batches =
            outgoing.into_batches(deliveries, [from, to], |position| self.cursor.name(position));
        let is_filling = self.worker.lease.replay_buffer.lock().is_filling();
        let mut goes_back = Vec::new();
        for link in self.worker.links.lock().iter() {
            let batches = batches.remove(&link.id).unwrap_or_default();
            match self.lane {
                Lane::Fast => link.send(batches, self.cursor.name(to), is_filling),
                Lane::Slow => link.send_slow(batches, self.cursor.name(to)),
            }
            goes_back.extend(link.lowest_unhandled().map(|position| (link.node, position)));
        }
        let mut replay_buffer = self.worker.lease.replay_buffer.lock();
        goes_back.iter().for_each(|(node, position)| replay_buffer.take_back_ack(*node, position));
    }
}

pub(super) fn has_start(subscription: &proto::Subscription) -> bool {
    subscription.bindings.iter().any(|binding| binding.start.is_some())
}
