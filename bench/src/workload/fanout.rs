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
use crate::server::{Deployment, Endpoint, Seating};
use crate::swarm::{Received, Swarm, expect_nothing};
use crate::usage::CpuMeter;
use crate::wire::{Dialect, Envelope, Join, excerpt};

/// What has not arrived this long after the last send is lost.
const DRAIN_LIMIT: Duration = Duration::from_secs(10);
/// How long to listen for a repeat of the last messages.
const AFTERMATH: Duration = Duration::from_millis(50);
const ROOM_PREFIX: &str = "room-";
/// A socket's further rooms are joined so many at a time.
const ROOMS_AT_ONCE: usize = 25;

/// A tenant whose latency is watched while something else goes on.
pub(crate) const WELL_BEHAVED: Fanout = Fanout::rooms_of(25, 4, Pace::PerSecond(1000));

#[derive(Clone, Copy)]
pub(crate) struct Fanout {
    pub(crate) rooms: usize,
    /// In each room, besides its publishers.
    pub(crate) subscribers: usize,
    /// In each room.
    pub(crate) publishers: usize,
    /// So many rooms share the same sockets, on each of which they are a channel.
    pub(crate) rooms_per_socket: usize,
    pub(crate) pace: Pace,
    /// A room's name is padded until the messages that subscribers get have this size.
    pub(crate) min_message_bytes: usize,
}

#[derive(Clone, Copy)]
pub(crate) enum Pace {
    /// Each publisher keeps this many messages on their way. One lands when everyone has it.
    InFlight(usize),
    /// The publishers take turns to keep this many on their way in all.
    InTurn(usize),
    /// The publishers take turns to send this many in all.
    PerSecond(u32),
}

impl Fanout {
    /// Each room has one publisher, and sockets of its own.
    pub(crate) const fn rooms_of(rooms: usize, subscribers: usize, pace: Pace) -> Self {
        Self { rooms, subscribers, publishers: 1, rooms_per_socket: 1, pace, min_message_bytes: 0 }
    }
}

pub(crate) struct Load {
    shape: Fanout,
    dialect: Dialect,
    swarm: Swarm,
    tally: Tally,
    /// In the order of their turns, which go round the sockets before they go round the channels.
    publishers: Vec<Seat>,
    turns_taken: usize,
}

/// What has been sent and received.
struct Tally {
    rooms: Vec<Room>,
    rooms_per_socket: usize,
    /// Each client's seat in the first of its rooms.
    seats: Vec<Seat>,
    in_flight: usize,
    /// A publisher for each message that has landed in this turn.
    landed: Vec<Seat>,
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

impl Load {
    pub(crate) fn connect(
        deployment: &Deployment,
        dialect: Dialect,
        shape: Fanout,
    ) -> Result<Self> {
        Self::seat(dialect, shape, |room| deployment.seating(room))
    }

    pub(crate) fn connect_at(endpoint: &Endpoint, dialect: Dialect, shape: Fanout) -> Result<Self> {
        Self::seat(dialect, shape, |_| Seating::together(endpoint))
    }

    fn seat<'a>(
        dialect: Dialect,
        shape: Fanout,
        seating_of: impl Fn(usize) -> Seating<'a>,
    ) -> Result<Self> {
        let name_of = |room| {
            let name = format!("{ROOM_PREFIX}{room}");
            let bytes = dialect.delivery_envelope(&name, payload::LEN).bytes() + payload::LEN;
            name + &"-".repeat(shape.min_message_bytes.saturating_sub(bytes))
        };
        let names: Vec<_> = (0..shape.rooms).map(name_of).collect();
        let members = shape.publishers + shape.subscribers;
        let (mut swarm, mut rooms, mut seats) = (Swarm::new(dialect)?, Vec::new(), Vec::new());
        for names in names.chunks(shape.rooms_per_socket) {
            let (room, first_client) = (rooms.len(), seats.len());
            join_rooms(&mut swarm, shape, &seating_of(room), names)?;
            seats.extend((0..members).map(|member| Seat { room, member }));
            rooms.extend(names.iter().map(|name| Room {
                first_client,
                outbound: dialect.publish_envelope(name, payload::LEN),
                inbound: dialect.delivery_envelope(name, payload::LEN),
                checker: Checker::new(shape.publishers, members),
            }));
        }

        let of_room = |room| (0..shape.publishers).map(move |member| Seat { room, member });
        let mut publishers: Vec<_> = (0..shape.rooms).flat_map(of_room).collect();
        publishers.sort_by_key(|seat| seat.room % shape.rooms_per_socket);
        let tally = Tally {
            rooms,
            rooms_per_socket: shape.rooms_per_socket,
            seats,
            in_flight: 0,
            landed: Vec::new(),
            latencies: Latencies::new(),
        };
        Ok(Self { shape, dialect, swarm, tally, publishers, turns_taken: 0 })
    }

