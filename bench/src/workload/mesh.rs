//! Broadcasts across nodes, and what each node costs when there are none.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::fanout::{Fanout, Load};
use crate::metric::{Figures, Metric};
use crate::server::Deployment;
use crate::usage::{CpuMeter, resident_bytes};
use crate::wire::Dialect;

/// One round of the nodes' heartbeats.
const REST: Duration = Duration::from_secs(1);

pub(super) fn measure(
    deployment: &Deployment,
    dialect: Dialect,
    shape: Fanout,
    duration: Duration,
) -> Result<Figures> {
    let mut load = Load::connect(deployment, dialect, shape)?;
    let mut figures = load.measure(deployment, duration)?;

    let ids = deployment.process_ids();
    let (nodes, meter, start) = (ids.len() as f64, CpuMeter::start(ids.clone())?, Instant::now());
    sleep(REST);
    let cores_used = meter.read()?.div_duration_f64(start.elapsed());
    figures.extend([
        (Metric::IdleCpuPercentPerNode, cores_used * 100.0 / nodes),
        (Metric::NodeMegabytes, resident_bytes(&ids)? as f64 / 1e6 / nodes),
    ]);
    Ok(figures)
}
