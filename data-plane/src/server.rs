//! Starts and stops a node.

use std::sync::Arc;

use belfry_proto::control_client::ControlClient;
use belfry_shared::grpc::{InvalidAddress, Trust};
use belfry_shared::telemetry::Metrics;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, MissedTickBehavior};

use crate::control::ControlLink;
use crate::hub::Notice;
use crate::metrics::NodeCollector;
use crate::node::{Node, Settings};
use crate::tenant::Directory;

pub struct Config {
    pub settings: Settings,
    /// For clients.
    pub listener: TcpListener,
    /// The members' gRPC addresses.
    pub control_plane: Vec<String>,
    pub trust: Trust,
    pub metrics: Metrics,
}

/// A running node.
pub struct DataPlane {
    node: Arc<Node>,
    directory: Arc<Directory>,
    is_ready: watch::Receiver<bool>,
    listening: JoinSet<()>,
    background: JoinSet<()>,
}

impl DataPlane {
    pub fn start(config: Config) -> Result<Self, InvalidAddress> {
        let node = Node::new(config.settings);
        let directory = Arc::new(Directory::new(node.clone()));
        let (report_ready, is_ready) = watch::channel(false);

        let connect = |address: &String| config.trust.connect(address).map(ControlClient::new);
        let members = config.control_plane.iter().map(connect).collect::<Result<_, _>>()?;
        let mut background = JoinSet::new();
        background.spawn(
            ControlLink { members, directory: directory.clone(), is_ready: report_ready }.run(),
        );
        background.spawn(keep_time(node.clone(), directory.clone()));

        let Settings { name, region, timings, .. } = &node.settings;
        let collector = NodeCollector { node: node.clone(), directory: directory.clone() };
        config.metrics.register(&[("region", region), ("host", name), ("id", name)], collector);

        let readiness = {
            let (stopping, is_ready) = (node.stopping.clone(), is_ready.clone());
            move || match (stopping.is_cancelled(), *is_ready.borrow()) {
                (true, _) => Err("stopping"),
                (false, false) => Err("waiting for the control plane"),
                (false, true) => Ok(()),
            }
        };
        let routes = crate::http::router(directory.clone()).merge(config.metrics.router());
        let router = belfry_shared::http::with_health(routes, readiness);
        let mut listening = JoinSet::new();
        listening.spawn(belfry_shared::http::serve(
            config.listener,
            router,
            timings.clone(),
            node.stopping.clone(),
        ));

        Ok(Self { node, directory, is_ready, listening, background })
    }

    /// Resolves once the node can serve.
    pub async fn ready(&self) {
        let _ = self.is_ready.clone().wait_for(|&is_ready| is_ready).await;
    }

    /// Lets requests finish, then closes every socket behind what it has been sent.
    pub async fn stop(mut self) {
        self.node.stopping.cancel();
        self.listening.join_all().await;
        self.background.shutdown().await;
        for tenant in self.directory.all() {
            tenant.notify_sockets(&Notice::Restart);
        }
        self.directory.clear();
        let gone = async {
            for tasks in [&self.node.sockets, &self.node.hubs] {
                tasks.close();
                tasks.wait().await;
            }
        };
        let _ = tokio::time::timeout(self.node.settings.timings.last_words, gone).await;
    }
}

async fn keep_time(node: Arc<Node>, directory: Arc<Directory>) {
    let mut ticks = tokio::time::interval(node.settings.timings.rate_tick);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        directory.handle_tick(Instant::now());
    }
}
