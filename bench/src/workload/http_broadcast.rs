//! Broadcasts over HTTP as `httpSend()` in supabase-js makes them, beside the cheapest request.
//!
//! Each connection is kept alive, has one request in flight and publishes to a topic of its own.
//! So where a topic has a listener, each delivery is a write of its own.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::WARM_UP;
use super::payload::{self, MessageId};
use crate::client::Client;
use crate::http::{Connection, Request};
use crate::metric::{Figures, Metric};
use crate::runs::take_turns;
use crate::server::{Deployment, Endpoint};
use crate::usage::CpuMeter;
use crate::wire::phoenix::EVENT;
use crate::wire::{Dialect, Envelope, Join, excerpt};
use crate::{jwt, users};

const CONNECTIONS: usize = 16;
const CALLS: [Call; 4] = [Call::Unheard, Call::Heard, Call::AsUser, Call::Healthcheck];

#[derive(Clone, Copy, PartialEq)]
enum Call {
    /// A broadcast to a topic that nobody has joined.
    Unheard,
    Heard,
    /// As `Unheard`, with a token that is verified each time, which the project's key is not.
    AsUser,
    Healthcheck,
}

struct Caller {
    connection: Connection,
    heard_path: String,
    unheard_path: String,
    user_token: String,
    listener: Client,
    inbound: Envelope,
    last_sent: MessageId,
}

/// Returns the runs with no listener, those with one, those with a user's token, and those of `/healthcheck`.
pub(crate) fn measure(
    deployment: &Deployment,
    runs: u16,
    duration: Duration,
) -> Result<Vec<Vec<Figures>>> {
    let callers = (0..CONNECTIONS).map(|index| Caller::connect(deployment.endpoint(), index));
    let mut callers: Vec<_> = callers.collect::<Result<_>>()?;
    let mut run = |call, duration| -> Result<Figures> {
        let server = CpuMeter::start(deployment.process_ids())?;
        let (start, mut requests) = (Instant::now(), 0.0);
        while start.elapsed() < duration {
            callers.iter_mut().try_for_each(|it| it.send(call, deployment.endpoint()))?;
            callers.iter_mut().try_for_each(|it| it.check(call))?;
            requests += CONNECTIONS as f64;
        }
        Ok(Figures::from([
            (Metric::RequestsPerSecond, requests / start.elapsed().as_secs_f64()),
            (Metric::CpuMicrosPerRequest, server.read()?.as_secs_f64() * 1e6 / requests),
        ]))
    };
    for call in CALLS {
        run(call, WARM_UP / CALLS.len() as u32).context("while warming up")?;
    }
    take_turns(runs, || {
        let [unheard, heard, as_user, healthcheck] = CALLS.map(|call| run(call, duration));
        Ok([unheard?, heard?, as_user?, healthcheck?])
    })
}

impl Caller {
    fn connect(endpoint: &Endpoint, index: usize) -> Result<Self> {
        let (room, mut join) = (format!("heard-{index}"), Vec::new());
        let dialect = Dialect::PhoenixBinary;
        dialect.write_join(&mut join, &Join { room: &room, presence: false }, &endpoint.token);
        let mut listener = Client::connect(endpoint)?;
        listener.send(&join)?;
        listener.wait_for(r#""status":"ok""#)?;

        let path = |room: &str| format!("/realtime/v1/api/broadcast/{room}/events/{EVENT}");
        Ok(Self {
            connection: Connection::open(endpoint.address)?,
            heard_path: path(&room),
            unheard_path: path(&format!("unheard-{index}")),
            user_token: jwt::sign(&users::claims(index), &endpoint.secret)?,
            listener,
            inbound: dialect.delivery_envelope(&room, payload::LEN),
            last_sent: MessageId { publisher: index, number: 0 },
        })
    }

    fn send(&mut self, call: Call, endpoint: &Endpoint) -> Result<()> {
        let path = match call {
            Call::Unheard | Call::AsUser => &self.unheard_path,
            Call::Heard => &self.heard_path,
            Call::Healthcheck => return self.connection.send(&Request::get("/healthcheck")),
        };
        self.last_sent.number += 1;
        let (payload, key) = (self.last_sent.payload(), Some(endpoint.token.as_str()));
        self.connection.send(&Request {
            method: "POST",
            path,
            host: &endpoint.host,
            token: if call == Call::AsUser { Some(&self.user_token) } else { key },
            api_key: key,
            body: str::from_utf8(&payload)?,
        })
    }

    fn check(&mut self, call: Call) -> Result<()> {
        self.connection.receive(if call == Call::Healthcheck { 200 } else { 202 })?;
        if call == Call::Heard {
            let message = self.listener.next()?;
            ensure!(
                self.inbound.open(&message) == Some(&self.last_sent.payload()),
                "expected message {}, got {}",
                self.last_sent.number,
                excerpt(&message)
            );
        }
        Ok(())
    }
}
