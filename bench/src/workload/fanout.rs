//! Broadcast load: publishers send, and every other member of their room must receive.
//!
//! A measurement starts and ends with nothing in flight, so the CPU counted is that of the
//! deliveries counted. Publishers are members too: where a room has several, each gets the
//! others' messages, and those count.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use super::checker::Checker;
use super::schedule::Schedule;
use super::{WARM_UP, payload};
use crate::latency::Latencies;
use crate::metric::{Figures, Metric};
use crate::server::Deployment;
use crate::swarm::{Received, Swarm, expect_nothing};
use crate::usage::CpuMeter;
use crate::wire::{Dialect, Envelope, Join, excerpt};

/// What has not arrived this long after the last send is lost.
const DRAIN_LIMIT: Duration = Duration::from_secs(10);
/// How long to listen for a repeat of the last messages.
const AFTERMATH: Duration = Duration::from_millis(50);

#[derive(Clone, Copy)]
pub(crate) struct Fanout {
    pub(crate) rooms: usize,
    /// In each room, besides its publishers.
    pub(crate) subscribers: usize,
    /// In each room.
    pub(crate) publishers: usize,
    pub(crate) pace: Pace,
    /// A room's name is padded until the messages that subscribers get have this size.
    pub(crate) min_message_bytes: usize,
}

#[derive(Clone, Copy)]
pub(crate) enum Pace {
    /// Each publisher keeps this many messages on their way. One lands when everyone has it.
    InFlight(usize),
    /// The publishers take turns to send this many in all.
    PerSecond(u32),
}

pub(crate) struct Load {
    shape: Fanout,
    dialect: Dialect,
    swarm: Swarm,
    tally: Tally,
}

/// What has been sent and received.
struct Tally {
    rooms: Vec<Room>,
    /// By client.
    seats: Vec<Seat>,
    in_flight: usize,
    /// A publisher for each message that has landed in this turn.
    landed: Vec<usize>,
    latencies: Latencies,
}

struct Room {
    first_client: usize,
    outbound: Envelope,
    inbound: Envelope,
    checker: Checker,
}

#[derive(Clone, Copy)]
struct Seat {
    room: usize,
    member: usize,
}

pub(super) fn measure(
    deployment: &Deployment,
    dialect: Dialect,
    shape: Fanout,
    duration: Duration,
) -> Result<Figures> {
    let mut load = Load::connect(deployment, dialect, shape)?;
    load.run(WARM_UP).context("while warming up")?;

    let server = CpuMeter::start(deployment.process_ids())?;
    let generator = CpuMeter::of_generator()?;
    let start = Instant::now();
    let latencies = load.run(duration)?;
    let (elapsed, server, generator) = (start.elapsed(), server.read()?, generator.read()?);
    load.swarm.turn_for(AFTERMATH, |received| load.tally.receive(received))?;

    let deliveries = latencies.count() as f64;
    Ok(Figures::from([
        (Metric::CpuMicrosPerDelivery, server.as_secs_f64() * 1e6 / deliveries),
        (Metric::DeliveriesPerSecond, deliveries / elapsed.as_secs_f64()),
        (Metric::P50Millis, latencies.percentile(50).as_secs_f64() * 1e3),
        (Metric::P99Millis, latencies.percentile(99).as_secs_f64() * 1e3),
        (Metric::GeneratorCpuPercent, generator.div_duration_f64(elapsed) * 100.0),
    ]))
}

