//! One batch of changes, for one table and role: who is told what of each.

mod candidates;
mod deliveries;
mod images;
mod projections;
mod shortlists;

use belfry_proto::{Action, Database};

use crate::decisions::{Decision, PolicyEvaluator, RecentAudiences, VersionCheck};
use crate::derived::{self, Generated};
use crate::executor::{Failure, PolicyExecutor};
use crate::image::Image;
use crate::index::SubscriberId;
use crate::layout::Numbers;
use crate::old_rows::Earlier;
use crate::past::{Past, TrailingSnapshot};
use crate::policy::Policy;
use crate::shortlist::Shortlists;
use crate::subscribers::{Subscriber, Subscribers};
use crate::table::Table;
use crate::versions::Versions;
use crate::{Change, Delivery, Gaps};
use candidates::Candidates;
use projections::Projections;
use shortlists::Listed;

pub(crate) use images::may_need_past;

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
    pub past: &'a dyn Past,
    pub snapshot: Option<&'a TrailingSnapshot>,
    /// The versions that the table has had since, if they are needed and known.
    pub earlier: Option<&'a [Earlier]>,
}

/// A change, and what is known so far of who gets it.
struct Case<'a> {
    change: &'a Change,
    versions: &'a Versions<'a>,
    candidates: Candidates,
}

/// What a check writes to.
pub(crate) struct Outputs<'a> {
    pub audiences: &'a mut RecentAudiences,
    /// If the batch is to have them.
    pub shortlists: Option<&'a mut Shortlists>,
    pub gaps: &'a mut Gaps,
}

impl<'a> BatchCheck<'a> {
    /// `None` if the batch was sized for shortlists, and they have turned out far longer.
    pub(crate) async fn run(
        &self,
        executor: &mut PolicyExecutor,
        changes: &[&'a Change],
        mut outputs: Outputs<'_>,
    ) -> Result<Option<Vec<Delivery>>, Failure> {
        let mut versions = self.versions(executor, changes).await?;
        let kinds = self.kinds(changes, &versions);
        let firsts = (0..changes.len()).filter(|&at| at == 0 || kinds[at] != kinds[at - 1]);
        let examples: Vec<_> = firsts.map(|at| (changes[at], &versions[at])).collect();
        let Some(listed) = self.shortlists(executor, &examples, &mut outputs).await? else {
            return Ok(None);
        };
        let decided = self.decide(executor, &examples, &listed, &mut outputs).await?;
        let projections: Vec<_> = kinds.into_iter().map(|kind| &decided[kind]).collect();
        let sent = versions.iter_mut().zip(&projections).filter(|(_, it)| !it.is_empty());
        let mut sent: Vec<_> = sent.flat_map(|(each, _)| each.images_mut()).collect();
        for column in self.table.columns.iter().filter(|it| it.is_readable && it.needs_conversion())
        {
            derived::convert(executor, column, &mut sent).await?;
        }
        Ok(Some(self.write(changes, &versions, &projections, outputs.gaps)))
    }

    /// Numbers the changes so that neighbours share a number if they must reach the same
    /// subscribers: when no policy, filter or start can tell them apart. One then stands for all.
    fn kinds(&self, changes: &[&Change], versions: &[Versions]) -> Vec<usize> {
        let takes_all = |subscriber: &Subscriber| {
            subscriber.predicate.is_none()
                && !subscriber.binding.keeps_list()
                && changes.first().is_some_and(|first| subscriber.awaits_all_from(first))
        };
        let is_whole =
            |each: &Versions| each.new.iter().all(|new| new.unchanged().next().is_none());
        let is_uniform = matches!(self.policy, Policy::AdmitsAll)
            && self.round.is_none()
            && self.subscribers.iter().all(|(_, subscriber)| takes_all(subscriber))
            && versions.iter().all(is_whole);
        let alike = changes.chunk_by(|one, other| is_uniform && one.row.action == other.row.action);
        alike.enumerate().flat_map(|(kind, alike)| std::iter::repeat_n(kind, alike.len())).collect()
    }

    async fn decide(
        &self,
        executor: &mut PolicyExecutor,
        changes: &[(&Change, &Versions<'_>)],
        listed: &[Listed],
        outputs: &mut Outputs<'_>,
    ) -> Result<Vec<Projections>, Failure> {
        let mut cases = self.cases(executor, changes, listed, outputs.gaps).await?;
        let absent = Image::empty(self.table);

        let check_new = |case| {
            self.check(case, case.versions.new.as_ref().unwrap_or(&absent), &case.candidates.new)
        };
        let mut new: Vec<_> = cases.iter().map(check_new).collect();
        if let Some(mut evaluator) = self.evaluator(executor, outputs) {
            evaluator.decide_new(&mut new).await?;
        }
        for (at, place) in self.fail_patterns(executor, &new, outputs.gaps).await? {
            new[at].set(place, Decision::Hidden);
        }

        let mut old = Vec::new();
        for (case, new) in cases.iter_mut().zip(&new) {
            let places = self.askers_of_old(case, new);
            old.push(self.check(case, case.versions.old.as_ref().unwrap_or(&absent), &places));
        }
        if let Some(mut evaluator) = self.evaluator(executor, outputs) {
            evaluator.decide_old(&mut old).await?;
        }
        for (at, place) in self.fail_patterns(executor, &old, outputs.gaps).await? {
            cases[at].candidates.old.retain(|&own| own != place);
        }

        let checks = cases.iter().zip(new.iter().zip(&old));
        Ok(checks
            .map(|(case, (new, old))| self.projections(case, new, old, outputs.gaps))
            .collect())
    }

    /// Those who may get a delete or a leave, and those whose update would show the old version.
    fn askers_of_old(&self, case: &mut Case, new: &VersionCheck) -> Vec<SubscriberId> {
        if case.versions.keeps_key(self.table) {
            case.candidates.old.retain(|&place| new.decision(place) != Decision::Admitted);
        }
        let mut places = case.candidates.old.clone();
        if self.judges_logged(case.change.row.action, case.versions) {
            places.extend(new.with(Decision::Admitted));
            places.sort_unstable();
            places.dedup();
        }
        places
    }

    /// Whether an update's `old_record` needs a decision of its own.
    fn judges_logged(&self, action: Action, each: &Versions) -> bool {
        action == Action::Update && each.is_old_revealing && self.policy.rule().is_some()
    }

    fn check<'b>(
        &self,
        case: &Case<'b>,
        image: &'b Image,
        places: &[SubscriberId],
    ) -> VersionCheck<'b> {
        let first = match self.policy {
            Policy::AdmitsAll => Decision::Admitted,
            Policy::AdmitsNone => Decision::Hidden,
            Policy::Asked(_) => Decision::Unsure,
        };
        let decisions = places.iter().map(|&place| (place, first)).collect();
        VersionCheck { change: case.change, image, origin: case.versions.origin, decisions }
    }

    fn evaluator<'b>(
        &'b self,
        executor: &'b mut PolicyExecutor,
        Outputs { audiences, shortlists, gaps }: &'b mut Outputs<'_>,
    ) -> Option<PolicyEvaluator<'b>> {
        let Self { table, role, scope, subscribers, past, snapshot, .. } = *self;
        let rule = self.policy.rule()?;
        Some(PolicyEvaluator {
            executor,
            table,
            rule,
            role,
            scope,
            subscribers,
            past,
            snapshot,
            audiences,
            refusals: shortlists.as_mut().map(|shortlists| &mut shortlists.refusals),
            gaps,
        })
    }
}
