//! What checking a table's policies takes, and whether they fail for the tokens of a role.

use belfry_postgres::{DatabaseError, sqlstate};
use belfry_rls::executor::{Failure, PolicyExecutor, answered};
use belfry_rls::policy::Policy;
use belfry_rls::shortlist::Subject;
use belfry_rls::table::Table;
use belfry_rls::table_role::check_role;
use serde_json::Value;
use tokio::time::Instant;

use super::Site;
use super::anon::narrow_policies;
use super::made_up::{key_claims, usual_claims};
use super::raising::{BAD_VALUE, Depth, Raised, Trial, Tried, When, begin_brief, is_structural};
use super::readers::Reader;
use super::shortcuts::Slowness;
use super::tables::TableFacts;

/// How the worker checks one role's subscribers to one table.
#[derive(Default)]
pub(super) struct Checking {
    /// Only the recheck can tell.
    pub(super) needs_live_row: bool,
    pub(super) slowness: Option<Slowness>,
    /// `db_user` cannot read an old row, so each subscriber is made to look for it.
    pub(super) reads_old_rows_as_each: bool,
    pub(super) trouble: Option<Trouble>,
}

#[derive(PartialEq)]
pub(super) enum Trouble {
    /// For the usual token of the role.
    Raises(Raised),
    /// The same, but it may be for want of a claim or a user that real tokens have.
    RaisesForMadeUpToken(Raised),
    /// `anon` lacks a right that `authenticated` has. With the fix.
    DeniesAnon(String),
    /// Only for a token that has nothing but its role.
    NeedsClaim(Raised),
    /// With the SQLSTATE of what was in the way.
    Untried(String),
    /// They can be tried only on a stored row, and there is none.
    NoRow,
    /// They call the app's functions, and admitted no row that was tried.
    NotReached,
    /// There was no time to try them on stored rows.
    NotSampled,
}

/// For as many of these tables and roles as there is time for.
pub(super) async fn how_checked(
    site: Site<'_>,
    subjects: &[(&TableFacts, &Reader)],
    deadline: Instant,
) -> Result<Vec<Checking>, DatabaseError> {
    let mut found = Vec::new();
    if subjects.is_empty() {
        return Ok(found);
    }
    let mut executor = PolicyExecutor::open(site.database, site.timings.clone()).await?;
    while let Some(&(table, reader)) = subjects.get(found.len())
        && Instant::now() < deadline
    {
        match check_role(&mut executor, &reader.role).await {
            // No token can name the role, so it has no subscribers.
            Err(Failure::Rejected { .. }) => {
                found.push(Checking::default());
                continue;
            }
            checked => checked?,
        }
        begin_brief(&mut executor).await?;
        let checking =
            Checking::read(&mut executor, table, &reader.role, &site.database.publication).await;
        found.push(match executor.end(checking).await {
            Err(Failure::Rejected { sqlstate, .. }) => {
                Checking { trouble: Some(Trouble::Untried(sqlstate)), ..Checking::default() }
            }
            checking => checking?,
        });
    }
    // Only now, so that the samples of one table cannot take the time of another's plain errors.
    for (&(table, reader), checking) in subjects.iter().zip(&mut found) {
        if is_settled(checking.trouble.as_ref()) {
            continue;
        }
        if Instant::now() < deadline {
            checking.trouble = sample(&mut executor, table, &reader.role).await?;
        } else if matches!(checking.trouble, None | Some(Trouble::NoRow)) {
            checking.trouble = Some(Trouble::NotSampled);
        }
    }
    excuse_anon(&mut executor, subjects, &mut found).await?;
    Ok(found)
}

/// Stored rows could tell no more.
fn is_settled(trouble: Option<&Trouble>) -> bool {
    match trouble {
        Some(Trouble::Raises(raised)) => raised.when != When::OnMadeUpRow,
        Some(Trouble::Untried(_)) => true,
        _ => false,
    }
}

async fn sample(
    executor: &mut PolicyExecutor,
    facts: &TableFacts,
    role: &str,
) -> Result<Option<Trouble>, Failure> {
    match check_role(executor, role).await {
        Err(Failure::Rejected { .. }) => return Ok(None),
        checked => checked?,
    }
    begin_brief(executor).await?;
    let sampling = async {
        let table = Table::read(executor, facts.id, role).await?;
        let policy = Policy::read(executor, &table, role, role).await?;
        let mut trial = Trial { executor, table: &table, policy: &policy, role, rows: facts.rows };
        try_tokens(&mut trial, Depth::Stored).await
    };
    let trouble = sampling.await;
    match executor.end(trouble).await {
        Err(Failure::Rejected { sqlstate, .. }) => Ok(Some(Trouble::Untried(sqlstate))),
        trouble => trouble,
    }
}

