//! The leader's conversations with nodes: which tenants each follows, and what it is still owed.
//!
//! A change only marks its subject as stale in each session, and the session sends the state as it
//! is by then. So a slow node costs no more memory than a quick one.
//!
//! The followers are locked before anything in a mailbox.

mod disconnect;
mod followers;
mod listen;
mod mailbox;
mod reported;
mod service;
mod session;
#[cfg(test)]
mod simulation;
mod tell;

use std::sync::Arc;
use std::time::Duration;

use belfry_proto::{Job, JobResult};
use belfry_shared::jwt::SecretDigest;
use belfry_shared::tenant::TenantId;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::state::{Change, NodeId};
use followers::Followers;
use mailbox::Mailbox;
use session::Session;

pub(crate) use service::ControlService;

/// Jobs that one node may have been asked for and not have answered.
const MAX_JOBS: usize = 1_000;

#[derive(Default)]
pub(crate) struct Sessions {
    /// Oldest first.
    mailboxes: Mutex<Vec<Arc<Mailbox>>>,
    followers: Mutex<Followers>,
}

impl Sessions {
    fn open(&self, node: NodeId, metrics_secret: Option<SecretDigest>) -> Arc<Mailbox> {
        let mailbox = Arc::new(Mailbox::new(node, metrics_secret));
        self.mailboxes.lock().push(mailbox.clone());
        mailbox
    }

    fn close(&self, mailbox: &Arc<Mailbox>) {
        self.mailboxes.lock().retain(|other| !Arc::ptr_eq(other, mailbox));
        let followed = std::mem::take(&mut *mailbox.followed.lock());
        let mut followers = self.followers.lock();
        followed.iter().for_each(|tenant| followers.remove(tenant.as_str(), mailbox));
    }

    /// Its latest session's.
    fn of_node(&self, node: &NodeId) -> Option<Arc<Mailbox>> {
        self.mailboxes.lock().iter().rfind(|mailbox| mailbox.node == *node).cloned()
    }

    /// `None` if the node has no session, has too many jobs, or loses its session meanwhile.
    pub(crate) async fn run_job(&self, node: &NodeId, job: Job) -> Option<JobResult> {
        let (answer, answered) = oneshot::channel();
        {
            let mailbox = self.of_node(node)?;
            let mut askers = mailbox.askers.lock();
            if askers.len() >= MAX_JOBS {
                return None;
            }
            askers.insert(job.id, answer);
            mailbox.owe(|owed| owed.jobs.push(job));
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
                mailbox.owe(|owed| owed.cluster = true);
            }
        }
    }

    pub(crate) fn handle_change(&self, change: &Change) {
        match change {
            // Only a follower installs snapshots, and nodes watch the leader.
            Change::Everything => {}
            Change::Tenant(id) => {
                for mailbox in self.followers.lock().mailboxes(id) {
                    mailbox.owe(|owed| owed.tenants.insert(id.clone()));
                }
            }
            Change::Routes { tenant, worker_nodes } => {
                self.followers.lock().handle_routes(tenant, worker_nodes);
            }
            Change::Assigned(id, node) => {
                if let Some(mailbox) = self.of_node(node) {
                    mailbox.owe(|owed| owed.assigned.insert(id.clone()));
                }
            }
            Change::Cluster => {
                for mailbox in self.mailboxes.lock().iter() {
                    mailbox.owe(|owed| owed.cluster = true);
                }
            }
        }
    }

    /// Waits until the tenant's nodes have acted on all they were owed, so that an operator's next
    /// request sees this one's effect.
    pub(crate) async fn settle(&self, tenant: &TenantId, patience: Duration) {
        let mailboxes: Vec<_> = self.followers.lock().mailboxes(tenant).cloned().collect();
        let receipts = join_all(mailboxes.into_iter().map(Mailbox::ask_receipt));
        if tokio::time::timeout(patience, receipts).await.is_err() {
            tracing::warn!(%tenant, "a node has not yet confirmed a change");
        }
    }
}
