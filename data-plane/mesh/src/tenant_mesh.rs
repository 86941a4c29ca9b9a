//! A tenant's way onto the mesh: its [`TenantRouter`], and the carrying out of what that decides.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use belfry_accounting::{Budget, Charge, Usage};
use belfry_fanout::{Hub, OutgoingBroadcast, Source};
use belfry_proto as proto;
use belfry_protocol::Topic;
use belfry_protocol::presence::Entry;
use belfry_protocol::wire::Message;
use belfry_shared::tenant::TenantId;
use belfry_shared::trace::TraceParent;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::feed::WINDOW_BYTES;
use crate::router::{Conditions, Effect, TenantRouter};
use crate::{Mesh, PeerId};

/// A feed's window while its tenant is short of memory.
const UNDER_PRESSURE_WINDOW_BYTES: usize = 256 * 1024;

pub struct TenantMesh {
    pub tenant: TenantId,
    /// A tenant sticks to one stream, which keeps its messages in order.
    pub stream: usize,
    mesh: Arc<Mesh>,
    hub: Hub,
    usage: Arc<Usage>,
    budget: Arc<Budget>,
    /// With the memory that its feed holds.
    state: Mutex<(TenantRouter, Charge)>,
    /// Something happened that a waiting join or publisher may care about.
    changed: Notify,
    /// Nothing has happened since its last tick, and it awaits no acknowledgement.
    is_resting: AtomicBool,
}

/// A presence entry that peers are told of, until this is dropped.
pub struct Shared {
    tenant_mesh: Arc<TenantMesh>,
    number: u64,
}

impl TenantMesh {
    pub(crate) fn new(
        tenant: TenantId,
        mesh: Arc<Mesh>,
        router: TenantRouter,
        (hub, usage, budget): (Hub, Arc<Usage>, Arc<Budget>),
    ) -> Arc<Self> {
        let (stream, state) =
            (mesh.stream_of(tenant.as_str()), Mutex::new((router, budget.reserve(0))));
        Arc::new(Self {
            tenant,
            stream,
            mesh,
            hub,
            usage,
            budget,
            state,
            changed: Notify::new(),
            is_resting: AtomicBool::new(false),
        })
    }

    /// Resolves once peers send this node the tenant's broadcasts, or have had their chance.
    pub async fn reachable(self: &Arc<Self>) {
        self.wait_until(|router| router.is_reachable(Instant::now())).await;
    }

    /// Resolves once the feed is open and has credit.
    pub async fn credit(self: &Arc<Self>) {
        self.wait_until(|router| router.feed_sender.is_ready(Instant::now(), self.window())).await;
    }

    /// Sends a broadcast to peers. Unless `has_waited`, only if the feed is ready for it.
    pub fn publish(
        self: &Arc<Self>,
        outgoing: &OutgoingBroadcast,
        has_waited: bool,
        trace: Option<TraceParent>,
    ) -> bool {
        let now = Instant::now();
        self.update(|TenantRouter { feed_sender, .. }| {
            let is_ready = has_waited || feed_sender.is_ready(now, self.window());
            if is_ready {
                let OutgoingBroadcast { topic, broadcast, .. } = outgoing;
                feed_sender.publish(now, || Message {
                    topic: topic.clone(),
                    broadcast: broadcast.clone(),
                    trace,
                });
            }
            is_ready
        })
    }

    /// Peers get the new entry and lose the old one in one step.
    pub fn share(
        self: &Arc<Self>,
        topic: Topic,
        entry: Arc<Entry>,
        replaces: Option<&Shared>,
    ) -> Shared {
        let number = self.update(|router| {
            replaces.into_iter().for_each(|old| router.remove_entry(old.number));
            router.add_entry(topic, entry)
        });
        Shared { tenant_mesh: self.clone(), number }
    }

    /// Takes the control plane's table, or `None` when that can no longer be trusted.
    pub fn set_routes(self: &Arc<Self>, routes: Option<&[u64]>) {
        self.notify(|router| {
            router.set_routes(routes.map(|routes| routes.iter().copied().map(PeerId).collect()))
        });
    }

    pub fn is_route(&self) -> bool {
        self.interest().is_some()
    }

