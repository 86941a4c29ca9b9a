//! Who may have the version that a change wrote.
//!
//! While it is the live row, whoever passes now could select it now. Once it is replaced, passing
//! now is not enough under a policy that reads tables: the subscriber may have come since.

use belfry_postgres::replication::Position;
use belfry_postgres::sqlstate;
use belfry_proto::GapCause;

use super::Decision::{Admitted, Hidden, Unsure};
use super::reads::Reads;
use super::writes::Writes;
use super::{PolicyEvaluator, VersionCheck, has_any};
use crate::executor::{Failure, OWN_ROLE, has_read_rewritten};
use crate::query_batch::QueryBatch;
use crate::row_query::RowQuery;
use crate::shortlist::Basis;

impl PolicyEvaluator<'_> {
    /// Every decision comes in as unsure. The executor is in the present, and has read no table.
    pub(crate) async fn decide_new(
        &mut self,
        checks: &mut [VersionCheck<'_>],
    ) -> Result<(), Failure> {
        self.consult_owners(checks);
        let mut reads = None;
        let was_asked = self.ask_policy(checks).await?;
        if was_asked && self.rule.is_pure {
            self.remember_refusals(checks, None);
        } else if was_asked {
            let read = Reads::read(self.executor, self.table.id).await?;
            refuse_rewritten(read.has_rewritten)?;
            self.remember_refusals(checks, Some(&read));
            reads = Some(read).filter(|read| !read.tables.is_empty());
        }
        let passing = reads.map(|reads| {
            (reads, checks.iter().map(|it| it.reopen(|_, now| now == Admitted)).collect())
        });
        self.recheck(checks).await?;
        if let Some((reads, passing)) = passing {
            self.decide_replaced(&reads, checks, passing).await?;
        }
        if !self.rule.is_pure {
            self.audiences.forget_before(self.past.floor());
            for check in checks.iter().filter(|check| check.change.row.new.is_some()) {
                let users = check.with(Admitted).map(|place| self.subscribers[place].user);
                self.audiences.add(check.change.position, users);
            }
        }
        Ok(())
    }

    /// Before anything but the policies has hidden a version. One whose check has failed is hidden
    /// too, but its subscription ends.
    fn remember_refusals(&mut self, checks: &[VersionCheck<'_>], reads: Option<&Reads>) {
        let Some(refusals) = &mut self.refusals else { return };
        let basis = Basis {
            tables: reads.map_or(&[], |reads| &reads.tables),
            seen: reads.map(|reads| reads.seen.clone()).unwrap_or_default().into(),
            past: self.past,
            snapshot: self.snapshot,
        };
        let refused = checks.iter().filter(|check| check.has(Hidden)).filter_map(|check| {
            Some((check.image.tuple(&self.rule.columns)?, check.with(Hidden).collect()))
        });
        refusals.remember(&basis, refused);
    }

    /// Where the policies cannot be evaluated on the image, selects the live row as the subscriber.
    /// That counts only if the row is still the same version.
    async fn recheck(&mut self, checks: &mut [VersionCheck<'_>]) -> Result<(), Failure> {
        if !has_any(checks, Unsure) {
            return Ok(());
        }
        let mut rechecks: Vec<_> =
            checks.iter().map(|it| it.reopen(|_, now| now == Unsure)).collect();
        let query = RowQuery::by_version(self.table, |column| column.is_readable);
        self.select_rows(&query, &mut rechecks).await?;
        let are_live = self.are_live(&rechecks, |recheck| recheck.has(Hidden)).await?;
        refuse_rewritten(has_read_rewritten(self.executor.connection()).await?)?;
        for ((check, recheck), is_live) in checks.iter_mut().zip(rechecks).zip(are_live) {
            // If the version is still there, it is merely hidden from those who missed it.
            check.revise(Unsure, |place| match recheck.decision(place) {
                Hidden if !is_live => Unsure,
                decision => decision,
            });
        }
        Ok(())
    }

    /// For each check that `is_asked` picks, whether the connection finds its version in the table.
    async fn are_live(
        &mut self,
        checks: &[VersionCheck<'_>],
        is_asked: impl Fn(&VersionCheck) -> bool,
    ) -> Result<Vec<bool>, Failure> {
        let (query, mut batch) =
            (RowQuery::by_version(self.table, |_| true), QueryBatch::default());
        let mut tuples = Vec::new();
        for check in checks {
            let tuple = is_asked(check).then(|| batch.number(query.tuple(check.image, &[])));
            tuple.inspect(|&tuple| batch.add(0, None, tuple));
            tuples.push(tuple);
        }
        batch.ask(self.executor, OWN_ROLE, &query.finding(OWN_ROLE)).await?;
        let mut are_live = Vec::new();
        for (check, tuple) in checks.iter().zip(tuples) {
            let found = tuple.map(|tuple| batch.admits(0, tuple));
            if let Some(Err(code)) = found
                && sqlstate::is_timeout(code)
            {
                for (place, _) in &check.decisions {
                    self.gaps.add(self.subscribers[*place].recipient, GapCause::Check, code);
                }
            }
            are_live.push(found == Some(Ok(true)));
        }
        Ok(are_live)
    }

    /// `passing` has those whom the policies admitted on the image, as the tables are now.
    async fn decide_replaced<'a>(
        &mut self,
        reads: &Reads,
        checks: &mut [VersionCheck<'a>],
        mut passing: Vec<VersionCheck<'a>>,
    ) -> Result<(), Failure> {
        // A function that looks the row up by its key answers for the live version, to everybody.
        let looks_row_up = self.rule.passes_key && reads.has_own_table;
        let mut are_live = vec![false; checks.len()];
        if self.table.is_open_to_connection {
            let is_asked =
                |check: &VersionCheck| check.has(Admitted) || looks_row_up && check.has(Hidden);
            are_live = self.are_live(checks, is_asked).await?;
        } else {
            let query = RowQuery::by_version(self.table, |column| column.is_readable);
            self.select_rows(&query, &mut passing).await?;
        }
        for ((check, passing), is_live) in checks.iter_mut().zip(&mut passing).zip(&mut are_live) {
            *passing = passing.reopen(|_, found| !*is_live && found != Admitted);
            *is_live |= check.with(Admitted).any(|place| passing.find(place).is_none());
            passing.decisions.iter().for_each(|&(place, _)| check.set(place, Unsure));
            passing.decisions.retain(|_| self.has_past(check.change));
        }

        let mut then = passing;
        self.ask_in_past(&mut then).await?;
        let is_in_doubt = |check: &VersionCheck, is_live: bool| {
            looks_row_up && !is_live && !check.decisions.is_empty()
        };
        let (mut so_far, mut writes) = (None, None);
        if has_any(&then, Admitted) {
            so_far = Some(self.writes_so_far(reads).await?);
        }
        let may_have_left = |then: &VersionCheck| {
            then.has(Admitted)
                && so_far.as_ref().is_some_and(|it| it.may_remove_before(commit_end(then)))
        };
        if has_any(&then, Hidden)
            || then.iter().any(may_have_left)
            || checks.iter().zip(&are_live).any(|(it, &live)| is_in_doubt(it, live))
        {
            writes = self.writes_up_to(reads).await?;
        }
        for then in then.iter_mut().filter(|then| may_have_left(then)) {
            let returned = then
                .with(Admitted)
                .filter(|&it| self.has_returned(writes.as_ref(), commit_end(then), (then, it)));
            Vec::from_iter(returned).into_iter().for_each(|place| then.set(place, Unsure));
        }
        for ((check, then), is_live) in checks.iter_mut().zip(then).zip(are_live) {
            let writes = writes.as_ref().filter(|_| self.has_past(check.change));
            if is_in_doubt(check, is_live)
                && writes.is_none_or(|it| self.is_written_again(it, check))
            {
                check.revise(Hidden, |_| Unsure);
            } else {
                self.apply_past(check, &then, writes);
            }
        }
        Ok(())
    }

    /// What the trailing snapshot cannot answer stays unsure.
    async fn ask_in_past(&mut self, checks: &mut [VersionCheck<'_>]) -> Result<(), Failure> {
        if has_any(checks, Unsure)
            && self.restart_in_past().await?
            && self.ask_policy(checks).await?
            && has_read_rewritten(self.executor.connection()).await?
        {
            checks.iter_mut().for_each(|check| *check = check.unanswered());
        }
        Ok(())
    }

    /// For a replaced version, and those who pass now. `then` has their answers in the snapshot.
    fn apply_past(&self, check: &mut VersionCheck, then: &VersionCheck, writes: Option<&Writes>) {
        let commit_end = commit_end(check);
        for &(place, answer) in &then.decisions {
            let decision = match (answer, writes) {
                (Admitted, _) => Admitted,
                (Hidden, Some(writes)) if writes.has_none_before(commit_end) => Hidden,
                (Hidden, Some(writes))
                    if self.was_granted_before(writes, commit_end, (then, place)) =>
                {
                    Admitted
                }
                _ => Unsure,
            };
            check.set(place, decision);
        }
    }
}

/// What is committed with a version counts as before it.
fn commit_end(check: &VersionCheck) -> Position {
    Position::at(check.change.position.lsn + 1)
}

/// The table-role then tries again, in a later snapshot.
fn refuse_rewritten(has_read_rewritten: bool) -> Result<(), Failure> {
    if has_read_rewritten {
        return Err(Failure::rejected(sqlstate::SERIALIZATION_FAILURE, "a table was rewritten"));
    }
    Ok(())
}
