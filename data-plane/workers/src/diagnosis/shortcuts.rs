//! `doctor` on policies that are run for every subscriber, and what would give them a shortcut.

use belfry_postgres::quote_identifier;
use belfry_rls::executor::{Failure, PolicyExecutor};
use belfry_rls::lookup::{NoLookup, UnindexedTable};
use belfry_rls::shortlist::{Methods, Obstacle, Subject};

use super::fix::for_each;
use super::{Findings, listed};

const REWRITE: &str = "Make each part that `or` joins compare a column with a claim, as in `owner = auth.uid()`, or reach the claim through tables, as in `room in (select room from members where who = auth.uid())`. A function may hold that, as one `select` or one `return`. Or give the bindings an `eq` filter.";

/// Why a change costs more than its recipients do.
#[derive(PartialEq)]
pub(super) enum Slowness {
    Unindexed(Vec<UnindexedTable>),
    /// `db_user` cannot read all of this table, in this schema.
    Closed {
        schema: String,
        table: String,
    },
    ReadsOwnRow,
    /// With the end of a sentence about remembered refusals.
    Shape(String),
}

impl Slowness {
    /// Within a transaction.
    pub(super) async fn find(
        executor: &mut PolicyExecutor,
        subject: Subject<'_>,
    ) -> Result<Option<Self>, Failure> {
        if !subject.rule.asks_everyone() || subject.rule.statement.is_none() {
            return Ok(None);
        }
        let Methods { lookup, obstacle, unstreamed, .. } = Methods::read(executor, subject).await?;
        // Such a lookup names the members of all rooms.
        let ignores_row = lookup.as_ref().is_ok_and(|it| it.columns.is_empty())
            && !subject.rule.columns.is_empty();
        let lookup = if ignores_row { Err(NoLookup::Shape) } else { lookup };
        let refusals = match (lookup, obstacle) {
            (Ok(lookup), _) if lookup.unindexed.is_empty() => return Ok(None),
            (Ok(lookup), _) => return Ok(Some(Self::Unindexed(lookup.unindexed))),
            (_, Some(Obstacle::ReadsOwnRow)) => return Ok(Some(Self::ReadsOwnRow)),
            (Err(NoLookup::Closed { schema, table }), _) => {
                return Ok(Some(Self::Closed { schema, table }));
            }
            (_, Some(Obstacle::Unsteady(what))) => format!("cannot be remembered, since they use {what}"),
            (_, Some(Obstacle::Opaque)) => {
                "cannot be remembered, since they use dynamic SQL, another language or an immutable function".into()
            }
            (_, None) if unstreamed.is_empty() => "are remembered until a table that they read is written".into(),
            (_, None) => format!("would be remembered if {} were published whole", listed(&unstreamed)),
        };
        Ok(Some(Self::Shape(refusals)))
    }

    /// `policies` is the start of a sentence, and `user` is `db_user`.
    pub(super) fn report(&self, policies: &str, user: &str, findings: &mut Findings) {
        let everyone =
            format!("{policies} are run for every subscriber whose filter a change passes");
        let (code, message, fix) = match self {
            Self::Unindexed(tables) => (
                "members_index",
                format!("{policies} read a table that has no index for finding a row's members."),
                for_each(tables.iter().map(|it| format!("{} ({})", it.table, it.column)), |it| {
                    format!("create index on {it};")
                }),
            ),
            Self::Closed { schema, table } => {
                let user = quote_identifier(user);
                (
                    "policy_without_shortcut",
                    format!("{everyone}, since `db_user` cannot read all of {table} to find a row's members."),
                    format!(
                        "-- With many subscribers. It lets Belfry's role read every row.\nalter role {user} bypassrls;\ngrant usage on schema {schema} to {user};\ngrant select on {table} to {user};"
                    ),
                )
            }
            Self::ReadsOwnRow => (
                "policy_without_shortcut",
                format!("{everyone}, since a function may look the row up by its key."),
                "Pass the function the columns that it needs, as in `is_member(room)`, and do not let it read this table.".to_owned(),
            ),
            Self::Shape(refusals) => (
                "policy_without_shortcut",
                format!("{everyone}. Their refusals {refusals}."),
                REWRITE.to_owned(),
            ),
        };
        findings.advice(code, message, fix);
    }
}
