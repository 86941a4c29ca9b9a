//! Evaluates the policies on row versions, per identity and batch.
//!
//! The policies' own expressions are evaluated over the images. What they read of other rows is as
//! of the transaction's snapshot, and no snapshot is the commit's own. So `new_versions` and
//! `old_versions` ask in the present and in the trailing snapshot, and where the answers differ,
//! the stream's `writes` may show which held at the commit.

mod audiences;
mod new_versions;
mod old_versions;
mod reads;
mod writes;

use belfry_proto::GapCause;

use crate::executor::{Failure, PolicyExecutor};
use crate::image::Image;
use crate::index::SubscriberId;
use crate::past::{Past, TrailingSnapshot};
use crate::policy::Rule;
use crate::query_batch::QueryBatch;
use crate::row_query::RowQuery;
use crate::shortlist::Refusals;
use crate::subscribers::Subscribers;
use crate::table::Table;
use crate::versions::Origin;
use crate::{Change, Gaps};

pub(crate) use audiences::RecentAudiences;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Decision {
    Admitted,
    /// It could select an earlier version of the row, and may learn that the row has gone.
    KeyAlone,
    Hidden,
    Unsure,
}

/// A version, and the subscribers for whom it is to be checked.
pub(crate) struct VersionCheck<'a> {
    pub change: &'a Change,
    pub image: &'a Image<'a>,
    /// Of the change's old version.
    pub origin: Origin<'a>,
    /// By place.
    pub(crate) decisions: Vec<(SubscriberId, Decision)>,
}

pub(crate) struct PolicyEvaluator<'a> {
    pub executor: &'a mut PolicyExecutor,
    pub table: &'a Table,
    pub rule: &'a Rule,
    pub role: &'a str,
    /// The catalog version that the catalog check found.
    pub(crate) scope: &'a str,
    pub subscribers: &'a Subscribers,
    pub past: &'a dyn Past,
    pub snapshot: Option<&'a TrailingSnapshot>,
    pub audiences: &'a mut RecentAudiences,
    /// If refusals are to be remembered.
    pub refusals: Option<&'a mut Refusals>,
    pub gaps: &'a mut Gaps,
}