    pub(crate) fn interest(&self) -> Option<u64> {
        self.state.lock().0.interest()
    }

    pub(crate) fn is_resting(&self) -> bool {
        self.is_resting.load(Ordering::Relaxed)
    }

    /// Whether no peer is owed anything, so that the tenant may be forgotten.
    pub fn is_settled(&self) -> bool {
        let (router, _) = &*self.state.lock();
        router.interest().is_none() && router.feed_sender.is_settled(false)
    }

    pub fn backlog_bytes(&self) -> usize {
        self.state.lock().0.feed_sender.buffered_bytes()
    }

    /// Leaves the mesh.
    pub fn close(self: &Arc<Self>) {
        self.mesh.detach(self);
    }

    pub(crate) fn handle_item(self: &Arc<Self>, peer: PeerId, item: proto::item::Message) {
        self.notify(|router| router.handle_item(peer, item, Instant::now()));
    }

    pub fn handle_tick(self: &Arc<Self>, now: Instant, is_finishing: bool) {
        let paused_sockets = self.hub.waiting(Source::Socket);
        let paused_publishers = paused_sockets + self.hub.waiting(Source::Http);
        let conditions = Conditions {
            sockets: self.usage.connections(),
            paused_sockets,
            paused_publishers,
            is_finishing,
        };
        self.notify(|router| {
            router.handle_tick(now, conditions);
            self.is_resting.store(!router.feed_sender.awaits_ack(), Ordering::Relaxed);
        });
    }

    /// Changes the router in a way that may let a join or a publisher go on.
    pub(crate) fn notify<T>(self: &Arc<Self>, change: impl FnOnce(&mut TenantRouter) -> T) -> T {
        let changed = self.update(change);
        self.changed.notify_waiters();
        changed
    }

    /// Changes the router and acts on the result. The lock is held throughout, so that the hub
    /// gets effects in the order of their causes.
    pub(crate) fn update<T>(self: &Arc<Self>, change: impl FnOnce(&mut TenantRouter) -> T) -> T {
        let (router, charge) = &mut *self.state.lock();
        self.is_resting.store(false, Ordering::Relaxed);
        let changed = change(router);
        charge.resize(router.feed_sender.buffered_bytes());
        self.act(router);
        changed
    }

    fn act(self: &Arc<Self>, router: &mut TenantRouter) {
        if !router.effects.is_empty() {
            router.effects.drain(..).for_each(|effect| self.carry_out(effect));
            if router.has_capacity() && !self.hub.has_capacity(Source::Peer) {
                router.set_capacity(false);
                let tenant_mesh = self.clone();
                self.mesh.spawn(async move {
                    tenant_mesh.hub.capacity(Source::Peer).await;
                    tenant_mesh.update(|router| router.set_capacity(true));
                });
            }
        }
        router.schedule(|peer| self.mesh.schedule(peer, self));
    }

    fn carry_out(&self, effect: Effect) {
        match effect {
            Effect::Deliver(messages) => {
                self.hub.publish_all(messages.into_iter().map(|message| self.receive(message)))
            }
            Effect::Gap(cause) => self.hub.report_gap(cause),
            Effect::Presence(changes) => self.hub.mirror(changes),
            Effect::OthersWait => self.hub.note_others_wait(),
        }
    }

    fn receive(&self, message: Message) -> OutgoingBroadcast {
        if let Some(trace) = &message.trace {
            trace.adopt(
                tracing::info_span!("receive", otel.kind = "consumer", tenant = %self.tenant),
            );
        }
        OutgoingBroadcast::of(message, Source::Peer)
    }

    /// Each tick wakes it too, which is how its conditions' deadlines pass.
    async fn wait_until(self: &Arc<Self>, is_done: impl Fn(&mut TenantRouter) -> bool) {
        loop {
            let changed = self.changed.notified();
            if self.update(&is_done) {
                return;
            }
            changed.await;
        }
    }

    fn window(&self) -> usize {
        if self.budget.is_under_pressure() { UNDER_PRESSURE_WINDOW_BYTES } else { WINDOW_BYTES }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.tenant_mesh.update(|router| router.remove_entry(self.number));
    }
}
