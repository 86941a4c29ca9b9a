//! Bad input at a steady rate. Each attempt must get its own kind of refusal, and is timed.

use std::collections::VecDeque;
use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;

use crate::client::Client;
use crate::jwt::Keys;
use crate::latency::Latencies;
use crate::metric::{Figures, Metric};
use crate::server::Endpoint;
use crate::wire::phoenix;
use crate::wire::websocket::{self, Refused};

pub(super) const MAX_CHANNELS: usize = 1;
const OVERSIZED_BYTES: usize = 6_000_000;
const DEPTH: usize = 100_000;
const JOINS_AT_ONCE: usize = 10;
/// More than the 1,024 that a listener lets wait, so the oldest must have been pushed out.
const HALF_OPEN: usize = 1280;
const HALF_A_HEAD_BYTES: usize = 32 * 1024;

#[derive(Clone, Copy)]
pub(crate) enum Flood {
    Oversized,
    Nested,
    Joins,
    UnknownHosts,
    BadTokens,
    HalfOpen,
    Descriptors,
}

pub(super) struct Flooder {
    attempts_per_second: u32,
    /// Returns how many refusals it got.
    attempt: Box<dyn FnMut() -> Result<usize> + Send>,
}

impl Flooder {
    /// Brings the node to where it refuses every further attempt.
    pub(super) fn start(flood: Flood, endpoint: &Endpoint) -> Result<Self> {
        let mut endpoint = endpoint.clone();
        Ok(match flood {
            Flood::Oversized => {
                let frame = phoenix::push_frame("room", "broadcast", &"0".repeat(OVERSIZED_BYTES));
                Self::new(10, move || {
                    let mut client = Client::connect(&endpoint)?;
                    client.send(&frame)?;
                    let end = client.next().err().context("it was answered")?;
                    ensure!(end.to_string().contains("code 1009"), end);
                    Ok(1)
                })
            }
            Flood::Nested => {
                let nested = format!(r#"{{"payload":{}{}}}"#, "[".repeat(DEPTH), "]".repeat(DEPTH));
                let frame = phoenix::push_frame("room", "broadcast", &nested);
                let mut client = joined(&endpoint)?;
                Self::new(100, move || {
                    client.send(&frame)?;
                    client.wait_for("invalid_payload").map(|()| 1)
                })
            }
            Flood::Joins => {
                let frames = phoenix::join_frame("other", &json!({}), &endpoint.token);
                let (frames, mut client) = (frames.repeat(JOINS_AT_ONCE), joined(&endpoint)?);
                Self::new(1000, move || {
                    client.send(&frames)?;
                    (0..JOINS_AT_ONCE).try_for_each(|_| client.wait_for("ChannelRateLimit"))?;
                    Ok(JOINS_AT_ONCE)
                })
            }
            Flood::UnknownHosts => Self::new(1000, move || {
                endpoint.host = format!("nobody-{}.localhost", rand::random::<u64>());
                expect_refusal(&endpoint, 404)
            }),
            Flood::BadTokens => {
                let forged = Keys::random()?.anon_key;
                endpoint.target = endpoint.target.replace(&endpoint.token, &forged);
                Self::new(1000, move || expect_refusal(&endpoint, 401))
            }
            Flood::HalfOpen => {
                let head = format!("GET / HTTP/1.1\r\nCookie: {}", "a".repeat(HALF_A_HEAD_BYTES));
                let open = move || -> Result<_> {
                    let mut stream = websocket::dial(endpoint.address)?;
                    stream.write_all(head.as_bytes())?;
                    Ok(stream)
                };
                let mut held: VecDeque<_> =
                    (0..HALF_OPEN).map(|_| open()).collect::<Result<_>>()?;
                Self::new(1000, move || {
                    held.push_back(open()?);
                    held.pop_front().map_or(Ok(0), expect_hang_up)
                })
            }
            Flood::Descriptors => {
                let held: Vec<_> = std::iter::from_fn(|| Client::connect(&endpoint).ok()).collect();
                Self::new(1000, move || {
                    expect_refusal(&endpoint, 503)
                        .with_context(|| format!("beside {} sockets", held.len()))
                })
            }
        })
    }

    fn new(per_second: u32, attempt: impl FnMut() -> Result<usize> + Send + 'static) -> Self {
        Self { attempts_per_second: per_second, attempt: Box::new(attempt) }
    }

    /// One attempt at a time, so slow refusals show as a lower rate.
    pub(super) fn run_until(&mut self, is_over: &AtomicBool) -> Result<Figures> {
        let period = Duration::from_secs(1) / self.attempts_per_second;
        let (start, mut latencies, mut refusals) = (Instant::now(), Latencies::new(), 0);
        let mut due = start;
        while !is_over.load(Ordering::Relaxed) {
            let began = Instant::now();
            refusals += (self.attempt)().context("the flood was not refused as it should be")?;
            latencies.record(began.elapsed().as_nanos() as u64);
            due += period;
            sleep(due.saturating_duration_since(Instant::now()));
        }
        Ok(Figures::from([
            (Metric::RefusalsPerSecond, refusals as f64 / start.elapsed().as_secs_f64()),
            (Metric::RefusalP99Millis, latencies.percentile(99).as_secs_f64() * 1e3),
        ]))
    }
}

fn joined(endpoint: &Endpoint) -> Result<Client> {
    let mut client = Client::connect(endpoint)?;
    let config = json!({"broadcast": {"ack": true}});
    client.send(&phoenix::join_frame("room", &config, &endpoint.token))?;
    client.wait_for(r#""status":"ok""#)?;
    Ok(client)
}

fn expect_refusal(endpoint: &Endpoint, status: u16) -> Result<usize> {
    let error = Client::connect(endpoint).err().context("the handshake was accepted")?;
    ensure!(error.downcast_ref().is_some_and(|it: &Refused| it.has_status(status)), error);
    Ok(1)
}

fn expect_hang_up(mut stream: TcpStream) -> Result<usize> {
    match stream.read(&mut [0]).map_err(|error| error.kind()) {
        Ok(0) | Err(ErrorKind::ConnectionReset) => Ok(1),
        other => bail!("expected the oldest connection to be closed, got {other:?}"),
    }
}
