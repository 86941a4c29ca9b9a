//! Tells every node to close one user's sockets.
//!
//! It is an event, and not state that a node could catch up on. So every node that is not down must
//! confirm it, also one that is between sessions, as all are after an election.

use std::time::Duration;

use belfry_proto::DisconnectUser;
use belfry_shared::tenant::TenantId;
use belfry_shared::timings::Timings;
use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use super::registry::Mailboxes;
use crate::consensus::WriteError;
use crate::state::{NodeId, NodeState};
use crate::store::Replica;

/// Disconnects that may wait for one node. Each admin call waits for the node, so few ever do.
const MAX_WAITING: usize = 10_000;

/// Between polls for a node that has no session just now.
const POLL: Duration = Duration::from_millis(50);

pub(crate) async fn disconnect_user(
    mailboxes: &Mailboxes,
    replica: &Replica,
    timings: &Timings,
    tenant: &TenantId,
    sub: &str,
) -> Result<(), WriteError> {
    let limit = timings.node_down + 2 * timings.receipt;
    let nodes: Vec<_> = {
        let state = replica.state();
        let live = state.nodes.values().filter(|node| node.state != NodeState::Down);
        live.map(|node| node.id.clone()).collect()
    };
    let tell = async |node: NodeId| {
        let told =
            timeout(limit, disconnect_on(mailboxes, replica, timings, &node, tenant, sub)).await;
        told.map_err(|_| WriteError::Unconfirmed(node.name))
    };
    join_all(nodes.into_iter().map(tell)).await.into_iter().collect()
}

/// Returns once the node has confirmed it, or is down.
async fn disconnect_on(
    mailboxes: &Mailboxes,
    replica: &Replica,
    timings: &Timings,
    node: &NodeId,
    tenant: &TenantId,
    sub: &str,
) {
    let user = DisconnectUser { tenant: tenant.to_string(), sub: sub.to_owned() };
    while replica.state().node(node).is_some() {
        let Some(mailbox) = mailboxes.of_node(node) else {
            sleep(POLL).await;
            continue;
        };
        mailbox.enqueue(|pending| {
            // It may not follow the tenant again yet, and must know of a revocation before it confirms.
            pending.tenants.insert(tenant.clone());
            if pending.disconnects.len() < MAX_WAITING {
                pending.disconnects.push(user.clone());
            }
        });
        if timeout(timings.receipt, mailbox.ask_receipt()).await == Ok(true) {
            return;
        }
    }
}
