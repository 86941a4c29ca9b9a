//! Memory at rest: how much the server's resident set grows for each joined, silent socket.

use std::time::Duration;

use anyhow::{Result, ensure};
use rustix::process::{Resource, getrlimit};

use crate::metric::{Figures, Metric};
use crate::server::Deployment;
use crate::swarm::{Swarm, expect_nothing};
use crate::usage::resident_bytes;
use crate::wire::{Dialect, Join};

/// These join before the first reading, which keeps one-off costs out of the growth.
pub(super) const WARM_UP_SOCKETS: usize = 200;
const OTHER_FILES: usize = 100;
const SETTLE: Duration = Duration::from_secs(1);

pub(super) fn measure(
    deployment: &Deployment,
    dialect: Dialect,
    sockets: usize,
) -> Result<Figures> {
    let files = (sockets + WARM_UP_SOCKETS + OTHER_FILES) as u64;
    ensure!(
        getrlimit(Resource::Nofile).current.is_none_or(|limit| limit >= files),
        "this needs {files} open files; raise the hard limit (`ulimit -Hn`)"
    );

    let mut swarm = Swarm::new(dialect)?;
    let mut resident_after_adding = |count| {
        let join = Join { room: "idle", presence: false };
        swarm.add(count, deployment.endpoint(), &join, expect_nothing)?;
        swarm.turn_for(SETTLE, expect_nothing)?;
        resident_bytes(&deployment.process_ids())
    };
    let before = resident_after_adding(WARM_UP_SOCKETS)? as f64;
    let after = resident_after_adding(sockets)? as f64;
    Ok(Figures::from([(Metric::KilobytesPerSocket, (after - before) / 1000.0 / sockets as f64)]))
}
