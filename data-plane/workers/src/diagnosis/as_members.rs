//! Runs a table's policies on the stored sample as some real users.
//!
//! A made-up user is a member of nothing, so the terms after `is_member(team)` would never run.
//! The users' ids go nowhere but back to the database.

use std::time::Duration;

use belfry_postgres::sqlstate;
use belfry_rls::executor::{Failure, OWN_ROLE, Statement, answered};
use serde_json::Value;
use tokio::time::Instant;

use super::raising::{BAD_VALUE, Trial, Tried, When};

const MAX_COLUMNS: i64 = 4;
const IDS_PER_COLUMN: usize = 5;
const MAX_ID_BYTES: usize = 128;

/// No more of them are begun after this long.
const MEMBERS_TIME: Duration = Duration::from_millis(500);

impl Trial<'_> {
    /// `claims` are a user's. `None` if the policies call none of the app's functions: Postgres has
    /// then checked all that they name.
    pub(super) async fn run_as_members(
        &mut self,
        claims: &Value,
    ) -> Result<Option<Tried>, Failure> {
        let query = sqlx::query_scalar(include_str!("sql/members.sql"))
            .bind(i64::from(self.table.id))
            .bind(MAX_COLUMNS);
        let sources: Option<Vec<String>> =
            answered(query.fetch_one(self.executor.connection())).await?;
        let Some(sources) = sources else { return Ok(None) };
        let (deadline, mut admits_any) = (Instant::now() + MEMBERS_TIME, false);
        for source in sources {
            for id in self.read_ids(&source).await? {
                let mut claims = claims.clone();
                claims["sub"] = id.into();
                match self.try_stored(&claims.to_string()).await? {
                    Ok(admits) => admits_any |= admits,
                    // The text may be no user's id, and a sample ends when its time does.
                    Err(code) if code.starts_with(BAD_VALUE) || sqlstate::is_timeout(&code) => {}
                    Err(code) => return Ok(Some(Tried::of(When::OnRows, &code))),
                }
                if Instant::now() > deadline {
                    return Ok(Some(Tried::Passed { admits_any }));
                }
            }
        }
        Ok(Some(Tried::Passed { admits_any }))
    }

    /// `source` is a column and its `from` clause.
    async fn read_ids(&mut self, source: &str) -> Result<Vec<String>, Failure> {
        let sql = format!(
            "select array(select distinct id from (select {source} limit 100) as sample (id)
                          where octet_length(id) <= {MAX_ID_BYTES} limit {IDS_PER_COLUMN})"
        );
        let ids = self.ask(OWN_ROLE, &Statement::new(sql, OWN_ROLE), "", "null").await?;
        Ok(ids.unwrap_or_default().into_iter().flatten().collect())
    }
}
