//! Postgres Changes, from a writer's commit to the sockets of distinct users.
//!
//! A `shape` says who may see which rows, a `rig` runs it, and the `audience` checks each delivery.

pub(super) mod audience;
mod idle;
mod look_ups;
mod rig;
pub(super) mod shape;

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};

use self::look_ups::LookUps;
pub(crate) use self::rig::Pace;
use self::rig::Rig;
use self::shape::PUBLICATION;
pub(crate) use self::shape::{Filter, Policy, Shape, Write};
use super::recvlogical;
use crate::metric::{Figures, Metric};
use crate::runs::take_turns;
use crate::wire::Dialect;
use crate::workload::{self, Fanout, Workload};

/// Enough in flight that the worker never waits for the writer.
pub(crate) const BUSY: Pace = Pace { per_transaction: 100, in_flight: 4000 };
/// For rows that everyone gets. The broadcasts beside them have as many in flight.
const FANNED_OUT: Pace = Pace { per_transaction: 64, in_flight: 256 };

pub(crate) type Case = (Shape, Pace);

pub(crate) enum Trial {
    /// Beside a look-up for each change and subscriber, and beside `pg_recvlogical`.
    Rate(Shape),
    /// Updates or deletes, beside the inserts of the same rows.
    Rewrite(Shape),
    /// Beside broadcasts to as many subscribers: the usual ones, and ones as large as a change.
    Fanout(Shape),
    /// Each on a server of its own.
    Pair([Case; 2]),
    /// The same, one after the other, since two crowds may need more descriptors than a process has.
    Sequence([Case; 2]),
    /// A pair in runs of half the length, since there are many.
    Growth([Case; 2]),
    /// Beside the commit alone.
    Latency(Shape),
    /// One after the other, each on a server of its own.
    Latencies([Shape; 2]),
    Idle(Shape),
}

impl Trial {
    pub(crate) fn headline(&self) -> Metric {
        match self {
            Self::Rate(_) | Self::Rewrite(_) | Self::Pair(_) | Self::Sequence(_) => {
                Metric::ChangesPerSecond
            }
            Self::Growth(_) => Metric::CpuMicrosPerChange,
            Self::Fanout(_) => Metric::CpuMicrosPerDelivery,
            Self::Latency(_) | Self::Latencies(_) => Metric::P50Millis,
            Self::Idle(_) => Metric::StatementsPerSecond,
        }
    }
}

/// Returns each contender's runs.
pub(crate) fn measure(
    trial: &Trial,
    belfry: &Path,
    runs: u16,
    duration: Duration,
) -> Result<Vec<Vec<Figures>>> {
    match *trial {
        Trial::Rate(shape) => Rig::with(belfry, shape, |rig| {
            let mut look_ups = LookUps::install(&rig.tools, shape)?;
            rig.warm_up(BUSY)?;
            recvlogical::create_slot(&mut rig.psql)?;
            take_turns(runs, || {
                let (own, numbers) = rig.run(BUSY, duration)?;
                let baseline = look_ups.run(numbers.clone(), duration / 4)?;
                let rows = numbers.len() as f64;
                let elapsed = recvlogical::drain(&rig.tools, &mut rig.psql, PUBLICATION, numbers)?;
                let ceiling = [(Metric::ChangesPerSecond, rows / elapsed.as_secs_f64())];
                Ok([own, baseline, ceiling.into()])
            })
        }),
        Trial::Rewrite(shape) => Rig::with(belfry, shape, |rig| {
            rig.warm_up(BUSY)?;
            rig.rewrite(BUSY, duration / 8).context("while warming up")?;
            take_turns(runs, || rig.rewrite(BUSY, duration))
        }),
        Trial::Fanout(shape) => Rig::with(belfry, shape, |rig| {
            let deployment = rig.deployment;
            let broadcast = |min_message_bytes| {
                let pace = workload::Pace::InFlight(FANNED_OUT.in_flight);
                let load =
                    Fanout { min_message_bytes, ..Fanout::rooms_of(1, shape.subscribers, pace) };
                Workload::Fanout(load).measure(deployment, Dialect::PhoenixText, duration / 2)
            };
            rig.warm_up(FANNED_OUT)?;
            take_turns(runs, || {
                let (own, _) = rig.run(FANNED_OUT, duration)?;
                Ok([own, broadcast(0)?, broadcast(rig.audience.last_bytes)?])
            })
        }),
        Trial::Pair([(one, pace), (other, other_pace)]) => Rig::with(belfry, one, |one| {
            Rig::with(belfry, other, |other| {
                one.warm_up(pace)?;
                other.warm_up(other_pace)?;
                take_turns(runs, || {
                    Ok([one.run(pace, duration)?.0, other.run(other_pace, duration)?.0])
                })
            })
        }),
        Trial::Sequence(cases) => {
            let measure = |(shape, pace)| {
                Rig::with(belfry, shape, |rig| {
                    rig.warm_up(pace)?;
                    (0..runs).map(|_| Ok(rig.run(pace, duration)?.0)).collect()
                })
            };
            cases.into_iter().map(measure).collect()
        }
        Trial::Growth(cases) => measure(&Trial::Pair(cases), belfry, runs, duration / 2),
        Trial::Latency(shape) => {
            Rig::with(belfry, shape, |rig| take_turns(runs, || rig.time_commits(duration)))
        }
        Trial::Latencies(shapes) => {
            let measure = |shape| {
                Rig::with(belfry, shape, |rig| {
                    (0..runs).map(|_| rig.time_commits(duration).map(|[own, _]| own)).collect()
                })
            };
            shapes.into_iter().map(measure).collect()
        }
        Trial::Idle(shape) => Rig::with(belfry, shape, |rig| Ok(vec![vec![idle::measure(rig)?]])),
    }
}
