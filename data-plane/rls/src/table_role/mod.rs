//! One table under one role: what is known of it, its subscribers, and its catalog check.

mod evaluation;
mod refusals;

use std::sync::Arc;

use belfry_postgres::{Access, Role, Row, sqlstate};
use belfry_proto::{Database, GapCause};

use crate::batch_check::may_need_past;
use crate::binding::Binding;
use crate::column_path::ColumnPath;
use crate::decisions::RecentAudiences;
use crate::derived::Generated;
use crate::executor::{Failure, PolicyExecutor, answered};
use crate::extent::Extent;
use crate::filter::Filter;
use crate::index::SubscriberId;
use crate::layout::Layouts;
use crate::order::Order;
use crate::policy::Policy;
use crate::predicate::Predicate;
use crate::shortlist::Shortlists;
use crate::snapshot::SnapshotQuery;
use crate::subscribers::{Principal, Start, Subscriber, Subscribers};
use crate::table::{CatalogCheck, Table};
use crate::{Gaps, Recipient};

pub use evaluation::Batch;

/// A candidate that a policy is asked about costs about this many that it is not.
const COST_OF_ASKING: usize = 10;

/// A query costs that again for each such part of its row, which it may carry.
const BYTES_PER_QUERY: usize = 2048;

/// Of JSON, written for each form.
const BYTES_PER_COST: usize = 16;

/// Of a value that the WAL lacks, at the most that it may turn out to have.
const UNCHANGED_BYTES_PER_COST: usize = 32;

pub struct TableRole {
    table_id: u32,
    role: Arc<str>,
    /// The table, and the catalog version at which it was read.
    known: Option<(Arc<Table>, String)>,
    /// Read with the first change, since that waits for locks.
    rules: Option<(Policy, Vec<Generated>)>,
    pub layouts: Layouts,
    subscribers: Subscribers,
    shortlists: Shortlists,
    audiences: RecentAudiences,
    /// Those for whom the last batch has a refusal.
    refused: Vec<SubscriberId>,
}

/// A binding that suits the table.
pub struct Accepted(Option<Predicate>);

/// Refuses a role under which the policies would not be the token's own.
pub async fn check_role(executor: &mut PolicyExecutor, role: &str) -> Result<(), Failure> {
    match answered(Role::read(executor.connection(), role)).await?.access {
        Access::Usable => Ok(()),
        Access::Missing => Err(Failure::rejected(
            sqlstate::UNDEFINED_OBJECT,
            format!("role \"{role}\" does not exist"),
        )),
        Access::Privileged => Err(Failure::invalid(format!(
            "role \"{role}\" is a superuser or the server's own, and gets no changes"
        ))),
        Access::NotMember => Err(Failure::rejected(
            sqlstate::INSUFFICIENT_PRIVILEGE,
            format!("permission denied to set role \"{role}\""),
        )),
    }
}

