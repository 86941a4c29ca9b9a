//! What checking a table's policies takes, and whether they fail for the tokens of a role.

use belfry_postgres::DatabaseError;
use belfry_rls::executor::{Failure, PolicyExecutor};
use belfry_rls::policy::Policy;
use belfry_rls::shortlist::Subject;
use belfry_rls::table::Table;
use belfry_rls::table_role::check_role;
use tokio::time::Instant;

use super::Site;
use super::made_up::{key_claims, usual_claims};
use super::raising::{Raised, Trial, Tried, begin_brief};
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
    /// Only for a token that has nothing but its role.
    NeedsClaim(Raised),
    /// With the SQLSTATE of what was in the way.
    Untried(String),
    /// They can be tried only on a stored row, and there is none.
    NoRow,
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
    Ok(found)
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

async fn find_trouble(trial: &mut Trial<'_>) -> Result<Option<Trouble>, Failure> {
    let mut mildest: Option<Raised> = None;
    for claims in usual_claims(trial.role) {
        let mut tried = trial.run(&claims).await?;
        if matches!(tried, Tried::Passed) {
            tried = trial.run_as_owners(&claims).await?;
        }
        match tried {
            Tried::Raised(raised) => {
                if mildest.as_ref().is_none_or(|known| raised.when < known.when) {
                    mildest = Some(raised);
                }
            }
            Tried::TimedOut(sqlstate) => return Ok(Some(Trouble::Untried(sqlstate))),
            Tried::NoRow => return Ok(Some(Trouble::NoRow)),
            Tried::Passed if claims == key_claims(trial.role) => return Ok(None),
            Tried::Passed => {
                return Ok(match trial.run(&key_claims(trial.role)).await? {
                    Tried::Raised(raised) => Some(Trouble::NeedsClaim(raised)),
                    Tried::TimedOut(sqlstate) => Some(Trouble::Untried(sqlstate)),
                    Tried::Passed | Tried::NoRow => None,
                });
            }
        }
    }
    Ok(mildest.map(Trouble::Raises))
}
