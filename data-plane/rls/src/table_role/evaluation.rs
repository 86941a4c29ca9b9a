//! Takes a batch from the catalog check to the point where its changes can be judged.

use std::time::Duration;

use belfry_postgres::{DatabaseError, Visibility, sqlstate};
use belfry_proto::{Action, Database, GapCause};
use tokio::time::{Instant, sleep};

use super::TableRole;
use crate::batch_check::{BatchCheck, Outputs, may_need_past};
use crate::derived::Generated;
use crate::executor::{Failure, PolicyExecutor};
use crate::layout::Numbers;
use crate::old_rows::Earlier;
use crate::past::{Past, TrailingSnapshot};
use crate::policy::{Policy, Rule, may_fold_claims};
use crate::shortlist::Subject;
use crate::subscribers::{Subscriber, Subscribers};
use crate::table::Table;
use crate::{Change, Delivery, Gaps};

/// The wait for a commit to become visible doubles from the first to the second.
const VISIBILITY_RETRY: [Duration; 2] = [Duration::from_micros(500), Duration::from_millis(100)];

/// Filters and owners that leave no more than this to be asked about a version need no shortlist.
const NARROW: usize = 64;

enum Attempt {
    Done(Vec<Delivery>),
    /// The commits were not visible, or a table was rewritten.
    TooEarly,
    TooLarge,
}

/// The changes of one table.
#[derive(Clone, Copy)]
pub struct Batch<'a> {
    pub database: &'a Database,
    pub changes: &'a [&'a Change],
    /// Only the subscribers of this round are served.
    pub round: Option<u64>,
    /// For the commits to become visible.
    pub visible_by: Instant,
    pub past: &'a dyn Past,
}

impl TableRole {
    /// What cannot be checked is a gap for those concerned. Only a lost database is an error.
    /// `None` if the batch is too large, and [`Self::cost`] has risen to make the next one smaller.
    /// Call [`Self::note_refusals_sent`] once the deliveries are sure to be sent.
    pub async fn evaluate(
        &mut self,
        executor: &mut PolicyExecutor,
        batch: &Batch<'_>,
        gaps: &mut Gaps,
    ) -> Result<Option<Vec<Delivery>>, DatabaseError> {
        let [mut pause, longest] = VISIBILITY_RETRY;
        let (cause, sqlstate) = loop {
            self.refused.clear();
            executor.begin().await?;
            let outcome = self.evaluate_if_visible(executor, batch, gaps).await;
            let outcome = match executor.end(outcome).await {
                Err(Failure::Rejected { sqlstate, .. })
                    if sqlstate == sqlstate::SERIALIZATION_FAILURE =>
                {
                    Ok(Attempt::TooEarly)
                }
                outcome => outcome,
            };
            match outcome {
                Ok(Attempt::Done(deliveries)) => return Ok(Some(deliveries)),
                Ok(Attempt::TooLarge) => return Ok(None),
                Ok(Attempt::TooEarly) if Instant::now() < batch.visible_by => sleep(pause).await,
                Ok(Attempt::TooEarly) => break (GapCause::Invisible, String::new()),
                Err(Failure::Rejected { sqlstate, .. })
                    if sqlstate == sqlstate::UNDEFINED_TABLE =>
                {
                    break (GapCause::Schema, sqlstate);
                }
                Err(Failure::Rejected { sqlstate, .. }) => break (GapCause::Check, sqlstate),
                Err(Failure::Database(error)) => return Err(error),
            }
            pause = longest.min(pause * 2);
        };
        self.refused.clear();
        let awaits_any = |subscriber: &Subscriber| {
            batch.changes.iter().any(|change| subscriber.awaits(change, batch.round))
        };
        for (_, subscriber) in
            self.subscribers.iter().filter(|(_, subscriber)| awaits_any(subscriber))
        {
            gaps.add(subscriber.recipient, cause, &sqlstate);
        }
        Ok(Some(Vec::new()))
    }

