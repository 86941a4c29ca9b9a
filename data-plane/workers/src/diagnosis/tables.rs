//! Published tables: their keys, their grants, and whom their policies are for.

use belfry_postgres::{DatabaseError, quote_identifier};
use serde::Deserialize;
use sqlx::PgConnection;

use super::readers::{Reader, revoke_from_shut_out};
use super::{Findings, Site, fetch_json, fix, key, listed};

/// Of a role's name within a policy's, which Postgres cuts at 63 bytes.
const MAX_ROLE_BYTES: usize = 48;

/// Its names are as SQL spells them.
#[derive(Deserialize)]
pub(crate) struct TableFacts {
    pub(super) id: u32,
    pub name: String,
    pub(super) schema: String,
    pub(super) is_partitioned: bool,
    has_row_security: bool,
    /// The planner's estimate.
    pub(super) rows: u64,
    has_key: bool,
    /// Then it is no replica identity.
    is_key_deferrable: bool,
    /// Unquoted.
    policy_names: Vec<String>,
    key: Vec<String>,
    /// The roles that may select some of its columns, and not the whole table.
    column_readers: Vec<String>,
    /// The other tables whose policies read it.
    read_by: Vec<String>,
    /// Of itself and its partitions, those that lack `REPLICA IDENTITY FULL`.
    without_old_rows: Vec<String>,
    /// And those that have no replica identity at all.
    without_identity: Vec<String>,
    /// And those that have `REPLICA IDENTITY FULL`.
    with_old_rows: Vec<String>,
    /// No publication can have such a column, so the table must not have a full identity.
    has_virtual_column: bool,
    publication: String,
    /// Updates or deletes.
    publishes_rewrites: bool,
    is_identity_full: bool,
    has_column_list: bool,
    /// These two are about an identity that is an index.
    list_lacks_identity: bool,
    filter_exceeds_identity: bool,
    /// From Postgres 18 on, a publication says whether it has generated columns.
    hides_generated: bool,
    pub(super) readers: Vec<Reader>,
}

impl TableFacts {
    pub(crate) async fn read_all(
        connection: &mut PgConnection,
        ids: &[u32],
        publication: &str,
    ) -> Result<Vec<Self>, DatabaseError> {
        let ids: Vec<_> = ids.iter().copied().map(i64::from).collect();
        let query = sqlx::query_scalar(include_str!("sql/tables.sql")).bind(ids).bind(publication);
        fetch_json(connection, query).await
    }

    /// A policy for a role that has none. `role` is as SQL spells it.
    pub(crate) fn admit(&self, role: &str) -> String {
        let bare = role.trim_matches('"');
        let start = format!("{} reads", &bare[..bare.floor_char_boundary(MAX_ROLE_BYTES)]);
        let (mut policy, mut number) = (start.clone(), 1);
        while self.policy_names.contains(&policy) {
            number += 1;
            policy = format!("{start} {number}");
        }
        format!(
            "-- This admits every row. Put the real condition in the place of true.\n\
             create policy {} on {} for select to {role} using (true);",
            quote_identifier(&policy),
            self.name
        )
    }

    /// The message and its fix, if Postgres itself refuses to update or delete its rows.
    pub(crate) fn refuses_rewrites(&self) -> Option<(String, String)> {
        let (why, fix) = if self.has_virtual_column && !self.with_old_rows.is_empty() {
            let why = "its full replica identity has a virtual generated column";
            (why.into(), set_identity(&self.with_old_rows, "default").join("\n"))
        } else if !self.without_identity.is_empty() && self.is_key_deferrable {
            (
                "its primary key is deferrable, and so no replica identity".into(),
                self.log_old_rows(),
            )
        } else if !self.without_identity.is_empty() {
            let why = format!("there is no replica identity on {}", listed(&self.without_identity));
            (why, set_identity(&self.without_identity, "default").join("\n"))
        } else if self.is_identity_full && (self.has_column_list || self.hides_generated) {
            (
                "the publication lacks a column of its replica identity".into(),
                self.publish_all().join("\n"),
            )
        } else if self.list_lacks_identity {
            (
                "the column list lacks a column of its replica identity".into(),
                self.publish_all().join("\n"),
            )
        } else if self.filter_exceeds_identity && !self.is_identity_full {
            (
                "the row filter uses a column outside its replica identity".into(),
                self.log_old_rows(),
            )
        } else {
            return None;
        };
        let message = format!("Postgres refuses to update or delete rows of {}: {why}.", self.name);
        self.publishes_rewrites.then_some((message, fix))
    }

