//! A quiet tenant's latency while another tenant's fan-out saturates their node.
//!
//! That load also fills the machine's cores, which delays any process. To tell the two apart, the
//! same load is also put on a second node, which shares only the machine with the quiet tenant.

use std::path::Path;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use serde_json::json;

use super::SATURATING;
use crate::cluster::Cluster;
use crate::metric::{Figures, Metric};
use crate::runs::take_turns;
use crate::server::{Deployment, Endpoint};
use crate::wire::Dialect;
use crate::workload::{Fanout, Load, WELL_BEHAVED};

/// The busy tenant starts this much earlier than the measurement, and ends as much later.
const MARGIN: Duration = Duration::from_millis(200);

/// Returns the runs with the busy tenant on the same node, on another, and absent.
pub(crate) fn measure(belfry: &Path, runs: u16, duration: Duration) -> Result<Vec<Vec<Figures>>> {
    let mut cluster = Cluster::start(belfry, 1)?;
    let (shared, other) = (cluster.add_node()?, cluster.add_node()?);
    let add_tenant = |id, node| -> Result<_> {
        Ok(Endpoint::of_tenant(id, node, &cluster.add_tenant(id, json!({}))?))
    };
    let (near, far) = (add_tenant("near", shared)?, add_tenant("far", other)?);
    let quiet = add_tenant("quiet", shared)?;

    Deployment::of_cluster(cluster, quiet).inspect(|deployment| {
        let connect = |at, shape: Fanout| Load::connect_at(at, Dialect::PhoenixText, shape);
        let (mut near, mut far) = (connect(&near, SATURATING)?, connect(&far, SATURATING)?);
        let mut quiet = connect(deployment.endpoint(), WELL_BEHAVED)?;
        take_turns(runs, || {
            quiet.run(MARGIN)?;
            let calm = quiet.run(duration)?.figures();
            let beside_near = run_beside(&mut near, &mut quiet, duration)?;
            Ok([beside_near, run_beside(&mut far, &mut quiet, duration)?, calm])
        })
    })
}

fn run_beside(busy: &mut Load, quiet: &mut Load, duration: Duration) -> Result<Figures> {
    let busy_time = duration + 2 * MARGIN;
    thread::scope(|scope| {
        let busy = scope.spawn(|| busy.run(busy_time).context("the busy tenant"));
        quiet.run(MARGIN)?;
        let mut figures = quiet.run(duration)?.figures();
        let deliveries = busy.join().map_err(|_| anyhow!("the busy tenant panicked"))??.count();
        let rate = deliveries as f64 / busy_time.as_secs_f64();
        figures.insert(Metric::NeighboursDeliveriesPerSecond, rate);
        Ok(figures)
    })
}
