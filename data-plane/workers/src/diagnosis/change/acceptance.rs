//! Whether the worker would accept a binding for a table, and take its snapshot.

use belfry_postgres as postgres;
use belfry_postgres::sqlstate::{PROGRAM_LIMIT_EXCEEDED, is_timeout};
use belfry_rls::executor::Failure;
use belfry_rls::{Extent, SnapshotOptions, TableRole, connection_options};

use super::trial::SEE_ERROR;
use super::{Walk, names};
use crate::diagnosis::fix;
use crate::diagnosis::raising::raises;

impl Walk<'_> {
    /// False if the subscription would be refused.
    pub(super) async fn explain_acceptance(&mut self) -> Result<bool, Failure> {
        let lacks_event =
            ["INSERT", "UPDATE", "DELETE"].into_iter().any(|it| self.publication.leaves_out(it));
        if self.binding.keeps_list() && lacks_event {
            let message = "The subscription is refused: `snapshot` and `leave` need a publication that has every insert, update and delete.";
            let fix = fix::publish_all_events(&self.publication.name);
            self.steps.stops("publication", message, fix);
            return Ok(false);
        }
        let (table_role, place) = match self.subscribe().await {
            Err(Failure::Rejected { sqlstate, message }) if !is_timeout(&sqlstate) => {
                let (step, fix) = self.remedy_for_refusal();
                self.steps.stops(step, format!("The subscription is refused: {message}"), fix);
                return Ok(false);
            }
            subscribed => subscribed?,
        };
        if !self.explain_published_columns(&table_role).await? {
            return Ok(false);
        }
        if self.binding.wants_leaves {
            let message =
                "A row that an update takes out of the filter or the policies arrives as a DELETE.";
            self.steps.ok("leave", message);
        }
        let Some(query) = table_role.snapshot_query(place).filter(|_| self.binding.wants_snapshot)
        else {
            return Ok(true);
        };
        let database = self.site.database;
        let mut connection = postgres::connect(&connection_options(database)).await?;
        let options = SnapshotOptions {
            database: database.clone().into(),
            budget: self.site.budget.for_tenant(),
            time_zone: self.executor.time_zone().into(),
            search_path: self.executor.search_path().into(),
            timeout: None,
            passed: Vec::new(),
        };
        let (why, fix) = match query.take(&mut connection, &options).await {
            Ok(snapshot) => {
                let (rows, limit) = (snapshot.rows.len(), database.snapshot_max_rows);
                self.steps
                    .ok("snapshot", format!("The snapshot has {rows} of at most {limit} rows."));
                return Ok(true);
            }
            Err(Failure::Rejected { sqlstate, message }) if sqlstate == PROGRAM_LIMIT_EXCEEDED => {
                (message, "Narrow the filter, or raise the tenant's `snapshot_max_rows`.")
            }
            Err(Failure::Rejected { sqlstate, .. }) => {
                (format!("its query {}", raises(&sqlstate)), SEE_ERROR)
            }
            Err(failure) => return Err(failure),
        };
        self.steps.stops("snapshot", format!("The snapshot is refused: {why}."), fix.to_owned());
        Ok(false)
    }

    /// False if the filter uses a column that no change carries.
    async fn explain_published_columns(&mut self, table_role: &TableRole) -> Result<bool, Failure> {
        let Some(filter) = &self.binding.filter else { return Ok(true) };
        let (id, publication) = (self.table.id, self.publication);
        let name = &self.site.database.publication;
        let extent = Extent::read(self.executor.connection(), id, name).await?;
        let message = match table_role.check_published(filter, &extent) {
            Err(Failure::Rejected { message, .. }) => message,
            checked => return checked.map(|()| true),
        };
        let parts = publication.streamed.iter().filter(|it| it.is_part_of(id));
        let with_list = parts.filter(|part| part.columns.is_some()).map(|part| &part.name);
        let fix = fix::for_each(with_list, |part| fix::publish_whole(&publication.name, part));
        self.steps.stops("columns", format!("The subscription is refused: {message}."), fix);
        Ok(false)
    }

    /// The step at fault, and its fix.
    fn remedy_for_refusal(&self) -> (&'static str, String) {
        let selected = self.binding.form.select.iter().flatten().map(|name| ("select", &**name));
        let mut used = self.filtered_names().map(|name| ("filter", name)).chain(selected);
        let Some((step, name)) = used.find(|(_, name)| self.table.readable(name).is_none()) else {
            return ("filter", "Correct the filter.".into());
        };
        let fix = match self.column(name) {
            Some(column) => {
                format!(
                    "grant select ({}) on {} to {};",
                    column.sql_name(),
                    self.facts.name,
                    self.role
                )
            }
            None => format!("Use the table's columns: {}.", names(self.table.columns.iter())),
        };
        (step, fix)
    }
}
