//! One table under one role: what is known of it, its subscribers, and its catalog check.

use std::sync::Arc;
use std::time::Duration;

use belfry_postgres::{Access, DatabaseError, Role, Row, Visibility, sqlstate};
use belfry_proto::{Action, Database, GapCause};
use tokio::time::{Instant, sleep};

use crate::batch_check::BatchCheck;
use crate::binding::Binding;
use crate::column_path::ColumnPath;
use crate::derived::Generated;
use crate::executor::{Failure, PolicyExecutor, answered};
use crate::extent::Extent;
use crate::filter::Filter;
use crate::index::SubscriberId;
use crate::layout::{Layouts, Numbers, has_doubtful_label};
use crate::policy::{Policy, may_fold_claims};
use crate::predicate::Predicate;
use crate::snapshot::SnapshotQuery;
use crate::subscribers::{Principal, Start, Subscriber, Subscribers};
use crate::table::{CatalogCheck, Table};
use crate::{Change, Delivery, Gaps, Recipient, audiences, record};

/// A binding hears this often at most that a table's changes cannot be sent,
/// so that it cannot count the writes.
const REFUSAL_INTERVAL: Duration = Duration::from_secs(60);

/// The wait for a commit to become visible doubles from the first to the second.
const VISIBILITY_RETRY: [Duration; 2] = [Duration::from_micros(500), Duration::from_millis(100)];

/// A candidate that a policy is asked about costs about this many that it is not.
const COST_OF_ASKING: usize = 10;

/// A query costs that again for each such part of its row, which it may carry.
const BYTES_PER_QUERY: usize = 2048;

/// Of JSON, written for each form.
const BYTES_PER_COST: usize = 16;

pub struct TableRole {
    table_id: u32,
    role: Arc<str>,
    /// The table, and the catalog version at which it was read.
    known: Option<(Arc<Table>, String)>,
    /// Read with the first change, since that waits for locks.
    rules: Option<(Policy, Vec<Generated>)>,
    pub layouts: Layouts,
    subscribers: Subscribers,
}

/// A binding that suits the table.
pub struct Accepted(Option<Predicate>);

