//! A control plane with many tenants, beside one with few.
//!
//! Filling one takes minutes, so there is a single run. Both stay up throughout and take turns.

mod lookups;
mod population;
mod restarts;

use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;

use anyhow::{Context, Result};
use socket2::{Domain, Socket, Type};

use crate::cluster::Cluster;
use crate::metric::{Figures, Metric};
use crate::usage::{peak_resident_bytes, resident_bytes};

pub(crate) const FEW: usize = 1000;
const MEMBERS: usize = 3;

/// One of the two control planes, and what has been measured of it.
struct Side {
    cluster: Cluster,
    tenants: usize,
    figures: Figures,
}

/// Returns the figures with `many` tenants, then those with few.
pub(crate) fn measure(program: &Path, many: usize) -> Result<[Figures; 2]> {
    let mut sides = [Side::start(program, many)?, Side::start(program, FEW)?];
    measure_both(&mut sides).inspect_err(|_| {
        for side in &sides {
            eprintln!("With {} tenants:\n{}", side.tenants, side.cluster.log_tails());
        }
    })?;
    Ok(sides.map(|side| side.figures))
}

fn measure_both(sides: &mut [Side; 2]) -> Result<()> {
    // The tenants' database is a port that is ours and never listens, so they can reach nothing.
    let database = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    database.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into())?;
    let address = database.local_addr()?.as_socket().context("the socket has no address")?;

    for side in &mut *sides {
        let rate = population::create(&side.cluster, side.tenants, address)?;
        side.figures.insert(Metric::WritesPerSecond, rate);
    }
    lookups::measure(sides).context("while looking tenants up")?;
    for side in sides {
        side.record_largest(Metric::MemberMegabytes, |id| resident_bytes(&[id]))?;
        restarts::measure(side).context("while restarting members")?;
        population::expect_all(&side.cluster, side.tenants)?;
        side.record_peak_memory()?;
    }
    Ok(())
}

impl Side {
    fn start(program: &Path, tenants: usize) -> Result<Self> {
        let figures = Figures::from([(Metric::Tenants, tenants as f64)]);
        Ok(Self { cluster: Cluster::start(program, MEMBERS)?, tenants, figures })
    }

    /// A process takes its peak with it, so this is due before each kill.
    fn record_peak_memory(&mut self) -> Result<()> {
        self.record_largest(Metric::MemberPeakMegabytes, peak_resident_bytes)
    }

    fn record_largest(&mut self, metric: Metric, bytes_of: fn(u32) -> Result<u64>) -> Result<()> {
        let megabytes = self.figures.entry(metric).or_default();
        for member in self.cluster.members() {
            *megabytes = megabytes.max(bytes_of(member.id())? as f64 / 1e6);
        }
        Ok(())
    }
}
