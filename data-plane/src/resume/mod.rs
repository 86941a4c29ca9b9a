//! A tenant's resumable channels on this node.
//!
//! A channel whose client has gone stays subscribed for a while, `detached`, and what it is sent
//! goes into the hub's journal. A join resumes only a channel that is on its own node. So if it is
//! on another, this node `adopts` it first, which that one `gives`. A stopping node has its
//! channels adopted too.

mod adopting;
mod detached;
mod giving;
mod rewind;
mod slots;

use std::sync::Arc;
use std::time::Duration;

use belfry_fanout::journal::Limits;
use belfry_fanout::{Hub, JoinedChannel};
use belfry_mesh::{Barrier, HeldTopic, Mesh, TenantMesh};
use belfry_proto::ResetCause;
use belfry_proto::resume_client::ResumeClient;
use belfry_protocol::{Cursor, ResumeId, ResumeKey, Topic};
use belfry_shared::grpc::{Channel, MAX_MESSAGE_BYTES};
use belfry_workers::Context;
use tokio::time::{Instant, timeout};
use tokio_util::task::TaskTracker;
use tonic::Status;

use crate::database_client::{Changes, Connect, Known, Reviews, Watch};
use detached::Journaling;
use slots::{Claim, Slots};

pub(crate) use detached::{Detached, User};
pub(crate) use rewind::Rewound;
pub(crate) use slots::Taken;

/// Of one tenant, attached or not. Past it, a channel ends with its socket.
const MAX_CHANNELS: usize = 1_000_000;

/// For one join. Each join that its client has given up may take the channel away once more.
const MAX_FETCHES: usize = 8;

pub(crate) struct Resumables {
    tenant: Arc<Context>,
    hub: Hub,
    mesh: Arc<Mesh>,
    tenant_mesh: Arc<TenantMesh>,
    barrier: Barrier,
    clients: DatabaseClients,
    slots: Arc<Slots>,
    /// Transfers to other nodes that are under way.
    giving: TaskTracker,
}

pub(crate) struct DatabaseClients {
    pub(crate) connect: Arc<Connect>,
    pub(crate) changes: Arc<Changes>,
    pub(crate) reviews: Arc<Reviews>,
}

/// What a joined channel holds in order to be resumable.
pub(crate) struct Resumable {
    // First, so that the journal has forgotten the key before anyone can claim it again.
    pub(crate) journaling: Journaling,
    pub(crate) claim: Claim,
}

/// The rest of a channel that goes on without its client.
pub(crate) struct Subscribed {
    pub(crate) topic: Topic,
    pub(crate) user: User,
    pub(crate) held_topic: HeldTopic,
    pub(crate) watch: Option<Watch>,
}

impl Resumables {
    pub(crate) fn new(
        tenant: Arc<Context>,
        (hub, tenant_mesh): (Hub, Arc<TenantMesh>),
        mesh: Arc<Mesh>,
        clients: DatabaseClients,
    ) -> Self {
        let barrier = Barrier::new(mesh.clone(), tenant_mesh.clone());
        let (slots, giving) = Default::default();
        let resumables = Self { tenant, hub, mesh, tenant_mesh, barrier, clients, slots, giving };
        resumables.handle_settings();
        resumables
    }

    /// After the tenant's settings may have changed.
    pub(crate) fn handle_settings(&self) {
        let settings = self.tenant.settings.read();
        let limits = Limits { time: settings.resume_time(), bytes: settings.resume_bytes() };
        self.hub.edit_journal(move |journal| journal.set_limits(limits));
    }

    pub(crate) fn handle_tick(&self, now: Instant) {
        let is_under_pressure = self.tenant.budget.is_under_pressure();
        self.slots.forget_detached(|detached| is_under_pressure || now >= detached.expires_at);
    }

    /// The tenant has gone.
    pub(crate) fn clear(&self) {
        self.slots.forget_detached(|_| true);
    }

    /// Makes a new channel resumable, before the hub hears of it. Returns its first cursor too.
    pub(crate) fn start(
        &self,
        channel: &JoinedChannel,
        reads_broadcasts: bool,
    ) -> (Resumable, Cursor) {
        let claim = loop {
            if let Some(claim) = self.slots.claim(ResumeKey::random()) {
                break claim;
            }
        };
        let (cursor, topic) = (Cursor::random(), channel.channel_id.topic.clone());
        channel.channel_id.resume_key.get_or_init(|| claim.key);
        let journaling = Journaling::start(&self.hub, claim.key, topic, (cursor, reads_broadcasts));
        (Resumable { journaling, claim }, cursor)
    }

