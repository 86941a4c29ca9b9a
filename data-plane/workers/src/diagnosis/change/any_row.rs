//! The answer when no row is given: every row's change arrives, or it depends on the row.

use std::mem;

use belfry_proto::{Reach, RowCount};
use belfry_rls::executor::{Answer, Failure, Query, Statement, answered, is_denied, key_of};
use belfry_rls::policy::Policy;
use belfry_rls::predicate::Predicate;
use belfry_rls::table::{Column, text_of};

use super::row::Lookup;
use super::trial::{Outcome, SEE_ERROR};
use super::{End, Walk};
use crate::diagnosis::raising::{begin_brief, raises};

/// Counting stops here.
const MAX_COUNTED: u32 = 10_000;

const LEAVES: &str =
    "select array(select relid::oid::int8 from pg_partition_tree($1::int8::oid) where isleaf)";

const GIVE_ROW: &str = "Give a row to try.";

/// Some of the rows that the user can select.
struct Selection {
    condition: String,
    /// The JSON that it takes as `$1`.
    operands: String,
}

impl Walk<'_> {
    pub(super) async fn explain_any_row(&mut self) -> Result<End, Failure> {
        if self.binding.filter.is_some() {
            self.steps.ok("filter", "The filter suits the table.");
        }
        let is_hidden = self.explain_policies(None).await?;
        let mut end = End::default();
        if !is_hidden {
            end = if self.is_every_row_sent().await? {
                End { reach: Reach::All, ..end }
            } else {
                self.explain_stored_rows().await?
            };
        }
        self.explain_columns(None, None);
        self.explain_deletes(None, is_hidden).await?;
        Ok(end)
    }

    async fn is_every_row_sent(&mut self) -> Result<bool, Failure> {
        if self.binding.filter.is_some() || !matches!(self.read_policy().await?, Policy::AdmitsAll)
        {
            return Ok(false);
        }
        let streamed = &self.publication.streamed;
        let is_whole =
            |id: i64| streamed.iter().any(|it| i64::from(it.id) == id && it.row_filter.is_none());
        let id = i64::from(self.table.id);
        if is_whole(id) || !self.table.is_partitioned {
            return Ok(is_whole(id));
        }
        let query = sqlx::query_scalar(LEAVES).bind(id).fetch_one(self.executor.connection());
        let leaves: Vec<i64> = answered(query).await?;
        Ok(!leaves.is_empty() && leaves.into_iter().all(is_whole))
    }

    /// Counts them, and tries a change of one that should arrive.
    async fn explain_stored_rows(&mut self) -> Result<End, Failure> {
        let none_found = End { reach: Reach::NoneFound, ..End::default() };
        let all = Selection { condition: "true".into(), operands: "null".into() };
        let matching = self.matching().await?;
        let mut counts = Vec::new();
        for selection in [Some(&all), matching.as_ref()].into_iter().flatten() {
            match self.count(selection).await? {
                Ok(count) => counts.push(count),
                Err(code) => {
                    let message = format!("Counting the rows as this user {}.", raises(&code));
                    self.steps.note("rows", message, GIVE_ROW.to_owned());
                    return Ok(none_found);
                }
            }
        }
        let (selectable, passing) = (counts[0], counts[counts.len() - 1]);
        let mut message = format!("This user can select {} of the stored rows", amount(selectable));
        if matching.is_some() {
            message += &format!(", and the filters leave {}", amount(passing));
        }
        self.steps.note("rows", message + ".", None);
        let rows = Some(RowCount {
            selectable: selectable.min(MAX_COUNTED),
            matching: passing.min(MAX_COUNTED),
            has_more: selectable > MAX_COUNTED,
        });
        let arrives = passing > 0 && self.try_one(matching.as_ref().unwrap_or(&all)).await?;
        Ok(End { reach: if arrives { Reach::Some } else { Reach::NoneFound }, rows, ..none_found })
    }

    /// By the binding's filter and the publication's. `None` if there is neither.
    async fn matching(&mut self) -> Result<Option<Selection>, Failure> {
        let (mut conditions, mut operands) = (Vec::new(), "null".to_owned());
        if let Some(filter) = &self.binding.filter {
            let (sql, values) = Predicate::resolve(self.executor, &self.table, filter).await?.sql();
            conditions.push(format!("({sql})"));
            operands = values.to_string();
        }
        let own = self.publication.streamed.iter().find(|table| table.id == self.table.id);
        if let Some(published) = own.and_then(|table| table.row_filter.as_ref()) {
            // It may read a column that the role may not.
            let sql = format!(
                "select array['t'] from {} where {published} limit 0",
                self.table.sql_rows()
            );
            if !is_denied(&self.select_briefly(sql, "null").await?) {
                conditions.push(format!("({published})"));
            }
        }
        Ok((!conditions.is_empty())
            .then(|| Selection { condition: conditions.join(" and "), operands }))
    }

    /// Up to one past the limit. The inner error is an SQLSTATE.
    async fn count(&mut self, selection: &Selection) -> Result<Result<u32, String>, Failure> {
        let sql = format!(
            "select array[count(*)::text] from (select from {} where {} limit {}) as counted",
            self.table.sql_rows(),
            selection.condition,
            MAX_COUNTED + 1
        );
        let answer = self.select_briefly(sql, &selection.operands).await?;
        Ok(answer
            .map(|mut it| it.pop().flatten().and_then(|it| it.parse().ok()).unwrap_or_default()))
    }

    /// True if the change of one such row arrives.
    async fn try_one(&mut self, selection: &Selection) -> Result<bool, Failure> {
        let key: Vec<Column> = self.table.key().cloned().collect();
        let values: Vec<_> = key.iter().map(|column| text_of(&column.sql_name())).collect();
        let (values, rows) = (values.join(", "), self.table.sql_rows());
        let sql =
            format!("select array[{values}] from {rows} where {} limit 1", selection.condition);
        let found = self.select_briefly(sql, &selection.operands).await?.unwrap_or_default();
        let lookup: Lookup = key.into_iter().map(|column| column.name).zip(found).collect();
        if lookup.is_empty() {
            self.steps.note("delivery", "None of them could be tried.", GIVE_ROW.to_owned());
            return Ok(false);
        }

        // What stops this row need not stop another, so its steps are not the table's.
        let taken = mem::take(self.steps);
        let stored = self.find_row(&lookup).await;
        let of_row = mem::replace(self.steps, taken);
        let (why, fix) = match stored? {
            Some(stored) => match self.try_change(&stored, self.action).await? {
                Outcome::Sent(_) => {
                    self.steps.ok("delivery", "One of them was tried, and its change arrives.");
                    return Ok(true);
                }
                Outcome::Withheld => ("It is withheld.".into(), Some(GIVE_ROW.into())),
                Outcome::Gap(why) => {
                    (format!("It interrupts the channel, since {why}."), Some(SEE_ERROR.into()))
                }
            },
            None => of_row
                .first_stop()
                .map(|it| (it.message.clone(), it.fix.clone()))
                .unwrap_or_default(),
        };
        let message = format!("One of them was tried, and its change does not arrive. {why}");
        self.steps.note("delivery", message, fix);
        Ok(false)
    }

    async fn select_briefly(&mut self, sql: String, input: &str) -> Result<Answer, Failure> {
        let role = self.user.role.as_str();
        let query = Query { claims: &self.user.claims, requester: key_of(role), input };
        begin_brief(self.executor).await?;
        let answers = self.executor.ask(role, &Statement::new(sql, role), &[query]).await;
        Ok(self.executor.end(answers).await?.remove(0))
    }
}

fn amount(count: u32) -> String {
    if count > MAX_COUNTED { format!("over {MAX_COUNTED}") } else { count.to_string() }
}
