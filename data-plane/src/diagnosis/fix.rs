//! The wording of fixes. One that ends with a semicolon is SQL, a statement or a comment to a line,
//! for an administrator to run in the tenant's database. Any other is a sentence.
//!
//! Names come in quoted, and never stand in a comment, where a line break would end it.

use std::fmt::Display;

use crate::postgres::quote_identifier;

pub(crate) fn setting(name: &str, value: impl Display) -> String {
    format!("Set the tenant's `{name}` to `{value}`.")
}

/// The same statement for each of `names`.
pub(super) fn for_each(
    names: impl IntoIterator<Item = impl AsRef<str>>,
    statement: impl Fn(&str) -> String,
) -> String {
    names.into_iter().map(|name| statement(name.as_ref())).collect::<Vec<_>>().join("\n")
}

pub(crate) fn admit(table: &str, role: &str) -> String {
    let name = quote_identifier(&format!("{} reads", role.trim_matches('"')));
    format!(
        "-- This admits every row. Put the real condition in the place of true.\n\
         create policy {name} on {table} for select to {role} using (true);"
    )
}

pub(crate) fn publish_all_events(publication: &str) -> String {
    format!("alter publication {publication} set (publish = 'insert, update, delete, truncate');")
}

/// Without a row filter or a column list.
pub(crate) fn publish_whole(publication: &str, table: &str) -> String {
    format!(
        "-- This publishes every row and column of the table: its row filter and column list go.\n\
         alter publication {publication} drop table {table};\n\
         alter publication {publication} add table {table};"
    )
}

pub(super) fn literal(text: &str) -> String {
    let prefix = if text.contains('\\') { "E" } else { "" };
    format!("{prefix}'{}'", text.replace('\\', r"\\").replace('\'', "''"))
}