    /// Under a full identity, Postgres takes an update only if every column is published.
    fn log_old_rows(&self) -> String {
        if self.has_virtual_column {
            return format!(
                "Replace each virtual generated column of {} by a stored one, and ask again. With one, a full replica identity would make its updates and deletes fail.",
                self.name
            );
        }
        [self.publish_all(), set_identity(&self.without_old_rows, "full")].concat().join("\n")
    }

    fn publish_all(&self) -> Vec<String> {
        let Self { publication, name, .. } = self;
        let generated =
            format!("alter publication {publication} set (publish_generated_columns = stored);");
        let whole = self.has_column_list.then(|| fix::publish_whole(publication, name));
        whole.into_iter().chain(self.hides_generated.then_some(generated)).collect()
    }

    pub(crate) fn grant_select(&self, role: &str) -> String {
        let Self { name, schema, .. } = self;
        let usage = format!("grant usage on schema {schema} to {role};");
        if self.reads_columns(role) {
            // The other columns are withheld on purpose.
            if self.key.is_empty() {
                return usage;
            }
            return format!("{usage}\ngrant select ({}) on {name} to {role};", self.key.join(", "));
        }
        let caution = if self.has_row_security {
            ""
        } else {
            "-- The table has no row-level security, so this shows the role every row.\n"
        };
        format!("{caution}{usage}\ngrant select on {name} to {role};")
    }

    fn reads_columns(&self, role: &str) -> bool {
        self.column_readers.iter().any(|reader| reader == role)
    }

    fn check(&self, findings: &mut Findings) {
        let name = &self.name;
        if self.has_key
            && let Some((message, fix)) = self.refuses_rewrites()
        {
            findings.fault("replica_identity", message, fix);
        }
        if !self.readers.iter().any(Reader::is_user) {
            let message = format!(
                "Neither anon nor authenticated may select the key of {name}, so their subscribers get an error in the place of its rows."
            );
            let fix = if self.reads_columns("anon") && !self.reads_columns("authenticated") {
                self.grant_select("anon")
            } else {
                findings.for_users(&self.grant_select("authenticated"))
            };
            findings.add(self.readers.is_empty(), "grants", message, fix);
        }
        let shut_out: Vec<_> = self.readers.iter().filter(|reader| reader.is_shut_out()).collect();
        let user = shut_out.iter().rfind(|reader| reader.is_user());
        let Some(likeliest) = user.or(shut_out.first()) else { return };
        let roles: Vec<_> = shut_out.iter().map(|reader| reader.name.as_str()).collect();
        let message = format!(
            "{name} has row-level security, and no policy admits {}, whose subscribers get nothing.",
            listed(&roles)
        );
        if !self.readers.iter().any(Reader::has_policies) {
            let is_for_all = shut_out.len() == self.readers.len();
            findings.add(is_for_all, "no_policy", message, self.admit(&likeliest.name));
        } else if self.read_by.is_empty() {
            let fix = revoke_from_shut_out(name, &self.readers);
            let message = format!("{message} Add a policy, or take the grant away.");
            findings.advice("role_not_admitted", message, fix);
        } else {
            let fix = format!(
                "Add a policy if they should get rows. Keep the grant: the policies of {} read this table, and would fail without it.",
                listed(&self.read_by)
            );
            findings.advice("role_not_admitted", message, fix);
        }
    }
}

fn set_identity(tables: &[String], identity: &str) -> Vec<String> {
    tables.iter().map(|name| format!("alter table {name} replica identity {identity};")).collect()
}

pub(super) async fn check(
    connection: &mut PgConnection,
    site: Site<'_>,
    tables: &[TableFacts],
    findings: &mut Findings,
) -> Result<(), DatabaseError> {
    let keyless: Vec<_> = tables.iter().filter(|it| !it.has_key).map(|it| it.id).collect();
    let mut key_fixes = key::fixes(connection, &keyless).await?;
    for table in tables {
        if !table.has_key {
            findings.fault("primary_key", key::lacks_key(&table.name), key_fixes.remove(&table.id));
        }
        table.check(findings);
    }
    let limit = site.database.snapshot_max_rows;
    let large = || tables.iter().filter(|table| table.rows > limit);
    if large().next().is_some() {
        findings.advice(
            "snapshot_rows",
            format!(
                "A `snapshot` is refused unless its filter and the policies leave at most {limit} rows, and there are more in {}.",
                listed(large().map(|table| &table.name))
            ),
            "Narrow the filter, or raise the tenant's `snapshot_max_rows`.".to_owned(),
        );
    }
    Ok(())
}
