//! What a worker's batch does to this node's subscriptions, and what their channels get of it.

use std::sync::Arc;

use belfry_fanout::{Content, Dispatch, Hub, Keeping, Recipient};
use belfry_postgres::Visibility;
use belfry_proto::{self as proto, ChangeBatch, ListId, Verification};
use belfry_protocol::Interruption;
use belfry_workers::changes::lane::Lane;

use super::Subscriptions;
use crate::database_client::changes::binding_state::BindingState;
use crate::database_client::changes::entry::{Progress, order};

impl Subscriptions {
    pub(in crate::database_client::changes) fn handle_batch(
        &mut self,
        batch: ChangeBatch,
        hub: &Hub,
    ) {
        let lane = if batch.is_slow_lane { Lane::Slow } else { Lane::Fast };
        batch.moved.iter().for_each(|&key| self.change_lane(key, lane.other()));
        let before = self.watermarks[lane as usize];
        let ends_run = |(to, before): (proto::Position, proto::Position)| {
            to.stream_id != before.stream_id || order(&to) < order(&before)
        };
        if batch.to.zip(before).is_some_and(ends_run) {
            self.settle_lane(lane);
        }
        self.watermarks[lane as usize] = batch.to.or(before);

        for gaps in batch
            .gaps
            .chunk_by(|one, other| (one.cause, &one.sqlstate) == (other.cause, &other.sqlstate))
        {
            let ended =
                gaps.iter().filter_map(|gap| Some(self.take(gap.subscription)?.subscription));
            hub.report_missed(ended.collect(), Interruption::from(&gaps[0]));
        }
        for rows in batch.snapshots {
            let Some(entry) = self.entries.get_mut(&rows.subscription) else { continue };
            let budget = entry.subscription.connection.budget().clone();
            if entry.state(rows.binding).is_some_and(|it| !it.keep_rows(rows.rows, &budget)) {
                self.end_for_memory(rows.subscription, hub);
            }
        }
        for report in batch.reports {
            if let Some(entry) = self.entries.get_mut(&report.subscription) {
                self.unreported.remove(&report.subscription);
                entry.handle_report(report.outcomes, hub);
            }
        }
        for list in batch.verifying {
            if let Some(list) = self.state_of(list, lane).and_then(|it| it.list.as_mut()) {
                list.begin_verification();
            }
        }
        batch.verifications.into_iter().for_each(|it| self.compare(it, lane, hub));
        if let Some(fault) = batch.fault.and_then(|fault| fault.try_into().ok()) {
            for entry in self.unreported.iter().filter_map(|key| self.entries.get(key)) {
                if *entry.progress.borrow() == Progress::Waiting {
                    entry.progress.send_replace(Progress::Failing(fault));
                }
            }
        }
        self.deliver(&batch.audiences, batch.deliveries, lane, hub);
    }

    fn deliver(
        &mut self,
        audiences: &[proto::Audience],
        deliveries: Vec<proto::Delivery>,
        lane: Lane,
        hub: &Hub,
    ) {
        let is_for_lists =
            |change: &proto::Change| change.list_entry.is_some() && change.place.is_none();
        for delivery in deliveries.iter().filter(|it| it.changes.iter().any(is_for_lists)) {
            let Some(audience) = audiences.get(delivery.audience as usize) else { continue };
            self.note_in_lists(audience, &delivery.changes, lane, hub);
        }
        let (mut recipients, mut dispatches) = (vec![None; audiences.len()], Vec::new());
        for proto::Delivery { audience: index, changes } in deliveries {
            let Some(audience) = audiences.get(index as usize) else { continue };
            if changes.iter().any(|change| change.place.is_some()) {
                for list in lists(audience) {
                    dispatches.extend(self.apply_to_window(list, &changes, lane, hub));
                }
            } else {
                let audience = recipients[index as usize]
                    .get_or_insert_with(|| self.recipients(audience, lane));
                let (audience, content) = (Arc::clone(audience), Content::Changes(changes.into()));
                dispatches.push(Dispatch { audience, content, keeping: Keeping::Kept });
            }
        }
        hub.dispatch(dispatches);
    }

    fn note_in_lists(
        &mut self,
        audience: &proto::Audience,
        changes: &[proto::Change],
        lane: Lane,
        hub: &Hub,
    ) {
        for id in lists(audience) {
            let list = self.state_of(id, lane).and_then(|it| it.list.as_mut());
            if list.is_some_and(|list| !list.apply(changes)) {
                self.end_for_memory(id.subscription, hub);
            }
        }
    }

    fn apply_to_window(
        &mut self,
        id: ListId,
        changes: &[proto::Change],
        lane: Lane,
        hub: &Hub,
    ) -> Option<Dispatch> {
        let state = self.state_of(id, lane).filter(|state| !state.is_stale())?;
        let Some(events) = state.apply_to_window(changes) else {
            self.end_for_memory(id.subscription, hub);
            return None;
        };
        if state.is_stale() {
            self.schedule_refresh(id.subscription);
        }
        self.entries
            .get(&id.subscription)
            .filter(|entry| !entry.is_held)?
            .events(id.binding, events)
    }

    /// Of the live queries that differ from what the worker has found, it corrects the windows and
    /// interrupts the others.
    fn compare(&mut self, verification: Verification, lane: Lane, hub: &Hub) {
        let seen = Visibility::read(&verification.snapshot).unwrap_or_default();
        let mut outdated = Vec::new();
        for proto::ListDigest { list, digest } in verification.lists {
            let id = list.unwrap_or_default();
            let Some(state) = self.state_of(id, lane).filter(|it| !it.is_stale()) else { continue };
            // A snapshot from a worker of the release before has left no list.
            if state.list.as_mut().is_some_and(|list| !list.end_verification(&seen, digest)) {
                continue;
            }
            match &mut state.window {
                Some(window) => {
                    window.is_stale = true;
                    self.schedule_refresh(id.subscription);
                }
                None => outdated.extend(self.take(id.subscription).map(|entry| entry.subscription)),
            }
        }
        hub.report_missed(outdated, Interruption::AccessChanged);
    }

    fn end_for_memory(&mut self, key: u64, hub: &Hub) {
        let ended = self.take(key).map(|entry| entry.subscription);
        hub.report_missed(Vec::from_iter(ended), Interruption::ShortOfMemory);
    }

    /// Unless it has ended, or has left the lane.
    fn state_of(&mut self, list: ListId, lane: Lane) -> Option<&mut BindingState> {
        let is_here = self.lane_of(list.subscription) == lane;
        self.entries.get_mut(&list.subscription).filter(|_| is_here)?.state(list.binding)
    }

    fn recipients(&self, audience: &proto::Audience, lane: Lane) -> Arc<[Recipient]> {
        let mut ids = &audience.bindings[..];
        let recipient = |keys: &[u64]| {
            let ids = ids.split_off(..keys.len())?;
            let entry = self.entries.get(&keys[0])?;
            (!entry.is_held && self.lane_of(keys[0]) == lane).then(|| entry.recipient(ids))
        };
        audience.subscriptions.chunk_by(u64::eq).filter_map(recipient).collect()
    }
}

fn lists(audience: &proto::Audience) -> impl Iterator<Item = ListId> {
    let pairs = audience.subscriptions.iter().zip(&audience.bindings);
    pairs.map(|(&subscription, &binding)| ListId { subscription, binding })
}
