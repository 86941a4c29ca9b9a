//! A table's policies for one role, as one statement over row images, and their shortcuts.

use std::collections::{BTreeSet, HashMap};

use belfry_postgres::{DatabaseError, sqlstate};
use sqlx::{AssertSqlSafe, PgConnection};

use crate::dependencies::{Commands, messages_table};
use crate::executor::{Cost, Failure, PolicyExecutor, Statement, answered};
use crate::node_tree::Node;
use crate::shortcuts::{Analysis, Function, Owners, is_claims_only};
use crate::table::{Table, qualify_names};

const FUNCTIONS: &str = "
    select f.oid::int8, f.oid::regprocedure::text, f.proname::text,
           f.oid < 16384 and f.pronamespace = 'pg_catalog'::regnamespace, f.provolatile = 'i',
           l.lanname = 'sql' and not f.prosecdef and f.proconfig is null, f.provolatile = 's' and f.pronargs = 0
    from pg_proc f join pg_language l on l.oid = f.prolang
    where f.oid = any($1::int8[]::oid[])";

/// The functions that a claims-only one may have inlined.
const HELPERS: &str = concat!(
    include_str!("sql/reached.sql"),
    "select coalesce(array_agg(f.oid::int8), '{}'), coalesce(sum(f.xmin::text::int8), 0)::int8
     from pg_proc f where oid = any(array(select id from reached where class = 'pg_proc'::regclass))"
);

const FOLDS: &str = concat!(include_str!("sql/reached.sql"), include_str!("sql/folds.sql"));

pub enum Policy {
    /// The catalog check is the whole check.
    AdmitsAll,
    AdmitsNone,
    Asked(Box<Rule>),
}

pub struct Rule {
    /// Gives the numbers of the tuples that it admits. `None` if only the recheck can tell.
    pub statement: Option<Statement>,
    /// The policies as one expression.
    pub(crate) condition: String,
    /// Those that a tuple holds.
    pub columns: Vec<usize>,
    pub(crate) is_pure: bool,
    /// A function in it could look the row itself up.
    pub(crate) passes_key: bool,
    /// Otherwise one identity answers for the role.
    pub depends_on_claims: bool,
    pub owners: Option<OwnerQuery>,
    pub(crate) helpers: Vec<i64>,
    pub(crate) helpers_version: i64,
}

/// Computes, once per token, the values that an identity's rows have.
pub struct OwnerQuery {
    pub statement: Statement,
    /// For each value, the column that must have it.
    /// With none, the value says whether any row may do.
    pub columns: Vec<Option<usize>>,
    /// The policy says no more than this, so Postgres has already decided.
    pub is_exact: bool,
}

struct Clause<'a> {
    is_permissive: bool,
    sql: &'a str,
    tree: Node<'a>,
}

impl Policy {
    /// Within the catalog check's transaction. `scope` is its catalog version.
    pub async fn read(
        executor: &mut PolicyExecutor,
        table: &Table,
        role: &str,
        scope: &str,
    ) -> Result<Self, Failure> {
        if !table.policies_apply {
            return Ok(Self::AdmitsAll);
        }
        let mut rows: Vec<(bool, String, String, bool)> = executor
            .aside(async |connection| {
                qualify_names(connection).await?;
                sqlx::query_as(include_str!("sql/policies.sql"))
                    .bind(i64::from(table.id))
                    .bind(role)
                    .fetch_all(connection)
                    .await
            })
            .await?;
        if !rows.iter().any(|&(is_permissive, ..)| is_permissive) {
            return Ok(Self::AdmitsNone);
        }
        let is_open = rows.iter().any(|(is_permissive, sql, ..)| *is_permissive && sql == "true");
        rows.retain(|(is_permissive, sql, ..)| sql != "true" && !(is_open && *is_permissive));
        if rows.is_empty() {
            return Ok(Self::AdmitsAll);
        }

        let clauses = rows.iter().map(|(is_permissive, sql, tree, has_foreign_operator)| {
            Some(Clause {
                is_permissive: *is_permissive,
                sql,
                tree: Node::parse(tree).filter(|_| !has_foreign_operator)?,
            })
        });
        let rule = match clauses.collect::<Option<Vec<_>>>() {
            Some(clauses) => Rule::build(executor, table, &clauses, scope).await?,
            None => Rule::probing(),
        };
        Ok(Self::Asked(rule.into()))
    }

