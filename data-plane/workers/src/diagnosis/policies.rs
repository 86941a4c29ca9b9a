//! `doctor` on published tables' policies: whether they raise errors, and what they cost.

use std::time::Duration;

use belfry_postgres::{DatabaseError, quote_identifier};
use sqlx::PgConnection;
use tokio::time::Instant;

use super::checking::{Checking, Trouble, how_checked};
use super::raising::{Raised, When, raises, remedy};
use super::readers::Reader;
use super::tables::TableFacts;
use super::{Findings, Site, anon, listed};

/// For reading and trying policies, which takes some round trips for each table and role.
const POLICY_TIME: Duration = Duration::from_secs(10);

const IMMUTABLE_FUNCTIONS: &str = r"
    select format('%s.%I(%s)', f.pronamespace::regnamespace, f.proname, pg_get_function_identity_arguments(f.oid))
    from pg_proc f
    where f.oid >= 16384 and f.provolatile = 'i' and f.prokind = 'f'
      and concat(f.prosrc, pg_get_function_sqlbody(f.oid)) ~* 'request\.(jwt|headers)|auth\.(uid|jwt|role|email)\s*\('
    order by 1";

/// One table's policies, and what was found of them for each role.
struct Checked<'a> {
    table: &'a TableFacts,
    roles: Vec<(&'a Reader, Checking)>,
}

/// Reads the policies as the worker would, and runs them.
pub(super) async fn check(
    site: Site<'_>,
    tables: &[TableFacts],
    findings: &mut Findings,
) -> Result<(), DatabaseError> {
    let mut subjects = Vec::new();
    for table in tables {
        let readers = table.readers.iter().filter(|reader| reader.has_policies());
        subjects.extend(readers.map(|reader| (table, reader)));
    }
    let answers = how_checked(site, &subjects, Instant::now() + POLICY_TIME).await?;
    if let Some((table, _)) = subjects.get(answers.len()) {
        let message = format!("There was no time to try the policies from {} on.", table.name);
        findings.advice("more", message, "Ask `belfry explain` about those tables.".to_owned());
    }
    report_limits(&subjects, &answers, findings);
    let mut checked: Vec<Checked> = Vec::new();
    for ((table, reader), checking) in subjects.into_iter().zip(answers) {
        match checked.last_mut().filter(|last| last.table.id == table.id) {
            Some(last) => last.roles.push((reader, checking)),
            None => checked.push(Checked { table, roles: vec![(reader, checking)] }),
        }
    }
    for policies in checked {
        for (named, trouble) in policies.grouped(|checking| checking.trouble.as_ref()) {
            report_trouble(&named, trouble, findings);
        }
        policies.report_costs(site, findings);
    }
    Ok(())
}

impl Checked<'_> {
    /// The start of a sentence, if `holds` for any role.
    fn named(&self, holds: impl Fn(&Checking) -> bool) -> Option<String> {
        let found = self.roles.iter().filter(|(_, checking)| holds(checking));
        let roles: Vec<_> = found.map(|(reader, _)| &reader.name).collect();
        (!roles.is_empty())
            .then(|| format!("The policies of {} for {}", self.table.name, listed(roles)))
    }

    /// Each that `pick` gives once, with the start of a sentence for all the roles that have it.
    fn grouped<T: PartialEq>(&self, pick: fn(&Checking) -> Option<&T>) -> Vec<(String, &T)> {
        let mut groups: Vec<(String, &T)> = Vec::new();
        for found in self.roles.iter().filter_map(|(_, checking)| pick(checking)) {
            if groups.iter().all(|(_, known)| *known != found) {
                groups.extend(self.named(|it| pick(it) == Some(found)).map(|named| (named, found)));
            }
        }
        groups
    }

    fn report_costs(&self, site: Site<'_>, findings: &mut Findings) {
        let table = self.table;
        if let Some(policies) = self.named(|checking| checking.needs_live_row) {
            findings.advice(
                "policy_needs_live_row",
                format!(
                    "{policies} can only be tried on the stored row. If that changes again first, subscribers are told of a gap."
                ),
                "Write them without system columns, and without operators from outside the schemas public and extensions."
                    .to_owned(),
            );
        }
        for (policies, slowness) in self.grouped(|checking| checking.slowness.as_ref()) {
            slowness.report(&policies, &site.database.user, findings);
        }
        if let Some(policies) = self.named(|checking| checking.reads_old_rows_as_each) {
            let user = quote_identifier(&site.database.user);
            findings.advice(
                "old_rows_hidden",
                format!(
                    "{policies} are run for every subscriber at each delete, since `db_user` cannot read the old row for them."
                ),
                format!(
                    "-- With many subscribers. It lets Belfry's role read every row.\nalter role {user} bypassrls;\ngrant usage on schema {} to {user};\ngrant select on {} to {user};",
                    table.schema, table.name
                ),
            );
        }
    }
}

