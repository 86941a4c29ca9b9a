//! One condition of a filter, checked against a table.
//!
//! Both sides are read as the column's type. Where that has no subtlety the worker compares texts,
//! and Postgres evaluates all the rest.

use std::cmp::Ordering;
use std::ops::RangeInclusive;

use serde_json::{Value, json};
use sqlx::AssertSqlSafe;
use uuid::Uuid;

use crate::column_path::ColumnPath;
use crate::executor::{Cost, Failure, PolicyExecutor, Statement, answered, key_of};
use crate::filter::{Condition, Operator};
use crate::image::Image;
use crate::table::{Column, Table, text_of, types};

const MAX_IN_VALUES: usize = 100;

const INVALID_REGULAR_EXPRESSION: &str = "2201B";

pub(crate) struct Comparison {
    pub subject: ColumnPath,
    /// As it was when the filter was checked.
    pub column: Column,
    pub operator: Operator,
    is_negated: bool,
    /// The SQL type that both sides have.
    compared_as: String,
    /// In the form that the stream writes them in, where the worker compares them.
    values: Vec<Option<String>>,
    pub evaluation: Evaluation,
}

pub(crate) enum Evaluation {
    /// With the text that `is` asks for. `None` is null.
    Is(Option<&'static str>),
    Equality,
    Order(i64),
    /// The statement takes [`Comparison::operands`] and an array of the column's values.
    Postgres {
        statement: Statement,
        key: u64,
    },
}

impl Comparison {
    pub(crate) async fn resolve(
        executor: &mut PolicyExecutor,
        table: &Table,
        condition: &Condition,
    ) -> Result<Self, Failure> {
        let &Condition { operator, is_negated, ref value, .. } = condition;
        let (subject, column) = ColumnPath::find(table, &condition.column)?;
        let (is_text, is_bare) = (subject.ends_in_text, !subject.has_path());
        let is_json = !is_bare || column.base_id == types::JSON && operator.takes_collection();
        let compared_as = if is_text {
            "text"
        } else if is_json {
            "jsonb"
        } else {
            &column.base_type
        }
        .to_owned();
        let values = vec![Some(value.clone())];
        let mut comparison = Self {
            subject,
            column: column.clone(),
            operator,
            is_negated,
            compared_as,
            values,
            evaluation: Evaluation::Equality,
        };
        if operator == Operator::Is {
            comparison.evaluation = Evaluation::Is(comparison.wanted_by_is(value)?);
            return Ok(comparison);
        } else if operator == Operator::In {
            comparison.values = items(executor, value).await?;
        } else if operator.is_pattern() {
            comparison.check_pattern(value)?;
        }
        if column.base_id == types::BYTEA && !operator.is_pattern() {
            // Records carry bytes without their prefix, so apps filter that way too.
            for hex in
                comparison.values.iter_mut().flatten().filter(|value| hex::decode(value).is_ok())
            {
                hex.insert_str(0, "\\x");
            }
        }

        let is_equality =
            matches!(operator, Operator::Eq | Operator::Neq | Operator::In | Operator::IsDistinct);
        let is_order =
            matches!(operator, Operator::Lt | Operator::Lte | Operator::Gt | Operator::Gte);
        if is_equality && (is_text || column.has_plain_equality()) {
            comparison.normalize_values(executor).await?;
        } else if is_order && column.is_integer() {
            comparison.normalize_values(executor).await?;
            comparison.evaluation = Evaluation::Order(
                comparison
                    .values
                    .iter()
                    .flatten()
                    .find_map(|value| value.parse().ok())
                    .unwrap_or_default(),
            );
        } else {
            comparison.try_in_postgres(executor).await?;
            let test = comparison.sql(&column.value_of("belfry_v"), "$1 -> 0");
            let values = "jsonb_array_elements_text($1 -> 1) with ordinality as belfry_in (belfry_v, belfry_n)";
            let sql = format!("select array_agg({test}::text order by belfry_n) from {values}");
            let statement = Statement { cost: Cost::PerClient, ..Statement::new(sql, ()) };
            comparison.evaluation = Evaluation::Postgres {
                key: key_of((statement.key, comparison.operands())),
                statement,
            };
        }
        Ok(comparison)
    }

