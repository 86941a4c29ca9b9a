//! `pg_recvlogical` on a slot of its own: as fast as anyone can get rows out of Postgres.

use std::fs;
use std::ops::Range;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use memchr::memmem;
use tempfile::NamedTempFile;

use super::STEP_LIMIT;
use super::psql::Psql;
use super::rows::{self, Sequence};
use super::tools::Tools;
use crate::process::Process;

const SLOT: &str = "bench_baseline";
const WATCH_INTERVAL: Duration = Duration::from_millis(1);

pub(super) fn create_slot(psql: &mut Psql) -> Result<()> {
    psql.run(&format!("select pg_create_logical_replication_slot('{SLOT}', 'pgoutput')")).map(drop)
}

/// Reads the rows that the slot holds, and gives the time from the first output to the last.
pub(super) fn drain(
    tools: &Tools,
    psql: &mut Psql,
    publication: &str,
    numbers: Range<usize>,
) -> Result<Duration> {
    let end = psql.run("select pg_current_wal_lsn()")?;
    time(tools, publication, &end, numbers).context("pg_recvlogical failed")
}

fn time(tools: &Tools, publication: &str, end: &str, numbers: Range<usize>) -> Result<Duration> {
    let output = NamedTempFile::new()?;
    let mut command = tools.command("pg_recvlogical");
    command.args(["--dbname", &tools.db_url, "--slot", SLOT, "--start", "--endpos", end]);
    command.args(["--no-loop", "--no-password", "--fsync-interval=0", "--option=proto_version=1"]);
    command.arg(format!("--option=publication_names={publication}"));
    let mut process = Process::spawn(command.arg("--file").arg(output.path()))?;

    let (deadline, mut len, mut growths) = (Instant::now() + STEP_LIMIT, 0, Vec::new());
    let status = loop {
        let status = process.wait(Duration::ZERO)?;
        let new_len = output.as_file().metadata()?.len();
        if new_len > len {
            len = new_len;
            growths.push(Instant::now());
        }
        if let Some(status) = status {
            break status;
        }
        ensure!(Instant::now() < deadline, "it took over {STEP_LIMIT:?}");
        sleep(WATCH_INTERVAL);
    };
    ensure!(status.success(), "it ended with {status}\n{}", process.log_tail());

    let (bytes, mut sequence) = (fs::read(&output)?, Sequence { next: numbers.start });
    for at in memmem::find_iter(&bytes, rows::OPENING) {
        sequence.accept(&bytes[at..bytes.len().min(at + rows::PAYLOAD_LEN)])?;
    }
    ensure!(sequence.next == numbers.end, "it stopped before row {}", sequence.next);
    let elapsed = growths.split_first().and_then(|(first, later)| Some(*later.last()? - *first));
    elapsed.context("it was too quick to time; raise --seconds")
}
