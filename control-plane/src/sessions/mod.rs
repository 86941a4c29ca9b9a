//! The leader's conversations with nodes: which tenants each follows, and what it is still owed.
//!
//! A change only marks its subject as stale in each session, and the session sends the state as it
//! is by then. So a slow node costs no more memory than a quick one.

mod listen;
mod service;
mod tell;

use std::collections::HashSet;
use std::sync::{Arc, Weak};
use std::time::Duration;

use belfry_proto::DisconnectUser;
use belfry_shared::tenant::TenantId;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use crate::leader::Term;
use crate::member::Member;
use crate::state::{Change, NodeId};

pub(crate) use service::ControlService;

/// Disconnects that may wait for one node. Each admin call waits for the node, so few ever do.
const MAX_WAITING_DISCONNECTS: usize = 10_000;

#[derive(Default)]
pub(crate) struct Sessions(Mutex<Vec<Weak<Mailbox>>>);

/// The part of a session that the rest of the member reaches.
#[derive(Default)]
struct Mailbox {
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
    disconnects: Vec<DisconnectUser>,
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
    fn open(&self) -> Arc<Mailbox> {
        let mailbox = Arc::default();
        let mut mailboxes = self.0.lock();
        mailboxes.retain(|known| known.strong_count() > 0);
        mailboxes.push(Arc::downgrade(&mailbox));
        mailbox
    }

    fn all(&self) -> Vec<Arc<Mailbox>> {
        self.0.lock().iter().filter_map(Weak::upgrade).collect()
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

    pub(crate) fn disconnect_user(&self, tenant: &TenantId, sub: &str) {
        for mailbox in self.following(tenant) {
            mailbox.owe(|owed| {
                if owed.disconnects.len() < MAX_WAITING_DISCONNECTS {
                    let (tenant, sub) = (tenant.to_string(), sub.to_owned());
                    owed.disconnects.push(DisconnectUser { tenant, sub });
                }
            });
        }
    }

    /// Waits until the tenant's nodes have acted on all they were owed, so that an operator's next
    /// request sees this one's effect.
    pub(crate) async fn settle(&self, tenant: &TenantId, patience: Duration) {
        let ask = |mailbox: Arc<Mailbox>| {
            let asked = mailbox.owe(|owed| {
                owed.receipt += 1;
                owed.receipt
            });
            let mut returned = mailbox.receipt.subscribe();
            // An error means that the session ended, and its node will ask for everything again.
            async move { drop(returned.wait_for(|&receipt| receipt >= asked).await) }
        };
        let receipts = futures_util::future::join_all(self.following(tenant).map(ask));
        if tokio::time::timeout(patience, receipts).await.is_err() {
            tracing::warn!(%tenant, "a node has not yet confirmed a change");
        }
    }
}

impl Mailbox {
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
