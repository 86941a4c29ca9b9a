//! Postgres Changes: a tenant's tables, as each subscriber's own `SELECT` would show them.
//!
//! Every node keeps its channels' `subscriptions`, and its `follower` states them to the tenant's
//! one `worker`. That reads the WAL, has `check` decide who may see what, and sends each node only
//! its own subscribers' changes.

mod binding;
mod check;
mod filter;
mod follower;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod fuzz;
mod lane;
mod service;
mod subscriptions;
mod worker;

use std::sync::Arc;
use std::time::Duration;

use belfry_proto::{self as proto, Database, WorkerKind};
use belfry_shared::tasks::supervise;
use parking_lot::Mutex;
use serde_json::{Map, Value};
use tokio::sync::{Notify, watch};
use tokio::time::timeout;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::hub::Subscription;
use crate::metrics::WorkerGauges;
use crate::protocol::{Bindings, Interruption};
use crate::tenant::Tenant;
use crate::worker::{Post, Stall};
use subscriptions::Subscriptions;
use worker::Worker;

pub(crate) use check::{Checking, explain, how_checked};
pub(crate) use service::ChangesService;
pub(crate) use subscriptions::Progress;

pub(crate) struct Changes {
    post: Post<Worker>,
    subscriptions: Mutex<Subscriptions>,
    /// Whether there is any subscription.
    demand: watch::Sender<bool>,
    /// There is something to tell the worker.
    has_news: Notify,
    /// Stops the follower when the tenant goes, or loses its database.
    follower: Mutex<Option<DropGuard>>,
}

/// A channel's hold on its subscription, which ends with it.
pub(crate) struct Watch {
    tenant: Arc<Tenant>,
    key: u64,
    pub(crate) bindings: Arc<Bindings>,
    pub(crate) progress: watch::Receiver<Progress>,
}

impl Default for Changes {
    fn default() -> Self {
        Self {
            post: Post::new(WorkerKind::Changes),
            subscriptions: Mutex::default(),
            demand: watch::Sender::default(),
            has_news: Notify::new(),
            follower: Mutex::default(),
        }
    }
}

impl Changes {
    /// Takes the control plane's word. `database` is `None` for a tenant that has none, or is deleted.
    pub(crate) fn update(
        tenant: &Arc<Tenant>,
        database: Option<Arc<Database>>,
        state: &proto::TenantState,
    ) {
        let changes = &tenant.changes;
        let mut follower = changes.follower.lock();
        if database.is_none() {
            *follower = None;
            let ended = changes.edit(|subscriptions| subscriptions.remove_if(|_| true));
            tenant.hub.report_missed(ended, Interruption::ChangesSilent);
        } else if follower.is_none() {
            let stop = CancellationToken::new();
            let weak = Arc::downgrade(tenant);
            let following = supervise(move || follower::follow(weak.clone()));
            tenant.node.tasks.spawn(stop.clone().run_until_cancelled_owned(following));
            *follower = Some(stop.drop_guard());
        }
        changes.post.update(tenant, database, state, Worker::start);
    }

    /// The bindings of this node's channels.
    pub(crate) fn bindings(&self) -> usize {
        self.subscriptions.lock().bindings()
    }

    /// `None` unless the worker runs here.
    pub(crate) fn gauges(&self) -> Option<WorkerGauges> {
        self.post.local().map(|worker| worker.term.gauges(worker.trouble().is_some()))
    }

    /// Why the worker cannot work, if it runs here.
    pub(crate) fn trouble(&self) -> Option<String> {
        Some(self.post.local()?.trouble()?.to_string())
    }

    pub(crate) fn stall(&self) -> Option<Stall> {
        self.post.local()?.term.stall()
    }

    /// Resolves once no worker has been placed for `span`.
    pub(crate) async fn until_vacant_for(&self, span: Duration) {
        until_steady(&self.post.placement, span, |placement| placement.worker.is_none()).await;
    }

    fn edit<T>(&self, edit: impl FnOnce(&mut Subscriptions) -> T) -> T {
        let mut subscriptions = self.subscriptions.lock();
        let (outcome, is_needed) = (edit(&mut subscriptions), !subscriptions.is_empty());
        self.demand.send_if_modified(|demand| std::mem::replace(demand, is_needed) != is_needed);
        self.has_news.notify_one();
        outcome
    }
}

impl Watch {
    /// What it is told and sent goes to `subscription` through the hub, which must be listening.
    pub(crate) fn start(
        tenant: Arc<Tenant>,
        subscription: Subscription,
        bindings: Arc<Bindings>,
        claims: String,
    ) -> Self {
        tenant.changes.post.note_trace();
        let (key, progress) = tenant
            .changes
            .edit(|subscriptions| subscriptions.insert(subscription, bindings.clone(), claims));
        Self { tenant, key, bindings, progress }
    }

    /// No change that this node has not had yet is judged under the old claims.
    pub(crate) fn renew(&mut self, claims: String) {
        self.key = self.tenant.changes.edit(|subscriptions| subscriptions.renew(self.key, claims));
    }

    /// For a join that is answered early: its channel is sent nothing of what is served, since it is
    /// about to be interrupted. False if the report has come after all.
    pub(crate) fn hold_for_rejoin(&self) -> bool {
        self.tenant.changes.subscriptions.lock().hold(self.key)
    }

    /// Hands it to a rejoin, unless that asks for something else or the subscription has ended.
    pub(crate) fn move_to(
        self,
        subscription: &Subscription,
        bindings: &Bindings,
        claims: &str,
    ) -> Option<Self> {
        let Tenant { changes, hub, .. } = &*self.tenant;
        let is_same = *self.bindings == *bindings && !bindings.has_snapshot();
        let has_moved =
            is_same && changes.subscriptions.lock().move_to(self.key, subscription, claims, hub);
        has_moved.then_some(self)
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.tenant.changes.edit(|subscriptions| subscriptions.remove(self.key));
    }
}

/// Without the times and ids in which two tokens of one user differ.
pub(crate) fn lasting_claims(claims: &str) -> Map<String, Value> {
    let mut claims: Map<_, _> = serde_json::from_str(claims).unwrap_or_default();
    claims.retain(|name, _| !["exp", "iat", "nbf", "jti", "session_id"].contains(&name.as_str()));
    claims
}

/// Resolves once `holds` has been true for `span` on end.
async fn until_steady<T>(value: &watch::Sender<T>, span: Duration, holds: impl Fn(&T) -> bool) {
    let mut value = value.subscribe();
    while value.wait_for(&holds).await.is_ok()
        && timeout(span, value.wait_for(|now| !holds(now))).await.is_ok()
    {}
}
