//! One batch of changes, for one table and role: who is told what of each.

mod projections;

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::Arc;

use belfry_proto::{Action, Database, GapCause};

use crate::decisions::{Decision, PolicyEvaluator, VersionCheck};
use crate::derived::Generated;
use crate::executor::{Failure, PolicyExecutor};
use crate::image::{Image, Layout, Versions};
use crate::index::SubscriberId;
use crate::layout::Numbers;
use crate::policy::Policy;
use crate::predicate::{FilterQuery, FilterResults};
use crate::subscribers::{Subscriber, Subscribers};
use crate::table::Table;
use crate::{Change, Delivery, Gaps, derived};
use projections::{Projection, Projections};

pub(crate) struct BatchCheck<'a> {
    pub database: &'a Database,
    pub table: &'a Table,
    pub role: &'a str,
    /// The catalog version that the catalog check found.
    pub(crate) scope: &'a str,
    pub policy: &'a Policy,
    pub generated: &'a [Generated],
    /// For each of the changes.
    pub layouts: &'a [Numbers],
    pub subscribers: &'a Subscribers,
    /// Only the subscribers of this round are served.
    pub round: Option<u64>,
    pub(crate) now_micros: i64,
}

/// The subscribers that each version of a change may concern, by their filters.
#[derive(Default)]
struct Candidates {
    new: Vec<SubscriberId>,
    old: Vec<SubscriberId>,
    /// Those that get a delete whatever the policies say, since they learn only its key.
    by_key: Vec<SubscriberId>,
}

/// What of a change a filter is tried on.
enum Part {
    New,
    Old,
    Key,
}

