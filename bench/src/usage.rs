//! Reads processes' CPU time and memory from `/proc`.

use std::collections::HashMap;
use std::fs;
use std::num::NonZero;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

/// Counts the CPU time, user and system, that some processes use from its start.
///
/// It reads each thread's `schedstat`, in nanoseconds: the 10 ms ticks of `stat` are too coarse
/// for a light load. A thread that ends before the reading is not counted.
pub(crate) struct CpuMeter {
    process_ids: Vec<u32>,
    at_start: HashMap<PathBuf, ThreadTime>,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct ThreadTime {
    pub(crate) running: Duration,
    /// Ready to run, with no core free.
    pub(crate) waiting: Duration,
}

impl CpuMeter {
    pub(crate) fn start(process_ids: Vec<u32>) -> Result<Self> {
        Ok(Self { at_start: times_by_thread(&process_ids)?, process_ids })
    }

    pub(crate) fn of_generator() -> Result<Self> {
        Self::start(vec![std::process::id()])
    }

    pub(crate) fn read(&self) -> Result<Duration> {
        let used: Duration = self.read_by_thread()?.iter().map(|thread| thread.running).sum();
        ensure!(!used.is_zero(), "no CPU time was counted; the kernel needs CONFIG_SCHED_INFO");
        Ok(used)
    }

    pub(crate) fn read_by_thread(&self) -> Result<Vec<ThreadTime>> {
        let since_start = |(thread, now): (PathBuf, ThreadTime)| {
            let before = self.at_start.get(&thread).copied().unwrap_or_default();
            ThreadTime {
                running: now.running.saturating_sub(before.running),
                waiting: now.waiting.saturating_sub(before.waiting),
            }
        };
        Ok(times_by_thread(&self.process_ids)?.into_iter().map(since_start).collect())
    }
}

fn times_by_thread(process_ids: &[u32]) -> Result<HashMap<PathBuf, ThreadTime>> {
    let mut times = HashMap::new();
    for id in process_ids {
        let threads = format!("/proc/{id}/task");
        for thread in fs::read_dir(&threads).with_context(|| format!("cannot list {threads}"))? {
            let path = thread?.path().join("schedstat");
            // The thread may have ended since it was listed.
            let Ok(text) = fs::read_to_string(&path) else { continue };
            let mut fields =
                text.split(' ').map_while(|it| it.parse().ok()).map(Duration::from_nanos);
            let (running, waiting) = fields
                .next()
                .zip(fields.next())
                .with_context(|| format!("cannot parse {path:?}"))?;
            times.insert(path, ThreadTime { running, waiting });
        }
    }
    Ok(times)
}

pub(crate) fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, NonZero::get)
}

pub(crate) fn resident_bytes(process_ids: &[u32]) -> Result<u64> {
    process_ids.iter().map(|&id| status_bytes(id, "VmRSS:")).sum()
}

pub(crate) fn descriptors(process_id: u32) -> Result<usize> {
    Ok(fs::read_dir(format!("/proc/{process_id}/fd"))?.count())
}

/// The most that the process has held since it started.
pub(crate) fn peak_resident_bytes(process_id: u32) -> Result<u64> {
    status_bytes(process_id, "VmHWM:")
}

fn status_bytes(process_id: u32, field: &str) -> Result<u64> {
    let path = format!("/proc/{process_id}/status");
    let status = fs::read_to_string(&path).with_context(|| format!("cannot read {path}"))?;
    let kibibytes = status.split_once(field).and_then(|(_, rest)| first_number(rest));
    Ok(kibibytes.with_context(|| format!("{path} has no line `{field}`"))? * 1024)
}

fn first_number(text: &str) -> Option<u64> {
    text.split_whitespace().next()?.parse().ok()
}
