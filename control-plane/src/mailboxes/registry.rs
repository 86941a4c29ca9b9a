//! The mailboxes of all open sessions, and what each change puts in them.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use belfry_proto::{Job, JobResult};
use belfry_shared::jwt::SecretDigest;
use belfry_shared::tenant::TenantId;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::consumers::Consumers;
use super::mailbox::Mailbox;
use crate::state::{Change, NodeId};

/// Jobs that one node may have been asked for and not have answered.
const MAX_JOBS: usize = 1_000;

#[derive(Default)]
pub(crate) struct Mailboxes {
    /// Oldest first.
    mailboxes: Mutex<Vec<Arc<Mailbox>>>,
    pub(crate) consumers: Mutex<Consumers>,
}

impl Mailboxes {
    pub(crate) fn open(&self, mailbox: Mailbox) -> Arc<Mailbox> {
        let mailbox = Arc::new(mailbox);
        self.mailboxes.lock().push(mailbox.clone());
        mailbox
    }

    pub(crate) fn close(&self, mailbox: &Arc<Mailbox>) {
        self.mailboxes.lock().retain(|other| !Arc::ptr_eq(other, mailbox));
        let followed = std::mem::take(&mut *mailbox.followed.lock());
        let mut consumers = self.consumers.lock();
        followed.iter().for_each(|tenant| consumers.remove(tenant.as_str(), mailbox));
    }

    /// Its latest session's.
    pub(super) fn of_node(&self, node: &NodeId) -> Option<Arc<Mailbox>> {
        self.mailboxes.lock().iter().rfind(|mailbox| mailbox.node == *node).cloned()
    }

    /// The name of one that would admit a revoked token.
    pub(crate) fn node_without_revocations(&self) -> Option<String> {
        let mailboxes = self.mailboxes.lock();
        let found = mailboxes.iter().find(|it| it.ignores_revocations.load(Ordering::Relaxed));
        found.map(|mailbox| mailbox.node.name.clone())
    }

    /// `None` if the node has no session, has too many jobs, or loses its session meanwhile.
    pub(crate) async fn run_job(&self, node: &NodeId, job: Job) -> Option<JobResult> {
        let (answer, answered) = oneshot::channel();
        {
            let mailbox = self.of_node(node)?;
            let mut job_waiters = mailbox.job_waiters.lock();
            if job_waiters.len() >= MAX_JOBS {
                return None;
            }
            job_waiters.insert(job.id, answer);
            mailbox.enqueue(|pending| pending.jobs.push(job));
        }
        answered.await.ok()
    }

    /// A tenant has taken or given up these secrets.
    pub(crate) fn handle_secrets(&self, secrets: &[SecretDigest]) {
        if secrets.is_empty() {
            return;
        }
        for mailbox in self.mailboxes.lock().iter() {
            if mailbox.metrics_secret.is_some_and(|own| secrets.contains(&own)) {
                mailbox.enqueue(|pending| pending.cluster = true);
            }
        }
    }

    pub(crate) fn handle_change(&self, change: &Change) {
        match change {
            // Only a Raft follower installs snapshots, and nodes watch the leader.
            Change::Everything => {}
            Change::Tenant(id) => {
                for mailbox in self.consumers.lock().mailboxes(id) {
                    mailbox.enqueue(|pending| pending.tenants.insert(id.clone()));
                }
            }
            Change::Workers(id) => self.consumers.lock().handle_workers(id),
            Change::Routes { tenant, worker_nodes } => {
                self.consumers.lock().handle_routes(tenant, worker_nodes);
            }
            Change::Assigned(id, node) => {
                if let Some(mailbox) = self.of_node(node) {
                    mailbox.enqueue(|pending| pending.assigned.insert(id.clone()));
                }
            }
            Change::Cluster => {
                for mailbox in self.mailboxes.lock().iter() {
                    mailbox.enqueue(|pending| pending.cluster = true);
                }
            }
        }
    }

    /// Waits until the tenant's nodes have acted on all that was pending, so that an operator's next
    /// request sees this one's effect.
    pub(crate) async fn settle(&self, tenant: &TenantId, timeout: Duration) {
        let mailboxes = self.consumers.lock().mailboxes(tenant).to_vec();
        if !have_settled(mailboxes, timeout).await {
            tracing::warn!(%tenant, "a node has not yet confirmed a change");
        }
    }

    /// The same for every node, after a change to many tenants.
    pub(crate) async fn settle_all(&self, timeout: Duration) {
        let mailboxes = self.mailboxes.lock().clone();
        if !have_settled(mailboxes, timeout).await {
            tracing::warn!("a node has not yet confirmed a change");
        }
    }
}

async fn have_settled(mailboxes: Vec<Arc<Mailbox>>, timeout: Duration) -> bool {
    let receipts = join_all(mailboxes.into_iter().map(Mailbox::ask_receipt));
    tokio::time::timeout(timeout, receipts).await.is_ok()
}
