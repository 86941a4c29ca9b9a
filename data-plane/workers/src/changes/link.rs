//! The worker's end of one node's stream: what that has asked for, and what it is yet to be sent.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use belfry_proto::{self as proto, ChangeBatch, ChangesRequest};
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt};
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::Worker;
use super::lane::Lane;
use crate::lease::overdue_ms;

/// No more changes are checked while a node has not found room for this much.
const WINDOW_BYTES: u64 = 4 * 1024 * 1024;

pub(super) struct Link {
    pub(super) id: u64,
    pub(super) node: u64,
    /// Its node can follow a subscription into the slow lane.
    pub(super) has_lanes: bool,
    pub(super) closed: CancellationToken,
    state: Mutex<State>,
    has_output: Notify,
}

struct State {
    /// By lane.
    requests: [Requests; 2],
    /// The subscriptions in the slow lane.
    slow: HashSet<u64>,
    slow_watermark: Option<proto::Position>,
    batches: VecDeque<ChangeBatch>,
    /// Of the fast lane. It holds once `batches` have been sent.
    watermark: Option<proto::Position>,
    is_watermark_due: bool,
    /// The costs of all batches so far, and of those that the node has handled.
    queued: u64,
    handled: u64,
    /// For each batch with a report that the node has not handled: `queued` after it, and its
    /// watermark. That can lie before what the node has acknowledged.
    reported: VecDeque<(u64, proto::Position)>,
    heard_at: Instant,
}

/// A key is subscribed before it is unsubscribed, and never again. So these are bounded by the
/// node's channels, as long as they are taken.
#[derive(Default)]
pub(super) struct Requests {
    pub(super) subscribe: Vec<proto::Subscription>,
    pub(super) unsubscribe: Vec<u64>,
}

impl Link {
    pub(super) fn take_requests(&self, lane: Lane) -> Requests {
        std::mem::take(&mut self.state.lock().requests[lane as usize])
    }

    pub(super) fn slow_subscriptions(&self) -> Vec<u64> {
        self.state.lock().slow.iter().copied().collect()
    }

    pub(super) fn has_slow_subscriptions(&self) -> bool {
        !self.state.lock().slow.is_empty()
    }

    /// Tells the node that these leave the lane `from`, and gives them to the other one, unless the
    /// node has ended them meanwhile.
    pub(super) fn move_out(&self, from: Lane, mut subscriptions: Vec<proto::Subscription>) {
        let mut state = self.state.lock();
        let ended: HashSet<_> = state.requests[from as usize].unsubscribe.iter().copied().collect();
        subscriptions.retain(|subscription| !ended.contains(&subscription.key));
        let moved: Vec<_> = subscriptions.iter().map(|subscription| subscription.key).collect();
        match from {
            Lane::Fast => state.slow.extend(&moved),
            Lane::Slow => moved.iter().for_each(|key| _ = state.slow.remove(key)),
        }
        state.requests[from.other() as usize].subscribe.extend(subscriptions);
        state.push(ChangeBatch { moved, ..ChangeBatch::default() }, from);
        self.has_output.notify_one();
    }

    /// The slow lane has no heartbeat, so its watermark goes out whenever it moves.
    pub(super) fn send_slow(&self, mut batches: Vec<ChangeBatch>, to: Option<proto::Position>) {
        let mut state = self.state.lock();
        if batches.is_empty() && !state.slow.is_empty() && state.slow_watermark != to {
            batches.push(ChangeBatch { to, ..ChangeBatch::default() });
        }
        state.slow_watermark = to;
        for batch in batches {
            state.push(batch, Lane::Slow);
            self.has_output.notify_one();
        }
    }

    /// No acknowledgement counts past this, since the node has yet to hear that it goes on from there.
    pub(super) fn lowest_unhandled(&self) -> Option<proto::Position> {
        let state = self.state.lock();
        state.reported.iter().map(|&(_, position)| position).reduce(earlier)
    }

    pub(super) fn is_full(&self) -> bool {
        let state = self.state.lock();
        state.queued.saturating_sub(state.handled) >= WINDOW_BYTES
    }

    /// Without batches, the watermark waits for the next heartbeat unless it `is_urgent`.
    pub(super) fn send(
        &self,
        batches: Vec<ChangeBatch>,
        watermark: Option<proto::Position>,
        is_urgent: bool,
    ) {
        let mut state = self.state.lock();
        let has_moved = std::mem::replace(&mut state.watermark, watermark) != watermark;
        state.is_watermark_due =
            batches.is_empty() && (state.is_watermark_due || is_urgent && has_moved);
        batches.into_iter().for_each(|batch| state.push(batch, Lane::Fast));
        if state.is_watermark_due || !state.batches.is_empty() {
            self.has_output.notify_one();
        }
    }

    pub(super) fn close_if_silent(&self, now: Instant, time_limit: Duration) {
        if now.saturating_duration_since(self.state.lock().heard_at) >= time_limit {
            self.closed.cancel();
        }
    }
}

impl State {
    fn push(&mut self, mut batch: ChangeBatch, lane: Lane) {
        batch.is_slow_lane = lane == Lane::Slow;
        batch.cost = batch.encoded_len() as u64;
        self.queued += batch.cost;
        self.reported
            .extend(batch.to.filter(|_| !batch.reports.is_empty()).map(|to| (self.queued, to)));
        self.batches.push_back(batch);
    }
}

