//! Clients coming and going: each connects, joins a channel of its own and closes.
//!
//! As with supabase-js, the project's key is in the URL and the user's token is in the join. No
//! token is used twice.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::WARM_UP;
use crate::client::Client;
use crate::metric::{Figures, Metric};
use crate::server::{Deployment, Endpoint};
use crate::usage::CpuMeter;
use crate::wire::{Dialect, Join, excerpt};
use crate::{jwt, users};

/// So many take each step together.
const AT_ONCE: usize = 32;

pub(super) fn measure(
    deployment: &Deployment,
    dialect: Dialect,
    duration: Duration,
) -> Result<Figures> {
    let mut next_user = 0;
    let mut visit_for = |duration| -> Result<usize> {
        let (first_user, end) = (next_user, Instant::now() + duration);
        while Instant::now() < end {
            visit(deployment.endpoint(), dialect, next_user)?;
            next_user += AT_ONCE;
        }
        Ok(next_user - first_user)
    };
    visit_for(WARM_UP).context("while warming up")?;

    let server = CpuMeter::start(deployment.process_ids())?;
    let start = Instant::now();
    let visits = visit_for(duration)? as f64;
    Ok(Figures::from([
        (Metric::JoinsPerSecond, visits / start.elapsed().as_secs_f64()),
        (Metric::CpuMicrosPerSocket, server.read()?.as_secs_f64() * 1e6 / visits),
    ]))
}

fn visit(endpoint: &Endpoint, dialect: Dialect, first_user: usize) -> Result<()> {
    let join_frame = |user| {
        let token = jwt::sign(&users::claims(user), &endpoint.secret)?;
        let (room, mut frame) = (format!("user-{user}"), Vec::new());
        dialect.write_join(&mut frame, &Join { room: &room, presence: false }, &token);
        Ok(frame)
    };
    let joins: Vec<_> = (first_user..).take(AT_ONCE).map(join_frame).collect::<Result<_>>()?;

    let mut clients = Client::connect_many(AT_ONCE, endpoint)?;
    clients.iter_mut().zip(&joins).try_for_each(|(client, join)| client.send(join))?;
    for client in &mut clients {
        let reply = client.next()?;
        ensure!(dialect.confirms_join(&reply), "a join was answered {}", excerpt(&reply));
    }
    clients.iter_mut().try_for_each(Client::send_close)?;
    clients.into_iter().try_for_each(Client::await_close)
}
