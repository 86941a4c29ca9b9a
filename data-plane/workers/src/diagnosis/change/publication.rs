//! Whether a binding has a published table, and if not, why not.

use belfry_postgres::DatabaseError;
use belfry_proto::Action;
use belfry_protocol::action_name;
use belfry_rls::binding::Binding;
use sqlx::PgConnection;

use crate::changes::covered_now;
use crate::diagnosis::tables::TableFacts;
use crate::diagnosis::{PublicationFacts, Site, Steps, fix};

/// The relation `$1.$2`, or else one that may have been meant, and the tables above it.
const RELATION: &str = "
    select (n.nspname::text, c.relname::text) = ($1, $2), format('%I.%I', n.nspname, c.relname),
           n.nspname || '.' || c.relname, c.relkind::text, c.relpersistence = 'p',
           array(select relid::oid::int8 from pg_partition_ancestors(c.oid) where relid <> c.oid)
    from pg_class c join pg_namespace n on n.oid = c.relnamespace
    where lower(c.relname) = lower(btrim($2, '\" ')) and c.relkind in ('r', 'p', 'v', 'm', 'f')
    order by 1 desc, n.nspname::text = $1 desc limit 1";

type Relation = (bool, String, String, String, bool, Vec<i64>);

/// Gives the table's id, if such changes of it are published.
pub(super) async fn find(
    connection: &mut PgConnection,
    site: Site<'_>,
    binding: &Binding,
    action: Action,
    steps: &mut Steps,
) -> Result<Option<(u32, PublicationFacts, TableFacts)>, DatabaseError> {
    let covered = covered_now(connection, &site.database.publication, binding).await?;
    let publication = PublicationFacts::read(connection, &site.database.publication).await?;
    let facts = TableFacts::read_all(connection, &covered, &site.database.publication).await?.pop();
    let Some((&id, facts)) = covered.first().zip(facts) else {
        let query = sqlx::query_as(RELATION).bind(&binding.schema).bind(&binding.table);
        let (message, fix) =
            why_not(binding, &publication, query.fetch_optional(connection).await?);
        steps.stops("publication", message, fix);
        return Ok(None);
    };
    let (name, event) = (&publication.name, action_name(action));
    if publication.unpublished.iter().any(|unpublished| unpublished == event) {
        let message = format!("The publication {name} leaves out every {event}.");
        steps.stops("publication", message, fix::publish_all_events(name));
        return Ok(None);
    }
    steps.ok("publication", format!("{} is in the publication {name}.", facts.name));
    let own = publication.streamed.iter().find(|table| table.id == id);
    if let Some(condition) = own.and_then(|table| table.row_filter.as_ref()) {
        steps.note("publication", format!("It has only the rows where {condition}."), None);
    }
    Ok(Some((id, publication, facts)))
}

/// The message, and its fix.
fn why_not(
    binding: &Binding,
    publication: &PublicationFacts,
    relation: Option<Relation>,
) -> (String, String) {
    let missing = format!("There is no table {}.{}.", binding.schema, binding.table);
    let Some((is_exact, table, unquoted, kind, is_logged, above)) = relation else {
        return (missing, "Correct the name, or the tenant's `db_name`.".into());
    };
    let name = &publication.name;
    let root = publication.streamed.iter().find(|table| above.contains(&table.id.into()));
    if !is_exact {
        (missing, format!("Subscribe to `{unquoted}`, with that letter case and without quotes."))
    } else if !matches!(&*kind, "r" | "p") {
        let what = if kind == "f" { "a foreign table" } else { "a view" };
        (
            format!("{table} is {what}, and the WAL has only the changes of tables."),
            "Subscribe to the tables that it reads.".into(),
        )
    } else if matches!(&*binding.schema, "realtime" | "pg_catalog" | "information_schema") {
        (
            format!("{table} is not a table of the app's."),
            "Name one of those. For a private channel's messages, ask about its topic.".into(),
        )
    } else if !is_logged {
        (
            format!("{table} is unlogged, so its changes are not in the WAL."),
            format!("alter table {table} set logged;"),
        )
    } else if let Some(root) = root {
        (
            format!(
                "{table} is a partition, and its changes are published as those of {}.",
                root.name
            ),
            format!("Subscribe to `{}`.", root.name),
        )
    } else if publication.exists {
        (
            format!("{table} is not in the publication {name}."),
            format!("alter publication {name} add table {table};"),
        )
    } else {
        (
            format!("There is no publication {name}."),
            format!("create publication {name} for table {table};"),
        )
    }
}
