//! The tenant's publication, and what it leaves out.

use belfry_postgres::DatabaseError;
use serde::Deserialize;
use sqlx::PgConnection;

use super::tables::TableFacts;
use super::{Findings, Site, fetch_json, fix, listed};

#[derive(Deserialize)]
pub(crate) struct PublicationFacts {
    /// As SQL spells it.
    pub name: String,
    pub(crate) exists: bool,
    is_for_all_tables: bool,
    is_via_root: bool,
    /// Kinds of change, in capitals.
    pub(crate) unpublished: Vec<String>,
    pub(crate) streamed: Vec<Streamed>,
}

/// A table under whose name the stream has changes.
#[derive(Deserialize)]
pub(crate) struct Streamed {
    pub id: u32,
    pub name: String,
    /// The table that an app would name: for a partition, its root.
    subscribed_as: u32,
    pub(crate) row_filter: Option<String>,
    /// `None` for all.
    pub(crate) columns: Option<Vec<String>>,
    is_internal: bool,
}

impl Streamed {
    /// It is that table, or one of its partitions.
    pub(super) fn is_part_of(&self, table: u32) -> bool {
        self.id == table || self.subscribed_as == table
    }
}

impl PublicationFacts {
    pub(super) fn leaves_out(&self, event: &str) -> bool {
        self.unpublished.iter().any(|unpublished| unpublished == event)
    }

    /// The fix for having no table.
    pub(super) fn add_tables(&self) -> String {
        if self.is_for_all_tables {
            "Create a table.".into()
        } else {
            format!("Add each table with `alter publication {} add table TABLE`.", self.name)
        }
    }

    pub(crate) async fn read(
        connection: &mut PgConnection,
        name: &str,
    ) -> Result<Self, DatabaseError> {
        fetch_json(connection, sqlx::query_scalar(include_str!("sql/publication.sql")).bind(name))
            .await
    }
}

/// Gives the tables that apps can subscribe to.
pub(super) async fn check(
    connection: &mut PgConnection,
    site: Site<'_>,
    findings: &mut Findings,
) -> Result<Vec<TableFacts>, DatabaseError> {
    let facts = PublicationFacts::read(connection, &site.database.publication).await?;
    let add_tables = facts.add_tables();
    let is_mute = ["INSERT", "UPDATE", "DELETE"].into_iter().all(|event| facts.leaves_out(event));
    let PublicationFacts { name, exists, is_via_root, unpublished, mut streamed, .. } = facts;
    streamed.retain(|table| !table.is_internal);
    if !exists {
        let message = format!("There is no publication {name}, so Postgres Changes has no table.");
        findings.fault("publication_missing", message, format!("create publication {name};"));
    } else if streamed.is_empty() {
        findings.advice(
            "publication_empty",
            format!("The publication {name} has no table yet, so Postgres Changes sends nothing."),
            add_tables,
        );
    }
    if !unpublished.is_empty() {
        let message = format!("The publication {name} leaves out every {}.", listed(&unpublished));
        findings.add(is_mute, "publication_events", message, fix::publish_all_events(&name));
    }
    for Streamed { name: table, row_filter, columns, .. } in &streamed {
        if let Some(condition) = row_filter {
            let message = format!("Of {table}, only the rows where {condition} are published.");
            findings.advice("row_filter", message, fix::publish_whole(&name, table));
        }
        if let Some(columns) = columns {
            let message = format!(
                "Of {table}, only these columns are published: {}. A filter on another matches nothing.",
                listed(columns)
            );
            findings.advice("column_list", message, fix::publish_whole(&name, table));
        }
    }
    let ids: Vec<_> = streamed.iter().map(|table| table.subscribed_as).collect();
    let tables = TableFacts::read_all(connection, &ids, &site.database.publication).await?;
    let partitioned: Vec<_> =
        tables.iter().filter(|table| table.is_partitioned).map(|table| &table.name).collect();
    if !is_via_root && !partitioned.is_empty() {
        findings.advice(
            "partitions",
            format!(
                "The partitions of {} are published under their own names. A subscription to a whole \
                 schema gets each under its own grants and policies, not its parent's.",
                listed(partitioned)
            ),
            format!("alter publication {name} set (publish_via_partition_root = true);"),
        );
    }
    Ok(tables)
}
