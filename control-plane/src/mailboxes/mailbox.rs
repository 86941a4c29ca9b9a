//! The part of a session that the rest of the member reaches: what its node is yet to be sent.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use belfry_proto::{DisconnectUser, Job, JobResult};
use belfry_shared::jwt::SecretDigest;
use belfry_shared::tenant::TenantId;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot, watch};

use crate::state::NodeId;

pub(crate) struct Mailbox {
    pub(crate) node: NodeId,
    /// Of the node's `/metrics`. It is told whether a tenant has the same.
    pub(crate) metrics_secret: Option<SecretDigest>,
    /// The node is of a release that would admit a revoked token.
    pub(crate) ignores_revocations: AtomicBool,
    pub(crate) followed: Mutex<HashSet<TenantId>>,
    pub(crate) pending: Mutex<Pending>,
    pub(crate) stale: Mutex<Stale>,
    pub(crate) has_pending: Notify,
    /// Those who wait for a job's result, by its id.
    pub(crate) job_waiters: Mutex<HashMap<u64, oneshot::Sender<JobResult>>>,
    receipts_asked: AtomicU64,
    /// The last receipt that the node returned.
    pub(crate) receipt: watch::Sender<u64>,
}

/// To be sent at once.
#[derive(Default)]
pub(crate) struct Pending {
    pub(crate) cluster: bool,
    pub(crate) tenants: HashSet<TenantId>,
    pub(crate) assigned: HashSet<TenantId>,
    pub(crate) disconnects: Vec<DisconnectUser>,
    pub(crate) jobs: Vec<Job>,
    /// With the tenants whose usage it carries.
    pub(crate) heartbeat_reply: Option<Vec<TenantId>>,
    pub(crate) receipt: Option<u64>,
}

/// Tenants of which the node is told at the pace of its heartbeats.
#[derive(Default)]
pub(crate) struct Stale {
    /// Their usage has changed elsewhere.
    pub(crate) usage: Vec<TenantId>,
    /// Only their routes have changed. The one that has waited longest is first.
    pub(crate) routes: VecDeque<TenantId>,
    /// How many of those have been sent since the last heartbeat's reply.
    pub(crate) routes_sent: usize,
}

impl Mailbox {
    pub(crate) fn new(node: NodeId, metrics_secret: Option<SecretDigest>) -> Self {
        Self {
            metrics_secret,
            node,
            ignores_revocations: AtomicBool::new(false),
            followed: Mutex::default(),
            pending: Mutex::default(),
            stale: Mutex::default(),
            has_pending: Notify::new(),
            job_waiters: Mutex::default(),
            receipts_asked: AtomicU64::new(0),
            receipt: watch::Sender::default(),
        }
    }

    pub(crate) fn enqueue<T>(&self, add: impl FnOnce(&mut Pending) -> T) -> T {
        let added = add(&mut self.pending.lock());
        self.has_pending.notify_one();
        added
    }

    /// Resolves once the node has acted on all that is pending now, or to false if its session ends.
    pub(crate) fn ask_receipt(self: Arc<Self>) -> impl Future<Output = bool> {
        let next = || self.receipts_asked.fetch_add(1, Ordering::Relaxed) + 1;
        let asked = self.enqueue(|pending| *pending.receipt.insert(next()));
        let mut returned = self.receipt.subscribe();
        async move { returned.wait_for(|&receipt| receipt >= asked).await.is_ok() }
    }
}
