//! Moves subscriptions between the lanes.
//!
//! A move is a subscription restated with its position, as after a worker's move. Its node keeps
//! the replay buffer back for it meanwhile, so it misses nothing and gets nothing twice.

use std::collections::HashMap;

use belfry_accounting::Count;
use belfry_postgres::sqlstate::QUERY_CANCELED;
use belfry_proto::{self as proto, GapCause};
use belfry_rls::SubscriptionId;
use tokio::time::Instant;

use super::LaneState;
use crate::changes::lane::Lane;
use crate::changes::registry::Bound;

impl LaneState {
    /// Whether checks are to be cut short, and repeated in the slow lane.
    pub(in crate::changes) fn has_slow_lane(&self) -> bool {
        self.lane == Lane::Fast
            && *self.worker.slow_lane_opens_at.lock() <= Instant::now()
            && self.worker.links.lock().iter().all(|link| link.has_lanes)
    }

    /// Each goes on in the other lane from where it stands in this one.
    pub(in crate::changes) fn move_out(&mut self, ids: Vec<SubscriptionId>) {
        if ids.is_empty() {
            return;
        }
        // Whatever this lane has to tell them must come first.
        self.flush(&[], self.cursor.position());
        if self.lane == Lane::Fast {
            let usage = &self.worker.lease.tenant.usage;
            usage.add(Count::SlowSubscriptions, ids.len());
            if usage.is_due_to_log("slow lane") {
                tracing::info!(tenant = %usage.tenant, "subscriptions with a slow filter or policy are checked apart from the others");
            }
        }
        let mut by_link: HashMap<u64, Vec<_>> = HashMap::new();
        for id in ids {
            let subscription = self.waiting.remove(&id).or_else(|| self.restated(id));
            by_link.entry(id.link).or_default().extend(subscription);
            self.remove(id);
        }
        for link in self.worker.links.lock().iter() {
            if let Some(subscriptions) = by_link.remove(&link.id) {
                link.move_out(self.lane, subscriptions);
            }
        }
        self.worker.wake_engines();
    }

    /// Those that have had their time in the slow lane.
    /// A passing stall may have brought them there.
    pub(in crate::changes) fn retry_in_fast_lane(&mut self) {
        let stay = self.worker.lease.timings().slow_lane;
        let due = self.registry.subscriptions.iter().filter(|(_, it)| it.since.elapsed() >= stay);
        self.move_out(due.map(|(&id, _)| id).collect());
    }

    /// Once the slow lane is so far behind that the stream would wait for it, it has a gap instead.
    pub(in crate::changes) fn end_slow_lane_if_in_the_way(&mut self) {
        let mut replay_buffer = self.worker.lease.replay_buffer.lock();
        if !replay_buffer.is_held_by_lagging() || self.registry.served().next().is_none() {
            return;
        }
        drop(replay_buffer);
        for link in self.worker.links.lock().iter() {
            for key in link.slow_subscriptions() {
                let id = SubscriptionId { link: link.id, key };
                self.outgoing.gaps.end(id, GapCause::Check, QUERY_CANCELED);
            }
        }
        self.flush(&[], self.cursor.position());
        replay_buffer = self.worker.lease.replay_buffer.lock();
        replay_buffer.pin_lagging(Some(self.cursor.position()));
    }

    fn restated(&self, id: SubscriptionId) -> Option<proto::Subscription> {
        let served = self.registry.subscriptions.get(&id)?;
        let binding = |bound: &Bound| {
            let start =
                bound.start.as_ref().filter(|_| !bound.subscribers.is_empty()).map(|start| {
                    self.cursor.stated(
                        &self.cursor.reached_by(start),
                        self.publication.fingerprint(bound.subscribers.keys().copied()),
                    )
                });
            proto::Binding { id: bound.id, entry: bound.entry.clone(), start }
        };
        Some(proto::Subscription {
            key: id.key,
            claims: served.principal.claims.to_string(),
            client: served.client,
            bindings: served.bindings.iter().map(binding).collect(),
        })
    }
}
