//! `belfry explain` for a table: subscribes as the worker does, makes a change of a stored row, and
//! has a `TableRole` check it. That alone decides.
//! The other queries only put the outcome into words.

mod acceptance;
mod any_row;
mod contents;
mod policies;
mod publication;
mod row;
mod trial;
mod wildcard;

use std::sync::Arc;

use belfry_postgres::DatabaseError;
use belfry_proto::{Action, ChangeQuestion, Reach, RowCount, TableExplanation};
use belfry_protocol::action_name;
use belfry_rls::binding::Binding;
use belfry_rls::executor::{Failure, PolicyExecutor};
use belfry_rls::filter::Filter;
use belfry_rls::table::{Column, Table};
use belfry_rls::table_role::check_role;

use super::raising::raises;
use super::roles::Standing;
use super::tables::TableFacts;
use super::{PublicationFacts, Site, Steps, User, key, listed};
use row::{Lookup, Stored};
use trial::Outcome;

/// One user's binding.
struct Inquiry<'a> {
    site: Site<'a>,
    user: &'a User,
    /// The user's, as SQL spells it.
    role: String,
    binding: Arc<Binding>,
    /// The kind of change that is followed.
    action: Action,
    publication: PublicationFacts,
}

/// An [`Inquiry`] on one published table.
struct Walk<'a> {
    executor: &'a mut PolicyExecutor,
    site: Site<'a>,
    user: &'a User,
    role: &'a str,
    binding: Arc<Binding>,
    action: Action,
    publication: &'a PublicationFacts,
    table: Table,
    facts: &'a TableFacts,
    steps: &'a mut Steps,
}

/// Where a [`Walk`] has ended. Its steps say whether anything stops the change.
#[derive(Default)]
struct End {
    /// The worker would refuse the binding.
    is_refused: bool,
    reach: Reach,
    rows: Option<RowCount>,
}

/// `time_zone` is the stream's.
pub(crate) async fn explain(
    site: Site<'_>,
    time_zone: Option<&str>,
    user: &User,
    query: &ChangeQuestion,
    steps: &mut Steps,
) -> Result<(), DatabaseError> {
    let Some(binding) = read_binding(&query.binding, steps) else { return Ok(()) };
    let mut executor = PolicyExecutor::open(site.database, site.timings.clone()).await?;
    if time_zone.is_none() && binding.filter.is_some() {
        let message = "No replication connection was free to tell the stream's time zone, so the filter is read in UTC.";
        steps.note("filter", message, None);
    }
    executor.set_time_zone(time_zone.unwrap_or("UTC")).await?;
    let found = publication::find(executor.connection(), site, &binding, steps).await?;
    let Some((publication, tables, action)) = found else { return Ok(()) };

    let Standing { name: role, obstacle } =
        Standing::read(executor.connection(), &user.role).await?;
    match (check_role(&mut executor, &user.role).await, obstacle) {
        (Ok(()), None) => steps.ok("role", format!("Rows are checked as {role}.")),
        (_, Some(obstacle)) => {
            steps.stops("role", obstacle.message, obstacle.fix);
            return Ok(());
        }
        (Err(failure), None) => return Err(failure.into()),
    }
    let inquiry = Inquiry { site, user, role, binding: Arc::new(binding), action, publication };
    match &tables[..] {
        [facts] if !inquiry.binding.is_wildcard() => {
            let lookup = serde_json::from_str(&query.row).unwrap_or_default();
            let End { reach, rows, .. } =
                inquiry.walk(&mut executor, facts, &lookup, steps).await?;
            let (name, reach) = (facts.name.clone(), reach.into());
            steps.tables.push(TableExplanation { name, steps: Vec::new(), reach, rows });
            Ok(())
        }
        _ => inquiry.walk_each(&mut executor, &tables, steps).await,
    }
}

fn read_binding(entry: &str, steps: &mut Steps) -> Option<Binding> {
    let parsed = Binding::parse(&serde_json::from_str(entry).unwrap_or_default());
    parsed.map_err(|error| steps.stops("binding", error, "Correct the binding.".to_owned())).ok()
}

impl Inquiry<'_> {
    async fn walk(
        &self,
        executor: &mut PolicyExecutor,
        facts: &TableFacts,
        lookup: &Lookup,
        steps: &mut Steps,
    ) -> Result<End, Failure> {
        let &Self { site, user, ref role, ref binding, action, ref publication } = self;
        executor.begin().await?;
        let table = Table::read(executor, facts.id, &user.role).await;
        let (table, binding) = (executor.end(table).await?, binding.clone());
        let walk =
            Walk { executor, site, user, role, binding, action, publication, table, facts, steps };
        Box::pin(walk.run(lookup)).await
    }
}

