//! The node's CPU load: its container's share of its quota, or else its own share of all cores.
//!
//! The system's load average would be the host's, whatever the container does.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use tokio::time::Instant;

const WINDOW: Duration = Duration::from_secs(300);

pub(crate) struct LoadMeter {
    /// `None` without a quota.
    cgroup: Option<Cgroup>,
    cores: f64,
    /// CPU time used so far, at each look within the window.
    samples: VecDeque<(Instant, Duration)>,
}

enum Cgroup {
    V2 { stat: PathBuf },
    V1 { usage: PathBuf },
}

impl LoadMeter {
    pub(crate) fn new() -> Self {
        let membership = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        Self::within(Path::new("/sys/fs/cgroup"), &membership)
    }

    fn within(root: &Path, membership: &str) -> Self {
        let (cgroup, cores) = find_quota(root, membership).unzip();
        let all_cores =
            || std::thread::available_parallelism().map_or(1.0, |cores| cores.get() as f64);
        Self { cgroup, cores: cores.unwrap_or_else(all_cores), samples: VecDeque::new() }
    }

    /// The mean over the last five minutes, from 0 to 1.
    pub(crate) fn sample(&mut self, now: Instant) -> f64 {
        self.samples.extend(self.cpu_time().map(|used| (now, used)));
        while self.samples.front().is_some_and(|&(at, _)| now - at > WINDOW) {
            self.samples.pop_front();
        }
        match (self.samples.front(), self.samples.back()) {
            (Some(&(from, before)), Some(&(to, after))) if to > from => {
                (after.saturating_sub(before).div_duration_f64(to - from) / self.cores).min(1.0)
            }
            _ => 0.0,
        }
    }

    fn cpu_time(&self) -> Option<Duration> {
        match &self.cgroup {
            None => clock_gettime(ClockId::ProcessCPUTime).try_into().ok(),
            Some(Cgroup::V1 { usage }) => {
                Some(Duration::from_nanos(read(usage)?.trim().parse().ok()?))
            }
            Some(Cgroup::V2 { stat }) => {
                let micros = read(stat)?
                    .lines()
                    .find_map(|line| line.strip_prefix("usage_usec ")?.parse().ok());
                micros.map(Duration::from_micros)
            }
        }
    }
}

/// The nearest cgroup that has a quota, and that quota in cores. A container may see its own as the
/// root of the mount, which the walk upward also finds.
fn find_quota(root: &Path, membership: &str) -> Option<(Cgroup, f64)> {
    let cores = |quota: &str, period: &str| {
        Some(
            quota.trim().parse::<u64>().ok()? as f64
                / period.trim().parse::<std::num::NonZeroU32>().ok()?.get() as f64,
        )
    };
    membership.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        Path::new(path.trim_start_matches('/')).ancestors().find_map(|group| {
            if controllers.is_empty() {
                let limit = read(&root.join(group).join("cpu.max"))?;
                let (quota, period) = limit.split_once(' ')?;
                Some((
                    Cgroup::V2 { stat: root.join(group).join("cpu.stat") },
                    cores(quota, period)?,
                ))
            } else if controllers.split(',').any(|name| name == "cpu") {
                let setting = |name| read(&root.join("cpu").join(group).join(name));
                let usage = root.join("cpuacct").join(group).join("cpuacct.usage");
                Some((
                    Cgroup::V1 { usage },
                    cores(&setting("cpu.cfs_quota_us")?, &setting("cpu.cfs_period_us")?)?,
                ))
            } else {
                None
            }
        })
    })
}

fn read(path: &Path) -> Option<String> {
    std::fs::read_to_string(path).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn write(root: &Path, file: &str, text: &str) {
        std::fs::create_dir_all(root.join(file).parent().unwrap()).unwrap();
        std::fs::write(root.join(file), text).unwrap();
    }

    #[test]
    fn version_2_gives_the_share_of_the_nearest_quota_over_five_minutes() {
        let (root, start) = (tempfile::tempdir().unwrap(), Instant::now());
        write(root.path(), "pod/app/cpu.max", "max 100000\n");
        write(root.path(), "pod/cpu.max", "50000 100000\n");
        let mut meter = LoadMeter::within(root.path(), "0::/pod/app\n");
        let loads = [(0, 7), (100, 32), (350, 32)].map(|(second, used)| {
            write(root.path(), "pod/cpu.stat", &format!("usage_usec {used}000000\nuser_usec 1\n"));
            meter.sample(start + Duration::from_secs(second))
        });
        assert_eq!(loads, [0.0, 0.5, 0.0]);
    }

    #[test]
    fn version_1_is_found_at_the_root_of_a_containers_mount() {
        let (root, start) = (tempfile::tempdir().unwrap(), Instant::now());
        let membership = "5:memory:/docker/x\n3:cpu,cpuacct:/docker/x\n0::/\n";
        write(root.path(), "cpu/cpu.cfs_period_us", "100000\n");
        write(root.path(), "cpu/cpu.cfs_quota_us", "-1\n");
        assert!(LoadMeter::within(root.path(), membership).cgroup.is_none());

        write(root.path(), "cpu/cpu.cfs_quota_us", "200000\n");
        let mut meter = LoadMeter::within(root.path(), membership);
        let loads = [(0, 0), (10, 5)].map(|(second, used)| {
            write(root.path(), "cpuacct/cpuacct.usage", &format!("{used}000000000\n"));
            meter.sample(start + Duration::from_secs(second))
        });
        assert_eq!(loads, [0.0, 0.25]);
    }
}
