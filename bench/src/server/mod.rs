//! The servers under test: how each is obtained, and a running copy of one.

mod belfry;
mod bun;
mod nats;

use std::fmt;
use std::fs;
use std::net::{SocketAddr, TcpStream};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use clap::ValueEnum;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;
use tempfile::TempDir;

pub(crate) use self::belfry::Database;
use crate::cluster::Cluster;
use crate::jwt::Keys;
use crate::process::Process;
use crate::tether;
use crate::wire::websocket;

const VERSION_LIMIT: Duration = Duration::from_secs(10);
const CLUSTER_TENANT: &str = "bench";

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
    pub(crate) program: PathBuf,
    pub(crate) version: String,
}

/// The processes that a server runs as.
#[derive(Clone, Copy)]
pub(crate) enum Layout {
    Alone,
    /// A Belfry cluster of one member and one node.
    OneNode,
    /// The same with a second node, which has the publishers.
    TwoNodes,
}

/// A running server, stopped when dropped.
pub(crate) struct Deployment {
    pub(crate) endpoint: Endpoint,
    pub(crate) publishers_endpoint: Endpoint,
    running: Running,
}

enum Running {
    // The directory is last, so that it outlives the process.
    Alone { process: Process, _directory: TempDir },
    Cluster(Box<Cluster>),
}

/// Where clients connect.
#[derive(Clone)]
pub(crate) struct Endpoint {
    pub(crate) address: SocketAddr,
    pub(crate) host: String,
    /// The path and query of the upgrade request.
    pub(crate) target: String,
    pub(crate) token: String,
    /// Signs users' tokens.
    pub(crate) secret: String,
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
    /// Starts a fresh server on free loopback ports.
    pub(crate) fn start(&self, layout: Layout) -> Result<Deployment> {
        match layout {
            Layout::Alone => self.start_alone(),
            Layout::OneNode => self.start_cluster(false),
            Layout::TwoNodes => self.start_cluster(true),
        }
    }

    fn start_alone(&self) -> Result<Deployment> {
        let directory = TempDir::with_prefix("belfry-bench-")?;
        let start = match self.server {
            Server::Belfry => belfry::start,
            Server::Bun => bun::start,
            Server::Nats => nats::start,
        };
        let (process, endpoint) = start(&self.program, directory.path())?;
        Ok(Deployment::alone(process, endpoint, directory))
    }

    fn start_cluster(&self, publishers_apart: bool) -> Result<Deployment> {
        let mut cluster = Cluster::start(&self.program, 1)?;
        let keys = cluster.add_tenant(CLUSTER_TENANT, json!({}))?;
        let endpoint = Endpoint::phoenix(cluster.add_node(Some(CLUSTER_TENANT))?, &keys);
        let mut publishers_endpoint = endpoint.clone();
        if publishers_apart {
            publishers_endpoint.address = cluster.add_node(Some(CLUSTER_TENANT))?;
        }
        Ok(Deployment { publishers_endpoint, ..Deployment::of_cluster(cluster, endpoint) })
    }
}

impl Deployment {
    /// Starts `belfry dev` with its private Postgres.
    pub(crate) fn with_postgres(program: &Path) -> Result<(Self, Database)> {
        let directory = TempDir::with_prefix("belfry-bench-")?;
        let (process, endpoint, database) = belfry::start_with_postgres(program, directory.path())?;
        Ok((Self::alone(process, endpoint, directory), database))
    }

    pub(crate) fn of_cluster(cluster: Cluster, endpoint: Endpoint) -> Self {
        let running = Running::Cluster(cluster.into());
        Self { publishers_endpoint: endpoint.clone(), endpoint, running }
    }

    fn alone(process: Process, endpoint: Endpoint, directory: TempDir) -> Self {
        let running = Running::Alone { process, _directory: directory };
        Self { publishers_endpoint: endpoint.clone(), endpoint, running }
    }

    /// The processes that carry messages, which are measured together.
    pub(crate) fn process_ids(&self) -> Vec<u32> {
        match &self.running {
            Running::Alone { process, .. } => vec![process.id()],
            Running::Cluster(cluster) => cluster.nodes().iter().map(Process::id).collect(),
        }
    }

    pub(crate) fn log_tails(&self) -> String {
        match &self.running {
            Running::Alone { process, .. } => process.log_tail(),
            Running::Cluster(cluster) => cluster.log_tails(),
        }
    }
}

impl Endpoint {
    fn phoenix(address: SocketAddr, keys: &Keys) -> Self {
        let (token, secret) = (keys.anon_key.clone(), keys.secret.clone());
        let target = format!("/realtime/v1/websocket?apikey={token}&vsn=2.0.0");
        Self { address, host: address.to_string(), target, token, secret }
    }

    pub(crate) fn of_tenant(id: &str, address: SocketAddr, keys: &Keys) -> Self {
        Self { host: format!("{id}.localhost"), ..Self::phoenix(address, keys) }
    }

    pub(crate) fn ask_for_upgrade(&self) -> Result<TcpStream> {
        websocket::ask_for_upgrade(self.address, &self.host, &self.target)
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