impl Walk<'_> {
    async fn run(mut self, lookup: &Lookup) -> Result<End, Failure> {
        self.explain_key_and_grants().await?;
        // Under a wildcard, a refusal concerns the other tables too.
        if self.steps.has_stopped() && !self.binding.is_wildcard() {
            return Ok(End::default());
        }
        let is_refused = !self.explain_acceptance().await?;
        if self.steps.has_stopped() {
            return Ok(End { is_refused, ..End::default() });
        }
        if lookup.is_empty() {
            return self.explain_any_row().await;
        }
        let Some(stored) = self.find_row(lookup).await? else { return Ok(End::default()) };
        let outcome = self.try_change(&stored, self.action).await?;
        self.explain_filter(&stored).await?;
        let is_hidden = self.explain_policies(Some(&stored)).await?;
        self.explain_columns(Some(&stored), Some(&outcome));
        self.explain_deletes(Some(&stored), is_hidden).await?;
        self.explain_outcome(outcome);
        Ok(End { reach: Reach::All, ..End::default() })
    }

    async fn explain_key_and_grants(&mut self) -> Result<(), Failure> {
        let (name, role) = (&self.facts.name, self.role);
        let key = names(self.table.key());
        if self.table.key().next().is_none() {
            let fixes = key::fixes(self.executor.connection(), &[self.table.id]).await?;
            self.steps.stops("key", key::lacks_key(name), fixes.into_values().next());
        } else if self.action != Action::Insert
            && let Some((message, fix)) = self.facts.refuses_rewrites()
        {
            self.steps.stops("key", message, fix);
        } else {
            self.steps.ok("key", format!("The primary key is {key}."));
        }
        if self.table.is_key_readable() {
            self.steps.ok("grants", format!("{role} may select from {name}."));
        } else {
            let message = format!(
                "{role} may not select the key of {name}, so it gets \"401: Unauthorized\" in the place of rows."
            );
            self.steps.stops("grants", message, self.facts.grant_select(role));
        }
        Ok(())
    }

    async fn explain_filter(&mut self, stored: &Stored) -> Result<(), Failure> {
        let binding = self.binding.clone();
        let Some(filter) = &binding.filter else { return Ok(()) };
        let columns = listed(self.filtered_columns().iter().map(|column| &column.name));
        match self.try_filter(filter, stored).await? {
            Ok(true) => self.steps.ok("filter", "The row passes the filter."),
            Ok(false) => {
                let fix = format!("Compare the filter with the row's {columns}.");
                self.steps.stops("filter", "The row does not pass the filter.", fix);
            }
            Err(sqlstate) => {
                let message = format!("The filter {}.", raises(&sqlstate));
                self.steps.stops("filter", message, trial::SEE_ERROR.to_owned());
            }
        }
        Ok(())
    }

    fn explain_outcome(&mut self, outcome: Outcome) {
        let change = format!("The {} of this row", action_name(self.action));
        match outcome {
            Outcome::Sent(_) => self.steps.ok("delivery", format!("{change} arrives.")),
            Outcome::Withheld if self.steps.has_stopped() => {}
            Outcome::Withheld => {
                self.steps.stops("delivery", format!("{change} is withheld."), None)
            }
            Outcome::Gap(why) => {
                let message = format!("{change} interrupts the channel, since {why}.");
                self.steps.stops("delivery", message, trial::SEE_ERROR.to_owned());
            }
        }
    }

    fn column(&self, name: &str) -> Option<&Column> {
        self.table.columns.iter().find(|column| column.name == name)
    }

    /// Without their JSON paths.
    fn filtered_names(&self) -> impl Iterator<Item = &str> {
        self.binding.filter.iter().flat_map(Filter::leaves).map(|condition| {
            let written = condition.column.as_str();
            let path = written.split_once("->").filter(|_| self.column(written).is_none());
            path.map_or(written, |(name, _)| name)
        })
    }

    fn filtered_columns(&self) -> Vec<&Column> {
        let used: Vec<_> = self.filtered_names().collect();
        self.table.columns.iter().filter(|column| used.contains(&&*column.name)).collect()
    }
}

fn names<'a>(columns: impl Iterator<Item = &'a Column>) -> String {
    listed(columns.map(|column| &column.name))
}
