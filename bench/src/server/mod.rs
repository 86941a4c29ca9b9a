//! The servers under test: how each is obtained, and a running copy of one.

mod belfry;
mod bun;
mod nats;

use std::fmt;
use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use clap::ValueEnum;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tempfile::TempDir;

use crate::process::Process;
use crate::tether;

const VERSION_LIMIT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Server {
    Belfry,
    Bun,
    Nats,
}

/// A server's program, known to run.
pub(crate) struct Installation {
    server: Server,
    program: PathBuf,
    pub(crate) version: String,
}

/// A running server, stopped when dropped. Its processes are measured together.
pub(crate) struct Deployment {
    pub(crate) endpoint: Endpoint,
    processes: Vec<Process>,
    // Last, so that it outlives the processes.
    _directory: TempDir,
}

/// Where clients connect.
pub(crate) struct Endpoint {
    pub(crate) address: SocketAddr,
    /// The path and query of the upgrade request.
    pub(crate) target: String,
    pub(crate) token: String,
}

impl Server {
    pub(crate) fn install(self, given_belfry: Option<&Path>) -> Result<Installation> {
        let program = match (self, given_belfry) {
            (Self::Belfry, Some(path)) => path.to_owned(),
            (Self::Belfry, None) => belfry::build()?,
            (Self::Bun, _) => bun::install()?,
            (Self::Nats, _) => nats::find()?,
        };
        let output = Process::output_of(tether::command(&program).arg("--version"), VERSION_LIMIT)
            .with_context(|| format!("`{} --version` failed", program.display()))?;
        let version = output.split_whitespace().last().unwrap_or("unknown").to_owned();
        Ok(Installation { server: self, program, version })
    }
}

impl fmt::Display for Server {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Belfry => "belfry",
            Self::Bun => "bun",
            Self::Nats => "nats",
        })
    }
}

impl Installation {
    /// Starts a fresh server on a loopback port of its own choosing.
    pub(crate) fn start(&self) -> Result<Deployment> {
        let directory = TempDir::with_prefix("belfry-bench-")?;
        let start = match self.server {
            Server::Belfry => belfry::start,
            Server::Bun => bun::start,
            Server::Nats => nats::start,
        };
        let (process, endpoint) = start(&self.program, directory.path())?;
        Ok(Deployment { endpoint, processes: vec![process], _directory: directory })
    }
}

impl Deployment {
    pub(crate) fn process_ids(&self) -> Vec<u32> {
        self.processes.iter().map(Process::id).collect()
    }

    pub(crate) fn log_tails(&self) -> String {
        self.processes.iter().map(Process::log_tail).collect::<Vec<_>>().join("\n")
    }
}

impl Endpoint {
    fn phoenix(address: SocketAddr, token: String) -> Self {
        Self { address, target: format!("/realtime/v1/websocket?apikey={token}&vsn=2.0.0"), token }
    }
}

/// Gives `None` until the file is there and whole.
fn read_json<T: DeserializeOwned>(path: &Path) -> Option<T> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}

fn address_of(url: &str) -> Result<SocketAddr> {
    url.split_once("://")
        .and_then(|(_, address)| address.trim_end_matches('/').parse().ok())
        .with_context(|| format!("the server's URL {url} names no IP address and port"))
}
