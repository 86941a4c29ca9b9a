//! The wording of fixes. One that ends with a semicolon is SQL, a statement or a comment to a line,
//! for an administrator to run in the tenant's database. Any other is a sentence.
//!
//! Names come in quoted. In a comment, where a line break would end it, they go through [`comment`].
//! A sentence has the tenant's settings, and other code, in backticks.

use std::fmt::Display;

use sqlx::PgConnection;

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

/// With its line break.
pub(super) fn comment(text: &str) -> String {
    format!("-- {}\n", text.replace(char::is_control, " "))
}

/// From Postgres 16 on, a membership that exists keeps its options unless they are named.
pub(super) fn grant_role(connection: &PgConnection, role: &str, to: &str, option: &str) -> String {
    if connection.server_version_num().is_some_and(|version| version >= 160_000) {
        format!("grant {role} to {to} with {option} true;")
    } else {
        format!("grant {role} to {to};")
    }
}

pub(crate) fn publish_all_events(publication: &str) -> String {
    format!("alter publication {publication} set (publish = 'insert, update, delete, truncate');")
}

/// Without a row filter or a column list.
pub(crate) fn publish_whole(publication: &str, table: &str) -> String {
    format!(
        "-- This publishes every row and column of the table: its row filter and column list go.\n\
         alter publication {publication} drop table only {table};\n\
         alter publication {publication} add table only {table};"
    )
}

/// Control characters are escaped, so that it stays on its line and can be copied from a terminal.
pub(super) fn literal(text: &str) -> String {
    let escaped: String = text
        .chars()
        .map(|c| match c {
            '\'' | '\\' => format!("{c}{c}"),
            _ if c.is_control() => format!(r"\u{:04X}", u32::from(c)),
            _ => c.into(),
        })
        .collect();
    let prefix = if escaped.contains('\\') { "E" } else { "" };
    format!("{prefix}'{escaped}'")
}

pub(super) fn shell_word(text: &str) -> String {
    let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "_=,".contains(c));
    if is_plain { text.into() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}