/// One finding for all tables, since a sound schema can have many such.
fn report_limits(
    subjects: &[(&TableFacts, &Reader)],
    answers: &[Checking],
    findings: &mut Findings,
) {
    let tables_with = |trouble: Trouble| {
        let found = subjects.iter().zip(answers);
        let found = found.filter(|(_, checking)| checking.trouble.as_ref() == Some(&trouble));
        let mut names: Vec<_> = found.map(|((table, _), _)| &table.name).collect();
        names.dedup();
        (!names.is_empty()).then(|| listed(names))
    };
    if let Some(tables) = tables_with(Trouble::NotSampled) {
        let message = format!("There was no time to try the policies on stored rows of {tables}.");
        findings.advice("more", message, "Ask `belfry explain` about those tables.".to_owned());
    }
    if let Some(tables) = tables_with(Trouble::NotReached) {
        findings.advice(
            "policy_not_reached",
            format!(
                "No row of {tables} was admitted for the users that were tried, so a function in the policies may not have run."
            ),
            "Nothing need be wrong. To try the rest, give `belfry explain` a real user's token.".to_owned(),
        );
    }
}

fn report_trouble(policies: &str, trouble: &Trouble, findings: &mut Findings) {
    const INTERRUPTED: &str = "Each time, the subscriber's channel is interrupted.";
    match trouble {
        Trouble::Raises(Raised { when, sqlstate }) => {
            let (raises, fix) = (raises(sqlstate), remedy(sqlstate).to_owned());
            let (is_fault, code, rows) = match when {
                When::Always => (true, "policy_fails", "on every row"),
                When::OnRows => (true, "policy_fails", "on a row that was tried"),
                When::OnMadeUpRow => (false, "policy_may_fail", "on a made-up row"),
            };
            let message = format!("{policies} fail {rows}: the check {raises}. {INTERRUPTED}");
            findings.add(is_fault, code, message, fix);
        }
        Trouble::RaisesForMadeUpToken(raised) => findings.advice(
            "policy_may_fail",
            format!(
                "{policies} fail for a made-up token, which has only the usual claims: the check {}. Ask `belfry explain` with a real one.",
                raises(&raised.sqlstate)
            ),
            remedy(&raised.sqlstate).to_owned(),
        ),
        Trouble::DeniesAnon(fix) => {
            let message = format!("{policies} {} {INTERRUPTED}", anon::DENIED);
            findings.advice("policy_denies_anon", message, fix.clone());
        }
        // See `report_limits`.
        Trouble::NotReached | Trouble::NotSampled => {}
        Trouble::NeedsClaim(raised) => findings.advice(
            "policy_needs_claim",
            format!(
                "{policies} fail for a token that lacks `sub` or another usual claim: the check {}. {INTERRUPTED}",
                raises(&raised.sqlstate)
            ),
            remedy(&raised.sqlstate).to_owned(),
        ),
        Trouble::Untried(sqlstate) => findings.unchecked(
            format!("{policies} could not be tried: the check {}.", raises(sqlstate)),
            "Look for a lock on the table or a slow policy, and check again.",
        ),
        Trouble::NoRow => findings.unchecked(
            format!("{policies} could not be tried, since they need a stored row."),
            "Check again once the table has one.",
        ),
    }
}

pub(super) async fn check_functions(
    connection: &mut PgConnection,
    findings: &mut Findings,
) -> Result<(), DatabaseError> {
    let functions: Vec<String> =
        sqlx::query_scalar(IMMUTABLE_FUNCTIONS).fetch_all(connection).await?;
    for function in functions {
        findings.advice(
            "immutable_function",
            format!(
                "{function} reads the token, but is declared immutable. Postgres may keep one user's answer for the next, so a policy that uses it can leak rows through the Data API, and is slow to check here."
            ),
            format!("alter function {function} stable;"),
        );
    }
    Ok(())
}