    pub fn rule(&self) -> Option<&Rule> {
        if let Self::Asked(rule) = self { Some(rule) } else { None }
    }
}

impl Rule {
    fn probing() -> Self {
        Self {
            statement: None,
            condition: String::new(),
            columns: Vec::new(),
            is_pure: false,
            passes_key: false,
            depends_on_claims: true,
            owners: None,
            helpers: Vec::new(),
            helpers_version: 0,
        }
    }

    async fn build<'a>(
        executor: &mut PolicyExecutor,
        table: &Table,
        clauses: &[Clause<'a>],
        scope: &str,
    ) -> Result<Self, Failure> {
        let used: BTreeSet<_> = clauses.iter().flat_map(|clause| clause.tree.columns()).collect();
        // An image has no system column.
        if used.first().is_some_and(|&number| number < 0) {
            return Ok(Self::probing());
        }
        let columns = table
            .columns
            .iter()
            .filter(|column| used.contains(&0) || used.contains(&(column.number as i32)));
        let (permissive, restrictive): (Vec<_>, Vec<_>) =
            clauses.iter().partition(|clause| clause.is_permissive);
        let alternatives = (!permissive.is_empty()).then(|| {
            permissive
                .iter()
                .map(|clause| format!("({})", clause.sql))
                .collect::<Vec<_>>()
                .join(" or ")
        });
        let conditions =
            alternatives.as_deref().into_iter().chain(restrictive.iter().map(|clause| clause.sql));
        let condition = conditions.map(|sql| format!("({sql})")).collect::<Vec<_>>().join(" and ");
        let sql = format!(
            "select array_agg(belfry_n::text) {} where {condition}",
            table.stand_in(columns.clone())
        );
        let statement = Statement::new(sql, scope);
        match executor.prepare(&statement).await {
            Err(Failure::Rejected { sqlstate, .. }) if !sqlstate::is_timeout(&sqlstate) => {
                return Ok(Self::probing());
            }
            prepared => prepared?,
        }

        let mut functions = read_functions(executor, clauses).await?;
        // What looks like a constant in an inlined body may be an immutable function's first
        // result.
        if may_fold_claims(executor, table.id).await? {
            functions.values_mut().for_each(|function| function.is_claims_only = false);
        }
        let (helpers, helpers_version) =
            if functions.values().any(|function| function.is_claims_only) {
                let query = sqlx::query_as(HELPERS)
                    .bind(i64::from(table.id))
                    .bind(Commands::Select.codes());
                answered(query.fetch_one(executor.connection())).await?
            } else {
                Default::default()
            };
        let analysis = Analysis { table, functions: &functions };
        let owners_of = |clause: &&Clause<'a>| analysis.owners(&clause.tree, clause.sql);
        let of_permissive =
            (!permissive.is_empty()).then(|| Owners::of_any(permissive.iter().map(owners_of)));
        let owners =
            Owners::of_all(of_permissive.into_iter().chain(restrictive.iter().map(owners_of)));
        let is_pure = clauses.iter().all(|clause| analysis.is_pure(&clause.tree));
        Ok(Self {
            statement: Some(statement),
            columns: columns.map(|column| column.number).collect(),
            is_pure,
            passes_key: clauses.iter().any(|clause| analysis.passes_key(&clause.tree)),
            depends_on_claims: !is_pure
                || clauses.iter().any(|clause| analysis.reads_claims(&clause.tree)),
            owners: if is_pure && used.is_empty() {
                Some(OwnerQuery::new([(None, condition.as_str())].into_iter(), true, scope))
            } else {
                owners.map(|owners| {
                    OwnerQuery::new(
                        owners.options.iter().map(|lease| (lease.column, lease.sql)),
                        owners.is_exact,
                        scope,
                    )
                })
            },
            condition,
            helpers,
            helpers_version,
        })
    }

