//! A well-behaved tenant's latency while its node, under a cap on memory, refuses a flood.

mod flood;

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use anyhow::{Result, anyhow};
use serde_json::json;

pub(crate) use self::flood::Flood;
use self::flood::{Flooder, MAX_CHANNELS};
use crate::cluster::{Caps, Cluster};
use crate::metric::{Figures, Metric};
use crate::runs::take_turns;
use crate::server::{Deployment, Endpoint};
use crate::usage::peak_resident_bytes;
use crate::wire::Dialect;
use crate::workload::{Load, WELL_BEHAVED};

const CAPS: Caps = Caps { megabytes: 512, descriptors: 8192 };
const WARM_UP: Duration = Duration::from_millis(500);

/// Returns the runs beside the flood, then those without it.
pub(crate) fn measure(
    flood: Flood,
    belfry: &Path,
    runs: u16,
    duration: Duration,
) -> Result<Vec<Vec<Figures>>> {
    let mut cluster = Cluster::start(belfry, 1)?;
    let node = cluster.add_capped_node(&CAPS)?;
    let add_tenant = |id, fields| -> Result<_> {
        Ok(Endpoint::of_tenant(id, node, &cluster.add_tenant(id, fields)?))
    };
    let good = add_tenant("good", json!({}))?;
    let rowdy = add_tenant("rowdy", json!({"max_channels_per_client": MAX_CHANNELS}))?;
    let deployment = Deployment::of_cluster(cluster, good);

    let mut load = Load::connect(&deployment, Dialect::PhoenixText, WELL_BEHAVED)?;
    let round = || {
        load.run(WARM_UP)?;
        let calm = load.run(duration)?.figures();
        let mut flooded = run_beside(Flooder::start(flood, &rowdy)?, &mut load, duration)?;
        let peak = peak_resident_bytes(deployment.process_ids()[0])?;
        flooded.insert(Metric::NodePeakMegabytes, peak as f64 / 1e6);
        Ok([flooded, calm])
    };
    deployment.inspect(|_| take_turns(runs, round))
}

fn run_beside(mut flooder: Flooder, load: &mut Load, duration: Duration) -> Result<Figures> {
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        let flooding = scope.spawn(|| flooder.run_until(&is_over));
        let latencies = load.run(duration);
        is_over.store(true, Ordering::Relaxed);
        let mut figures = flooding.join().map_err(|_| anyhow!("the flood panicked"))??;
        figures.extend(latencies?.figures());
        Ok(figures)
    })
}