    /// The channel's client has gone, or must join again.
    pub(crate) fn detach(&self, resumable: Resumable, subscribed: Subscribed) {
        let time = self.tenant.settings.read().resume_time();
        if !time.is_zero() && self.slots.len() <= MAX_CHANNELS {
            let address = detached::address(
                resumable.claim.key,
                subscribed.topic.clone(),
                &self.tenant.budget,
            );
            self.detach_to(address, resumable, subscribed, time);
        }
    }

    /// Finds a channel on whichever node has it, for a client that has had all up to `cursor`.
    pub(crate) async fn take(
        self: &Arc<Self>,
        id: ResumeId,
        topic: &Topic,
        cursor: Cursor,
    ) -> Result<Taken, ResetCause> {
        let taking = timeout(3 * self.step(), self.fetch_and_take(id, topic, cursor));
        taking.await.unwrap_or(Err(ResetCause::Unreachable))
    }

    async fn fetch_and_take(
        self: &Arc<Self>,
        id: ResumeId,
        topic: &Topic,
        cursor: Cursor,
    ) -> Result<Taken, ResetCause> {
        for _ in 0..MAX_FETCHES {
            if let Some(claim) = self.slots.claim(id.key) {
                let (resumables, topic) = (self.clone(), topic.clone());
                // In a task, so that a client that is cut off again meanwhile finds its channel here.
                let fetching = async move { resumables.fetch(claim, topic, cursor, id.node).await };
                self.tenant.host.tasks.spawn(fetching).await.unwrap_or(Err(ResetCause::Unknown))?;
            }
            match self.take_here(id.key, topic).await {
                Err(ResetCause::Unknown) => {}
                taken => return taken,
            }
        }
        Err(ResetCause::Unknown)
    }

    async fn take_here(&self, key: ResumeKey, topic: &Topic) -> Result<Taken, ResetCause> {
        let taking = timeout(2 * self.step(), self.slots.take(key, topic));
        taking.await.unwrap_or(Err(ResetCause::Unreachable))
    }

    fn detach_to(
        &self,
        address: JoinedChannel,
        resumable: Resumable,
        subscribed: Subscribed,
        time: Duration,
    ) {
        let (Resumable { journaling, claim }, now) = (resumable, Instant::now());
        let Subscribed { user, held_topic, watch, .. } = subscribed;
        let registration = user.reads.map(|reads| {
            let (token, headers) = (user.token.clone(), user.headers.clone());
            // A review that was due may not have run, so the answers count as old.
            let asked_at = now.checked_sub(self.tenant.host.timings.silence).unwrap_or(now);
            let known =
                Known { channel: address.clone(), token, headers, reads, writes: None, asked_at };
            self.clients.reviews.register(known)
        });
        claim.detach(Box::new(Detached {
            _charge: detached::charge(&address, &user, watch.as_ref()),
            _registration: registration,
            expires_at: now + time,
            address,
            user,
            held_topic,
            watch,
            journaling,
        }));
    }

    fn step(&self) -> Duration {
        self.tenant.host.timings.resume_step
    }

    fn client_for(&self, node: u64) -> Result<ResumeClient<Channel>, Status> {
        let channel = self.mesh.calls_to(node).ok_or(Status::unavailable("it has left"))?;
        Ok(ResumeClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES))
    }

    fn heard_peers(&self) -> Vec<u64> {
        self.mesh
            .peers()
            .into_iter()
            .filter_map(|(node, is_heard)| is_heard.then_some(node))
            .collect()
    }

    /// Whether the journal has all that other nodes have published so far, and the database up to
    /// `position`.
    async fn has_caught_up(&self, position: Option<belfry_proto::Position>) -> bool {
        let streaming = async {
            if let Some(position) = position {
                self.clients.connect.reached(position).await;
            }
        };
        let (has_passed, streamed) =
            tokio::join!(self.barrier.pass(), timeout(self.step(), streaming));
        has_passed && streamed.is_ok() && timeout(self.step(), self.hub.delivered()).await.is_ok()
    }
}
