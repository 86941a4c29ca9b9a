//! The subscribers that a change may concern, by the indexes and their filters.

use belfry_proto::{Action, GapCause};

use super::shortlists::Listed;
use super::{BatchCheck, Case};
use crate::decisions::{Decision, VersionCheck};
use crate::executor::{Failure, PolicyExecutor};
use crate::image::Image;
use crate::index::SubscriberId;
use crate::policy::Policy;
use crate::predicate::{FilterQuery, FilterResults, Predicate};
use crate::shortlist::Shortlist;
use crate::subscribers::Subscriber;
use crate::versions::Versions;
use crate::{Change, Gaps};

/// For each version, in order: those whose filter it passes, or might if it had every column.
/// A filter with a pattern is not tried yet.
#[derive(Default)]
pub(super) struct Candidates {
    pub new: Vec<SubscriberId>,
    pub old: Vec<SubscriberId>,
}

impl BatchCheck<'_> {
    pub(super) async fn cases<'a>(
        &'a self,
        executor: &mut PolicyExecutor,
        changes: &[(&'a Change, &'a Versions<'a>)],
        listed: &[Listed],
        gaps: &mut Gaps,
    ) -> Result<Vec<Case<'a>>, Failure> {
        let (mut filter_query, mut cases) = (FilterQuery::default(), Vec::new());
        let unlisted = Listed::default();
        for (at, &(change, versions)) in changes.iter().enumerate() {
            let listed = listed.get(at).unwrap_or(&unlisted);
            let candidates = self.candidates(change, versions, listed, &mut filter_query);
            cases.push(Case { change, versions, candidates });
        }
        let findings = filter_query.ask(executor).await?;
        for Case { versions, candidates, .. } in &mut cases {
            for (image, places) in
                [(&versions.new, &mut candidates.new), (&versions.old, &mut candidates.old)]
            {
                image.iter().for_each(|image| self.keep_passing(places, image, &findings, gaps));
            }
        }
        Ok(cases)
    }

    /// From the indexes. What Postgres must evaluate of their filters goes into `filter_query`.
    fn candidates<'a>(
        &'a self,
        change: &Change,
        each: &'a Versions,
        listed: &Listed,
        filter_query: &mut FilterQuery<'a>,
    ) -> Candidates {
        if matches!(self.policy, Policy::AdmitsNone) {
            return Candidates::default();
        }
        let mut find = |image: Option<&'a Image>,
                        list: &Shortlist,
                        wants: &dyn Fn(&Subscriber) -> bool| {
            let Some(image) = image else { return Vec::new() };
            let mut places = self.subscribers.find(image, list.as_deref());
            places.retain(|&place| {
                let subscriber = &self.subscribers[place];
                subscriber.awaits(change, self.round)
                    && wants(subscriber)
                    && subscriber.ownership.covers(image) != Some(false)
            });
            for predicate in places.iter().filter_map(|&it| self.subscribers[it].predicate.as_ref())
            {
                if predicate.needs_postgres && !predicate.has_pattern {
                    filter_query.add(predicate, image);
                }
            }
            places
        };
        let action = change.row.action;
        let new = find(each.new.as_ref(), &listed.new, &|it| it.binding.checks_new(action));
        let old = find(self.sought_old(change, each), &listed.old, &|it| match action {
            Action::Delete => it.binding.wants(action),
            _ => it.binding.wants_leaves,
        });
        Candidates { new, old }
    }

    fn keep_passing(
        &self,
        places: &mut Vec<SubscriberId>,
        image: &Image,
        findings: &FilterResults,
        gaps: &mut Gaps,
    ) {
        // Neighbours often have the same filter.
        let mut last = None;
        places.retain(|&place| {
            let subscriber = &self.subscribers[place];
            let Some(predicate) = subscriber.predicate.as_ref().filter(|it| !it.has_pattern) else {
                return true;
            };
            let (_, passes) = *last
                .filter(|&(key, _)| key == predicate.key)
                .get_or_insert_with(|| (predicate.key, predicate.may_pass(image, findings)));
            last = Some((predicate.key, passes));
            passes.inspect_err(|code| gaps.add(subscriber.recipient, GapCause::Check, code))
                == Ok(true)
        });
    }

    /// Tries the filters that have a pattern, on only what their subscribers have been admitted to.
    /// Gives each check's index with each subscriber whose filter fails.
    pub(super) async fn fail_patterns(
        &self,
        executor: &mut PolicyExecutor,
        checks: &[VersionCheck<'_>],
        gaps: &mut Gaps,
    ) -> Result<Vec<(usize, SubscriberId)>, Failure> {
        let (mut trials, mut filter_query) = (Vec::new(), FilterQuery::default());
        for (at, check) in checks.iter().enumerate() {
            for place in check.with(Decision::Admitted) {
                let Some(predicate) = self.pattern_of(place) else { continue };
                filter_query.add(predicate, check.image);
                trials.push((at, place, predicate));
            }
        }
        if trials.is_empty() {
            return Ok(Vec::new());
        }
        executor.set_pattern_timeout().await?;
        let findings = filter_query.ask(executor).await?;
        executor.set_timeout(executor.timeout()).await?;
        trials.retain(|&(at, place, predicate)| {
            let passes = predicate.may_pass(checks[at].image, &findings);
            passes.inspect_err(|code| {
                gaps.add(self.subscribers[place].recipient, GapCause::Check, code)
            }) != Ok(true)
        });
        Ok(trials.into_iter().map(|(at, place, _)| (at, place)).collect())
    }

    pub(super) fn pattern_of(&self, place: SubscriberId) -> Option<&Predicate> {
        self.subscribers[place].predicate.as_deref().filter(|predicate| predicate.has_pattern)
    }
}
