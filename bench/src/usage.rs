//! Reads processes' CPU time and memory from `/proc`.

use std::collections::HashMap;
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

/// Counts the CPU time, user and system, that some processes use from its start.
///
/// It reads each thread's `schedstat`, in nanoseconds: the 10 ms ticks of `stat` are too coarse
/// for a light load. A thread that ends before the reading is not counted.
pub(crate) struct CpuMeter {
    process_ids: Vec<u32>,
    at_start: HashMap<PathBuf, u64>,
}

impl CpuMeter {
    pub(crate) fn start(process_ids: Vec<u32>) -> Result<Self> {
        Ok(Self { at_start: nanos_by_thread(&process_ids)?, process_ids })
    }

    pub(crate) fn of_generator() -> Result<Self> {
        Self::start(vec![std::process::id()])
    }

    pub(crate) fn read(&self) -> Result<Duration> {
        let used = nanos_by_thread(&self.process_ids)?
            .iter()
            .map(|(thread, now)| now.saturating_sub(*self.at_start.get(thread).unwrap_or(&0)))
            .sum();
        ensure!(used > 0, "no CPU time was counted; the kernel needs CONFIG_SCHED_INFO");
        Ok(Duration::from_nanos(used))
    }
}

fn nanos_by_thread(process_ids: &[u32]) -> Result<HashMap<PathBuf, u64>> {
    let mut nanos = HashMap::new();
    for id in process_ids {
        let threads = format!("/proc/{id}/task");
        for thread in fs::read_dir(&threads).with_context(|| format!("cannot list {threads}"))? {
            let path = thread?.path().join("schedstat");
            // The thread may have ended since it was listed.
            let Ok(text) = fs::read_to_string(&path) else { continue };
            let on_cpu = first_number(&text).with_context(|| format!("cannot parse {path:?}"))?;
            nanos.insert(path, on_cpu);
        }
    }
    Ok(nanos)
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
