//! The leader's conversations with nodes: which tenants each follows, and what it is still owed.
//!
//! A change only marks its subject as stale in each session, and the session sends the state as it
//! is by then. So a slow node costs no more memory than a quick one.

mod listen;
mod service;
mod tell;

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Weak};
use std::time::Duration;

use belfry_proto::{DisconnectUser, Job, JobResult};
use belfry_shared::tenant::TenantId;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot, watch};

use crate::leader::Term;
use crate::member::{Member, WriteError};
use crate::state::{Change, NodeId, NodeState};

pub(crate) use service::ControlService;

/// Disconnects that may wait for one node. Each admin call waits for the node, so few ever do.
const MAX_WAITING_DISCONNECTS: usize = 10_000;

/// Jobs that one node may have been asked for and not have answered.
const MAX_JOBS: usize = 1_000;

/// Between looks for a node that has no session just now.
const POLL: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(crate) struct Sessions(Mutex<Vec<Weak<Mailbox>>>);

/// The part of a session that the rest of the member reaches.
#[derive(Default)]
struct Mailbox {
    node: Option<NodeId>,
    jobs: Mutex<HashMap<u64, oneshot::Sender<JobResult>>>,
    followed: Mutex<HashSet<TenantId>>,
    owed: Mutex<Owed>,
    has_owed: Notify,
    /// Tenants whose usage has changed elsewhere. They wait for the next heartbeat's reply.
    stale_usage: Mutex<HashSet<TenantId>>,
    /// The last receipt that the node returned.
    receipt: watch::Sender<u64>,
}

#[derive(Default)]
struct Owed {
    cluster: bool,
    tenants: HashSet<TenantId>,
    assigned: HashSet<TenantId>,
    disconnects: Vec<DisconnectUser>,
    jobs: Vec<Job>,
    heartbeat_reply: bool,
    /// Sent after the rest, whenever it has grown.
    receipt: u64,
}

struct Session {
    id: u64,
    node: NodeId,
    member: Arc<Member>,
    term: Arc<Term>,
    mailbox: Arc<Mailbox>,
}

impl Sessions {
    fn open(&self, node: NodeId) -> Arc<Mailbox> {
        let mailbox = Arc::new(Mailbox { node: Some(node), ..Mailbox::default() });
        let mut mailboxes = self.0.lock();
        mailboxes.retain(|known| known.strong_count() > 0);
        mailboxes.push(Arc::downgrade(&mailbox));
        mailbox
    }

    fn all(&self) -> Vec<Arc<Mailbox>> {
        self.0.lock().iter().filter_map(Weak::upgrade).collect()
    }

    /// Its latest session's.
    fn of_node(&self, node: &NodeId) -> Option<Arc<Mailbox>> {
        self.all().into_iter().rfind(|mailbox| mailbox.node.as_ref() == Some(node))
    }

    /// `None` if the node has no session, has too many jobs, or loses its session meanwhile.
    pub(crate) async fn run_job(&self, node: &NodeId, job: Job) -> Option<JobResult> {
        let (answer, answered) = oneshot::channel();
        {
            let mailbox = self.of_node(node)?;
            let mut jobs = mailbox.jobs.lock();
            if jobs.len() >= MAX_JOBS {
                return None;
            }
            jobs.insert(job.id, answer);
            mailbox.owe(|owed| owed.jobs.push(job));
        }
        answered.await.ok()
    }

    fn following<'a>(&self, tenant: &'a TenantId) -> impl Iterator<Item = Arc<Mailbox>> + use<'a> {
        self.all().into_iter().filter(|mailbox| mailbox.followed.lock().contains(tenant))
    }

    pub(crate) fn handle_change(&self, change: &Change) {
        match change {
            Change::Tenant(id) => {
                for mailbox in self.following(id) {
                    mailbox.owe(|owed| owed.tenants.insert(id.clone()));
                }
            }
            Change::Assigned(id, node) => {
                self.of_node(node)
                    .map(|mailbox| mailbox.owe(|owed| owed.assigned.insert(id.clone())));
            }
            Change::Cluster => {
                self.all().iter().for_each(|mailbox| mailbox.owe(|owed| owed.cluster = true))
            }
        }
    }

    fn handle_usage(&self, tenants: &[TenantId], reported_by: &Arc<Mailbox>) {
        for mailbox in self.all().iter().filter(|mailbox| !Arc::ptr_eq(mailbox, reported_by)) {
            let followed = mailbox.followed.lock();
            mailbox
                .stale_usage
                .lock()
                .extend(tenants.iter().filter(|&id| followed.contains(id)).cloned());
        }
    }

    /// Waits until the tenant's nodes have acted on all they were owed, so that an operator's next
    /// request sees this one's effect.
    pub(crate) async fn settle(&self, tenant: &TenantId, patience: Duration) {
        let receipts =
            futures_util::future::join_all(self.following(tenant).map(Mailbox::ask_receipt));
        if tokio::time::timeout(patience, receipts).await.is_err() {
            tracing::warn!(%tenant, "a node has not yet confirmed a change");
        }
    }
}

impl Member {
    /// An event, and not state that a node could catch up on. So every node that is not down must
    /// confirm it, also one that is between sessions, as all are after an election.
    pub(crate) async fn disconnect_user(
        &self,
        tenant: &TenantId,
        sub: &str,
    ) -> Result<(), WriteError> {
        let timings = &self.settings.timings;
        let tell = async |node: NodeId| {
            let telling = async {
                while self.replica.state().node(&node).is_some() {
                    let Some(mailbox) = self.sessions.of_node(&node) else {
                        tokio::time::sleep(POLL).await;
                        continue;
                    };
                    mailbox.owe(|owed| {
                        if owed.disconnects.len() < MAX_WAITING_DISCONNECTS {
                            owed.disconnects.push(DisconnectUser {
                                tenant: tenant.to_string(),
                                sub: sub.to_owned(),
                            });
                        }
                    });
                    if tokio::time::timeout(timings.receipt, mailbox.ask_receipt()).await
                        == Ok(true)
                    {
                        return;
                    }
                }
            };
            let told = tokio::time::timeout(timings.node_down + 2 * timings.receipt, telling).await;
            told.map_err(|_| WriteError::Unconfirmed(node.name.clone()))
        };
        let nodes: Vec<_> = {
            let state = self.replica.state();
            state
                .nodes
                .values()
                .filter(|node| node.state != NodeState::Down)
                .map(|node| node.id.clone())
                .collect()
        };
        futures_util::future::join_all(nodes.into_iter().map(tell)).await.into_iter().collect()
    }
}

impl Mailbox {
    /// Resolves once the node has acted on all that it is owed now, or to false if its session ends.
    fn ask_receipt(self: Arc<Self>) -> impl Future<Output = bool> {
        let asked = self.owe(|owed| {
            owed.receipt += 1;
            owed.receipt
        });
        let mut returned = self.receipt.subscribe();
        async move { returned.wait_for(|&receipt| receipt >= asked).await.is_ok() }
    }

    fn owe<T>(&self, add: impl FnOnce(&mut Owed) -> T) -> T {
        let added = add(&mut self.owed.lock());
        self.has_owed.notify_one();
        added
    }

    fn take_owed(&self) -> Owed {
        let mut owed = self.owed.lock();
        let receipt = owed.receipt;
        std::mem::replace(&mut owed, Owed { receipt, ..Owed::default() })
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let fallen = self.term.vitals.lock().close_session(&self.node, self.id);
        self.member.sessions.handle_usage(&fallen, &self.mailbox);
    }
}