impl BatchCheck<'_> {
    pub(crate) async fn run(
        &self,
        executor: &mut PolicyExecutor,
        changes: &[&Change],
        gaps: &mut Gaps,
    ) -> Result<Vec<Delivery>, Failure> {
        let mut versions = self.versions(changes);
        let whole = versions.iter_mut().flat_map(|each| {
            each.new.iter_mut().chain(each.old.as_mut().filter(|_| each.is_old_whole))
        });
        let mut whole: Vec<_> = whole.collect();
        for column in self.generated {
            column.fill(executor, &mut whole).await?;
        }
        let kinds = self.kinds(changes);
        let firsts = (0..changes.len()).filter(|&at| at == 0 || kinds[at] != kinds[at - 1]);
        let (examples, their_versions): (Vec<_>, Vec<_>) =
            firsts.map(|at| (changes[at], &versions[at])).unzip();
        let decided = self.decide(executor, &examples, &their_versions, gaps).await?;
        let projections: Vec<_> = kinds.into_iter().map(|kind| &decided[kind]).collect();
        let sent = versions
            .iter_mut()
            .zip(&projections)
            .filter(|(_, projections)| !projections.is_empty());
        let mut sent: Vec<_> =
            sent.flat_map(|(each, _)| each.new.iter_mut().chain(&mut each.old)).collect();
        for column in self
            .table
            .columns
            .iter()
            .filter(|column| column.is_readable && column.needs_conversion())
        {
            derived::convert(executor, column, &mut sent).await?;
        }
        Ok(self.write(changes, &versions, &projections, gaps))
    }

    /// Numbers the changes so that neighbours share a number if they must reach the same
    /// subscribers: when no policy, filter or start can tell them apart. One then stands for all.
    fn kinds(&self, changes: &[&Change]) -> Vec<usize> {
        let takes_all = |subscriber: &Subscriber| {
            subscriber.predicate.is_none()
                && !subscriber.binding.wants_leaves
                && changes.first().is_some_and(|first| subscriber.awaits_all_from(first))
        };
        let is_uniform = matches!(self.policy, Policy::AdmitsAll)
            && self.round.is_none()
            && self.subscribers.iter().all(|(_, subscriber)| takes_all(subscriber));
        let alike = changes.chunk_by(|one, other| is_uniform && one.row.action == other.row.action);
        alike.enumerate().flat_map(|(kind, alike)| std::iter::repeat_n(kind, alike.len())).collect()
    }

    fn versions<'a>(&self, changes: &[&'a Change]) -> Vec<Versions<'a>> {
        let mut layouts = HashMap::new();
        let versions = changes.iter().zip(self.layouts).map(|(change, numbers)| {
            let relation = &change.row.relation;
            let layout = layouts
                .entry(Arc::as_ptr(relation))
                .or_insert_with(|| Layout::new(self.table, relation, numbers));
            layout.versions(self.table, &change.row)
        });
        versions.collect()
    }

    async fn decide(
        &self,
        executor: &mut PolicyExecutor,
        changes: &[&Change],
        versions: &[&Versions<'_>],
        gaps: &mut Gaps,
    ) -> Result<Vec<Projections>, Failure> {
        let mut filter_query = FilterQuery::default();
        let concerned = changes
            .iter()
            .zip(versions)
            .map(|(change, each)| self.candidates(change, each, &mut filter_query, gaps));
        let mut concerned: Vec<_> = concerned.collect();
        let findings = filter_query.ask(executor).await?;
        let mut cases = Vec::new();
        for ((change, each), concerned) in changes.iter().zip(versions).zip(&mut concerned) {
            self.apply_filters(each, concerned, &findings, gaps);
            self.add_version_checks(change, each, concerned, &mut cases);
        }
        if let Some(rule) = self.policy.rule() {
            let Self { table, role, scope, subscribers, .. } = *self;
            PolicyEvaluator { executor, table, role, scope, subscribers, gaps }
                .decide(rule, &mut cases)
                .await?;
        }
        let mut cases = cases.into_iter();
        let mut cases: Vec<_> = versions
            .iter()
            .map(|each| {
                [&each.new, &each.old].map(|image| image.as_ref().and_then(|_| cases.next()))
            })
            .collect();
        self.apply_patterns(executor, &mut concerned, &mut cases, gaps).await?;
        let projections = changes.iter().zip(versions).zip(concerned.iter().zip(&cases)).map(
            |((change, each), (concerned, cases))| {
                self.projections(
                    change.row.action,
                    each,
                    concerned,
                    cases.each_ref().map(Option::as_ref),
                    gaps,
                )
            },
        );
        Ok(projections.collect())
    }

    fn tells_deletes_by_key(&self) -> bool {
        self.table.policies_apply && !self.database.deletes_respect_policies
    }

    /// The filters that have a pattern, on only what their subscribers have been admitted to.
    async fn apply_patterns(
        &self,
        executor: &mut PolicyExecutor,
        concerned: &mut [Candidates],
        cases: &mut [[Option<VersionCheck<'_>>; 2]],
        gaps: &mut Gaps,
    ) -> Result<(), Failure> {
        let pattern_of = |place: SubscriberId| {
            self.subscribers[place].predicate.as_deref().filter(|predicate| predicate.has_pattern)
        };
        let mut trials = Vec::new();
        for (at, (concerned, [new, old])) in concerned.iter().zip(&*cases).enumerate() {
            for (case, places) in [(new, &concerned.new), (old, &concerned.old)] {
                let Some(case) = case else { continue };
                for (place, predicate) in
                    places.iter().filter_map(|&place| Some((place, pattern_of(place)?)))
                {
                    if case.decision(place) == Decision::Admitted {
                        trials.push((
                            at,
                            if case.is_new { Part::New } else { Part::Old },
                            place,
                            predicate,
                            Cow::Borrowed(case.image),
                        ));
                    } else if new.is_none() && self.tells_deletes_by_key() {
                        trials.push((
                            at,
                            Part::Key,
                            place,
                            predicate,
                            Cow::Owned(case.image.key_alone(self.table)),
                        ));
                    }
                }
            }
        }
        if trials.is_empty() {
            return Ok(());
        }
        let mut filter_query = FilterQuery::default();
        trials.iter().for_each(|(.., predicate, image)| filter_query.add(predicate, image));
        executor.set_pattern_timeout().await?;
        let findings = filter_query.ask(executor).await?;
        executor.set_timeout(executor.timeout()).await?;
        for (at, part, place, predicate, image) in &trials {
            let passes = predicate.passes(image, &findings).unwrap_or_else(|sqlstate| {
                gaps.add(self.subscribers[*place].recipient, GapCause::Check, sqlstate);
                false
            });
            match (part, passes, &mut cases[*at][0]) {
                (Part::New, false, Some(new)) => new.hide_from(*place),
                (Part::Old, false, _) => concerned[*at].old.retain(|own| own != place),
                (Part::Key, true, _) => {
                    concerned[*at].old.retain(|own| own != place);
                    concerned[*at].by_key.push(*place);
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// From the indexes. What Postgres must evaluate of their filters goes into `filter_query`.
    fn candidates<'a>(
        &'a self,
        change: &Change,
        each: &'a Versions,
        filter_query: &mut FilterQuery<'a>,
        gaps: &mut Gaps,
    ) -> Candidates {
        let action = change.row.action;
        let mut find =
            |image: Option<&'a Image>, by_owner: bool, wants: &dyn Fn(&Subscriber) -> bool| {
                let Some(image) = image else { return Vec::new() };
                let mut places = self.subscribers.find(image, by_owner);
                places.retain(|&place| {
                    let subscriber = &self.subscribers[place];
                    let is_candidate = subscriber.awaits(change, self.round)
                        && wants(subscriber)
                        && !(by_owner && subscriber.ownership.covers(image) == Some(false));
                    if let Some(predicate) = subscriber.predicate.as_ref().filter(|predicate| {
                        is_candidate && predicate.needs_postgres && !predicate.has_pattern
                    }) {
                        filter_query.add(predicate, image);
                    }
                    is_candidate
                });
                places
            };
        let may_leave =
            |subscriber: &Subscriber| action == Action::Update && subscriber.binding.wants_leaves;
        let new = find(each.new.as_ref(), true, &|subscriber| {
            subscriber.binding.wants(action) || may_leave(subscriber)
        });
        let old = match action {
            Action::Delete => {
                find(each.old.as_ref(), self.database.deletes_respect_policies, &|subscriber| {
                    subscriber.binding.wants(action)
                })
            }
            Action::Update if self.subscribers.has_leavers() => {
                find(each.old.as_ref(), true, &may_leave)
            }
            _ => Vec::new(),
        };
        if action != Action::Insert && !each.is_old_whole && self.subscribers.has_leavers() {
            let blind = self.subscribers.iter().filter(|(_, subscriber)| {
                subscriber.binding.wants_leaves && subscriber.awaits(change, self.round)
            });
            blind.for_each(|(_, subscriber)| gaps.add(subscriber.recipient, GapCause::Schema, ""));
        }
        Candidates { new, old, by_key: Vec::new() }
    }

    fn apply_filters(
        &self,
        each: &Versions,
        concerned: &mut Candidates,
        findings: &FilterResults,
        gaps: &mut Gaps,
    ) {
        let mut keep_passing = |places: &mut Vec<SubscriberId>, image: &Image, if_pattern: bool| {
            // Neighbours often have the same filter.
            let mut last = None;
            places.retain(|&place| {
                let subscriber = &self.subscribers[place];
                let Some(predicate) = &subscriber.predicate else { return true };
                if predicate.has_pattern {
                    return if_pattern;
                }
                last = last
                    .filter(|&(key, _)| key == predicate.key)
                    .or_else(|| Some((predicate.key, predicate.passes(image, findings))));
                last.is_some_and(|(_, passes)| {
                    passes.inspect_err(|sqlstate| {
                        gaps.add(subscriber.recipient, GapCause::Check, sqlstate)
                    }) == Ok(true)
                })
            });
        };
        each.new.iter().for_each(|new| keep_passing(&mut concerned.new, new, true));
        each.old.iter().for_each(|old| keep_passing(&mut concerned.old, old, true));
        if let (None, Some(old)) = (&each.new, &each.old)
            && self.tells_deletes_by_key()
        {
            concerned.by_key.clone_from(&concerned.old);
            keep_passing(&mut concerned.by_key, &old.key_alone(self.table), false);
            concerned.old.retain(|place| concerned.by_key.binary_search(place).is_err());
        }
    }

    /// One for each version that the change has.
    fn add_version_checks<'a>(
        &self,
        change: &Change,
        each: &'a Versions,
        concerned: &Candidates,
        cases: &mut Vec<VersionCheck<'a>>,
    ) {
        let first = match self.policy {
            Policy::AdmitsAll => Decision::Admitted,
            Policy::AdmitsNone => Decision::Hidden,
            Policy::Asked(_) => Decision::Unsure,
        };
        let age_micros =
            self.now_micros.saturating_sub(change.commit.at_micros).max(0).unsigned_abs();
        let is_stale = age_micros >= self.database.policy_lag_ms.saturating_mul(1000);
        let case = |image, is_new, places: &[SubscriberId]| VersionCheck {
            image,
            is_new,
            is_stale,
            decisions: places.iter().map(|&place| (place, first)).collect(),
        };
        cases.extend(each.new.as_ref().map(|new| case(new, true, &concerned.new)));
        if let Some(old) = &each.old {
            let mut places = concerned.old.clone();
            if each.is_old_revealing && first == Decision::Unsure {
                places.extend(&concerned.new);
                places.sort();
                places.dedup();
            }
            cases.push(case(old, false, &places));
        }
    }

    fn projections(
        &self,
        action: Action,
        each: &Versions,
        concerned: &Candidates,
        [new, old]: [Option<&VersionCheck>; 2],
        gaps: &mut Gaps,
    ) -> Projections {
        let decision = |case: Option<&VersionCheck>, place| {
            case.map_or(Decision::Hidden, |case| case.decision(place))
        };
        let (mut projections, is_old_judged) =
            (Projections::new(), each.is_old_revealing && self.policy.rule().is_some());
        for &(place, _) in new
            .iter()
            .flat_map(|case| &case.decisions)
            .filter(|(_, decision)| *decision == Decision::Admitted)
        {
            if self.subscribers[place].binding.wants(action) {
                let hides_old = is_old_judged && decision(old, place) != Decision::Admitted;
                projections.push((
                    place,
                    if hides_old { Projection::OldKeyAlone } else { Projection::Whole },
                ));
            }
        }
        let keeps_key = each.new.as_ref().zip(each.old.as_ref()).is_some_and(|(new, old)| {
            self.table.key().all(|column| new.get(column.number) == old.get(column.number))
        });
        let deleted =
            if self.table.has_row_security { Projection::OldKeyAlone } else { Projection::Whole };
        for &place in concerned
            .old
            .iter()
            .filter(|&&place| !(keeps_key && decision(new, place) == Decision::Admitted))
        {
            let subscriber = &self.subscribers[place];
            match decision(old, place) {
                Decision::Admitted => projections.push((
                    place,
                    if action == Action::Delete { deleted } else { Projection::Left },
                )),
                // These count on hearing of every row that they could see.
                // Others know that they may not.
                Decision::Unsure
                    if subscriber.binding.wants_leaves
                        || self.database.deletes_respect_policies =>
                {
                    gaps.add(subscriber.recipient, GapCause::VersionGone, "");
                }
                _ => {}
            }
        }
        projections.extend(concerned.by_key.iter().map(|&place| (place, deleted)));
        projections
    }
}
