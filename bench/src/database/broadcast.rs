//! The rate at which one large transaction's rows reach a subscriber, and then `pg_recvlogical`.
//!
//! Postgres gathers a transaction from the WAL before it sends any of it. That is in neither
//! timing: Belfry's starts before the commit, and `pg_recvlogical`'s only with its first output.

use std::fs;
use std::ops::Range;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use memchr::memmem;
use tempfile::NamedTempFile;

use super::psql::Psql;
use super::rows::{self, Sequence};
use super::subscriber::Subscriber;
use super::tools::Tools;
use super::{STEP_LIMIT, scaled};
use crate::metric::{Figures, Metric};
use crate::process::Process;
use crate::server::Endpoint;

const WARM_UP_ROWS: usize = 2000;
const ROWS_PER_SECOND_ASKED: usize = 50_000;
const SLOT: &str = "bench_baseline";
const PUBLICATION: &str = "supabase_realtime_messages_publication";
const WATCH_INTERVAL: Duration = Duration::from_millis(1);

/// Switching to a new WAL file flushes the old one, and only flushed WAL is read.
const AWAIT_GATHERING: &str = "
    do $$ declare written pg_lsn := pg_switch_wal(); begin
      while exists (select from pg_stat_replication where sent_lsn < written) loop
        perform pg_sleep(0.01);
      end loop;
    end $$";

pub(super) fn measure(
    endpoint: &Endpoint,
    tools: &Tools,
    duration: Duration,
) -> Result<[Figures; 2]> {
    let (mut subscriber, mut psql) = (Subscriber::join(endpoint)?, Psql::open(tools)?);
    psql.run(&rows::insert(0..WARM_UP_ROWS))?;
    subscriber.receive_until(WARM_UP_ROWS)?;

    let numbers = WARM_UP_ROWS..WARM_UP_ROWS + scaled(ROWS_PER_SECOND_ASKED, duration);
    psql.run(&format!("select pg_create_logical_replication_slot('{SLOT}', 'pgoutput')"))?;
    psql.run(&format!("begin; {}; {AWAIT_GATHERING}", rows::insert(numbers.clone())))?;
    let start = Instant::now();
    psql.send("commit")?;
    let own = subscriber.receive_until(numbers.end)? - start;
    psql.answer()?;
    subscriber.expect_no_more()?;

    let end = psql.run("select pg_current_wal_lsn()")?;
    let baseline = drain(tools, &end, numbers.clone()).context("pg_recvlogical failed")?;
    let rate = |elapsed: Duration| numbers.len() as f64 / elapsed.as_secs_f64();
    Ok([own, baseline].map(|elapsed| Figures::from([(Metric::RowsPerSecond, rate(elapsed))])))
}

/// The time from `pg_recvlogical`'s first output to its last.
fn drain(tools: &Tools, end: &str, numbers: Range<usize>) -> Result<Duration> {
    let output = NamedTempFile::new()?;
    let mut command = tools.command("pg_recvlogical");
    command.args(["--dbname", &tools.db_url, "--slot", SLOT, "--start", "--endpos", end]);
    command.args(["--no-loop", "--no-password", "--fsync-interval=0", "--option=proto_version=1"]);
    command.arg(format!("--option=publication_names={PUBLICATION}"));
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
