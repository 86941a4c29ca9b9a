//! The part of a session that the rest of the member reaches: what its node is still owed.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use belfry_proto::{DisconnectUser, Job, JobResult};
use belfry_shared::jwt::SecretDigest;
use belfry_shared::tenant::TenantId;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot, watch};

use crate::state::NodeId;

pub(super) struct Mailbox {
    pub(super) node: NodeId,
    /// Of the node's `/metrics`. It is told whether a tenant has the same.
    pub(super) metrics_secret: Option<SecretDigest>,
    pub(super) followed: Mutex<HashSet<TenantId>>,
    pub(super) owed: Mutex<Owed>,
    pub(super) stale: Mutex<Stale>,
    pub(super) has_owed: Notify,
    /// Those who wait for a job's result, by its id.
    pub(super) askers: Mutex<HashMap<u64, oneshot::Sender<JobResult>>>,
    receipts_asked: AtomicU64,
    /// The last receipt that the node returned.
    pub(super) receipt: watch::Sender<u64>,
}

/// To be sent at once.
#[derive(Default)]
pub(super) struct Owed {
    pub(super) cluster: bool,
    pub(super) tenants: HashSet<TenantId>,
    pub(super) assigned: HashSet<TenantId>,
    pub(super) disconnects: Vec<DisconnectUser>,
    pub(super) jobs: Vec<Job>,
    /// With the tenants whose usage it carries.
    pub(super) heartbeat_reply: Option<Vec<TenantId>>,
    pub(super) receipt: Option<u64>,
}

/// Tenants of which the node is told at the pace of its heartbeats.
#[derive(Default)]
pub(super) struct Stale {
    /// Their usage has changed elsewhere.
    pub(super) usage: Vec<TenantId>,
    /// Only their routes have changed. The one that has waited longest is first.
    pub(super) routes: VecDeque<TenantId>,
    /// How many of those have been sent since the last heartbeat's reply.
    pub(super) routes_sent: usize,
}

impl Mailbox {
    pub(super) fn new(node: NodeId, metrics_secret: Option<SecretDigest>) -> Self {
        Self {
            metrics_secret,
            node,
            followed: Mutex::default(),
            owed: Mutex::default(),
            stale: Mutex::default(),
            has_owed: Notify::new(),
            askers: Mutex::default(),
            receipts_asked: AtomicU64::new(0),
            receipt: watch::Sender::default(),
        }
    }

    pub(super) fn owe<T>(&self, add: impl FnOnce(&mut Owed) -> T) -> T {
        let added = add(&mut self.owed.lock());
        self.has_owed.notify_one();
        added
    }

    /// Resolves once the node has acted on all that it is owed now, or to false if its session ends.
    pub(super) fn ask_receipt(self: Arc<Self>) -> impl Future<Output = bool> {
        let next = || self.receipts_asked.fetch_add(1, Ordering::Relaxed) + 1;
        let asked = self.owe(|owed| *owed.receipt.insert(next()));
        let mut returned = self.receipt.subscribe();
        async move { returned.wait_for(|&receipt| receipt >= asked).await.is_ok() }
    }
}