impl TableRole {
    pub fn new(table_id: u32, role: Arc<str>) -> Self {
        Self {
            table_id,
            role,
            known: None,
            rules: None,
            layouts: Layouts::default(),
            subscribers: Subscribers::default(),
            shortlists: Shortlists::default(),
            audiences: RecentAudiences::default(),
            refused: Vec::new(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.subscribers.is_empty()
    }

    /// Those of its subscribers that are live queries.
    pub fn live_queries(&self) -> impl Iterator<Item = &Subscriber> {
        let all = self.subscribers.iter().map(|(_, subscriber)| subscriber);
        all.filter(|subscriber| subscriber.binding.form.is_live)
    }

    pub fn has_live_queries(&self) -> bool {
        self.subscribers.forms().any(|form| form.is_live)
    }

    /// About how much work and memory the change can take, in candidates.
    pub fn cost(&self, row: &Row, database: &Database) -> usize {
        let policy = self.rules.as_ref().map(|(policy, _)| policy);
        let is_open = matches!(policy, Some(Policy::AdmitsAll | Policy::AdmitsNone));
        let candidates =
            self.subscribers.breadth().min(self.shortlists.breadth.unwrap_or(usize::MAX));
        let mut asked = if is_open { 0 } else { candidates * (1 + row.size() / BYTES_PER_QUERY) };
        let is_read_as_each =
            self.known.as_ref().is_some_and(|(table, _)| !table.is_open_to_connection);
        if is_read_as_each
            && !is_open
            && policy.is_some_and(|it| may_need_past(row, it, &self.subscribers))
        {
            asked += self.subscribers.len();
        }
        let written = self.subscribers.forms().len().min(candidates) * row.size() / BYTES_PER_COST;
        let unchanged = row.unchanged_values() * database.max_record_bytes as usize;
        candidates + asked * COST_OF_ASKING + written + unchanged / UNCHANGED_BYTES_PER_COST
    }

    /// Reads the table again if it has changed.
    pub async fn refresh(
        &mut self,
        executor: &mut PolicyExecutor,
        gaps: &mut Gaps,
    ) -> Result<(), Failure> {
        executor.begin().await?;
        let outcome = async {
            let catalog_check = self.catalog_check(executor).await?;
            self.learn(executor, &catalog_check, gaps).await.map(drop)
        };
        let outcome = outcome.await;
        executor.end(outcome).await
    }

    /// After a [`Self::refresh`], if the binding needs columns.
    pub async fn accept(
        &self,
        executor: &mut PolicyExecutor,
        binding: &Binding,
    ) -> Result<Accepted, Failure> {
        let Some((table, _)) = self.known.as_ref().filter(|_| binding.needs_columns()) else {
            return Ok(Accepted(None));
        };
        check_needs(table, binding)?;
        let predicate = match &binding.filter {
            Some(filter) => Some(Predicate::resolve(executor, table, filter).await?),
            None => None,
        };
        match binding.form.select.iter().flatten().find(|name| table.readable(name).is_none()) {
            Some(name) => Err(Failure::invalid(format!("invalid column for select {name}"))),
            None => Ok(Accepted(predicate)),
        }
    }

    /// Refuses a filter on a column that no change carries, since it would never match.
    pub fn check_published(&self, filter: &Filter, extent: &Extent) -> Result<(), Failure> {
        let Some((table, _)) = &self.known else { return Ok(()) };
        for condition in filter.leaves() {
            let (_, column) = ColumnPath::find(table, &condition.column)?;
            if !column.is_generated && !extent.has(column) {
                return Err(Failure::invalid(format!(
                    "invalid column for filter {}: the publication's column list leaves it out",
                    column.name
                )));
            }
        }
        Ok(())
    }

    pub fn insert(
        &mut self,
        recipient: Recipient,
        binding: Arc<Binding>,
        principal: &Principal,
        accepted: Accepted,
        start: Option<Start>,
    ) -> SubscriberId {
        let subscriber = Subscriber::new(recipient, binding, principal, accepted.0, start);
        let place = self.subscribers.insert(subscriber);
        self.shortlists.insert(place);
        place
    }

    pub fn remove(&mut self, place: SubscriberId) {
        self.subscribers.remove(place);
        self.shortlists.remove(place);
        self.refused.retain(|it| *it != place);
    }

    pub fn snapshot_query(&self, place: SubscriberId) -> Option<SnapshotQuery> {
        Some(SnapshotQuery::new(
            self.known.as_ref()?.0.clone(),
            self.role.clone(),
            &self.subscribers[place],
        ))
    }

    /// For a subscriber that has had its snapshot.
    pub fn set_start(&mut self, place: SubscriberId, start: Start) {
        self.subscribers[place].start = Some(start);
    }

    pub fn end_all(&self, cause: GapCause, gaps: &mut Gaps) {
        self.subscribers
            .iter()
            .for_each(|(_, subscriber)| gaps.add(subscriber.recipient, cause, ""));
    }

    /// For rows that have come or gone with no change to show for it.
    pub fn end_lists(&self, gaps: &mut Gaps) {
        let lists =
            self.subscribers.iter().filter(|(_, subscriber)| subscriber.binding.keeps_list());
        lists.for_each(|(_, subscriber)| gaps.add(subscriber.recipient, GapCause::Publication, ""));
    }

    async fn catalog_check(&self, executor: &mut PolicyExecutor) -> Result<CatalogCheck, Failure> {
        let rule = self.rules.as_ref().and_then(|(policy, _)| policy.rule());
        CatalogCheck::read(
            executor,
            self.table_id,
            &self.role,
            rule.map_or(&[], |rule| &rule.helpers),
        )
        .await
    }

    /// Gives the table and its catalog version.
    /// Forgets whatever the catalog check no longer vouches for.
    async fn learn<'a>(
        &mut self,
        executor: &mut PolicyExecutor,
        catalog_check: &'a CatalogCheck,
        gaps: &mut Gaps,
    ) -> Result<(Arc<Table>, &'a str), Failure> {
        let catalog_version = catalog_check.catalog_version.as_deref().ok_or_else(|| {
            Failure::rejected(sqlstate::UNDEFINED_TABLE, "the table or the role is gone")
        })?;
        let rule = self.rules.as_ref().and_then(|(policy, _)| policy.rule());
        if let Some((table, known)) = &self.known
            && known == catalog_version
            && rule.is_none_or(|rule| rule.helpers_version == catalog_check.helpers_version)
        {
            return Ok((table.clone(), catalog_version));
        }
        let table = Arc::new(Table::read(executor, self.table_id, &self.role).await?);
        for (_, subscriber) in self.subscribers.iter() {
            if subscriber.predicate.as_ref().is_some_and(|predicate| !predicate.fits(&table))
                || check_needs(&table, &subscriber.binding).is_err()
            {
                gaps.add(subscriber.recipient, GapCause::Schema, "");
            }
        }
        self.subscribers.forget_owners();
        self.shortlists.forget();
        (self.known, self.rules) = (Some((table.clone(), catalog_version.into())), None);
        Ok((table, catalog_version))
    }
}

/// What `snapshot`, `leave` and `order` ask of a table.
fn check_needs(table: &Table, binding: &Binding) -> Result<(), Failure> {
    let (option, name) =
        (if binding.wants_snapshot { "snapshot" } else { "leave" }, || table.sql_name());
    let mut ordered = binding.form.order.iter().flat_map(Order::names);
    let fault = if !binding.keeps_list() {
        return Ok(());
    } else if table.key().next().is_none() {
        format!("`{option}` needs a primary key, and {} has none", name())
    } else if !table.is_key_readable() {
        format!("`{option}` needs the role to have select on the primary key of {}", name())
    } else if let Some(column) = ordered.find(|column| table.readable(column).is_none()) {
        format!("invalid column for order {column}")
    } else {
        return Ok(());
    };
    Err(Failure::invalid(fault))
}
