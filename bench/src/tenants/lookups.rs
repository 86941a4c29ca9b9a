//! Times look-ups of random tenants, one at a time. The two control planes take turns request by
//! request, so whatever disturbs one disturbs the other.

use std::time::Instant;

use anyhow::Result;
use rand::seq::index::sample;

use super::population::id_of;
use super::{FEW, Side};
use crate::cluster::Admin;
use crate::http::{Connection, Request};
use crate::latency::Latencies;
use crate::metric::Metric;

pub(super) fn measure(sides: &mut [Side; 2]) -> Result<()> {
    let (mut reads, mut pings) = (Timings::new(), Timings::new());
    // Followers forward to the leader, wherever it sits, so each member gets an equal share.
    for seat in sides[0].cluster.seats() {
        let [many, few] = &mut *sides;
        let admins = [many.cluster.admin(seat)?, few.cluster.admin(seat)?];
        reads.take(sides, admins, Admin::read_tenant)?;

        // Only a node's first request for a tenant asks the control plane, so the nodes are new.
        let [many, few] = sides.each_mut().map(|it| Connection::open(it.cluster.add_node()?));
        pings.take(sides, [many?, few?], ping)?;
        sides.iter_mut().for_each(|side| side.cluster.stop_nodes());
    }
    reads.report(sides, Metric::ReadP50Millis, Metric::ReadP99Millis);
    pings.report(sides, Metric::FirstPingP50Millis, Metric::FirstPingP99Millis);
    Ok(())
}

/// With no default tenant, a node answers 200 only if it has found this one.
fn ping(node: &mut Connection, id: &str) -> Result<()> {
    let host = format!("{id}.localhost");
    node.call(&Request { host: &host, ..Request::get("/api/ping") }, 200).map(drop)
}

/// By side.
struct Timings([Latencies; 2]);

impl Timings {
    fn new() -> Self {
        Self([Latencies::new(), Latencies::new()])
    }

    /// Looks up as many different tenants on each side as the smaller has.
    fn take<Client>(
        &mut self,
        sides: &[Side; 2],
        mut clients: [Client; 2],
        look_up: fn(&mut Client, &str) -> Result<()>,
    ) -> Result<()> {
        let draws = sides.each_ref().map(|side| sample(&mut rand::rng(), side.tenants, FEW));
        for turn in 0..FEW {
            for side in [turn % 2, 1 - turn % 2] {
                let id = id_of(draws[side].index(turn));
                let start = Instant::now();
                look_up(&mut clients[side], &id)?;
                self.0[side].record(start.elapsed().as_nanos() as u64);
            }
        }
        Ok(())
    }

    fn report(&self, sides: &mut [Side; 2], p50: Metric, p99: Metric) {
        for (side, latencies) in sides.iter_mut().zip(&self.0) {
            let millis = |percent| latencies.percentile(percent).as_secs_f64() * 1e3;
            side.figures.extend([(p50, millis(50)), (p99, millis(99))]);
        }
    }
}