    /// In SQL's three-valued logic. A column that the image lacks is unknown, whatever is asked.
    pub(crate) fn evaluate(
        &self,
        image: &Image,
        ask: impl FnOnce(u64, Option<&str>) -> Option<bool>,
    ) -> Option<bool> {
        let holds = match (&self.evaluation, self.operator) {
            (&Evaluation::Postgres { key, .. }, _) => {
                return ask(
                    key,
                    ColumnPath::of_column(self.column.number).value(image)?.as_deref(),
                );
            }
            (Evaluation::Is(wanted), _) => self.subject.value(image)?.as_deref() == *wanted,
            (Evaluation::Order(bound), operator) => {
                match self.subject.value(image)??.parse::<i64>().ok()?.cmp(bound) {
                    Ordering::Less => matches!(operator, Operator::Lt | Operator::Lte),
                    Ordering::Equal => matches!(operator, Operator::Lte | Operator::Gte),
                    Ordering::Greater => matches!(operator, Operator::Gt | Operator::Gte),
                }
            }
            (Evaluation::Equality, operator) => {
                let value = self.subject.value(image)?;
                let is_among = value.is_some()
                    && self.values.iter().any(|own| own.as_deref() == value.as_deref());
                let is_unknown = !self.values.is_empty()
                    && (value.is_none() || !is_among && self.values.contains(&None));
                match operator {
                    Operator::IsDistinct => !is_among,
                    _ if is_unknown => return None,
                    _ => is_among != (operator == Operator::Neq),
                }
            }
        };
        Some(holds != self.is_negated)
    }

    /// The values of which its column path must have one, if it comes down to that.
    pub(crate) fn required_values(&self) -> Option<impl Iterator<Item = &str>> {
        let asks_equality = matches!(self.operator, Operator::Eq | Operator::In) != self.is_negated;
        let is_indexed = matches!(self.evaluation, Evaluation::Equality) && asks_equality;
        is_indexed.then(|| self.values.iter().flatten().map(String::as_str))
    }

    /// A range outside of which its column path fails, if it comes down to that.
    pub(crate) fn required_range(&self) -> Option<RangeInclusive<i64>> {
        let Evaluation::Order(bound) = self.evaluation else { return None };
        let asks_less = matches!(self.operator, Operator::Lt | Operator::Lte) != self.is_negated;
        Some(if asks_less { i64::MIN..=bound } else { bound..=i64::MAX })
    }

    /// All that the client has written into it, to be passed as a parameter.
    pub(crate) fn operands(&self) -> Value {
        json!([self.values, self.subject.keys()])
    }

    /// `column` is the SQL for the column's value, and `operands` that for [`Self::operands`].
    pub(crate) fn sql(&self, column: &str, operands: &str) -> String {
        let subject = self.subject.sql(column, &format!("{operands} -> 1"));
        self.comparing(
            &if self.compared_as == "jsonb" { format!("{subject}::jsonb") } else { subject },
            operands,
        )
    }

    fn comparing(&self, subject: &str, operands: &str) -> String {
        let is_text_pattern = self.operator.is_pattern() && self.column.base_id != types::BYTEA;
        let read_as = if is_text_pattern { "text" } else { &self.compared_as };
        let (operator, operand) = (
            self.column.operator(self.operator.sql()),
            format!("(select ({operands} -> 0 ->> 0)::{read_as})"),
        );
        let test = match (&self.evaluation, self.operator) {
            (Evaluation::Is(None), _) => format!("num_nulls({subject}) = 1"),
            (Evaluation::Is(Some(wanted)), _) => format!("{subject} is {}", *wanted == "t"),
            (_, Operator::In) => format!(
                "{subject} {operator} any (select item::{read_as} from jsonb_array_elements_text({operands} -> 0) item)"
            ),
            // The operand is never null.
            (_, Operator::IsDistinct) => format!("({subject} {operator} {operand}) is not true"),
            _ => format!("{subject} {operator} {operand}"),
        };
        format!("({}({test}))", if self.is_negated { "not " } else { "" })
    }