    /// Whether any token may have to be asked about a row, but for its filter.
    pub fn asks_everyone(&self) -> bool {
        let has_column = |owners: &OwnerQuery| owners.columns.iter().any(Option::is_some);
        self.asks_each_token() && !self.owners.as_ref().is_some_and(has_column)
    }

    pub(crate) fn asks_each_token(&self) -> bool {
        self.depends_on_claims && !self.owners.as_ref().is_some_and(|owners| owners.is_exact)
    }
}

impl OwnerQuery {
    fn new<'a>(
        options: impl Iterator<Item = (Option<usize>, &'a str)>,
        is_exact: bool,
        scope: &str,
    ) -> Self {
        let (columns, values): (_, Vec<_>) = options
            .map(|(column, sql)| (column, super::table::text_of(&format!("({sql})"))))
            .unzip();
        Self {
            statement: Statement {
                cost: Cost::OncePerToken,
                ..Statement::new(format!("select array[{}]", values.join(", ")), scope)
            },
            columns,
            is_exact,
        }
    }
}

/// Whether a plan for the table's policies could keep something of the identity that it was made
/// for.
pub(crate) async fn may_fold_claims(
    executor: &mut PolicyExecutor,
    table: u32,
) -> Result<bool, Failure> {
    let query = sqlx::query_scalar(FOLDS).bind(i64::from(table)).bind(Commands::Select.codes());
    answered(query.fetch_one(executor.connection())).await
}

/// The same for the policies that decide on private channels.
pub async fn private_channels_may_fold_claims(
    connection: &mut PgConnection,
) -> Result<bool, DatabaseError> {
    let Some(table) = messages_table(connection).await? else { return Ok(true) };
    let query = sqlx::query_scalar(FOLDS).bind(i64::from(table));
    Ok(answered(query.bind(Commands::SelectAndInsert.codes()).fetch_one(connection)).await?)
}

async fn read_functions(
    executor: &mut PolicyExecutor,
    clauses: &[Clause<'_>],
) -> Result<HashMap<u32, Function>, Failure> {
    let nodes = clauses.iter().flat_map(|clause| clause.tree.walk());
    let ids: Vec<_> = nodes.filter_map(|(node, _)| node.function()).map(i64::from).collect();
    let rows: Vec<(i64, String, String, bool, bool, bool, bool)> =
        answered(sqlx::query_as(FUNCTIONS).bind(ids).fetch_all(executor.connection())).await?;
    let mut functions = HashMap::new();
    for (id, call, name, is_built_in, is_immutable, is_inlinable, is_stable_and_bare) in rows {
        let is_claims_only = is_inlinable
            && is_stable_and_bare
            && inlined(executor, &call).await?.is_some_and(|body| is_claims_only(&body));
        functions.insert(id as u32, Function { name, is_built_in, is_immutable, is_claims_only });
    }
    Ok(functions)
}

/// What the planner makes of `call`, which is a name as Postgres quotes it.
async fn inlined(executor: &mut PolicyExecutor, call: &str) -> Result<Option<String>, Failure> {
    let query =
        sqlx::query_scalar(AssertSqlSafe(format!("explain (verbose, costs off) select {call}")))
            .persistent(false);
    let lines: Vec<String> =
        match executor.aside(async |connection| query.fetch_all(connection).await).await {
            Err(Failure::Rejected { .. }) => return Ok(None),
            lines => lines?,
        };
    // A literal with a line break in it would hide the rest of the output.
    let output = lines.iter().find_map(|line| line.trim().strip_prefix("Output: "));
    Ok(output.filter(|output| output.matches('\'').count().is_multiple_of(2)).map(String::from))
}
