//! What Postgres itself says. It is asked inside the writer's transaction, right beside each write,
//! with a plain `SELECT` under each subscriber's role and claims.

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::{Map, Value, json};
use sqlx::{AssertSqlSafe, Executor, PgConnection};

use super::columns::{identifiers, literal};
use super::identity::ROLES;
use super::table::Table;
use super::watcher::Watcher;

pub(super) type Row = Map<String, Value>;

/// What a role may do with a table.
#[derive(Clone, Debug, Deserialize)]
pub(super) struct Access {
    /// Those it may select, in the table's order.
    pub(super) columns: Vec<String>,
    pub(super) is_under_policies: bool,
}

impl Access {
    pub(super) fn has(&self, column: &str) -> bool {
        self.columns.iter().any(|name| name == column)
    }

    pub(super) fn has_key(&self, table: &Table) -> bool {
        table.key.iter().all(|name| self.has(name))
    }
}

/// For each role, its access to each table.
pub(super) type Grants = HashMap<&'static str, Vec<Access>>;

/// The outcome of one subscriber's `SELECT`.
#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(untagged)]
pub(super) enum Sight {
    Row(Row),
    Hidden,
    /// With this SQLSTATE.
    Raised(String),
}

/// A row, as it was at one moment.
#[derive(Clone, Debug)]
pub(super) struct Version {
    pub(super) row: Row,
    pub(super) partition: Value,
    /// The value of each condition that a filter has, by its SQL.
    pub(super) truths: HashMap<String, Option<bool>>,
    /// By watcher.
    pub(super) sights: Vec<Sight>,
}

pub(super) struct Oracle(pub(super) PgConnection);

impl Oracle {
    pub(super) async fn run(&mut self, sql: &str) {
        let done = self.0.execute(AssertSqlSafe(sql)).await;
        done.unwrap_or_else(|error| panic!("{error}, from {sql}"));
    }

    pub(super) async fn grants(&mut self, tables: &[Table]) -> Grants {
        let mut grants = Grants::new();
        for role in ROLES {
            let questions = tables.iter().map(|table| {
                let query = format!(
                    "select jsonb_build_object(
                         'is_under_policies', row_security_active(c.oid),
                         'columns', array(
                             select attname from pg_attribute
                             where attrelid = c.oid and attnum > 0 and not attisdropped
                                 and has_column_privilege(c.oid, attnum, 'select')
                                 and has_schema_privilege(relnamespace, 'usage')
                             order by attnum))
                     from pg_class c where relname = {}",
                    literal(table.name)
                );
                (json!({"role": role}), query)
            });
            let answers = self.ask(questions.collect()).await;
            grants.insert(role, serde_json::from_value(answers.into()).unwrap());
        }
        grants
    }

    /// Of the row `row` of `table`, which is the `number`th.
    pub(super) async fn version(
        &mut self,
        (number, table): (usize, &Table),
        row: usize,
        watchers: &[Watcher],
        grants: &Grants,
    ) -> Version {
        let source = format!("{} t where {}", table.path(), table.condition_for(row));
        let bindings = watchers.iter().flat_map(|it| &it.bindings).filter(|it| it.covers(number));
        let conditions: Vec<_> =
            bindings.flat_map(|it| it.filter.conditions()).map(|it| it.sql.clone()).collect();
        let whole = format!(
            "select jsonb_build_array(t, tableoid, array[{}]::boolean[]) from {source}",
            conditions.join(", ")
        );

        let mut questions = vec![(json!({"role": "none"}), whole)];
        for watcher in watchers {
            let access = &grants[watcher.role()][number];
            let columns = identifiers(access.columns.iter().map(String::as_str));
            let query = match watcher.watches(number) && access.has_key(table) {
                true => format!("select to_jsonb(seen) from (select {columns} from {source}) seen"),
                false => "select null".into(),
            };
            questions.push((watcher.claims.clone(), query));
        }
        let mut answers = self.ask(questions).await;
        let whole = answers.remove(0);
        let (row, partition, truths): (Row, Value, Vec<Option<bool>>) =
            Deserialize::deserialize(&whole).unwrap_or_else(|_| panic!("{whole}: {conditions:?}"));
        let sights = serde_json::from_value(answers.into()).unwrap();
        Version { row, partition, truths: conditions.into_iter().zip(truths).collect(), sights }
    }

    /// Each question is claims and a query. A query that fails gives its SQLSTATE, as a string.
    pub(super) async fn ask(&mut self, questions: Vec<(Value, String)>) -> Vec<Value> {
        let (claims, queries): (Vec<_>, Vec<_>) =
            questions.into_iter().map(|(claims, query)| (claims.to_string(), query)).unzip();
        let call = sqlx::query_scalar("select harness.ask($1::jsonb[], $2)::text");
        let answers: String = call.bind(claims).bind(queries).fetch_one(&mut self.0).await.unwrap();
        serde_json::from_str(&answers).unwrap()
    }
}
