//! Starts, drains and stops a node.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use belfry_fanout::Notice;
use belfry_mesh::{Mesh, PeerService};
use belfry_proto::changes_server::ChangesServer;
use belfry_proto::connect_server::ConnectServer;
use belfry_proto::occupancy_server::OccupancyServer;
use belfry_proto::peer_server::PeerServer;
use belfry_proto::resume_server::ResumeServer;
use belfry_shared::grpc::{Address, MAX_MESSAGE_BYTES, Trust};
use belfry_shared::http::{Listener, serve, with_health};
use belfry_shared::tasks::{exit_on_panic, supervise};
use belfry_shared::telemetry::Metrics;
use futures_util::{StreamExt, stream};
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio::time::{Instant, MissedTickBehavior, sleep_until, timeout};
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;

use crate::control::{ControlLink, Progress};
use crate::metrics::NodeCollector;
use crate::node::{Node, Settings};
use crate::rpc::{ChangesService, ConnectService, OccupancyService, ResumeService};
use crate::tenant::Directory;

/// A draining node closes a socket this often, or as much more often as its time requires.
const SHED_INTERVAL: Duration = Duration::from_millis(20);

/// A stopping node hands over for so many tenants at once.
const CONCURRENT_HAND_OVERS: usize = 256;

pub struct Config {
    pub settings: Settings,
    /// Of the listener that [`DataPlane::serve`] will be given.
    pub listens_at: SocketAddr,
    pub uses_https: bool,
    /// `None` for a node that is alone, and so has nowhere to send its clients when it stops.
    pub peers: Option<PeerConfig>,
    /// The members' gRPC listeners.
    pub control_plane: Vec<Address>,
    pub trust: Trust,
    pub metrics: Metrics,
}

pub struct PeerConfig {
    pub listener: TcpListener,
    /// Where other nodes reach `listener`.
    pub advertised: Address,
    /// TCP connections to each peer.
    pub connections: usize,
}

/// The control plane will not have this node.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Refused(String);

/// A running node.
pub struct DataPlane {
    node: Arc<Node>,
    directory: Arc<Directory>,
    control: Arc<ControlLink>,
    router: Router,
    stop_listening: CancellationToken,
    // In the order in which they end.
    shedding: JoinSet<()>,
    listening: JoinSet<()>,
    session: JoinSet<()>,
    background: JoinSet<()>,
}

impl DataPlane {
    pub fn start(config: Config) -> Self {
        let Config { settings, listens_at, uses_https, peers, control_plane, trust, metrics } =
            config;
        let address = peers.as_ref().map(|peers| peers.advertised.to_string()).unwrap_or_default();
        let scheme = if uses_https { "https://" } else { "" };
        let own = belfry_proto::Node {
            name: settings.name.clone(),
            incarnation: rand::random(),
            region: settings.region.clone(),
            client_address: format!("{scheme}{}", client_address(listens_at, &address)),
            address,
            metrics_secret: metrics.secret().map(|digest| digest.0),
            ..Default::default()
        };
        let timings = settings.timings.clone();
        let mesh = Mesh::new(
            own,
            peers.as_ref().map_or(1, |peers| peers.connections),
            trust.clone(),
            timings.clone(),
        );
        let node = Node::new(settings, mesh.clone());
        let directory = Arc::new(Directory::new(node.clone()));
        let members = control_plane.iter().map(Address::to_string).collect();
        let control = ControlLink::new(node.clone(), directory.clone(), trust.clone(), members);
        let (is_ready, stop_listening) = (node.ready.clone(), CancellationToken::new());

        let Settings { name, region, .. } = &node.settings;
        let collector = NodeCollector { node: node.clone(), directory: directory.clone() };
        metrics.register(&[("region", region), ("host", name), ("id", name)], collector);
        metrics.admit_without_role_if({
            let control = Arc::downgrade(&control);
            move |_| control.upgrade().is_some_and(|control| control.is_metrics_secret_unshared())
        });
        let router =
            with_health(crate::transport::router(directory.clone()).merge(metrics.router()), {
                let (draining, is_ready) = (node.draining.clone(), is_ready.clone());
                move || match (draining.is_cancelled(), is_ready.is_cancelled()) {
                    (true, _) => Err("draining"),
                    (false, false) => Err("waiting for the control plane"),
                    (false, true) => Ok(()),
                }
            });

        let shed_within = if peers.is_some() { timings.drain } else { Duration::ZERO };
        let mut background = JoinSet::new();
        let (clock, ticking) = ((node.clone(), directory.clone()), mesh.clone());
        background.spawn(supervise(move || keep_time(clock.0.clone(), clock.1.clone())));
        background.spawn(supervise(move || ticking.clone().run()));
        background.spawn(become_ready(control.clone(), mesh.clone(), is_ready.clone()));
        if let Some(PeerConfig { listener, .. }) = peers {
            let service =
                PeerServer::new(PeerService(mesh)).max_decoding_message_size(MAX_MESSAGE_BYTES);
            let connect = ConnectServer::new(ConnectService(directory.clone()))
                .max_decoding_message_size(MAX_MESSAGE_BYTES);
            let changes = ChangesServer::new(ChangesService(directory.clone()))
                .max_decoding_message_size(MAX_MESSAGE_BYTES);
            let resume = ResumeServer::new(ResumeService(directory.clone()))
                .max_decoding_message_size(MAX_MESSAGE_BYTES);
            let occupancy = OccupancyServer::new(OccupancyService(directory.clone()))
                .max_decoding_message_size(MAX_MESSAGE_BYTES);
            let routes = Routes::new(service)
                .add_service(connect)
                .add_service(changes)
                .add_service(resume)
                .add_service(occupancy);
            background.spawn(exit_on_panic(trust.serve(
                listener,
                routes,
                CancellationToken::new(),
            )));
        }
        Self {
            shedding: JoinSet::from_iter([shed_sockets(
                node.clone(),
                directory.clone(),
                shed_within,
            )]),
            listening: JoinSet::new(),
            session: JoinSet::from_iter([exit_on_panic(control.clone().run())]),
            background,
            node,
            directory,
            control,
            router,
            stop_listening,
        }
    }

