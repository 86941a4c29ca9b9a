//! The commands that talk to a running server. They print for people, or JSON with `--json`.

pub(crate) mod cluster;
pub(crate) mod completions;
pub(crate) mod diagnosis;
mod import;
pub(crate) mod listen;
mod revocation;
pub(crate) mod send;
mod target;
pub(crate) mod tenant;
pub(crate) mod token;

use std::fmt::Display;
use std::io::{ErrorKind, Write};

#[derive(Debug, thiserror::Error)]
#[error("standard output was closed by its reader")]
pub(crate) struct OutputClosed;

/// `println!` would panic on a closed pipe.
fn print(line: impl Display) -> anyhow::Result<()> {
    writeln!(std::io::stdout(), "{line}").map_err(|error| match error.kind() {
        ErrorKind::BrokenPipe => anyhow::Error::new(OutputClosed),
        _ => error.into(),
    })
}

/// For a command whose exit code must hold even for a reader that has seen enough.
fn even_if_unread(printed: anyhow::Result<()>) -> anyhow::Result<()> {
    printed.or_else(|error| if error.is::<OutputClosed>() { Ok(()) } else { Err(error) })
}

fn print_table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> anyhow::Result<()> {
    let mut table = comfy_table::Table::new();
    table.load_style(comfy_table::presets::NOTHING).set_header(header).add_rows(rows);
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    print(table.trim_fmt())
}

/// A value of an answer, for a table's cell.
fn cell(value: &serde_json::Value) -> String {
    match value {
        serde_json::Value::Null => "-".into(),
        serde_json::Value::String(text) => printable(text),
        other => other.to_string(),
    }
}

/// Others' text, made harmless to a terminal.
fn printable(text: &str) -> String {
    let escape =
        |c: char| if c.is_control() { c.escape_default().collect() } else { c.to_string() };
    text.chars().map(escape).collect()
}
