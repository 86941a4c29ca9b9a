//! Tells every node to close one user's sockets.
//!
//! It is an event, and not state that a node could catch up on. So every node that is not down must
//! confirm it, also one that is between sessions, as all are after an election.

use std::time::Duration;

use belfry_proto::DisconnectUser;
use belfry_shared::tenant::TenantId;
use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use crate::member::{Member, WriteError};
use crate::state::{NodeId, NodeState};

/// Disconnects that may wait for one node. Each admin call waits for the node, so few ever do.
const MAX_WAITING: usize = 10_000;

/// Between looks for a node that has no session just now.
const POLL: Duration = Duration::from_millis(50);

impl Member {
    pub(crate) async fn disconnect_user(
        &self,
        tenant: &TenantId,
        sub: &str,
    ) -> Result<(), WriteError> {
        let user = DisconnectUser { tenant: tenant.to_string(), sub: sub.to_owned() };
        let patience = self.settings.timings.node_down + 2 * self.settings.timings.receipt;
        let nodes: Vec<_> = {
            let state = self.replica.state();
            let live = state.nodes.values().filter(|node| node.state != NodeState::Down);
            live.map(|node| node.id.clone()).collect()
        };
        let tell = async |node: NodeId| {
            let told = timeout(patience, self.disconnect_on(&node, &user)).await;
            told.map_err(|_| WriteError::Unconfirmed(node.name))
        };
        join_all(nodes.into_iter().map(tell)).await.into_iter().collect()
    }

    /// Returns once the node has confirmed it, or is down.
    async fn disconnect_on(&self, node: &NodeId, user: &DisconnectUser) {
        while self.replica.state().node(node).is_some() {
            let Some(mailbox) = self.sessions.of_node(node) else {
                sleep(POLL).await;
                continue;
            };
            mailbox.owe(|owed| {
                if owed.disconnects.len() < MAX_WAITING {
                    owed.disconnects.push(user.clone());
                }
            });
            if timeout(self.settings.timings.receipt, mailbox.ask_receipt()).await == Ok(true) {
                return;
            }
        }
    }
}