    /// Takes clients from `listener`. Requests for no route of the node go to `other_routes`.
    pub fn serve(&mut self, listener: Listener, other_routes: Option<Router>) {
        let router = other_routes.into_iter().fold(self.router.clone(), Router::fallback_service);
        let timings = self.node.settings.timings.clone();
        self.listening.spawn(exit_on_panic(serve(
            listener,
            router,
            timings,
            self.stop_listening.clone(),
        )));
    }

    /// Resolves once the node can serve.
    pub async fn ready(&self) -> Result<(), Refused> {
        let mut progress = self.control.progress.subscribe();
        let reached = progress
            .wait_for(|progress| *progress != Progress::Waiting)
            .await
            .map(|seen| seen.clone());
        if let Ok(Progress::Refused(cause)) = reached {
            return Err(Refused(cause));
        }
        self.node.ready.cancelled().await;
        Ok(())
    }

    /// Closes each socket behind what it has been sent, hands over channels and webhooks, sees that
    /// peers have all that was accepted here, and then leaves the cluster.
    pub async fn stop(mut self) {
        self.node.draining.cancel();
        self.shedding.join_all().await;
        self.stop_listening.cancel();
        let [sockets_gone, workers_gone] = [&self.node.sockets, &self.node.workers].map(|tasks| {
            tasks.close();
            timeout(self.node.settings.timings.last_words, tasks.wait())
        });
        let _ = tokio::join!(self.listening.join_all(), sockets_gone, workers_gone);
        let _ = timeout(self.node.settings.timings.hand_over, hand_over(&self.directory)).await;
        self.node.mesh.leave().await;
        self.node.leaving.cancel();
        // A worker that no leader has released is yet to leave its snapshots for its successor.
        let _ = timeout(self.node.settings.timings.last_words, self.node.workers.wait()).await;
        self.session.join_all().await;
        self.background.shutdown().await;
        self.directory.clear();
    }
}

async fn become_ready(control: Arc<ControlLink>, mesh: Arc<Mesh>, is_ready: CancellationToken) {
    let mut progress = control.progress.subscribe();
    if progress.wait_for(|progress| *progress == Progress::Informed).await.is_ok() {
        mesh.linked().await;
        is_ready.cancel();
    }
}

/// Once the node drains, closes its sockets one by one, so that they do not all reconnect at once.
async fn shed_sockets(node: Arc<Node>, directory: Arc<Directory>, within: Duration) {
    node.draining.cancelled().await;
    let sockets: Vec<_> = directory.all().iter().flat_map(|tenant| tenant.sockets()).collect();
    if !within.is_zero() {
        tracing::info!(sockets = sockets.len(), "draining");
    }
    let (mut due, interval) =
        (Instant::now(), SHED_INTERVAL.min(within / sockets.len().max(1) as u32));
    // Those that leave by themselves meanwhile are not waited for.
    for socket in sockets.into_iter().filter(|socket| !socket.outbox.has_ended()) {
        if due > Instant::now() {
            sleep_until(due).await;
        }
        socket.notify(Notice::Restart);
        due += interval;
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

/// A listener on every interface is reached at the host that other nodes use.
fn client_address(bound: SocketAddr, for_peers: &str) -> String {
    if !bound.ip().is_unspecified() {
        return bound.to_string();
    }
    let host = for_peers.rsplit_once(':').map_or("localhost", |(host, _)| host);
    format!("{host}:{}", bound.port())
}

/// The two go apart, so that a silent peer that holds up one does not use up the other's time.
async fn hand_over(directory: &Directory) {
    directory.node.handing_over.cancel();
    let tenants = || stream::iter(directory.all());
    tokio::join!(
        tenants().for_each_concurrent(CONCURRENT_HAND_OVERS, async |tenant| {
            tenant.resumables.hand_over().await;
        }),
        tenants().for_each_concurrent(CONCURRENT_HAND_OVERS, async |tenant| {
            tenant.webhooks.hand_over().await;
        }),
    );
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listener_on_every_interface_takes_the_host_that_is_advertised_to_peers() {
        for (bound, for_peers, expected) in [
            ("10.0.0.1:4000", "a.internal:4003", "10.0.0.1:4000"),
            ("0.0.0.0:4000", "a.internal:4003", "a.internal:4000"),
            ("[::]:4000", "[fd00::1]:4003", "[fd00::1]:4000"),
            ("0.0.0.0:4000", "", "localhost:4000"),
        ] {
            assert_eq!(client_address(bound.parse().unwrap(), for_peers), expected);
        }
    }
}