impl Load {
    pub(crate) fn connect(
        deployment: &Deployment,
        dialect: Dialect,
        shape: Fanout,
    ) -> Result<Self> {
        let mut swarm = Swarm::new(dialect)?;
        let (mut rooms, mut seats) = (Vec::new(), Vec::new());
        let members = shape.publishers + shape.subscribers;
        for room in 0..shape.rooms {
            let mut name = format!("room-{room}");
            let bytes = dialect.delivery_envelope(&name, payload::LEN).bytes() + payload::LEN;
            name += &"-".repeat(shape.min_message_bytes.saturating_sub(bytes));
            let join = Join { room: &name, presence: false };
            swarm.add(shape.publishers, &deployment.publishers_endpoint, &join, expect_nothing)?;
            swarm.add(shape.subscribers, &deployment.endpoint, &join, expect_nothing)?;
            rooms.push(Room {
                first_client: seats.len(),
                outbound: dialect.publish_envelope(&name, payload::LEN),
                inbound: dialect.delivery_envelope(&name, payload::LEN),
                checker: Checker::new(shape.publishers, members),
            });
            seats.extend((0..members).map(|member| Seat { room, member }));
        }
        let tally =
            Tally { rooms, seats, in_flight: 0, landed: Vec::new(), latencies: Latencies::new() };
        Ok(Self { shape, dialect, swarm, tally })
    }

    /// Publishes for `duration`, waits for the rest to land, and returns every latency.
    pub(crate) fn run(&mut self, duration: Duration) -> Result<Latencies> {
        match self.shape.pace {
            Pace::InFlight(window) => self.keep_in_flight(window, duration)?,
            Pace::PerSecond(rate) => self.send_steadily(rate, duration)?,
        }
        let deadline = Instant::now() + DRAIN_LIMIT;
        while self.tally.in_flight > 0 && Instant::now() < deadline {
            self.turn()?;
        }
        for (index, room) in self.tally.rooms.iter().enumerate() {
            room.checker
                .expect_complete()
                .with_context(|| format!("room {index}, {DRAIN_LIMIT:?} after the last send"))?;
        }
        Ok(std::mem::replace(&mut self.tally.latencies, Latencies::new()))
    }

    fn keep_in_flight(&mut self, window: usize, duration: Duration) -> Result<()> {
        let end = Instant::now() + duration;
        let mut ready = self.publishers().repeat(window);
        while Instant::now() < end {
            ready.drain(..).for_each(|client| self.publish(client));
            self.turn()?;
            ready.append(&mut self.tally.landed);
        }
        Ok(())
    }

    fn send_steadily(&mut self, rate: u32, duration: Duration) -> Result<()> {
        let publishers = self.publishers();
        let end = Instant::now() + duration;
        let total = (duration.as_secs_f64() * f64::from(rate)).ceil() as usize;
        let mut schedule = Schedule::start(&mut self.swarm, total, duration)?;
        while !schedule.is_finished() || Instant::now() < end {
            schedule.take_due().for_each(|send| self.publish(publishers[send % publishers.len()]));
            self.turn()?;
        }
        Ok(())
    }

    fn publishers(&self) -> Vec<usize> {
        let of_room = |room: &Room| room.first_client..room.first_client + self.shape.publishers;
        self.tally.rooms.iter().flat_map(of_room).collect()
    }

    fn publish(&mut self, client: usize) {
        let seat = self.tally.seats[client];
        let room = &mut self.tally.rooms[seat.room];
        let payload = room.checker.publish(seat.member, Instant::now());
        self.dialect.write_publish(self.swarm.outgoing(client), &room.outbound, &payload);
        self.tally.in_flight += 1;
    }

    fn turn(&mut self) -> Result<()> {
        self.tally.landed.clear();
        self.swarm.turn(|received| self.tally.receive(received))
    }
}

impl Tally {
    #[inline]
    fn receive(&mut self, Received { client, message, at }: Received) -> Result<()> {
        let seat = self.seats[client];
        let room = &mut self.rooms[seat.room];
        let Some(payload) = room.inbound.open(message) else {
            bail!("expected a broadcast of room {}, got {}", seat.room, excerpt(message));
        };
        let delivery = room.checker.receive(seat.member, payload)?;
        self.latencies.record((at - delivery.sent_at).as_nanos() as u64);
        if delivery.is_last {
            self.in_flight -= 1;
            self.landed.push(room.first_client + delivery.publisher);
        }
        Ok(())
    }
}
