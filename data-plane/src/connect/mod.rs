//! A tenant's database, through its one Connect worker.
//!
//! Every node that serves the tenant has a [`Connect`]. It claims the worker when it is needed, calls
//! it wherever it runs, and follows its stream. If the control plane names this node, it also runs
//! the `worker`. Public broadcast and presence need none of this.

mod calls;
mod follower;
mod jobs;
mod service;
mod worker;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use belfry_proto::{self as proto, Database, WorkerKind};
use belfry_shared::tasks::supervise;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::metrics::WorkerGauges;
use crate::protocol::Interruption;
use crate::tenant::Tenant;
use crate::worker::{Post, RETRY};
use worker::Worker;

pub(crate) use calls::{Asker, Reads, Writes};
pub(crate) use jobs::Jobs;
pub(crate) use service::ConnectService;
pub(crate) use worker::answer;

pub(crate) struct Connect {
    post: Post<Worker>,
    /// Set when a join or a call needs the worker. The tenant's route keeps the need up after that.
    demand: watch::Sender<bool>,
    /// Each call under way holds a clone.
    callers: Arc<()>,
    stream: watch::Sender<StreamState>,
    /// Whether a public channel, and a private one, was joined before this node had the stream.
    early_joins: [AtomicBool; 2],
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

impl Default for Connect {
    fn default() -> Self {
        Self {
            post: Post::new(WorkerKind::Connect),
            demand: watch::Sender::default(),
            callers: Arc::default(),
            stream: watch::Sender::new(StreamState::Starting(None)),
            early_joins: Default::default(),
            tasks: Mutex::default(),
        }
    }
}

impl Connect {
    /// Takes the control plane's word. `database` is `None` for a tenant that has none, or is deleted.
    pub(crate) fn update(
        tenant: &Arc<Tenant>,
        database: Option<Arc<Database>>,
        state: &proto::TenantState,
    ) {
        let connect = &tenant.connect;
        let mut tasks = connect.tasks.lock();
        if database.is_none() {
            if tasks.take().is_some() {
                connect.stream.send_replace(StreamState::Starting(None));
                tenant.hub.report_gap(Interruption::StreamSilent);
            }
        } else if tasks.is_none() {
            let (node, stop, weak) =
                (&tenant.node, CancellationToken::new(), Arc::downgrade(tenant));
            let keeping = async move {
                tokio::join!(
                    supervise(|| keep_claimed(&weak)),
                    supervise(|| follower::follow(&weak))
                )
            };
            node.tasks.spawn(stop.clone().run_until_cancelled_owned(keeping));
            *tasks = Some(stop.drop_guard());
        }
        connect.post.update(tenant, database, state, Worker::start);
    }

    pub(crate) fn has_database(&self) -> bool {
        self.post.has_database()
    }

    /// The nodes that hold the tenant's clients.
    pub(crate) fn routes(&self) -> Vec<u64> {
        self.post.routes()
    }

    /// `None` unless the worker runs here.
    pub(crate) fn gauges(&self) -> Option<WorkerGauges> {
        self.post.local().map(|worker| worker.term.gauges(worker.is_failing()))
    }

    /// Gives the stream until `patience` after it was first wanted to start, unless it is known to fail.
    pub(crate) async fn stream_started(&self, patience: Duration) {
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
            let _ = tokio::time::timeout_at(since + patience, started).await;
        }
    }

    /// For a channel that will not be told when the stream starts. If it has not yet, the channel is
    /// interrupted then, if it may have missed something.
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

    fn note_demand(&self) {
        self.post.note_trace();
        self.demand.send_if_modified(|demand| !std::mem::replace(demand, true));
    }
}

/// Claims the worker whenever it is needed here and has no place. These tasks hold their tenant only
/// for a moment, so that an idle one can be forgotten.
async fn keep_claimed(weak: &Weak<Tenant>) -> Option<()> {
    let tenant = weak.upgrade()?;
    let (mut demand, mut placement) =
        (tenant.connect.demand.subscribe(), tenant.connect.post.placement.subscribe());
    let node = tenant.node.clone();
    drop(tenant);
    loop {
        demand.wait_for(|&demand| demand).await.ok()?;
        let is_placed = placement.wait_for(|placement| placement.worker.is_none());
        let is_unplaced =
            tokio::time::timeout(node.settings.timings.heartbeat, is_placed).await.is_ok();
        let is_wanted = {
            let tenant = weak.upgrade()?;
            let is_wanted =
                tenant.usage.connections() > 0 || Arc::strong_count(&tenant.connect.callers) > 1;
            tenant.connect.demand.send_if_modified(|demand| {
                !is_wanted && !tenant.port.is_route() && std::mem::take(demand)
            });
            is_wanted
        };
        if is_unplaced && is_wanted {
            let tenant = weak.upgrade()?;
            tenant.connect.post.claim(&tenant).await;
        }
        sleep(RETRY).await;
    }
}
