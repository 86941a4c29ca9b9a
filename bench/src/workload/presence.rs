//! A crowd arriving: clients that have joined one room track, spread evenly over a second, and
//! the clock runs from the first track until each of them sees them all.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use super::roster::Rosters;
use super::schedule::Schedule;
use crate::metric::{Figures, Metric};
use crate::server::{Deployment, Endpoint};
use crate::swarm::{Received, Swarm};
use crate::usage::{CpuMeter, resident_bytes};
use crate::wire::phoenix::{self, Presence};
use crate::wire::websocket::{self, Opcode};
use crate::wire::{Dialect, Join, excerpt};

const TRACKING_TIME: Duration = Duration::from_secs(1);
const CONVERGENCE_LIMIT: Duration = Duration::from_secs(30);
const WARM_UP_CLIENTS: usize = 100;
/// How long to listen for late messages, after joining and after converging.
const SETTLE: Duration = Duration::from_millis(200);

struct Crowd {
    room: &'static str,
    size: usize,
    swarm: Swarm,
    rosters: Rosters,
}

pub(super) fn measure(deployment: &Deployment, dialect: Dialect, size: usize) -> Result<Figures> {
    // It stays connected, or its leaving would be measured.
    let mut warm_up = Crowd::join(deployment.endpoint(), dialect, "warm-up", WARM_UP_CLIENTS)?;
    warm_up.track_until_converged().context("while warming up")?;
    let bytes_before = resident_bytes(&deployment.process_ids())? as f64;
    let mut crowd = Crowd::join(deployment.endpoint(), dialect, "crowd", size)?;

    let server = CpuMeter::start(deployment.process_ids())?;
    let generator = CpuMeter::of_generator()?;
    let start = Instant::now();
    let frames = crowd.track_until_converged()?;
    let (elapsed, server, generator) = (start.elapsed(), server.read()?, generator.read()?);
    crowd.settle()?;
    ensure!(crowd.converged() == size, "the clients' views changed after they had converged");
    let bytes = resident_bytes(&deployment.process_ids())? as f64 - bytes_before;

    Ok(Figures::from([
        (Metric::CpuMicrosPerEntry, server.as_secs_f64() * 1e6 / size.pow(2) as f64),
        (Metric::KilobytesPerChannel, bytes / 1000.0 / size as f64),
        (Metric::SecondsToConverge, elapsed.as_secs_f64()),
        (Metric::ServerCpuSeconds, server.as_secs_f64()),
        (Metric::FramesPerClient, frames as f64 / size as f64),
        (Metric::GeneratorCpuPercent, generator.div_duration_f64(elapsed) * 100.0),
    ]))
}

impl Crowd {
    fn join(
        endpoint: &Endpoint,
        dialect: Dialect,
        room: &'static str,
        size: usize,
    ) -> Result<Self> {
        let mut swarm = Swarm::new(dialect)?;
        let mut rosters = Rosters::new(size);
        let join = Join { room, presence: true };
        swarm.add(size, endpoint, &join, |received| apply(&mut rosters, received))?;
        let mut crowd = Self { room, size, swarm, rosters };
        crowd.settle()?;
        Ok(crowd)
    }

    /// Returns how many frames the clients got meanwhile, replies included.
    fn track_until_converged(&mut self) -> Result<u64> {
        let deadline = Instant::now() + CONVERGENCE_LIMIT;
        let mut schedule = Schedule::start(&mut self.swarm, self.size, TRACKING_TIME)?;
        let mut frames = 0;
        while self.converged() < self.size {
            ensure!(
                Instant::now() < deadline,
                "after {CONVERGENCE_LIMIT:?}, only {} of {} clients see everyone",
                self.converged(),
                self.size,
            );
            for client in schedule.take_due() {
                let track = phoenix::track(self.room, client);
                let outgoing = self.swarm.outgoing(client);
                websocket::write_frame(outgoing, Opcode::Text, &[track.as_bytes()]);
            }
            self.swarm.turn(|received| {
                frames += 1;
                apply(&mut self.rosters, received)
            })?;
        }
        Ok(frames)
    }

    fn converged(&self) -> usize {
        self.rosters.count_complete()
    }

    fn settle(&mut self) -> Result<()> {
        self.swarm.turn_for(SETTLE, |received| apply(&mut self.rosters, received))
    }
}

fn apply(rosters: &mut Rosters, Received { client, message, .. }: Received) -> Result<()> {
    match phoenix::presence(message) {
        Some(Presence::State(state)) => rosters.apply_state(client, state),
        Some(Presence::Diff(diff)) => rosters.apply_diff(client, diff),
        None if phoenix::is_ok_reply(message) => Ok(()),
        None => bail!("expected presence, got {}", excerpt(message)),
    }
}