    /// Warms up for half of `duration`, 1 s at most, and then measures.
    pub(super) fn measure(
        &mut self,
        deployment: &Deployment,
        duration: Duration,
    ) -> Result<Figures> {
        self.run(WARM_UP.min(duration / 2)).context("while warming up")?;

        let server = CpuMeter::start(deployment.process_ids())?;
        let generator = CpuMeter::of_generator()?;
        let start = Instant::now();
        let latencies = self.run(duration)?;
        let (elapsed, server, generator) = (start.elapsed(), server.read()?, generator.read()?);
        self.swarm.turn_for(AFTERMATH, |received| self.tally.receive(received))?;

        let (deliveries, mut figures) = (latencies.count() as f64, latencies.figures());
        figures.extend([
            (Metric::CpuMicrosPerDelivery, server.as_secs_f64() * 1e6 / deliveries),
            (Metric::DeliveriesPerSecond, deliveries / elapsed.as_secs_f64()),
            (Metric::GeneratorCpuPercent, generator.div_duration_f64(elapsed) * 100.0),
        ]);
        Ok(figures)
    }

    /// Publishes for `duration`, waits for the rest to land, and returns every latency.
    pub(crate) fn run(&mut self, duration: Duration) -> Result<Latencies> {
        match self.shape.pace {
            Pace::InFlight(window) => self.keep_in_flight(window, duration)?,
            Pace::InTurn(window) => self.keep_in_flight_in_turn(window, duration)?,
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
        let mut ready = self.publishers.repeat(window);
        while Instant::now() < end {
            ready.drain(..).for_each(|seat| self.publish(seat));
            self.turn()?;
            ready.append(&mut self.tally.landed);
        }
        Ok(())
    }

    fn keep_in_flight_in_turn(&mut self, window: usize, duration: Duration) -> Result<()> {
        let end = Instant::now() + duration;
        while Instant::now() < end {
            (self.tally.in_flight..window).for_each(|_| self.publish_in_turn());
            self.turn()?;
        }
        Ok(())
    }

    fn send_steadily(&mut self, rate: u32, duration: Duration) -> Result<()> {
        let end = Instant::now() + duration;
        let total = (duration.as_secs_f64() * f64::from(rate)).ceil() as usize;
        let mut schedule = Schedule::start(&mut self.swarm, total, duration)?;
        while !schedule.is_finished() || Instant::now() < end {
            schedule.take_due().for_each(|_| self.publish_in_turn());
            self.turn()?;
        }
        Ok(())
    }

    fn publish_in_turn(&mut self) {
        self.publish(self.publishers[self.turns_taken % self.publishers.len()]);
        self.turns_taken += 1;
    }

    fn publish(&mut self, seat: Seat) {
        let room = &mut self.tally.rooms[seat.room];
        let payload = room.checker.publish(seat.member, Instant::now());
        let outgoing = self.swarm.outgoing(room.first_client + seat.member);
        self.dialect.write_publish(outgoing, &room.outbound, &payload);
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
        let mut seat = self.seats[client];
        if self.rooms_per_socket > 1 {
            // A message of any other room then fails to open.
            let own = seat.room..seat.room + self.rooms_per_socket;
            seat.room = room_named_in(message).filter(|it| own.contains(it)).unwrap_or(seat.room);
        }
        let room = &mut self.rooms[seat.room];
        let Some(payload) = room.inbound.open(message) else {
            bail!("expected a broadcast of room {}, got {}", seat.room, excerpt(message));
        };
        let delivery = room.checker.receive(seat.member, payload)?;
        self.latencies.record((at - delivery.sent_at).as_nanos() as u64);
        if delivery.is_last {
            self.in_flight -= 1;
            self.landed.push(Seat { member: delivery.publisher, ..seat });
        }
        Ok(())
    }
}

/// Adds the sockets that these rooms share, publishers first, and joins each to them all.
fn join_rooms(swarm: &mut Swarm, shape: Fanout, seating: &Seating, names: &[String]) -> Result<()> {
    let mut joins = names.iter().map(|room| Join { room, presence: false });
    let (first_client, first) = (swarm.len(), joins.next().context("there is no room")?);
    swarm.add(shape.publishers, seating.publishers, &first, expect_nothing)?;
    for (index, endpoint) in seating.subscribers.iter().enumerate() {
        let share = (index..shape.subscribers).step_by(seating.subscribers.len()).len();
        swarm.add(share, endpoint, &first, expect_nothing)?;
    }
    let further: Vec<_> = joins.collect();
    further.chunks(ROOMS_AT_ONCE).try_for_each(|joins| {
        swarm.join_more(first_client..swarm.len(), joins, &seating.publishers.token)
    })
}

fn room_named_in(message: &[u8]) -> Option<usize> {
    let rest =
        &message[memchr::memmem::find(message, ROOM_PREFIX.as_bytes())? + ROOM_PREFIX.len()..];
    let digits = rest.split(|byte| !byte.is_ascii_digit()).next()?;
    str::from_utf8(digits).ok()?.parse().ok()
}
