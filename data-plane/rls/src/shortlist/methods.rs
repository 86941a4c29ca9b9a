//! Which of the two ways to a shortlist a policy allows, and why not.

use std::sync::Arc;

use crate::definitions::Definitions;
use crate::executor::{Failure, PolicyExecutor};
use crate::extent::Extent;
use crate::lookup::{MemberLookup, NoLookup};
use crate::policy::{Rule, may_fold_claims};
use crate::table::Table;

/// If the policies can reach more, no refusal that reads one of the others is remembered.
const MAX_TABLES: usize = 32;

/// One role's policies on one table.
#[derive(Clone, Copy)]
pub struct Subject<'a> {
    pub table: &'a Table,
    pub role: &'a str,
    pub rule: &'a Rule,
    pub publication: &'a str,
}

pub struct Methods {
    pub lookup: Result<MemberLookup, NoLookup>,
    /// What keeps refusals from being remembered, if they are not.
    pub obstacle: Option<Obstacle>,
    /// The tables that the policies can reach, of which the stream has every write.
    pub(super) streamed: Arc<[u32]>,
    /// The names of the others.
    pub unstreamed: Vec<String>,
}

pub enum Obstacle {
    /// A function may look the row up by its key, and then answers for another version. That rules
    /// out a lookup too.
    ReadsOwnRow,
    /// This can answer differently with no write to a table.
    Unsteady(String),
    /// There is no telling what a function does.
    Opaque,
}

impl Methods {
    /// Within a transaction.
    pub async fn read(
        executor: &mut PolicyExecutor,
        subject: Subject<'_>,
    ) -> Result<Self, Failure> {
        let Subject { table, role, rule, publication } = subject;
        let definitions = Definitions::read(executor, table.id, role).await?;
        let tables = || definitions.relations.iter().filter(|it| it.is_read && it.is_table());
        let is_opaque = !rule.is_pure && may_fold_claims(executor, table.id).await?;
        let mut lookup =
            MemberLookup::new(&rule.condition, table, &definitions, executor.search_path());
        let obstacle = if rule.passes_key && tables().any(|it| it.parts.contains(&table.id)) {
            lookup = Err(NoLookup::Shape);
            Some(Obstacle::ReadsOwnRow)
        } else if is_opaque {
            Some(Obstacle::Opaque)
        } else {
            definitions.unsteady.clone().map(Obstacle::Unsteady)
        };
        let (mut streamed, mut unstreamed) = (Vec::new(), Vec::new());
        for relation in tables().take(MAX_TABLES).filter(|_| obstacle.is_none()) {
            let extent = Extent::read(executor.connection(), relation.id, publication).await?;
            if relation.is_logged && extent.is_whole() {
                streamed.push(relation.id);
            } else {
                unstreamed.push(relation.sql_name());
            }
        }
        Ok(Self { lookup, obstacle, streamed: streamed.into(), unstreamed })
    }
}