    async fn evaluate_if_visible(
        &mut self,
        executor: &mut PolicyExecutor,
        batch: &Batch<'_>,
        gaps: &mut Gaps,
    ) -> Result<Attempt, Failure> {
        let catalog_check = self.catalog_check(executor).await?;
        if !batch.changes.iter().all(|change| catalog_check.visibility.sees(change.commit.xid)) {
            return Ok(Attempt::TooEarly);
        }
        let (table, scope) = self.learn(executor, &catalog_check, gaps).await?;
        let batch = &Batch { changes: &self.without_truncations(batch, gaps), ..*batch };
        let sendable = Batch { changes: &sendable(&table, batch.changes), ..*batch };
        let now = &catalog_check.visibility;
        let (changes, layouts) = self.lay_out(executor, &table, &sendable, now, gaps).await?;
        if changes.is_empty() {
            self.note_snapshot(executor, now);
            return Ok(Attempt::Done(self.refusals(&table, batch)));
        }
        let (policy, _) = match &mut self.rules {
            Some(rules) => rules,
            unread => unread.insert((
                Policy::read(executor, &table, &self.role, scope).await?,
                Generated::read_all(executor, &table, scope).await?,
            )),
        };
        let mut has_shortlists = false;
        if let Some(rule) = policy.rule() {
            if let Some(query) = &rule.owners {
                self.subscribers.compute_owners(executor, &self.role, query).await?;
            }
            has_shortlists = needs_shortlists(rule, &self.subscribers);
            if has_shortlists {
                let (role, publication) = (&self.role, &batch.database.publication);
                let subject = Subject { table: &table, role, rule, publication };
                self.shortlists.prepare(executor, subject, &self.subscribers, now).await?;
            } else {
                executor.replans = !rule.is_pure && may_fold_claims(executor, table.id).await?;
            }
        }
        let was_sized_for_them = !has_shortlists && self.shortlists.breadth.take().is_some();
        if was_sized_for_them && self.subscribers.breadth() > NARROW {
            return Ok(Attempt::TooLarge);
        }
        let needs_past = |change: &Change| may_need_past(&change.row, policy, &self.subscribers);
        let reads_tables = policy.rule().is_some_and(|rule| !rule.is_pure);
        let needy = changes.iter().filter(|change| reads_tables || needs_past(change));
        let snapshot = batch.past.snapshot_before(&Vec::from_iter(needy.map(|it| it.commit.xid)));
        let mut earlier = None;
        if let Some((snapshot, last)) =
            snapshot.as_ref().zip(changes.iter().rfind(|it| needs_past(it)))
        {
            earlier = self.earlier(executor, &table, batch, (snapshot, last), now).await?;
        }
        self.note_snapshot(executor, now);

        let Some((policy, generated)) = &self.rules else { return Ok(Attempt::Done(Vec::new())) };
        let Batch { database, round, past, .. } = *batch;
        let check = BatchCheck {
            database,
            table: &table,
            role: &self.role,
            scope,
            policy,
            generated,
            layouts: &layouts,
            subscribers: &self.subscribers,
            round,
            past,
            snapshot: snapshot.as_deref(),
            earlier: earlier.as_deref(),
        };
        let shortlists = has_shortlists.then_some(&mut self.shortlists);
        let outputs = Outputs { audiences: &mut self.audiences, shortlists, gaps };
        let Some(mut deliveries) = check.run(executor, &changes, outputs).await? else {
            return Ok(Attempt::TooLarge);
        };
        deliveries.extend(self.refusals(&table, batch));
        Ok(Attempt::Done(deliveries))
    }

    /// Gives the changes whose values can be told apart, each with its layout. The others are gaps.
    async fn lay_out<'a>(
        &mut self,
        executor: &mut PolicyExecutor,
        table: &Table,
        batch: &Batch<'a>,
        now: &Visibility,
        gaps: &mut Gaps,
    ) -> Result<(Vec<&'a Change>, Vec<Numbers>), Failure> {
        let place = (table, batch.database.publication.as_str());
        let layouts =
            self.layouts.of(executor, place, batch.changes, (now, &self.subscribers)).await?;
        let mut laid_out = Vec::new();
        for (&change, numbers) in batch.changes.iter().zip(layouts) {
            match numbers {
                Some(numbers) => laid_out.push((change, numbers)),
                None => {
                    let missing =
                        self.subscribers.iter().filter(|(_, it)| it.awaits(change, batch.round));
                    missing.for_each(|(_, it)| gaps.add(it.recipient, GapCause::Schema, ""));
                }
            }
        }
        Ok(laid_out.into_iter().unzip())
    }

    /// The versions that were written from the snapshot up to `last`.
    async fn earlier(
        &mut self,
        executor: &mut PolicyExecutor,
        table: &Table,
        batch: &Batch<'_>,
        (snapshot, last): (&TrailingSnapshot, &Change),
        now: &Visibility,
    ) -> Result<Option<Vec<Earlier>>, Failure> {
        let Some(mut changes) = batch.past.changes_since(snapshot, table.id, last.position) else {
            return Ok(None);
        };
        changes.retain(|change| change.row.new.is_some());
        let (place, all) = ((table, &*batch.database.publication), changes.iter().map(|it| &**it));
        let layouts = self
            .layouts
            .of(executor, place, &Vec::from_iter(all), (now, &self.subscribers))
            .await?;
        Ok(Some(changes.into_iter().zip(layouts).collect()))
    }

    fn note_snapshot(&mut self, executor: &mut PolicyExecutor, now: &Visibility) {
        self.layouts.note_snapshot(now.clone());
        executor.note_snapshot(now);
    }

    /// A truncation sends nothing. Bindings that keep a list of rows must fetch it again.
    fn without_truncations<'a>(&self, batch: &Batch<'a>, gaps: &mut Gaps) -> Vec<&'a Change> {
        let (truncations, others): (Vec<&Change>, _) =
            batch.changes.iter().partition(|change| change.row.is_truncation());
        for truncation in truncations {
            let outdated = self.subscribers.iter().filter(|(_, subscriber)| {
                subscriber.binding.keeps_list() && subscriber.awaits(truncation, batch.round)
            });
            outdated.for_each(|(_, subscriber)| {
                gaps.add(subscriber.recipient, GapCause::Truncated, "")
            });
        }
        others
    }
}

/// Nothing is sent to a role that may not read the key, and only deletes where there is none.
fn sendable<'a>(table: &Table, changes: &[&'a Change]) -> Vec<&'a Change> {
    if !table.is_key_readable() {
        return Vec::new();
    }
    let has_key = table.key().next().is_some();
    changes
        .iter()
        .copied()
        .filter(|change| has_key || change.row.action == Action::Delete)
        .collect()
}

fn needs_shortlists(rule: &Rule, subscribers: &Subscribers) -> bool {
    let is_broad =
        subscribers.breadth() > NARROW || rule.asks_everyone() && subscribers.has_unfiltered();
    is_broad && rule.asks_each_token() && rule.statement.is_some()
}
