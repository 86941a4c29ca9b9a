//! The schema `realtime`: whether Belfry may keep it, and whether it has drifted.

use std::collections::{BTreeSet, HashMap};

use belfry_postgres::{DatabaseError, quote_identifier, schema, sqlstate};
use belfry_proto::DatabaseFault as Fault;
use serde::Deserialize;
use sqlx::{Connection, Executor, PgConnection};

use super::{Findings, fetch_json, fix, listed};

/// Belfry's own functions, which must be as its migrations made them.
const OWN_FUNCTIONS: [&str; 2] = ["belfry_check", "belfry_row_security"];

/// Those that apps call. In an adopted database they are Supabase Realtime's.
const APP_FUNCTIONS: [&str; 4] = ["broadcast_changes", "send", "send_binary", "topic"];

const MIGRATE_AGAIN: &str = "-- Belfry makes what is missing when it next migrates, as `belfry doctor` does.\n\
                             delete from realtime.belfry_migrations;";

const TRY_MESSAGE: &str = "
    insert into realtime.messages (id, topic, extension, event, private, payload, binary_payload, skip_broadcast)
    values (gen_random_uuid(), 'doctor', 'broadcast', 'doctor', true, '{}', null, true)";

const TRY_SUBSCRIPTION: &str = "
    insert into realtime.subscription (subscription_id, entity, claims)
    values (gen_random_uuid(), 'realtime.messages', jsonb_build_object('role', quote_ident(current_user)))";

/// Those that neither Belfry nor Supabase Realtime has made.
const FOREIGN_TRIGGERS: &str = "
    select quote_ident(tgname) from pg_trigger
    where tgrelid = to_regclass($1) and not tgisinternal and tgenabled <> 'D' and tgname <> 'tr_check_filters'";

#[derive(Deserialize)]
struct Rights {
    role: String,
    database: String,
    lacks_create: bool,
    unowned: Vec<Object>,
}

#[derive(Deserialize)]
struct Object {
    kind: String,
    name: String,
    /// `None` if membership is too much to ask, as of a superuser, or would not be inherited.
    owner: Option<String>,
}

#[derive(Deserialize)]
struct Schema {
    /// Supabase Realtime's list of its migrations.
    has_ledger: bool,
    /// Their bodies, by name.
    functions: HashMap<String, String>,
    has_row_security: Option<bool>,
    has_policy: bool,
    ungranted: Vec<String>,
}

/// Runs the migrations that are due. False if that cannot be done.
pub(super) async fn check_migration(
    connection: &mut PgConnection,
    findings: &mut Findings,
) -> Result<bool, DatabaseError> {
    if !check_rights(connection, findings).await? {
        return Ok(false);
    }
    if let Err(error) = schema::maintain(connection, false).await {
        let fix = if error.message.contains("from a newer Belfry") {
            "Upgrade the nodes."
        } else if !is_about_schema(&error) {
            return Err(error);
        } else {
            "Remove what is in the way. Dropping the schema realtime does, at the cost of its messages and policies."
        };
        let cause = error.message.trim_end_matches('.');
        let message = format!("The schema realtime cannot be brought up to date: {cause}.");
        findings.fault("migration", message, fix.to_owned());
        return Ok(false);
    }
    Ok(true)
}

/// A lock, a deadlock, a failing disk or a lost connection is no reason to drop anything.
fn is_about_schema(error: &DatabaseError) -> bool {
    let class = error.sqlstate.as_deref().and_then(|code| code.get(..2));
    matches!(error.fault, Fault::Policy | Fault::MissingPartition)
        && !matches!(class, Some("40" | "58" | "XX"))
}

/// False if the Changes worker could not check a row.
pub(super) async fn check_functions(
    connection: &mut PgConnection,
    findings: &mut Findings,
) -> Result<bool, DatabaseError> {
    let functions = read_schema(connection).await?.functions;
    let is_own = |body: &String| {
        schema::MIGRATIONS
            .iter()
            .chain([&schema::ROUTINES])
            .any(|sql| sql.contains(&format!("$${body}$$")))
    };
    let mut drifted = OWN_FUNCTIONS.to_vec();
    drifted.retain(|&name| !functions.get(name).is_some_and(is_own));
    if !drifted.is_empty() {
        let drop =
            fix::for_each(&drifted, |name| format!("drop function if exists realtime.{name};"));
        let message = format!(
            "Missing or altered in the schema realtime: {}. Postgres Changes cannot check rows.",
            listed(&drifted)
        );
        findings.fault("schema_drift", message, format!("{drop}\n{MIGRATE_AGAIN}"));
    }
    Ok(drifted.is_empty())
}

async fn read_schema(connection: &mut PgConnection) -> Result<Schema, DatabaseError> {
    fetch_json(connection, sqlx::query_scalar(include_str!("sql/realtime.sql"))).await
}

