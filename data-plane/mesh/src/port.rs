//! A tenant's way onto the mesh: its [`Exchange`], and the carrying out of what that decides.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use belfry_accounting::{Budget, Charge, Usage};
use belfry_fanout::{Hub, Parcel, Source};
use belfry_proto as proto;
use belfry_protocol::Topic;
use belfry_protocol::presence::Entry;
use belfry_protocol::wire::Message;
use belfry_shared::tenant::TenantId;
use belfry_shared::trace::TraceParent;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::exchange::{Conditions, Effect, Exchange};
use crate::feed::WINDOW_BYTES;
use crate::{Mesh, PeerId};

/// A feed's window while its tenant is short of memory.
const STRAINED_WINDOW_BYTES: usize = 256 * 1024;

pub struct Port {
    pub tenant: TenantId,
    /// A tenant sticks to one lane, which keeps its messages in order.
    pub lane: usize,
    mesh: Arc<Mesh>,
    hub: Hub,
    usage: Arc<Usage>,
    budget: Arc<Budget>,
    /// With the memory that its feed holds.
    state: Mutex<(Exchange, Charge)>,
    /// Something happened that a waiting join or publisher may care about.
    changed: Notify,
    /// Nothing has happened since its last tick, and it awaits no acknowledgement.
    is_resting: AtomicBool,
}

/// A presence entry that peers are told of, until this is dropped.
pub struct Shared {
    port: Arc<Port>,
    number: u64,
}

impl Port {
    pub(crate) fn new(
        tenant: TenantId,
        mesh: Arc<Mesh>,
        exchange: Exchange,
        (hub, usage, budget): (Hub, Arc<Usage>, Arc<Budget>),
    ) -> Arc<Self> {
        let (lane, state) =
            (mesh.lane_of(tenant.as_str()), Mutex::new((exchange, budget.reserve(0))));
        Arc::new(Self {
            tenant,
            lane,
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
        self.wait_until(|exchange| exchange.is_reachable(Instant::now())).await;
    }

    /// Resolves once the feed is open and has credit.
    pub async fn credit(self: &Arc<Self>) {
        self.wait_until(|exchange| exchange.origin.is_ready(Instant::now(), self.window())).await;
    }

    /// Sends a broadcast to peers. Unless `has_waited`, only if the feed is ready for it.
    pub fn publish(
        self: &Arc<Self>,
        parcel: &Parcel,
        has_waited: bool,
        trace: Option<TraceParent>,
    ) -> bool {
        let now = Instant::now();
        self.update(|Exchange { origin, .. }| {
            let is_ready = has_waited || origin.is_ready(now, self.window());
            if is_ready {
                let Parcel { topic, broadcast, .. } = parcel;
                origin.publish(now, || Message {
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
        let number = self.update(|exchange| {
            replaces.into_iter().for_each(|old| exchange.remove_entry(old.number));
            exchange.add_entry(topic, entry)
        });
        Shared { port: self.clone(), number }
    }

    /// Takes the control plane's table, or `None` when that can no longer be trusted.
    pub fn set_routes(self: &Arc<Self>, routes: Option<&[u64]>) {
        self.notify(|exchange| {
            exchange.set_routes(routes.map(|routes| routes.iter().copied().map(PeerId).collect()))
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
        let (exchange, _) = &*self.state.lock();
        exchange.interest().is_none() && exchange.origin.is_settled(false)
    }

    pub fn backlog_bytes(&self) -> usize {
        self.state.lock().0.origin.buffered_bytes()
    }

    /// Leaves the mesh.
    pub fn close(self: &Arc<Self>) {
        self.mesh.detach(self);
    }

    pub(crate) fn handle_item(self: &Arc<Self>, peer: PeerId, item: proto::item::Message) {
        self.notify(|exchange| exchange.handle_item(peer, item, Instant::now()));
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
        self.notify(|exchange| {
            exchange.handle_tick(now, conditions);
            self.is_resting.store(!exchange.origin.awaits_ack(), Ordering::Relaxed);
        });
    }

    /// Changes the exchange in a way that may let a join or a publisher go on.
    pub(crate) fn notify<T>(self: &Arc<Self>, change: impl FnOnce(&mut Exchange) -> T) -> T {
        let changed = self.update(change);
        self.changed.notify_waiters();
        changed
    }

    /// Changes the exchange and acts on the result. The lock is held throughout, so that the hub
    /// gets effects in the order of their causes.
    pub(crate) fn update<T>(self: &Arc<Self>, change: impl FnOnce(&mut Exchange) -> T) -> T {
        let (exchange, charge) = &mut *self.state.lock();
        self.is_resting.store(false, Ordering::Relaxed);
        let changed = change(exchange);
        charge.resize(exchange.origin.buffered_bytes());
        self.act(exchange);
        changed
    }

    fn act(self: &Arc<Self>, exchange: &mut Exchange) {
        if !exchange.effects.is_empty() {
            exchange.effects.drain(..).for_each(|effect| self.carry_out(effect));
            if exchange.has_room() && !self.hub.has_room(Source::Peer) {
                exchange.set_room(false);
                let port = self.clone();
                self.mesh.spawn(async move {
                    port.hub.room(Source::Peer).await;
                    port.update(|exchange| exchange.set_room(true));
                });
            }
        }
        exchange.schedule(|peer| self.mesh.schedule(peer, self));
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

    fn receive(&self, message: Message) -> Parcel {
        if let Some(trace) = &message.trace {
            trace.adopt(
                tracing::info_span!("receive", otel.kind = "consumer", tenant = %self.tenant),
            );
        }
        Parcel::of(message, Source::Peer)
    }

    /// Each tick wakes it too, which is how its conditions' deadlines pass.
    async fn wait_until(self: &Arc<Self>, is_done: impl Fn(&mut Exchange) -> bool) {
        loop {
            let changed = self.changed.notified();
            if self.update(&is_done) {
                return;
            }
            changed.await;
        }
    }

    fn window(&self) -> usize {
        if self.budget.is_strained() { STRAINED_WINDOW_BYTES } else { WINDOW_BYTES }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.port.update(|exchange| exchange.remove_entry(self.number));
    }
}
