//! One channel's subscription: where each of its bindings stands, and what its client has been told.

use std::collections::BTreeSet;
use std::sync::Arc;

use belfry_fanout::{Content, Dispatch, Hub, JoinedChannel, Keeping, Recipient};
use belfry_proto::{self as proto, DatabaseFault, Outcome, Position, Start};
use belfry_protocol::{Bindings, Cursor};
use tokio::sync::watch;
use tokio::time::Instant;

use super::binding_state::{BindingState, Rows};

const SUBSCRIBED: &str = "Subscribed to PostgreSQL";

#[derive(Clone, PartialEq)]
pub(crate) enum Progress {
    Waiting,
    /// The worker tries again.
    Failing(DatabaseFault),
    /// Every later change reaches the bindings that are served, or they are told.
    Reported {
        first_error: Option<String>,
        serves_any: bool,
    },
}

pub(super) struct Entry {
    /// Its channel knows it by this. The worker's key for it changes whenever it is stated anew.
    pub(super) id: u64,
    pub(super) subscription: JoinedChannel,
    pub(super) bindings: Arc<Bindings>,
    pub(super) claims: String,
    /// By binding.
    pub(super) states: Vec<(u32, BindingState)>,
    pub(super) progress: watch::Sender<Progress>,
    /// Nothing goes to its channel, which is to rejoin first.
    pub(super) is_held: bool,
    /// When it last asked for new snapshots of its stale windows, or is due to.
    pub(super) refresh_at: Option<Instant>,
}

impl Entry {
    pub(super) fn state(&mut self, id: u32) -> Option<&mut BindingState> {
        self.states.iter_mut().find(|(own, _)| *own == id).map(|(_, state)| state)
    }

    pub(super) fn is_promised(&self) -> bool {
        self.states.iter().any(|(_, state)| state.start.is_some() || state.told == Some(Ok(())))
    }

    pub(super) fn settle(&mut self, watermark: Option<Position>) {
        for start in self.states.iter_mut().filter_map(|(_, state)| state.start.as_mut()) {
            advance(start, watermark);
        }
    }

    pub(super) fn handle_report(&mut self, outcomes: Vec<Outcome>, hub: &Hub) {
        let (mut news, mut warnings, mut snapshots) = (Vec::new(), BTreeSet::new(), Vec::new());
        let budget = self.subscription.connection.budget().clone();
        for mut reported in outcomes {
            let Some(state) = self.state(reported.binding) else { continue };
            if let (Some(start), Some(before)) = (&mut reported.start, &state.start) {
                advance(start, before.position);
            }
            state.start = reported.start.take();
            let outcome = reported.error.take().map_or(Ok(()), Err);
            if state.told.replace(outcome.clone()).as_ref() != Some(&outcome) {
                news.push(outcome);
                warnings.extend(reported.warning.take());
            }
            if reported.completes_snapshot {
                snapshots.push((state.complete_snapshot(&reported, &budget), reported));
            }
        }
        let mut told = self.states.iter().filter_map(|(_, state)| state.told.as_ref());
        let serves_any = told.clone().any(Result::is_ok);
        let first_error = told.find_map(|outcome| outcome.clone().err());
        self.is_held &= serves_any;
        if !self.is_held {
            hub.dispatch(warnings.iter().map(|warning| {
                let frame = self.subscription.channel_id.notice(warning);
                self.dispatch(&[], Content::Frames(frame), Keeping::Unkept)
            }));
            self.tell(&news, snapshots, hub);
        }
        self.progress.send_replace(Progress::Reported { serves_any, first_error });
    }

    fn tell(&self, news: &[Result<(), String>], snapshots: Vec<(Rows, Outcome)>, hub: &Hub) {
        hub.dispatch(self.notices(news.iter()));
        for (rows, Outcome { binding, key, .. }) in snapshots {
            match rows {
                Rows::Difference(events) => hub.dispatch(self.events(binding, events)),
                Rows::Whole(rows) => {
                    let (channel_id, cursor) = (&self.subscription.channel_id, Cursor::random());
                    let marker =
                        channel_id.snapshot_notice(self.bindings.with_id(binding), key, cursor);
                    hub.dispatch([
                        self.dispatch(&[binding], Content::Changes(rows.into()), Keeping::Unkept),
                        self.dispatch(
                            &[binding],
                            Content::Frames(marker),
                            Keeping::SnapshotEnd(cursor),
                        ),
                    ]);
                }
            }
        }
    }

    /// For one of its windows.
    pub(super) fn events(&self, binding: u32, events: Vec<proto::Change>) -> Option<Dispatch> {
        let content = (!events.is_empty()).then(|| Content::Changes(events.into()))?;
        Some(self.dispatch(&[binding], content, Keeping::Kept))
    }

    /// What its client has been told, for a join that takes the subscription over.
    pub(super) fn tell_again(&self, hub: &Hub) {
        hub.dispatch(self.notices(self.states.iter().filter_map(|(_, state)| state.told.as_ref())));
    }

    fn dispatch(&self, ids: &[u32], content: Content, keeping: Keeping) -> Dispatch {
        Dispatch { audience: [self.recipient(ids)].into(), content, keeping }
    }

    /// Each error, and then one ok for all that are served.
    fn notices<'a>(
        &self,
        outcomes: impl Iterator<Item = &'a Result<(), String>> + Clone,
    ) -> Option<Dispatch> {
        let errors =
            outcomes.clone().filter_map(|outcome| Some(Err(outcome.as_ref().err()?.as_str())));
        let ok = outcomes.into_iter().any(Result::is_ok).then_some(Ok(SUBSCRIBED));
        let frames: Vec<_> = errors
            .chain(ok)
            .flat_map(|notice| self.subscription.channel_id.changes_notice(notice))
            .collect();
        (!frames.is_empty()).then(|| self.dispatch(&[], Content::Frames(frames), Keeping::Unkept))
    }

    pub(super) fn recipient(&self, ids: &[u32]) -> Recipient {
        Recipient {
            subscription: self.subscription.clone(),
            ids: (!self.bindings.is_legacy).then(|| ids.into()),
        }
    }

    pub(super) fn to_proto(&self, key: u64) -> proto::Subscription {
        let bindings =
            self.bindings.distinct().zip(&self.states).map(|((id, entry), (_, state))| {
                // Without a start, it gets a snapshot.
                let start = state.start.clone().filter(|_| !state.is_stale());
                proto::Binding { id, entry: entry.to_string(), start }
            });
        let client = self.subscription.connection.id.number();
        proto::Subscription {
            key,
            client,
            claims: self.claims.clone(),
            bindings: bindings.collect(),
        }
    }
}

pub(super) fn order(position: &Position) -> (u64, u64) {
    (position.lsn, position.index)
}

fn advance(start: &mut Start, reached: Option<Position>) {
    if let Some((own, reached)) = start.position.as_mut().zip(reached)
        && own.stream_id == reached.stream_id
        && order(own) <= order(&reached)
    {
        *own = reached;
    }
}
