//! Times members' return from `kill -9`: first the leader alone, then all of them at once.

use std::time::Instant;

use anyhow::Result;

use super::Side;
use super::population::id_of;
use crate::metric::Metric;

pub(super) fn measure(side: &mut Side) -> Result<()> {
    let leader = side.cluster.admin(1)?.leader()?;
    let all = side.cluster.seats().collect();
    for (metric, seats) in
        [(Metric::SecondsToRestartOne, vec![leader]), (Metric::SecondsToRestartAll, all)]
    {
        side.record_peak_memory()?;
        let cluster = &mut side.cluster;
        seats.iter().try_for_each(|&seat| cluster.kill_member(seat))?;

        let start = Instant::now();
        seats.iter().try_for_each(|&seat| cluster.revive_member(seat))?;
        for seat in seats {
            cluster.wait_for_member(seat)?;
            // The newest tenant is the last that a replay of the log brings back.
            cluster.admin(seat)?.read_tenant(&id_of(side.tenants - 1))?;
        }
        side.figures.insert(metric, start.elapsed().as_secs_f64());
    }
    Ok(())
}
