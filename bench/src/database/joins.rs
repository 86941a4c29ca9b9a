//! The rate of private joins. Each has its own user and room, so that no two share a probe.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use memchr::memmem;
use serde_json::json;

use super::members::{self, ROOM_PREFIX};
use super::psql::Psql;
use super::subscriber::Subscriber;
use super::tools::Tools;
use super::{STEP_LIMIT, probe, scaled};
use crate::metric::{Figures, Metric};
use crate::server::Endpoint;
use crate::swarm::{Received, Swarm, expect_nothing};
use crate::users::FIRST;
use crate::wire::{Dialect, Join, excerpt, phoenix};

/// Each has one join in flight.
const SOCKETS: usize = 32;
const WARM_UP_JOINS: u64 = 100;
const JOINS_PER_SECOND_ASKED: usize = 1000;

/// Signed and framed before the clock starts.
struct Request {
    room: String,
    frame: Vec<u8>,
}

pub(super) fn measure(
    endpoint: &Endpoint,
    tools: &Tools,
    duration: Duration,
) -> Result<[Figures; 2]> {
    // The policy needs the schema, which is there once this has joined.
    let _subscriber = Subscriber::join(endpoint)?;
    let count = scaled(JOINS_PER_SECOND_ASKED, duration) as u64;
    let warm_up = FIRST..FIRST + WARM_UP_JOINS;
    let timed = warm_up.end..warm_up.end + count;
    Psql::open(tools)?.run(&members::create(FIRST..timed.end))?;

    let mut swarm = Swarm::new(Dialect::PhoenixText)?;
    swarm.add(SOCKETS, endpoint, &Join { room: "lobby", presence: false }, expect_nothing)?;
    let mut join = |members: Range<u64>, is_expected: fn(&[u8]) -> bool| {
        let requests: Result<Vec<_>> =
            members.map(|member| Request::new(member, &endpoint.secret)).collect();
        join_all(&mut swarm, &requests?, is_expected)
    };
    // A stranger is refused, or the policy would not be what is measured.
    join(timed.end..timed.end + 1, |reply| memmem::find(reply, b"Unauthorized").is_some())?;
    join(warm_up.clone(), phoenix::is_ok_reply)?;
    probe::rate(tools, warm_up)?;

    // The baseline goes first, so that any cost of the dead rows falls on Belfry.
    let baseline = probe::rate(tools, timed.clone())?;
    let own = count as f64 / join(timed, phoenix::is_ok_reply)?.as_secs_f64();
    Ok([own, baseline].map(|rate| Figures::from([(Metric::JoinsPerSecond, rate)])))
}

impl Request {
    fn new(member: u64, secret: &str) -> Result<Self> {
        let room = format!("{ROOM_PREFIX}{member}");
        let config = json!({"private": true, "presence": {"enabled": false}});
        let frame = phoenix::join_frame(&room, &config, &members::token(member, secret)?);
        Ok(Self { room, frame })
    }
}

/// The time until every request has had the expected reply.
fn join_all(
    swarm: &mut Swarm,
    requests: &[Request],
    is_expected: fn(&[u8]) -> bool,
) -> Result<Duration> {
    let (mut unsent, mut in_flight) = (requests.iter(), [None; SOCKETS]);
    let start = Instant::now();
    loop {
        for (client, slot) in in_flight.iter_mut().enumerate() {
            if slot.is_none()
                && let Some(request) = unsent.next()
            {
                swarm.outgoing(client).extend(&request.frame);
                *slot = Some(request.room.as_bytes());
            }
        }
        if in_flight.iter().all(Option::is_none) {
            return Ok(start.elapsed());
        }
        ensure!(start.elapsed() < STEP_LIMIT, "the joins took over {STEP_LIMIT:?}");
        swarm.turn(|Received { client, message, .. }| {
            let room = in_flight[client].take();
            let is_awaited = room.is_some_and(|room| memmem::find(message, room).is_some());
            ensure!(is_awaited && is_expected(message), "unexpected message {}", excerpt(message));
            Ok(())
        })?;
    }
}
