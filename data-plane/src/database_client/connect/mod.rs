//! This node's side of the Connect worker.
//!
//! It claims the worker when it is needed, makes `calls` to it, and has a `consumer` on its stream
//! of `realtime.messages`. Public broadcast and presence need none of this.

mod calls;
mod consumer;
mod early_joins;
mod topics;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use belfry_fanout::Hub;
use belfry_mesh::{HeldTopic, Mesh, TenantMesh};
use belfry_proto::{Position, WorkerKind};
use belfry_protocol::Interruption;
use belfry_shared::tasks::supervise;
use belfry_workers::{Context, RETRY, Supervisor};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::locator::Locator;
use topics::StreamTopics;

pub(crate) use calls::{Principal, Reads, Replayed, Writes};

pub(crate) struct Connect {
    tenant: Arc<Context>,
    hub: Hub,
    tenant_mesh: Arc<TenantMesh>,
    locator: Locator,
    /// Set when a join or a call needs the worker. The tenant's route keeps the need up after that.
    demand: watch::Sender<bool>,
    /// Those under way.
    calls: AtomicUsize,
    stream: watch::Sender<StreamState>,
    /// All before it has gone to the hub.
    position: watch::Sender<Option<Position>>,
    topics: StreamTopics,
    /// Whether a public channel, and a private one, was joined before this node had the stream.
    early_joins: [AtomicBool; 2],
    /// The stream runs, after such a public one.
    has_started_late: Notify,
    /// Stops the tasks when the tenant goes, or loses its database.
    tasks: Mutex<Option<DropGuard>>,
}

/// Of this node's following of `realtime.messages`.
#[derive(Clone, Copy, PartialEq)]
enum StreamState {
    /// Since when it has been wanted, if it is.
    Starting(Option<Instant>),
    Live,
    /// It is not worth waiting for.
    Down,
}

impl Connect {
    pub(crate) fn new(
        tenant: Arc<Context>,
        (hub, tenant_mesh): (Hub, Arc<TenantMesh>),
        local: Arc<Supervisor>,
        mesh: Arc<Mesh>,
    ) -> Self {
        Self {
            locator: Locator::new(WorkerKind::Connect, tenant.clone(), local, mesh),
            tenant,
            hub,
            tenant_mesh,
            demand: watch::Sender::default(),
            calls: AtomicUsize::new(0),
            stream: watch::Sender::new(StreamState::Starting(None)),
            position: watch::Sender::default(),
            topics: StreamTopics::new(),
            early_joins: Default::default(),
            has_started_late: Notify::new(),
            tasks: Mutex::default(),
        }
    }

    /// After the control plane has spoken of the tenant.
    pub(crate) fn handle_placement(self: &Arc<Self>) {
        self.locator.handle_placement();
        if !self.has_database() {
            return self.stop();
        }
        self.tasks.lock().get_or_insert_with(|| {
            let (stop, connect) = (CancellationToken::new(), self.clone());
            let keeping = async move {
                let following = supervise(|| consumer::follow(&connect));
                tokio::join!(supervise(|| connect.keep_claimed()), following)
            };
            self.tenant.host.tasks.spawn(stop.clone().run_until_cancelled_owned(keeping));
            stop.drop_guard()
        });
    }

    pub(crate) fn stop(&self) {
        if self.tasks.lock().take().is_some() {
            self.stream.send_replace(StreamState::Starting(None));
            self.position.send_replace(None);
            self.topics.set_followed(None);
            self.hub.report_gap(Interruption::StreamSilent);
        }
    }

    pub(crate) fn has_database(&self) -> bool {
        self.tenant.has_database()
    }

    /// Gives the stream until `time_limit` after it was first wanted to start,
    /// unless it is known to fail.
    pub(crate) async fn stream_started(&self, time_limit: Duration) {
        if !self.has_database() {
            return;
        }
        self.note_demand();
        let mut since = None;
        self.stream.send_if_modified(|state| {
            if let StreamState::Starting(wanted_at) = state {
                since = Some(*wanted_at.get_or_insert_with(Instant::now));
            }
            false
        });
        if let Some(since) = since {
            let mut stream = self.stream.subscribe();
            let started = stream.wait_for(|state| !matches!(state, StreamState::Starting(_)));
            let _ = tokio::time::timeout_at(since + time_limit, started).await;
        }
    }

    /// Resolves once the stream brings the topic, or the worker has had its chance to say so.
    pub(crate) async fn topic_streamed(&self, topic: &HeldTopic) {
        self.topics.wait_for(topic.version).await;
    }

    /// Before a join is acknowledged. From here on, none of the topic's events is left out.
    pub(crate) fn note_join(&self, topic: &HeldTopic) {
        self.topics.note_join(topic.version);
    }

    /// For a channel that will not be told when the stream starts. If it has not yet, the channel
    /// is interrupted then, if it may have missed something.
    pub(crate) fn note_trusting_join(&self, is_private: bool) {
        if self.has_database() && !self.is_stream_live() {
            self.early_joins[usize::from(is_private)].store(true, Ordering::Relaxed);
        }
    }

    pub(crate) fn is_stream_live(&self) -> bool {
        *self.stream.borrow() == StreamState::Live
    }

    /// Resolves once every later commit to `realtime.messages` will reach this node, or be told of.
    pub(crate) async fn stream_live(&self) {
        let _ = self.stream.subscribe().wait_for(|state| *state == StreamState::Live).await;
    }

    /// `None` until the stream has run.
    pub(crate) fn position(&self) -> Option<Position> {
        *self.position.borrow()
    }

    /// Resolves once the hub has been given all before `end`, or a gap in its place. `end` has a
    /// stream id that this node has had, and the next one follows all of that.
    pub(crate) async fn reached(&self, end: Position) {
        let is_past = |own: Position| {
            own.stream_id != end.stream_id || (own.lsn, own.index) >= (end.lsn, end.index)
        };
        let _ = self.position.subscribe().wait_for(|own| own.is_some_and(is_past)).await;
    }

    fn note_demand(&self) {
        self.locator.note_trace();
        self.demand.send_if_modified(|demand| !std::mem::replace(demand, true));
    }

    /// Claims the worker whenever it is needed here and has no place.
    async fn keep_claimed(&self) {
        let (mut demand, mut placement) = (self.demand.subscribe(), self.locator.placement());
        while demand.wait_for(|&demand| demand).await.is_ok() {
            let unplaced = placement.wait_for(|placement| placement.worker.is_none());
            let is_unplaced = timeout(self.tenant.host.timings.heartbeat, unplaced).await.is_ok();
            let is_wanted = || {
                self.tenant.usage.connections() > 0
                    || self.calls.load(Ordering::Relaxed) > 0
                    || self.tenant_mesh.has_channels()
            };
            if !is_wanted() && !self.tenant_mesh.is_route() {
                // Asked again under the lock, or a demand of this very moment would be lost.
                self.demand.send_if_modified(|demand| {
                    *demand = is_wanted();
                    !*demand
                });
            } else if is_unplaced && is_wanted() {
                self.locator.claim().await;
            }
            sleep(RETRY).await;
        }
    }
}
