//! The whole stay of a crowd on a warm server: what it costs to join, to hold, to reach and to
//! lose each of its channels.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::fanout::{Fanout, Load};
use super::idle::WARM_UP_SOCKETS;
use crate::metric::{Figures, Metric};
use crate::server::Deployment;
use crate::swarm::{Swarm, expect_nothing};
use crate::usage::{CpuMeter, descriptors, resident_bytes};
use crate::wire::{Dialect, Join};

const REST: Duration = Duration::from_millis(50);
/// A server that uses less than this in [`REST`] has finished.
const RESTING_CPU: Duration = Duration::from_millis(2);
const LEAVE_LIMIT: Duration = Duration::from_secs(30);
/// What a server may have opened for itself meanwhile.
const OTHER_FILES: usize = 16;

pub(super) fn measure(
    deployment: &Deployment,
    dialect: Dialect,
    shape: Fanout,
    duration: Duration,
) -> Result<Figures> {
    let (mut early, join) = (Swarm::new(dialect)?, Join { room: "warm-up", presence: false });
    early.add(WARM_UP_SOCKETS, deployment.endpoint(), &join, expect_nothing)?;

    let ids = deployment.process_ids();
    let channels = (shape.rooms * (shape.publishers + shape.subscribers)) as f64;
    let micros_each = |cpu: Duration| cpu.as_secs_f64() * 1e6 / channels;
    let open_files = || ids.iter().map(|&id| descriptors(id)).sum::<Result<usize>>();
    let (files_before, bytes_before) = (open_files()?, resident_bytes(&ids)? as f64);

    let joining = CpuMeter::start(ids.clone())?;
    let mut load = Load::connect(deployment, dialect, shape)?;
    let (joining, bytes) = (joining.read()?, resident_bytes(&ids)? as f64 - bytes_before);

    let mut figures = load.measure(deployment, duration)?;

    let (leaving, deadline) = (CpuMeter::start(ids.clone())?, Instant::now() + LEAVE_LIMIT);
    drop(load);
    let mut used = Duration::ZERO;
    loop {
        sleep(REST);
        let before = std::mem::replace(&mut used, leaving.read()?);
        if used.saturating_sub(before) < RESTING_CPU && open_files()? <= files_before + OTHER_FILES
        {
            break;
        }
        ensure!(
            Instant::now() < deadline,
            "the server was still busy {LEAVE_LIMIT:?} after all left"
        );
    }

    figures.extend([
        (Metric::CpuMicrosPerJoin, micros_each(joining)),
        (Metric::CpuMicrosPerLeave, micros_each(used)),
        (Metric::KilobytesPerChannel, bytes / 1000.0 / channels),
    ]);
    Ok(figures)
}
