//! The commands that talk to a running server. They print for people, or JSON with `--json`.

pub(crate) mod listen;
pub(crate) mod send;
mod target;
pub(crate) mod token;

use std::fmt::Display;
use std::io::{ErrorKind, Write};

/// Standard output was closed by its reader.
#[derive(Debug)]
pub(crate) struct OutputClosed;

impl Display for OutputClosed {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("standard output is closed")
    }
}

/// `println!` would panic on a closed pipe.
fn print(line: impl Display) -> anyhow::Result<()> {
    writeln!(std::io::stdout(), "{line}").map_err(|error| match error.kind() {
        ErrorKind::BrokenPipe => anyhow::Error::msg(OutputClosed),
        _ => error.into(),
    })
}

/// Others' text, made harmless to a terminal.
fn printable(text: &str) -> String {
    let escape =
        |c: char| if c.is_control() { c.escape_default().collect() } else { c.to_string() };
    text.chars().map(escape).collect()
}