impl<'a> PolicyEvaluator<'a> {
    fn consult_owners(&self, checks: &mut [VersionCheck<'_>]) {
        let Some(owners) = &self.rule.owners else { return };
        for check in checks {
            for (place, decision) in &mut check.decisions {
                match self.subscribers[*place].ownership.covers(check.image) {
                    Some(false) => *decision = Decision::Hidden,
                    Some(true) if owners.is_exact => *decision = Decision::Admitted,
                    _ => {}
                }
            }
        }
    }

    /// Settles what is unsure, where the image has what the policies need.
    /// False if there was nothing to ask.
    async fn ask_policy(&mut self, checks: &mut [VersionCheck<'_>]) -> Result<bool, Failure> {
        let Self { rule, subscribers, .. } = *self;
        let Some(statement) = &rule.statement else { return Ok(false) };
        let identity = |place: SubscriberId| {
            if rule.depends_on_claims { subscribers[place].identity } else { 0 }
        };
        let (mut batch, tuples) = self.gather(checks, identity, |image| image.tuple(&rule.columns));
        // The policy's text may name what the role cannot, although a `SELECT` works.
        if batch.is_empty() || batch.ask(self.executor, self.role, statement).await? {
            return Ok(false);
        }
        self.settle(checks, &tuples, |place, tuple| batch.admits(identity(place), tuple));
        Ok(true)
    }

    /// Settles what is unsure by a real `SELECT` of the row as each subscriber.
    async fn select_rows(
        &mut self,
        query: &RowQuery<'_>,
        checks: &mut [VersionCheck<'_>],
    ) -> Result<(), Failure> {
        let subscribers = self.subscribers;
        let identity = |place: SubscriberId| subscribers[place].identity;
        let (mut batch, tuples) = self.gather(checks, identity, |it| Some(query.tuple(it, &[])));
        if !batch.is_empty() {
            batch.ask(self.executor, self.role, &query.finding(self.scope)).await?;
            self.settle(checks, &tuples, |place, tuple| batch.admits(identity(place), tuple));
        }
        Ok(())
    }

    fn settle<'b>(
        &mut self,
        checks: &mut [VersionCheck<'_>],
        tuples: &[Option<usize>],
        admits: impl Fn(SubscriberId, usize) -> Result<bool, &'b str>,
    ) {
        for (check, tuple) in checks.iter_mut().zip(tuples) {
            let Some(tuple) = *tuple else { continue };
            check.revise(Decision::Unsure, |place| match admits(place, tuple) {
                Ok(true) => Decision::Admitted,
                Ok(false) => Decision::Hidden,
                Err(sqlstate) => {
                    self.gaps.add(self.subscribers[place].recipient, GapCause::Check, sqlstate);
                    Decision::Hidden
                }
            });
        }
    }

    /// Whether the trailing snapshot is from before the change.
    fn has_past(&self, change: &Change) -> bool {
        self.snapshot.is_some_and(|snapshot| !snapshot.seen.sees(change.commit.xid))
    }

    /// False if there is no trailing snapshot. The executor is then in the present.
    async fn restart_in_past(&mut self) -> Result<bool, Failure> {
        match self.snapshot {
            Some(snapshot) => self.executor.restart_in(snapshot).await,
            None => Ok(false),
        }
    }
    /// The questions for what is unsure, and the number of each check's tuple.
    fn gather(
        &self,
        checks: &[VersionCheck<'_>],
        identity: impl Fn(SubscriberId) -> u64,
        tuple_of: impl Fn(&Image) -> Option<String>,
    ) -> (QueryBatch<'a>, Vec<Option<usize>>) {
        let (mut batch, mut tuples) = (QueryBatch::default(), Vec::new());
        for check in checks {
            let tuple = check.has(Decision::Unsure).then(|| tuple_of(check.image)).flatten();
            let tuple = tuple.map(|tuple| batch.number(tuple));
            for (place, tuple) in check.with(Decision::Unsure).zip(tuple.iter().cycle()) {
                batch.add(identity(place), Some(&self.subscribers[place]), *tuple);
            }
            tuples.push(tuple);
        }
        (batch, tuples)
    }
}

impl VersionCheck<'_> {
    pub(crate) fn decision(&self, place: SubscriberId) -> Decision {
        self.find(place).unwrap_or(Decision::Hidden)
    }

    fn find(&self, place: SubscriberId) -> Option<Decision> {
        let at = self.decisions.binary_search_by_key(&place, |&(own, _)| own).ok()?;
        Some(self.decisions[at].1)
    }

    pub(crate) fn set(&mut self, place: SubscriberId, decision: Decision) {
        if let Ok(at) = self.decisions.binary_search_by_key(&place, |&(own, _)| own) {
            self.decisions[at].1 = decision;
        }
    }

    pub(crate) fn with(&self, decision: Decision) -> impl Iterator<Item = SubscriberId> {
        self.decisions.iter().filter(move |(_, own)| *own == decision).map(|&(place, _)| place)
    }

    fn has(&self, decision: Decision) -> bool {
        self.with(decision).next().is_some()
    }

    fn revise(&mut self, from: Decision, mut to: impl FnMut(SubscriberId) -> Decision) {
        for (place, decision) in self.decisions.iter_mut().filter(|(_, own)| *own == from) {
            *decision = to(*place);
        }
    }

    fn unanswered(&self) -> Self {
        self.reopen(|_, _| true)
    }

    /// A further question on the same version, for the subscribers that `is_asked` picks.
    fn reopen(&self, is_asked: impl Fn(SubscriberId, Decision) -> bool) -> Self {
        let asked = self.decisions.iter().filter(|&&(place, decision)| is_asked(place, decision));
        Self { decisions: asked.map(|&(place, _)| (place, Decision::Unsure)).collect(), ..*self }
    }
}

fn has_any(checks: &[VersionCheck], decision: Decision) -> bool {
    checks.iter().any(|check| check.has(decision))
}