    fn wanted_by_is(&self, value: &str) -> Result<Option<&'static str>, Failure> {
        let wanted = match value {
            "null" => return Ok(None),
            "unknown" => None,
            "true" => Some("t"),
            "false" => Some("f"),
            _ => {
                return Err(Failure::invalid(
                    "invalid value for is filter: must be null, true, false, or unknown",
                ));
            }
        };
        if self.column.base_id != types::BOOL {
            return Err(Failure::invalid(format!(
                "is {value} filter requires a boolean column, got {}",
                self.compared_as
            )));
        }
        Ok(wanted)
    }

    fn check_pattern(&self, pattern: &str) -> Result<(), Failure> {
        let is_like = matches!(self.operator, Operator::Like | Operator::Ilike);
        if !(self.subject.ends_in_text
            || self.column.is_string
            || is_like && self.column.base_id == types::BYTEA)
        {
            let (operator, found) = (self.operator.name(), &self.compared_as);
            return Err(Failure::invalid(format!(
                "operator {operator} requires a text-compatible column type, got {found}"
            )));
        }
        // Postgres would notice only on a row that matches up to there.
        if is_like && !(pattern.len() - pattern.trim_end_matches('\\').len()).is_multiple_of(2) {
            return Err(Failure::rejected(
                "22025",
                "LIKE pattern must not end with escape character",
            ));
        }
        Ok(())
    }

    /// Most values come as the stream would write them, and need no query.
    async fn normalize_values(&mut self, executor: &mut PolicyExecutor) -> Result<(), Failure> {
        let is_normal = |value: &String| match self.column.base_id {
            types::UUID => value.parse::<Uuid>().is_ok_and(|id| id.to_string() == *value),
            types::INT4 | types::INT8 => {
                value.parse::<i32>().is_ok_and(|number| number.to_string() == *value)
            }
            _ => (self.column.is_string || self.subject.ends_in_text) && !value.contains('\0'),
        };
        if !self.values.iter().flatten().all(is_normal) {
            let sql = format!(
                "select array(select {} from unnest($1::text[]) item)",
                text_of(&format!("item::{}", self.compared_as))
            );
            self.values = answered(
                sqlx::query_scalar(AssertSqlSafe(sql))
                    .bind(&self.values)
                    .fetch_one(executor.connection()),
            )
            .await?;
        }
        Ok(())
    }

    /// Compares each value with the operand, which finds bad values and missing operators now.
    async fn try_in_postgres(&self, executor: &mut PolicyExecutor) -> Result<(), Failure> {
        let subject = if self.compared_as == self.column.base_type {
            self.column.value_of("own")
        } else {
            format!("own::{}", self.compared_as)
        };
        let test = self.comparing(&subject, "$1::jsonb");
        let sql =
            format!("select count({test}) from jsonb_array_elements_text($1::jsonb -> 0) own");
        let query = sqlx::query(AssertSqlSafe(sql)).bind(self.operands().to_string());
        executor.begin().await?;
        executor.set_pattern_timeout().await?;
        let tried = answered(query.execute(executor.connection())).await;
        match executor.end(tried).await {
            Err(Failure::Rejected { sqlstate, message })
                if sqlstate == INVALID_REGULAR_EXPRESSION =>
            {
                Err(Failure::invalid(format!(
                    "invalid regular expression for {} filter: {message}",
                    self.operator.name()
                )))
            }
            tried => tried.map(drop),
        }
    }
}

async fn items(
    executor: &mut PolicyExecutor,
    literal: &str,
) -> Result<Vec<Option<String>>, Failure> {
    let query = sqlx::query_scalar("select array(select unnest($1::text::text[]))").bind(literal);
    let items: Vec<_> = answered(query.fetch_one(executor.connection())).await?;
    if items.len() > MAX_IN_VALUES {
        return Err(Failure::invalid(format!(
            "too many values for `in` filter. Maximum {MAX_IN_VALUES}"
        )));
    }
    Ok(items)
}
