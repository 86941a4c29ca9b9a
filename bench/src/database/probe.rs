//! Belfry's read probe, run directly by `pgbench`: the same statements, prepared, with its settings.

use std::fs;
use std::ops::Range;

use anyhow::{Context, Result};
use tempfile::NamedTempFile;

use super::STEP_LIMIT;
use super::members::{CLAIMS, ROOM_PREFIX};
use super::tools::Tools;
use crate::process::Process;
use crate::users::{FIRST, UUID_PREFIX};

const POOL_SETTINGS: &str = "-c plan_cache_mode=force_custom_plan -c jit=off";

const INSERT_PROBE_ROWS: &str =
    include_str!("../../../data-plane/workers/src/connect/sql/insert_probe_rows.sql");
const BECOME_PRINCIPAL: &str =
    include_str!("../../../data-plane/workers/src/connect/sql/become_principal.sql");
const SELECT_PROBE_ROWS: &str =
    include_str!("../../../data-plane/workers/src/connect/sql/select_probe_rows.sql");

/// Probes a second, one for each member, on one connection: the pool of `belfry dev` has no more.
pub(super) fn rate(tools: &Tools, members: Range<u64>) -> Result<f64> {
    let file = NamedTempFile::new()?;
    fs::write(&file, script())?;
    let [before, after] = CLAIMS;
    let mut command = tools.command("pgbench");
    command.env("PGOPTIONS", POOL_SETTINGS);
    command.args(["--no-vacuum", "--protocol=prepared", "--client=1"]);
    command.arg(format!("--transactions={}", members.end - members.start));
    command.arg(format!("--define=member={}", members.start - 1));
    command.arg(format!("--define=before={before}{UUID_PREFIX}"));
    command.arg(format!("--define=after={after}"));
    command.arg("--file").arg(file.path()).arg(&tools.db_url);
    let report = Process::output_of(&mut command, STEP_LIMIT).context("pgbench failed")?;
    let rate = report.split_once("tps = ").and_then(|(_, it)| it.split(' ').next()?.parse().ok());
    rate.with_context(|| format!("pgbench reported no rate:\n{report}"))
}

/// `\gset` fails unless there is exactly one row, so every probe is checked to grant.
fn script() -> String {
    let (room, claims) =
        (format!("('{ROOM_PREFIX}' || :member)"), "(:before || :member || :after)");
    let ids = format!("array['{UUID_PREFIX}' || :id]");
    let bind = |statement: &str, values: &[&str]| {
        let replace = |sql: String, (n, value): (u8, &&str)| sql.replace(&format!("${n}"), value);
        (1..).zip(values).fold(statement.to_owned(), replace)
    };
    [
        r"\set member :member + 1".to_owned(),
        format!(r"\set id random({FIRST}, 9 * {FIRST})"),
        "begin;".to_owned(),
        bind(INSERT_PROBE_ROWS, &[&room, &ids, "'{broadcast}'"]) + ";",
        bind(BECOME_PRINCIPAL, &[claims, "'{}'", &room]) + r" \gset",
        bind(SELECT_PROBE_ROWS, &[&ids]) + r" \gset",
        "rollback;".to_owned(),
    ]
    .join("\n")
}