async fn check_rights(
    connection: &mut PgConnection,
    findings: &mut Findings,
) -> Result<bool, DatabaseError> {
    let query = sqlx::query_scalar(include_str!("sql/rights.sql")).bind(schema::PUBLICATION);
    let Rights { role, database, lacks_create, unowned } = fetch_json(connection, query).await?;
    if lacks_create {
        findings.fault(
            "create_privilege",
            format!(
                "{role} may not create the schema realtime, or the publication of its messages."
            ),
            format!("grant create on database {database} to {role};"),
        );
    }
    if !unowned.is_empty() {
        // Membership leaves the owners as they are, which an adopted database needs to go back.
        let statements = unowned.iter().map(|Object { kind, name, owner }| match owner {
            Some(owner) => fix::grant_role(connection, owner, &role, "inherit"),
            None => format!("alter {kind} {name} owner to {role};"),
        });
        let names = listed(unowned.iter().map(|object| &object.name));
        findings.fault(
            "schema_owner",
            format!(
                "{role} must own the schema realtime and its tables, and does not own {names}."
            ),
            Vec::from_iter(statements.collect::<BTreeSet<_>>()).join("\n"),
        );
    }
    Ok(!lacks_create && unowned.is_empty())
}

/// What apps and private channels need of a schema that has been migrated.
pub(super) async fn check_tables(
    connection: &mut PgConnection,
    findings: &mut Findings,
) -> Result<(), DatabaseError> {
    let schema = read_schema(connection).await?;
    let has_entries = sqlx::query_scalar("select exists (select from realtime.schema_migrations)");
    // Nothing else needs the right to read it, and one that cannot be read is not Belfry's.
    let is_adopted =
        schema.has_ledger && has_entries.fetch_one(&mut *connection).await.unwrap_or(true);
    let remake = |first: &str| {
        if is_adopted {
            "Let Supabase Realtime migrate the database again.".to_owned()
        } else {
            format!("{first}{MIGRATE_AGAIN}")
        }
    };
    let mut missing = APP_FUNCTIONS.to_vec();
    missing.retain(|&name| !schema.functions.contains_key(name));
    if !missing.is_empty() {
        // Belfry adds that one to an adopted database too.
        let fix = if missing == ["send_binary"] { MIGRATE_AGAIN.into() } else { remake("") };
        let message = format!("Missing from the schema realtime: {}.", listed(missing));
        findings.fault("schema_drift", message, fix);
    }
    if let Some((cause, fix)) = refusal(connection, "realtime.messages", TRY_MESSAGE).await? {
        let message = format!(
            "realtime.messages refuses a row, so private channels and `realtime.send` fail: {cause}."
        );
        findings.fault("messages_table", message, fix);
    }
    if let Some((cause, fix)) =
        refusal(connection, "realtime.subscription", TRY_SUBSCRIPTION).await?
    {
        let message = format!(
            "realtime.subscription refuses a row, so it does not list the subscriptions, although changes flow: {cause}."
        );
        let drop = "drop table if exists realtime.subscription;\n\
                    drop type if exists realtime.user_defined_filter, realtime.equality_op;\n";
        let fix = fix.filter(|fix| fix != MIGRATE_AGAIN).unwrap_or_else(|| remake(drop));
        findings.fault("subscription_table", message, fix);
    }
    schema.check_access(findings);
    Ok(())
}

impl Schema {
    fn check_access(&self, findings: &mut Findings) {
        if self.has_row_security == Some(false) {
            findings.fault(
                "messages_row_security",
                "realtime.messages has no row-level security, so every private channel is open to all.",
                "alter table realtime.messages enable row level security;".to_owned(),
            );
        } else if !self.has_policy {
            let fix = findings.for_users(
                "-- This opens every private channel to all who are signed in. Narrow it with realtime.topic().\n\
                 create policy \"signed in\" on realtime.messages to authenticated using (true) with check (true);",
            );
            let message = "realtime.messages has no policy, so private channels refuse every user.";
            findings.advice("messages_policy", message, fix);
        }
        if !self.ungranted.is_empty() {
            findings.advice(
                "messages_grants",
                format!(
                    "Private channels need grants on realtime.messages that these roles lack: {}.",
                    listed(&self.ungranted)
                ),
                grant_messages(&self.ungranted.join(", ")),
            );
        }
    }
}

pub(super) fn grant_messages(roles: &str) -> String {
    format!(
        "grant usage on schema realtime to {roles};\ngrant select, insert on realtime.messages to {roles};"
    )
}

/// Tries `insert`, and rolls it back. Gives the cause of a refusal, and its fix if that is plain.
async fn refusal(
    connection: &mut PgConnection,
    table: &str,
    insert: &'static str,
) -> Result<Option<(String, Option<String>)>, DatabaseError> {
    let mut transaction = connection.begin().await?;
    let inserted = transaction.execute(insert).await;
    transaction.rollback().await?;
    let Err(error) = inserted else { return Ok(None) };
    let constraint =
        error.as_database_error().and_then(|error| error.constraint()).map(quote_identifier);
    let error = DatabaseError::from(error);
    if error.sqlstate.as_deref().is_none_or(sqlstate::is_timeout) {
        return Err(error);
    }
    let triggers: Vec<String> =
        sqlx::query_scalar(FOREIGN_TRIGGERS).bind(table).fetch_all(connection).await?;
    Ok(Some(match constraint {
        Some(name) => {
            (error.cause().into(), Some(format!("alter table {table} drop constraint {name};")))
        }
        // A trigger's own message can quote data.
        None if !triggers.is_empty() => (
            format!(
                "SQLSTATE {}, under the triggers {}",
                error.sqlstate.unwrap_or_default(),
                listed(&triggers)
            ),
            Some(fix::for_each(&triggers, |name| format!("drop trigger {name} on {table};"))),
        ),
        None => {
            let fix = error.is(sqlstate::UNDEFINED_COLUMN).then(|| MIGRATE_AGAIN.to_owned());
            (error.cause().into(), fix)
        }
    }))
}
