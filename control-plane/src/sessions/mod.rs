//! The leader's conversations with nodes: which tenants each follows, and what it is still owed.
//!
//! A change only marks its tenant as stale in each session, and the session sends the state as it
//! is by then. So a slow node costs no more memory than a quick one.

mod service;

use std::collections::HashSet;
use std::sync::{Arc, Weak};
use std::time::Duration;

use belfry_proto::DisconnectUser;
use belfry_shared::tenant::TenantId;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use crate::state::Change;

pub(crate) use service::ControlService;

/// Disconnects that may wait for one node. Each admin call waits for the node, so few ever do.
const MAX_WAITING_DISCONNECTS: usize = 10_000;

#[derive(Default)]
pub(crate) struct Sessions(Mutex<Vec<Weak<Session>>>);

#[derive(Default)]
struct Session {
    followed: Mutex<HashSet<TenantId>>,
    owed: Mutex<Owed>,
    has_owed: Notify,
    /// The last receipt that the node returned.
    receipt: watch::Sender<u64>,
}

#[derive(Default)]
struct Owed {
    stale: HashSet<TenantId>,
    disconnects: Vec<DisconnectUser>,
    /// Sent after the rest, whenever it has grown.
    receipt: u64,
}

impl Sessions {
    fn open(&self) -> Arc<Session> {
        let session = Arc::default();
        let mut sessions = self.0.lock();
        sessions.retain(|known| known.strong_count() > 0);
        sessions.push(Arc::downgrade(&session));
        session
    }

    fn following(&self, tenant: &TenantId) -> Vec<Arc<Session>> {
        let sessions = self.0.lock();
        let live = sessions.iter().filter_map(Weak::upgrade);
        live.filter(|session| session.followed.lock().contains(tenant)).collect()
    }

    pub(crate) fn handle_change(&self, change: &Change) {
        let Change::Tenant(id) = change;
        for session in self.following(id) {
            session.owe(|owed| owed.stale.insert(id.clone()));
        }
    }

    pub(crate) fn disconnect_user(&self, tenant: &TenantId, sub: &str) {
        for session in self.following(tenant) {
            session.owe(|owed| {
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
        let ask = |session: Arc<Session>| {
            let asked = session.owe(|owed| {
                owed.receipt += 1;
                owed.receipt
            });
            let mut returned = session.receipt.subscribe();
            // An error means that the session ended, and its node will ask for everything again.
            async move { drop(returned.wait_for(|&receipt| receipt >= asked).await) }
        };
        let receipts = futures_util::future::join_all(self.following(tenant).into_iter().map(ask));
        if tokio::time::timeout(patience, receipts).await.is_err() {
            tracing::warn!(%tenant, "a node has not yet confirmed a change");
        }
    }
}

impl Session {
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