/// The task's side of a link, which closes it when dropped.
struct LinkTask {
    worker: Arc<Worker>,
    link: Arc<Link>,
    requests: BoxStream<'static, ChangesRequest>,
    heartbeat_at: Instant,
    _closing: DropGuard,
}

impl Worker {
    /// The batches for one node. They end with the worker, or with `requests`.
    pub fn follow(
        self: Arc<Self>,
        first: ChangesRequest,
        requests: BoxStream<'static, ChangesRequest>,
    ) -> BoxStream<'static, ChangeBatch> {
        let (now, closed) = (Instant::now(), self.lease.stopped.child_token());
        let state = State {
            requests: Default::default(),
            slow: HashSet::new(),
            slow_watermark: None,
            batches: VecDeque::new(),
            watermark: None,
            is_watermark_due: false,
            queued: 0,
            handled: 0,
            reported: VecDeque::new(),
            heard_at: now,
        };
        let link = Arc::new(Link {
            id: rand::random(),
            node: first.consumer,
            has_lanes: first.has_lanes,
            closed: closed.clone(),
            state: state.into(),
            has_output: Notify::new(),
        });
        let mut links = self.links.lock();
        links.iter().filter(|old| old.node == link.node).for_each(|old| old.closed.cancel());
        links.push(link.clone());
        drop(links);
        let conversation = LinkTask {
            worker: self,
            link,
            requests,
            heartbeat_at: now,
            _closing: closed.drop_guard(),
        };
        conversation.worker.lease.handle_open(first.consumer, first.position.as_ref());
        conversation.note_request(first);
        let next = |mut conversation: LinkTask| async {
            Some((conversation.next_batch().await?, conversation))
        };
        stream::unfold(conversation, next).boxed()
    }
}

impl LinkTask {
    async fn next_batch(&mut self) -> Option<ChangeBatch> {
        loop {
            // A node that is behind is always sent something, and its requests count too.
            while let Some(request) = self.requests.next().now_or_never() {
                self.handle_request(request?);
            }
            if let Some(batch) = self.due_batch().filter(|_| !self.link.closed.is_cancelled()) {
                self.heartbeat_at = Instant::now() + self.worker.lease.timings().heartbeat;
                let others_wait = self.link.is_full() && self.worker.links.lock().len() > 1;
                let mut silent_ms = self.worker.backlog_silent_ms();
                if batch.to.is_some() {
                    silent_ms = silent_ms.max(self.worker.silent_ms()).max(self.unheard_ms());
                }
                return Some(ChangeBatch { others_wait, silent_ms, ..batch });
            }
            tokio::select! {
                biased;
                () = self.link.closed.cancelled() => return None,
                request = self.requests.next() => self.handle_request(request?),
                () = self.link.has_output.notified() => {}
                () = sleep_until(self.heartbeat_at) => {}
            }
        }
    }

    /// A node answers every batch. One that is overdue may wait in vain for what it has asked for,
    /// so to that node the stream has not flowed since.
    fn unheard_ms(&self) -> u64 {
        let unheard = self.link.state.lock().heard_at.elapsed();
        overdue_ms(unheard, 2 * self.worker.lease.timings().heartbeat)
    }

    fn due_batch(&self) -> Option<ChangeBatch> {
        let mut state = self.link.state.lock();
        if let Some(batch) = state.batches.pop_front() {
            return Some(batch);
        }
        (std::mem::take(&mut state.is_watermark_due) || self.heartbeat_at <= Instant::now()).then(
            || ChangeBatch {
                to: state.watermark.filter(|_| self.worker.is_flowing()),
                fault: self.worker.error().map(|error| error.fault.into()),
                ..ChangeBatch::default()
            },
        )
    }

    fn handle_request(&self, request: ChangesRequest) {
        let acked = request.position;
        self.note_request(request);
        // Under the lock, or it could undo what an engine has just taken back.
        let mut replay_buffer = self.worker.lease.replay_buffer.lock();
        let acked = acked.map(|own| self.link.lowest_unhandled().into_iter().fold(own, earlier));
        // A subscription that the node has adopted starts before what it had acknowledged.
        acked.iter().for_each(|acked| replay_buffer.take_back_ack(self.link.node, acked));
        replay_buffer.handle_ack(self.link.node, acked.as_ref(), Instant::now());
        self.worker.lease.trimmed.notify_one();
    }

    fn note_request(&self, ChangesRequest { handled, subscribe, unsubscribe, .. }: ChangesRequest) {
        let has_news = self.link.is_full() || !subscribe.is_empty() || !unsubscribe.is_empty();
        let mut state = self.link.state.lock();
        (state.handled, state.heard_at) = (handled, Instant::now());
        while state.reported.pop_front_if(|(queued, _)| *queued <= handled).is_some() {}
        state.requests[Lane::Fast as usize].subscribe.extend(subscribe);
        for key in unsubscribe {
            let lane = if state.slow.remove(&key) { Lane::Slow } else { Lane::Fast };
            state.requests[lane as usize].unsubscribe.push(key);
        }
        if has_news {
            self.worker.wake_engines();
        }
    }
}

fn earlier(one: proto::Position, other: proto::Position) -> proto::Position {
    std::cmp::min_by_key(one, other, |position| (position.lsn, position.index))
}
