//! The node's session with the control plane's leader, kept up for as long as the node runs.

mod heartbeat;
mod jobs;
mod search;
mod topics;

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use belfry_fanout::Notice;
use belfry_proto::control_client::ControlClient;
use belfry_proto::{
    Cluster, FromNode, Goodbye, Heartbeat, Job, NodeState, ToNode, from_node, to_node,
};
use belfry_shared::grpc::{
    Channel, LEADER_HEADER, MAX_MESSAGE_BYTES, Trust, describe, is_wrong_secret,
};
use belfry_shared::roster::Roster;
use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Status, Streaming};

use crate::load::LoadMeter;
use crate::node::Node;
use crate::tenant::Directory;
use heartbeat::Reported;
use jobs::Jobs;
use search::Search;

/// Between two tries. Short, since a node that is cut off learns of no new tenant.
const RETRY: Duration = Duration::from_millis(100);

/// An outage that goes on is logged this often.
const LOG_INTERVAL: Duration = Duration::from_secs(30);

/// Messages between the session's task and its connection.
const SEND_BUFFER: usize = 64;

/// How far a node has come toward serving. An outage does not take it back.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Progress {
    Waiting,
    /// It knows its peers, and its default tenant if it has one.
    Informed,
    /// It has never had a session, and its secret or its name is refused.
    Refused(String),
}

pub(crate) struct ControlLink {
    node: Arc<Node>,
    directory: Arc<Directory>,
    trust: Trust,
    configured: Vec<String>,
    /// As the leader last listed them, so that members added later are found too.
    learned: Mutex<Vec<String>>,
    started_at: Instant,
    load: Mutex<LoadMeter>,
    pub(crate) progress: watch::Sender<Progress>,
    /// Of the first session. Members of another cluster would say that no tenant exists.
    cluster_id: Mutex<Option<u64>>,
    jobs: Arc<Jobs>,
    /// As the leader last said.
    is_metrics_secret_unshared: AtomicBool,
    /// Those that are not down, and share the pace at which usage is reported.
    live_nodes: AtomicUsize,
}

type Outbound = mpsc::Sender<FromNode>;

impl ControlLink {
    pub(crate) fn new(
        node: Arc<Node>,
        directory: Arc<Directory>,
        trust: Trust,
        members: Vec<String>,
    ) -> Arc<Self> {
        Arc::new(Self {
            node,
            jobs: Jobs::new(directory.clone()),
            directory,
            trust,
            configured: members,
            learned: Mutex::default(),
            started_at: Instant::now(),
            load: Mutex::new(LoadMeter::new()),
            progress: watch::Sender::new(Progress::Waiting),
            cluster_id: Mutex::default(),
            is_metrics_secret_unshared: AtomicBool::new(false),
            live_nodes: AtomicUsize::new(1),
        })
    }

    pub(crate) fn is_metrics_secret_unshared(&self) -> bool {
        self.is_metrics_secret_unshared.load(Ordering::Relaxed)
    }

    pub(crate) async fn run(self: Arc<Self>) {
        let (mut search, mut name_taken_since) = (Search::default(), None);
        let (mut refusals, mut logged) = (0, None::<(Code, Instant)>);
        while !self.node.leaving.is_cancelled() {
            let Some(member) = search.next(|| self.members()) else { return };
            let tried_at = Instant::now();
            let Some(opened) = self.node.leaving.run_until_cancelled(self.open(&member)).await
            else {
                return;
            };
            let fault = match opened {
                Ok((inbound, outbound, channel)) => {
                    search.handle_session(&member);
                    self.node.leader.send_replace(Some(channel));
                    if logged.take().is_some() {
                        tracing::info!(member, "in session with the control plane");
                    }
                    self.converse(inbound, &outbound).await
                }
                Err(fault) => fault,
            };
            let leader =
                fault.metadata().get(LEADER_HEADER).and_then(|leader| leader.to_str().ok());
            if leader.is_none() && tried_at.elapsed() >= self.node.settings.timings.heartbeat {
                search.handle_hang(&member);
            } else if search.handle_refusal(&member, leader) {
                continue;
            }

            refusals = if is_wrong_secret(&fault) { refusals + 1 } else { 0 };
            // A namesake that has died is declared down well within this.
            let is_name_taken = fault.code() == Code::AlreadyExists
                && name_taken_since.get_or_insert_with(Instant::now).elapsed()
                    > 2 * self.node.settings.timings.node_down;
            if (is_name_taken || refusals >= self.configured.len())
                && *self.progress.borrow() == Progress::Waiting
            {
                self.progress
                    .send_replace(Progress::Refused(format!("{member}: {}", describe(&fault))));
                return;
            }
            let is_news = |(code, at): (Code, Instant)| {
                at.elapsed() >= LOG_INTERVAL
                    || code != fault.code()
                        && [Code::AlreadyExists, Code::FailedPrecondition].contains(&fault.code())
            };
            if logged.is_none_or(is_news) && !self.node.leaving.is_cancelled() {
                tracing::warn!(
                    member,
                    cause = describe(&fault),
                    "no session with the control plane"
                );
                logged = Some((fault.code(), Instant::now()));
            }
            self.node.leaving.run_until_cancelled(sleep_until(tried_at + RETRY)).await;
        }
    }

    fn members(&self) -> Vec<String> {
        let learned = self.learned.lock();
        let added = learned.iter().filter(|address| !self.configured.contains(address));
        self.configured.iter().chain(added).cloned().collect()
    }