/// The changes of one table.
#[derive(Clone, Copy)]
pub struct Batch<'a> {
    pub database: &'a Database,
    pub changes: &'a [&'a Change],
    /// Only the subscribers of this round are served.
    pub round: Option<u64>,
    /// For the commits to become visible.
    pub visible_by: Instant,
}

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
        }
    }

    pub fn is_empty(&self) -> bool {
        self.subscribers.is_empty()
    }

    /// About how much work and memory the change can take, in candidates.
    pub fn cost(&self, row: &Row) -> usize {
        let is_open = matches!(self.rules, Some((Policy::AdmitsAll | Policy::AdmitsNone, _)));
        let asked = if is_open { 0 } else { self.subscribers.breadth(true) * COST_OF_ASKING };
        let candidates = self.subscribers.breadth(row.action != Action::Delete);
        let written = self.subscribers.forms().min(candidates) * row.size() / BYTES_PER_COST;
        candidates + asked * (1 + row.size() / BYTES_PER_QUERY) + written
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
        self.subscribers.insert(Subscriber::new(recipient, binding, principal, accepted.0, start))
    }

    pub fn remove(&mut self, place: SubscriberId) {
        self.subscribers.remove(place);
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

    /// What cannot be checked is a gap for those concerned. Only a lost database is an error.
    pub async fn evaluate(
        &mut self,
        executor: &mut PolicyExecutor,
        batch: &Batch<'_>,
        gaps: &mut Gaps,
    ) -> Result<Vec<Delivery>, DatabaseError> {
        let [mut pause, longest] = VISIBILITY_RETRY;
        let (cause, sqlstate) = loop {
            executor.begin().await?;
            let outcome = self.evaluate_if_visible(executor, batch, gaps).await;
            let outcome = match executor.end(outcome).await {
                Err(Failure::Rejected { sqlstate, .. })
                    if sqlstate == sqlstate::SERIALIZATION_FAILURE =>
                {
                    Ok(None)
                }
                outcome => outcome,
            };
            match outcome {
                Ok(Some(deliveries)) => return Ok(deliveries),
                Ok(None) if Instant::now() < batch.visible_by => sleep(pause).await,
                Ok(None) => break (GapCause::Invisible, String::new()),
                Err(Failure::Rejected { sqlstate, .. })
                    if sqlstate == sqlstate::UNDEFINED_TABLE =>
                {
                    break (GapCause::Schema, sqlstate);
                }
                Err(Failure::Rejected { sqlstate, .. }) => break (GapCause::Check, sqlstate),
                Err(Failure::Database(error)) => return Err(error),
            }
            pause = longest.min(pause * 2);
        };
        let awaits_any = |subscriber: &Subscriber| {
            batch.changes.iter().any(|change| subscriber.awaits(change, batch.round))
        };
        for (_, subscriber) in
            self.subscribers.iter().filter(|(_, subscriber)| awaits_any(subscriber))
        {
            gaps.add(subscriber.recipient, cause, &sqlstate);
        }
        Ok(Vec::new())
    }

    async fn evaluate_if_visible(
        &mut self,
        executor: &mut PolicyExecutor,
        batch: &Batch<'_>,
        gaps: &mut Gaps,
    ) -> Result<Option<Vec<Delivery>>, Failure> {
        let catalog_check = self.catalog_check(executor).await?;
        if !batch.changes.iter().all(|change| catalog_check.visibility.sees(change.commit.xid)) {
            return Ok(None);
        }
        let (table, scope) = self.learn(executor, &catalog_check, gaps).await?;
        let changes = &self.without_truncations(batch, gaps);
        let (mut deliveries, changes) =
            self.refuse_unsendable(&table, &Batch { changes, ..*batch });
        let (changes, layouts) = self
            .lay_out(
                executor,
                &table,
                &Batch { changes: &changes, ..*batch },
                &catalog_check.visibility,
                gaps,
            )
            .await?;
        if changes.is_empty() {
            return Ok(Some(deliveries));
        }
        let (policy, generated) = match &mut self.rules {
            Some(rules) => rules,
            unread => unread.insert((
                Policy::read(executor, &table, &self.role, scope).await?,
                Generated::read_all(executor, &table, scope).await?,
            )),
        };
        if let Some(rule) = policy.rule() {
            if let Some(query) = &rule.owners {
                self.subscribers.compute_owners(executor, &self.role, query).await?;
            }
            executor.replans = !rule.is_pure && may_fold_claims(executor, &table).await?;
        }
        let (Batch { database, round, .. }, now_micros) = (*batch, catalog_check.now_micros);
        let (role, subscribers) = (&*self.role, &self.subscribers);
        let check = BatchCheck {
            database,
            table: &table,
            role,
            scope,
            policy,
            generated,
            layouts: &layouts,
            subscribers,
            round,
            now_micros,
        };
        deliveries.extend(check.run(executor, &changes, gaps).await?);
        Ok(Some(deliveries))
    }

    /// Gives the changes whose values can be told apart, each with its layout. The others are gaps.
    async fn lay_out<'a>(
        &mut self,
        executor: &mut PolicyExecutor,
        table: &Table,
        batch: &Batch<'a>,
        now: &Visibility,
        gaps: &mut Gaps,
    ) -> Result<(Vec<&'a Change>, Vec<Numbers>), Failure> {
        let (mut changes, mut layouts) = (Vec::new(), Vec::new());
        let has_enums = table.columns.iter().any(|column| !column.labels.is_empty());
        let place = (table, batch.database.publication.as_str());
        for alike in
            batch.changes.chunk_by(|one, other| Arc::ptr_eq(&one.row.relation, &other.row.relation))
        {
            let mut numbers = self.layouts.known(&alike[0].row.relation);
            let mut horizon = 0;
            if numbers.is_none() || has_enums {
                horizon = self.layouts.horizon(executor, alike[0], self.subscribers.snapshots());
            }
            if numbers.is_none() {
                numbers = self.layouts.read(executor, place, alike[0], now, horizon).await?;
            }
            let is_settled = |xmin| !now.is_between(horizon, xmin);
            for &change in alike {
                match &numbers {
                    Some(numbers)
                        if !has_enums
                            || !has_doubtful_label(&change.row, (table, numbers), is_settled) =>
                    {
                        changes.push(change);
                        layouts.push(numbers.clone());
                    }
                    _ => {
                        let missing = self
                            .subscribers
                            .iter()
                            .filter(|(_, it)| it.awaits(change, batch.round));
                        missing.for_each(|(_, it)| gaps.add(it.recipient, GapCause::Schema, ""));
                    }
                }
            }
        }
        self.layouts.note_snapshot(now.clone());
        executor.note_snapshot(now);
        Ok((changes, layouts))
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
        (self.known, self.rules) = (Some((table.clone(), catalog_version.into())), None);
        Ok((table, catalog_version))
    }

    /// A truncation sends nothing. Bindings that keep a list of rows must fetch it again.
    fn without_truncations<'a>(&self, batch: &Batch<'a>, gaps: &mut Gaps) -> Vec<&'a Change> {
        let (truncations, others): (Vec<&Change>, _) =
            batch.changes.iter().partition(|change| change.row.is_truncation());
        for truncation in truncations {
            let outdated = self.subscribers.iter().filter(|(_, subscriber)| {
                subscriber.binding.keeps_list() && subscriber.awaits(truncation, batch.round)
            });
            outdated.for_each(|(_, subscriber)| {
                gaps.add(subscriber.recipient, GapCause::Truncated, "")
            });
        }
        others
    }

    /// Answers inserts and updates that nobody of this role can be sent,
    /// and gives the other changes.
    fn refuse_unsendable<'a>(
        &mut self,
        table: &Table,
        batch: &Batch<'a>,
    ) -> (Vec<Delivery>, Vec<&'a Change>) {
        let error = match (table.key().next(), table.is_key_readable()) {
            (None, _) => record::NO_KEY,
            (_, false) => record::UNAUTHORIZED,
            _ => return (Vec::new(), batch.changes.to_vec()),
        };
        let (deletes, others): (Vec<&Change>, Vec<_>) =
            batch.changes.iter().partition(|change| change.row.action == Action::Delete);
        let mut refusals = Vec::new();
        for change in [Action::Insert, Action::Update]
            .iter()
            .filter_map(|&action| others.iter().rfind(|change| change.row.action == action))
        {
            let is_due = |subscriber: &Subscriber| {
                subscriber.binding.wants(change.row.action)
                    && subscriber.awaits(change, batch.round)
                    && subscriber.refused_at.is_none_or(|at| at.elapsed() >= REFUSAL_INTERVAL)
            };
            let mut due: Vec<_> = self
                .subscribers
                .iter()
                .filter(|(_, subscriber)| is_due(subscriber))
                .map(|(place, subscriber)| (subscriber.recipient, place))
                .collect();
            due.sort_unstable();
            due.iter()
                .for_each(|&(_, place)| self.subscribers[place].refused_at = Some(Instant::now()));
            refusals.push(Delivery {
                position: change.position,
                change: record::refusal(table, change.row.action, error),
                audiences: audiences(due.into_iter().map(|(recipient, _)| recipient)),
            });
        }
        (refusals, if table.is_key_readable() { deletes } else { Vec::new() })
    }
}

/// What `snapshot` and `leave` ask of a table.
fn check_needs(table: &Table, binding: &Binding) -> Result<(), Failure> {
    let (option, name) =
        (if binding.wants_snapshot { "snapshot" } else { "leave" }, || table.sql_name());
    let fault = if !binding.keeps_list() {
        return Ok(());
    } else if table.key().next().is_none() {
        format!("`{option}` needs a primary key, and {} has none", name())
    } else if !table.is_key_readable() {
        format!("`{option}` needs the role to have select on the primary key of {}", name())
    } else if binding.wants_leaves && !table.logs_old_rows {
        let partitions =
            if table.is_partitioned { ", and the same for each partition" } else { "" };
        format!(
            "`leave` needs the old rows in the WAL: alter table {} replica identity full{partitions}",
            name()
        )
    } else {
        return Ok(());
    };
    Err(Failure::invalid(fault))
}
