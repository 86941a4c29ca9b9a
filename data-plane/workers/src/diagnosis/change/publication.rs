//! Whether a binding has a published table, and if not, why not.

use belfry_postgres::DatabaseError;
use belfry_proto::Action;
use belfry_protocol::action_name;
use belfry_rls::binding::Binding;
use sqlx::PgConnection;

use crate::changes::covered_now;
use crate::diagnosis::tables::TableFacts;
use crate::diagnosis::{PublicationFacts, Site, Steps, fix, listed};

/// The relation `$1.$2`, or else one that may have been meant, and the tables above it.
const RELATION: &str = "
    select (n.nspname::text, c.relname::text) = ($1, $2), format('%I.%I', n.nspname, c.relname),
           n.nspname || '.' || c.relname, c.relkind::text, c.relpersistence = 'p',
           array(select relid::oid::int8 from pg_partition_ancestors(c.oid) where relid <> c.oid),
           exists (select from pg_index where indrelid = c.oid and (indisprimary or indisreplident)) or c.relreplident = 'f',
           c.relkind = 'r' and c.relhassubclass
    from pg_class c join pg_namespace n on n.oid = c.relnamespace
    where lower(c.relname) = lower(btrim($2, '\" ')) and c.relkind in ('r', 'p', 'v', 'm', 'f')
    order by 1 desc, n.nspname::text = $1 desc limit 1";

type Relation = (bool, String, String, String, bool, Vec<i64>, bool, bool);

/// Under the event `*`, the first of these that is published is followed.
const ACTIONS: [Action; 3] = [Action::Update, Action::Insert, Action::Delete];

/// Gives the tables that the binding covers and the kind of change to follow, if there are any and
/// such changes are published.
pub(super) async fn find(
    connection: &mut PgConnection,
    site: Site<'_>,
    binding: &Binding,
    steps: &mut Steps,
) -> Result<Option<(PublicationFacts, Vec<TableFacts>, Action)>, DatabaseError> {
    let covered = covered_now(connection, &site.database.publication, binding).await?;
    let publication = PublicationFacts::read(connection, &site.database.publication).await?;
    let tables = TableFacts::read_all(connection, &covered, &site.database.publication).await?;
    if tables.is_empty() {
        let (message, fix) = if binding.is_wildcard() {
            why_none(binding, &publication)
        } else {
            let query = sqlx::query_as(RELATION).bind(&binding.schema).bind(&binding.table);
            why_not(binding, &publication, query.fetch_optional(connection).await?)
        };
        steps.stops("publication", message, fix);
        return Ok(None);
    }
    let (published, left_out): (Vec<_>, Vec<_>) =
        ACTIONS.into_iter().partition(|&action| !publication.leaves_out(action_name(action)));
    let action = binding.action.or(published.first().copied()).unwrap_or(Action::Update);
    let (name, event) = (&publication.name, action_name(action));
    if publication.leaves_out(event) {
        let message = format!("The publication {name} leaves out every {event}.");
        steps.stops("publication", message, fix::publish_all_events(name));
        return Ok(None);
    }
    let (names, verb) =
        (tables.iter().map(|it| &it.name), if tables.len() > 1 { "are" } else { "is" });
    steps.ok("publication", format!("{} {verb} in the publication {name}.", listed(names)));
    if binding.action.is_none() && !left_out.is_empty() {
        let left_out = listed(left_out.iter().map(|&it| format!("every {}", action_name(it))));
        let message = format!("It leaves out {left_out}. The answer is about each {event}.");
        steps.note("publication", message, fix::publish_all_events(name));
    }
    for table in publication.streamed.iter().filter(|table| covered.contains(&table.id)) {
        if let Some(condition) = &table.row_filter {
            let message = format!("Of {}, it has only the rows where {condition}.", table.name);
            steps.note("publication", message, None);
        }
    }
    Ok(Some((publication, tables, action)))
}

/// For a wildcard: the message, and its fix.
fn why_none(binding: &Binding, publication: &PublicationFacts) -> (String, String) {
    let (name, Binding { schema, table, .. }) = (&publication.name, binding);
    if publication.exists {
        let message = format!("The publication {name} has no table that fits {schema}.{table}.");
        (message, publication.add_tables())
    } else {
        (format!("There is no publication {name}."), format!("create publication {name};"))
    }
}

/// The message, and its fix.
fn why_not(
    binding: &Binding,
    publication: &PublicationFacts,
    relation: Option<Relation>,
) -> (String, String) {
    let missing = format!("There is no table {}.{}.", binding.schema, binding.table);
    let Some((is_exact, table, unquoted, kind, is_logged, above, has_identity, has_heirs)) =
        relation
    else {
        return (missing, "Correct the name, or the tenant's `db_name`.".into());
    };
    let name = &publication.name;
    let root = publication.streamed.iter().find(|table| above.contains(&table.id.into()));
    let caution = if has_identity {
        ""
    } else {
        "-- Give the table a primary key too. Once it is published, its updates and deletes fail without one.\n"
    };
    // One that inherits from it may be published already.
    let only = if has_heirs { "only " } else { "" };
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
            format!("Subscribe to `{}`.", root.name.replace('"', "")),
        )
    } else if publication.exists {
        (
            format!("{table} is not in the publication {name}."),
            format!("{caution}alter publication {name} add table {only}{table};"),
        )
    } else {
        (
            format!("There is no publication {name}."),
            format!("{caution}create publication {name} for table {only}{table};"),
        )
    }
}