async fn excuse_anon(
    executor: &mut PolicyExecutor,
    subjects: &[(&TableFacts, &Reader)],
    found: &mut [Checking],
) -> Result<(), Failure> {
    let is_denied = |checking: &Checking| matches!(&checking.trouble, Some(Trouble::Raises(it)) if it.sqlstate == sqlstate::INSUFFICIENT_PRIVILEGE);
    let mut open_to_users = Vec::new();
    for ((table, reader), checking) in subjects.iter().zip(&*found) {
        if reader.role == "authenticated" && !is_denied(checking) {
            open_to_users.push(table.id);
        }
    }
    for ((table, reader), checking) in subjects.iter().zip(found) {
        if reader.role == "anon"
            && is_denied(checking)
            && open_to_users.contains(&table.id)
            && let Some(fix) =
                answered(narrow_policies(executor.connection(), &table.name, "select")).await?
        {
            checking.trouble = Some(Trouble::DeniesAnon(fix));
        }
    }
    Ok(())
}

impl Checking {
    async fn read(
        executor: &mut PolicyExecutor,
        facts: &TableFacts,
        role: &str,
        publication: &str,
    ) -> Result<Self, Failure> {
        let table = Table::read(executor, facts.id, role).await?;
        let policy = Policy::read(executor, &table, role, role).await?;
        let mut trial = Trial { executor, table: &table, policy: &policy, role, rows: facts.rows };
        let trouble = find_trouble(&mut trial).await?;
        let Some(rule) = policy.rule() else { return Ok(Self { trouble, ..Self::default() }) };
        Ok(Self {
            needs_live_row: rule.statement.is_none(),
            slowness: Slowness::find(executor, Subject { table: &table, role, rule, publication })
                .await?,
            reads_old_rows_as_each: rule.depends_on_claims && !table.is_open_to_connection,
            trouble,
        })
    }
}

/// Without stored rows.
async fn find_trouble(trial: &mut Trial<'_>) -> Result<Option<Trouble>, Failure> {
    try_tokens(trial, Depth::MadeUp).await
}

async fn try_tokens(trial: &mut Trial<'_>, depth: Depth) -> Result<Option<Trouble>, Failure> {
    let mut telling: Option<Raised> = None;
    for claims in usual_claims(trial.role) {
        let is_key = claims == key_claims(trial.role);
        let mut tried = trial.run(&claims, depth).await?;
        if depth == Depth::Stored && !is_key {
            tried = try_real_users(trial, &claims, tried).await?;
        }
        match tried {
            Tried::Raised(raised) => {
                // Only a cast can have refused the form of `sub`, which is all that the next changes.
                let is_bad_value = raised.sqlstate.starts_with(BAD_VALUE);
                if !is_bad_value || telling.as_ref().is_none_or(|known| raised.when < known.when) {
                    telling = Some(raised);
                }
                if !is_bad_value {
                    break;
                }
            }
            Tried::TimedOut(sqlstate) => return Ok(Some(Trouble::Untried(sqlstate))),
            Tried::NoRow => return Ok(Some(Trouble::NoRow)),
            Tried::Passed { .. } if is_key || depth == Depth::MadeUp => return Ok(None),
            Tried::Passed { admits_any } => {
                return Ok(match trial.run(&key_claims(trial.role), depth).await? {
                    Tried::Raised(raised) => Some(Trouble::NeedsClaim(raised)),
                    Tried::TimedOut(sqlstate) => Some(Trouble::Untried(sqlstate)),
                    _ => (!admits_any).then_some(Trouble::NotReached),
                });
            }
        }
    }
    let reads_token = trial.policy.rule().is_some_and(|rule| rule.depends_on_claims);
    Ok(telling.map(|raised| {
        if reads_token && raised.when != When::OnMadeUpRow && !is_structural(&raised.sqlstate) {
            Trouble::RaisesForMadeUpToken(raised)
        } else {
            Trouble::Raises(raised)
        }
    }))
}

/// Goes on from what a made-up user has met. Policies that hide no term from Postgres's own check
/// count as having admitted a row.
async fn try_real_users(
    trial: &mut Trial<'_>,
    claims: &Value,
    made_up: Tried,
) -> Result<Tried, Failure> {
    let is_open = match &made_up {
        Tried::Passed { .. } => true,
        Tried::Raised(raised) => raised.when == When::OnMadeUpRow,
        Tried::TimedOut(_) | Tried::NoRow => false,
    };
    if !is_open || trial.policy.rule().is_none() {
        return Ok(made_up);
    }
    let mut real = trial.run_as_owners(claims).await?;
    if let Tried::Passed { admits_any: admits_owner } = real {
        real = match trial.run_as_members(claims).await? {
            Some(Tried::Passed { admits_any }) => {
                Tried::Passed { admits_any: admits_any || admits_owner }
            }
            Some(tried) => tried,
            None => Tried::Passed { admits_any: true },
        };
    }
    Ok(match (made_up, real) {
        (made_up @ Tried::Raised(_), Tried::Passed { .. })
        | (made_up @ Tried::Passed { admits_any: true }, Tried::Passed { .. }) => made_up,
        (_, real) => real,
    })
}
