//! Answers inserts and updates that nobody of a role can be sent.

use std::time::Duration;

use belfry_proto::Action;
use tokio::time::Instant;

use super::{Batch, TableRole};
use crate::subscribers::Subscriber;
use crate::table::Table;
use crate::{Delivery, audiences, record};

/// A binding hears this often at most that a table's changes cannot be sent,
/// so that it cannot count the writes.
const REFUSAL_INTERVAL: Duration = Duration::from_secs(60);

impl TableRole {
    /// Starts the interval for those whom the last [`Self::evaluate`] refused.
    pub fn note_refusals_sent(&mut self) {
        for place in self.refused.drain(..) {
            self.subscribers[place].refused_at = Some(Instant::now());
        }
    }

    /// At most one for each binding.
    pub(super) fn refusals(&mut self, table: &Table, batch: &Batch<'_>) -> Vec<Delivery> {
        let error = match (table.key().next(), table.is_key_readable()) {
            (None, _) => record::NO_KEY,
            (_, false) => record::UNAUTHORIZED,
            _ => return Vec::new(),
        };
        let is_due =
            |it: &Subscriber| it.refused_at.is_none_or(|at| at.elapsed() >= REFUSAL_INTERVAL);
        let mut due = Vec::from_iter(self.subscribers.iter().filter(|(_, it)| is_due(it)));
        let mut refusals = Vec::new();
        for action in [Action::Insert, Action::Update] {
            let Some(change) = batch.changes.iter().rfind(|it| it.row.action == action) else {
                continue;
            };
            let mut refused = Vec::from_iter(due.extract_if(.., |(_, it)| {
                it.binding.wants(action) && it.awaits(change, batch.round)
            }));
            refused.sort_unstable_by_key(|(_, it)| it.recipient);
            self.refused.extend(refused.iter().map(|(place, _)| *place));
            refusals.push(Delivery {
                position: change.position,
                change: record::refusal(table, action, error),
                audiences: audiences(refused.iter().map(|(_, it)| it.recipient)),
            });
        }
        refusals
    }
}
