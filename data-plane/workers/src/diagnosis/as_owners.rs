//! Runs a table's policies on some stored rows, each with its owner as the token's `sub`.
//!
//! A made-up user owns no stored row, so the terms after `owner = auth.uid()` would never see one.
//! The rows' values go nowhere but back to the database.

use std::time::Duration;

use belfry_postgres::sqlstate;
use belfry_rls::executor::{Failure, OWN_ROLE, Query, Statement, key_of};
use belfry_rls::policy::Rule;
use belfry_rls::table::text_of;
use serde_json::Value;
use tokio::time::Instant;

use super::raising::{BRIEF, SAMPLE_TIME, Trial, Tried, When};

/// How many are tried, and the most bytes that each may have.
const OWNED_ROWS: usize = 200;
const MAX_ROW_BYTES: usize = 8192;

/// No more of them are begun after this long.
const OWNERS_TIME: Duration = Duration::from_millis(500);
const OWNERS_AT_ONCE: usize = 10;

impl Trial<'_> {
    /// `claims` are a user's.
    pub(super) async fn run_as_owners(&mut self, claims: &Value) -> Result<Tried, Failure> {
        let Some(rule) = self.policy.rule() else { return Ok(Tried::Passed { admits_any: false }) };
        let (Some(statement), Some(place)) =
            (&rule.statement, self.owner_place(rule, claims).await?)
        else {
            return Ok(Tried::Passed { admits_any: false });
        };
        let columns = rule.columns.iter().filter_map(|&number| self.table.column(number));
        let values: Vec<_> = columns.map(|column| text_of(&column.sql_name())).collect();
        let sql = format!(
            "select array_agg(tuple) from (select to_json(array[{}])::text from {} limit {OWNED_ROWS}) as sample (tuple)
             where octet_length(tuple) <= {MAX_ROW_BYTES}",
            values.join(", "),
            self.table.sql_rows()
        );
        let tuples = self.ask(OWN_ROLE, &Statement::new(sql, OWN_ROLE), "", "null").await?;
        let mut owned = Vec::new();
        for tuple in tuples.unwrap_or_default().into_iter().flatten() {
            let mut claims = claims.clone();
            claims["sub"] =
                serde_json::from_str::<Value>(&tuple).unwrap_or_default()[place].clone();
            if claims["sub"].is_string() {
                owned.push((claims.to_string(), format!("[{tuple}]")));
            }
        }
        let requester = key_of(self.role);
        let queries = owned.iter().map(|(claims, input)| Query { claims, input, requester });
        self.executor.run(SAMPLE_TIME).await?;
        let deadline = Instant::now() + OWNERS_TIME;
        let (mut raised, mut admits_any) = (None, false);
        for some in queries.collect::<Vec<_>>().chunks(OWNERS_AT_ONCE) {
            let answers = self.executor.ask(self.role, statement, some).await?;
            admits_any |= answers.iter().flatten().any(|admitted| !admitted.is_empty());
            raised = answers.into_iter().find_map(Result::err);
            if raised.is_some() || Instant::now() > deadline {
                break;
            }
        }
        self.executor.run(BRIEF).await?;
        let raised = raised.filter(|code| code != sqlstate::QUERY_CANCELED);
        Ok(raised.map_or(Tried::Passed { admits_any }, |code| Tried::of(When::OnRows, &code)))
    }

    /// Where a tuple has the column that the policies compare with `sub`, if that is not all they do.
    async fn owner_place(&mut self, rule: &Rule, claims: &Value) -> Result<Option<usize>, Failure> {
        let owners = rule.owners.as_ref().filter(|owners| !owners.is_exact);
        let Some(owners) = owners.filter(|_| self.table.is_open_to_connection) else {
            return Ok(None);
        };
        let values = self.ask(self.role, &owners.statement, &claims.to_string(), "null").await?;
        let mut named = owners.columns.iter().zip(values.unwrap_or_default());
        let owner =
            named.find(|(_, value)| value.is_some() && value.as_deref() == claims["sub"].as_str());
        Ok(owner.and_then(|(&column, _)| rule.columns.iter().position(|&it| Some(it) == column)))
    }
}
