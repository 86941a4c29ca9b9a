//! The member lookup: asks a policy's tables the other way round, who is in these rooms?
//!
//! `analysis` reads the policy into a `condition` that it implies, made of equalities alone. Each
//! of its alternatives is a `branch` of one query, which the connection runs as itself. That gives
//! the values that a token's claims must have. It names candidates, and decides for nobody.

mod analysis;
mod branch;
mod condition;
mod scope;
mod syntax;
mod values;

use std::collections::BTreeSet;

use belfry_postgres::quote_identifier;
use indexmap::IndexSet;

use crate::definitions::{Definitions, Relation};
use crate::executor::{Cost, Failure, OWN_ROLE, PolicyExecutor, Query, Statement, key_of};
use crate::table::{TUPLES, Table, text_of};
use analysis::Analysis;
use branch::Branch;
use values::Source;

/// For one batch. With more, every subscriber is checked instead.
const MAX_MEMBERS: usize = 200_000;

/// The planner takes a batch to have a hundred tuples, and may then prefer to read a table whole.
const FEW_TUPLES: usize = 4;

pub struct MemberLookup {
    /// Those that a tuple holds.
    pub columns: Vec<usize>,
    /// Otherwise its answers hold at any time.
    pub(crate) reads_tables: bool,
    /// Whether some rows are open to a token that has none of the claims.
    pub(crate) is_partly_open: bool,
    /// Gives the values of a token's claims.
    pub(crate) claims: Statement,
    members: Statement,
    /// The same, planned for no more than [`FEW_TUPLES`].
    members_of_few: Statement,
    /// Each table that it must read whole for lack of an index, with a column that would do.
    pub unindexed: Vec<UnindexedTable>,
}

/// In SQL.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct UnindexedTable {
    pub table: String,
    pub column: String,
}

/// Why a policy has no lookup.
pub enum NoLookup {
    Shape,
    /// The connection may not read all of this table. Both are in SQL.
    Closed {
        schema: String,
        table: String,
    },
}

/// Who may pass for one tuple.
#[derive(Clone, Default)]
pub(crate) struct Members {
    /// Each is a [`claim_key`].
    pub keys: Vec<u64>,
    pub is_anybody: bool,
}

/// The same for a token that has this value of that claim, and for a row that names it.
pub(crate) fn claim_key(claim: usize, value: &str) -> u64 {
    key_of((claim, value))
}

impl MemberLookup {
    /// `condition` is the policies' text, with every name qualified.
    pub(crate) fn new(
        condition: &str,
        table: &Table,
        definitions: &Definitions,
        search_path: &str,
    ) -> Result<Self, NoLookup> {
        let own = definitions.relations.iter().find(|it| it.id == table.id);
        let own = own.filter(|_| !definitions.sets_claims).ok_or(NoLookup::Shape)?;
        let mut reason = NoLookup::Shape;
        // The policies of the tables that it reads only add joins, unless they alone name the user.
        for follows_policies in [false, true] {
            let mut analysis = Analysis::new(definitions, follows_policies);
            let condition = analysis.of_policy(condition, (own, Source::Row), search_path);
            let branches = condition.alternatives.iter().map(|terms| Branch::new(terms));
            let branches = branches.collect::<Option<Vec<_>>>().unwrap_or_default();
            if branches.iter().any(|branch| branch.claim.is_some()) {
                return Ok(Self::of_branches(&branches, table, &analysis.tables));
            } else if let Some(closed) = analysis.closed.first() {
                let schema = quote_identifier(&closed.name.schema);
                reason = NoLookup::Closed { schema, table: closed.sql_name() };
            }
        }
        Err(reason)
    }

    fn of_branches(branches: &[Branch], table: &Table, tables: &[&Relation]) -> Self {
        let is_used = |name: &str| {
            let mut all = branches.iter().flat_map(Branch::columns);
            all.any(|column| column.source == Source::Row && column.name == name)
        };
        let columns = table.columns.iter().filter(|column| is_used(&column.name));
        let tuples = table.stand_in(columns.clone());

        let (mut claims, mut queries) = (IndexSet::new(), Vec::new());
        let (mut parts, mut unindexed) = (BTreeSet::new(), BTreeSet::new());
        for branch in branches {
            let claim = branch.claim.as_ref().map(|(it, _)| claims.insert_full(text_of(&it.sql)).0);
            queries.push(branch.sql(claim.unwrap_or_default(), tables, (&tuples, &table.name)));
            for (number, entries) in branch.entries() {
                let relation = tables[number];
                parts.extend(relation.parts.iter().map(u32::to_string));
                let mut columns = relation.columns.iter();
                if let Some(&column) = entries.first()
                    && !columns.any(|it| it.is_indexed && entries.contains(&it.name.as_str()))
                {
                    unindexed.insert(UnindexedTable {
                        table: relation.sql_name(),
                        column: quote_identifier(column),
                    });
                }
            }
        }
        // A table that was rewritten since the snapshot looks empty.
        let are_whole = format!(
            "(select count(*) from pg_catalog.pg_class where oid = any ('{{{}}}')
               and relfilenode = coalesce(pg_relation_filenode(oid), 0) and not row_security_active(oid)) = {}",
            Vec::from_iter(parts.iter().map(String::as_str)).join(","),
            parts.len()
        );
        let members = format!(
            "select case when {are_whole} then array_prepend('', array({} limit {MAX_MEMBERS})) end",
            queries.join(" union all ")
        );
        let few = members
            .replace(TUPLES, &format!("(select * from {TUPLES} limit {FEW_TUPLES}) as belfry_in"));
        let claims = format!("select array[{}]", Vec::from_iter(claims).join(", "));
        Self {
            columns: columns.map(|column| column.number).collect(),
            reads_tables: !parts.is_empty(),
            is_partly_open: branches.iter().any(|branch| branch.claim.is_none()),
            claims: Statement { cost: Cost::OncePerToken, ..Statement::new(claims, ()) },
            members: Statement::new(members, OWN_ROLE),
            members_of_few: Statement::new(few, OWN_ROLE),
            unindexed: unindexed.into_iter().collect(),
        }
    }

    /// As of the executor's transaction: those for every tuple, and then those for each. `None` if it
    /// cannot tell.
    pub(crate) async fn ask(
        &self,
        executor: &mut PolicyExecutor,
        tuples: &[&str],
    ) -> Result<Option<Vec<Members>>, Failure> {
        let query = Query { claims: "", input: format!("[{}]", tuples.join(",")), requester: 0 };
        let statement =
            if tuples.len() <= FEW_TUPLES { &self.members_of_few } else { &self.members };
        let answer = executor.ask(OWN_ROLE, statement, &[query]).await?.pop();
        let texts = answer.and_then(Result::ok).unwrap_or_default();
        Ok(read_members(&texts, tuples.len()))
    }
}

/// The first text only says that the tables were whole.
fn read_members(texts: &[Option<String>], tuples: usize) -> Option<Vec<Members>> {
    let (_, texts) = texts.split_first().filter(|(_, texts)| texts.len() < MAX_MEMBERS)?;
    let mut members = vec![Members::default(); tuples + 1];
    for text in texts {
        let mut words = text.as_ref()?.splitn(3, ' ');
        let of_tuple = members.get_mut(words.next()?.parse::<usize>().ok()?)?;
        match words.next().zip(words.next()) {
            Some((claim, value)) => of_tuple.keys.push(claim_key(claim.parse().ok()?, value)),
            None => of_tuple.is_anybody = true,
        }
    }
    Some(members)
}