    async fn open(&self, member: &str) -> Result<(Streaming<ToNode>, Outbound, Channel), Status> {
        let (outbound, requests) = mpsc::channel(SEND_BUFFER);
        let hello = belfry_proto::Node {
            cluster_id: *self.cluster_id.lock(),
            knows_revocations: true,
            knows_placements: true,
            ..self.node.mesh.own.clone()
        };
        send(&outbound, from_node::Message::Hello(hello)).await?;
        let channel = self.trust.connect(member)?;
        let mut client =
            ControlClient::new(channel.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let opening = timeout(
            self.node.settings.timings.control_call,
            client.session(ReceiverStream::new(requests)),
        );
        Ok((opening.await.map_err(|_| no_answer())??.into_inner(), outbound, channel))
    }

    /// Returns why the session ended.
    async fn converse(&self, inbound: Streaming<ToNode>, outbound: &Outbound) -> Status {
        self.directory.handle_connected();
        let Err(fault) = tokio::select! {
            fault = self.listen(inbound, outbound) => fault,
            fault = self.follow_tenants(outbound) => fault,
            fault = self.beat(outbound) => fault,
        };
        self.node.leader.send_replace(None);
        self.directory.handle_disconnected();
        fault
    }

    async fn listen(
        &self,
        mut inbound: Streaming<ToNode>,
        outbound: &Outbound,
    ) -> Result<Infallible, Status> {
        let timings = &self.node.settings.timings;
        let mut roster = Roster::default();
        loop {
            // Every heartbeat is answered, so a leader that hangs is found out before it is missed.
            let next = timeout(timings.heartbeat + timings.control_call, inbound.message()).await;
            match next.map_err(|_| no_answer())??.ok_or_else(ended)?.message {
                Some(to_node::Message::Cluster(cluster)) => {
                    roster = Roster::of(&cluster);
                    self.handle_cluster(cluster);
                }
                Some(to_node::Message::Tenant(mut state)) => {
                    roster.unpack(&state.route_bits, &mut state.routes);
                    self.directory.handle_state(*state);
                }
                Some(to_node::Message::Placement(mut placement)) => {
                    roster.unpack(&placement.route_bits, &mut placement.routes);
                    self.directory.handle_placement(placement);
                }
                Some(to_node::Message::HeartbeatReply(reply)) => {
                    for (id, usage) in reply.usage_elsewhere {
                        self.directory.get(&id).inspect(|tenant| tenant.set_usage_elsewhere(usage));
                    }
                }
                Some(to_node::Message::DisconnectUser(user)) => {
                    if let Some(tenant) = self.directory.get(&user.tenant) {
                        tenant.notify_sockets(&Notice::DisconnectUser(user.sub.into()));
                    }
                }
                Some(to_node::Message::Receipt(receipt)) => {
                    send(outbound, from_node::Message::Receipt(receipt)).await?
                }
                Some(to_node::Message::Assigned(id)) => {
                    id.parse().ok().and_then(|id| self.directory.ask(&id));
                }
                Some(to_node::Message::Job(job)) => self.start_job(*job, outbound.clone()),
                // From a newer member.
                None => {}
            }
            if *self.progress.borrow() == Progress::Waiting && self.directory.has_default() {
                self.progress.send_replace(Progress::Informed);
            }
        }
    }

    fn start_job(&self, job: Job, outbound: Outbound) {
        let running = self.jobs.clone().run(job);
        self.node.tasks.spawn(async move {
            send(&outbound, from_node::Message::JobResult(running.await)).await
        });
    }

    fn handle_cluster(&self, cluster: Cluster) {
        *self.cluster_id.lock() = Some(cluster.id);
        self.is_metrics_secret_unshared
            .store(cluster.is_metrics_secret_unshared, Ordering::Relaxed);
        let own =
            cluster.nodes.iter().find(|node| node.incarnation == self.node.mesh.own.incarnation);
        if own.is_some_and(|own| own.state() == NodeState::Draining) {
            self.node.draining.cancel();
        }
        let live = cluster.nodes.iter().filter(|node| node.state() != NodeState::Down);
        self.live_nodes.store(live.count(), Ordering::Relaxed);
        self.node.mesh.set_listed(&cluster.nodes);
        *self.learned.lock() = cluster.member_addresses;
    }

    async fn follow_tenants(&self, outbound: &Outbound) -> Result<Infallible, Status> {
        loop {
            for (id, is_wanted) in self.directory.next_changes().await {
                let message = if is_wanted {
                    from_node::Message::Follow
                } else {
                    from_node::Message::Unfollow
                };
                send(outbound, message(id.to_string())).await?;
            }
        }
    }

    async fn beat(&self, outbound: &Outbound) -> Result<Infallible, Status> {
        let (mut reported, interval) = (Reported::new(), self.node.settings.timings.heartbeat);
        while !self.node.leaving.is_cancelled() {
            let heartbeat = Heartbeat {
                load: self.load.lock().sample(Instant::now()),
                uptime_ms: self.started_at.elapsed().as_millis() as u64,
                is_draining: self.node.draining.is_cancelled(),
                ..reported.next_heartbeat(&self.directory, self.live_nodes.load(Ordering::Relaxed))
            };
            send(outbound, from_node::Message::Heartbeat(heartbeat)).await?;
            self.node.leaving.run_until_cancelled(sleep(interval)).await;
        }
        // The leader ends the session once it has taken note.
        send(outbound, from_node::Message::Goodbye(Goodbye {})).await?;
        sleep(interval).await;
        Err(no_answer())
    }
}

async fn send(outbound: &Outbound, message: from_node::Message) -> Result<(), Status> {
    outbound.send(FromNode { message: Some(message) }).await.map_err(|_| ended())
}

fn ended() -> Status {
    Status::unavailable("the member ended the session")
}

fn no_answer() -> Status {
    Status::deadline_exceeded("no answer")
}
