//! Which sessions follow each tenant, and how soon each hears of a change.

use std::collections::HashMap;
use std::mem::take;
use std::sync::Arc;

use belfry_shared::tenant::TenantId;

use super::mailbox::{Mailbox, Pending};

/// Tenants that a node is sent between two heartbeats for a change of their routes alone. Every node
/// of a tenant both changes them and is told of them, which would grow with the square of the nodes.
/// A sender needs the table only for a peer that it cannot hear, and what that misses is a gap.
pub(crate) const MAX_ROUTE_UPDATES: usize = 256;

#[derive(Default)]
pub(crate) struct Consumers(HashMap<TenantId, Vec<Consumer>>);

/// The flags say that the tenant already waits in the mailbox's `stale`.
struct Consumer {
    mailbox: Arc<Mailbox>,
    has_stale_usage: bool,
    has_stale_routes: bool,
}

impl Consumers {
    pub(crate) fn add(&mut self, tenant: TenantId, mailbox: &Arc<Mailbox>) {
        let entry = self.0.entry(tenant);
        // The one copy of the id that all sessions share.
        let tenant = entry.key().clone();
        if mailbox.followed.lock().insert(tenant.clone()) {
            let mailbox = mailbox.clone();
            let consumer = Consumer { mailbox, has_stale_usage: false, has_stale_routes: false };
            entry.or_default().push(consumer);
        }
        mailbox.enqueue(|pending| pending.tenants.insert(tenant));
    }

    pub(crate) fn remove(&mut self, tenant: &str, mailbox: &Arc<Mailbox>) {
        mailbox.followed.lock().remove(tenant);
        mailbox.pending.lock().tenants.remove(tenant);
        let Some(consumers) = self.0.get_mut(tenant) else { return };
        consumers.retain(|consumer| !consumer.is(mailbox));
        if consumers.is_empty() {
            self.0.remove(tenant);
        }
    }

    pub(crate) fn mailboxes(&self, tenant: &TenantId) -> impl Iterator<Item = &Arc<Mailbox>> {
        self.0.get(tenant).into_iter().flatten().map(|consumer| &consumer.mailbox)
    }

    /// A worker waits for the nodes in the table, so its own node hears at once.
    pub(crate) fn handle_routes(&mut self, tenant: &TenantId, worker_nodes: &[Option<u64>]) {
        for Consumer { mailbox, has_stale_routes, .. } in self.of(tenant) {
            if worker_nodes.contains(&Some(mailbox.node.incarnation)) {
                mailbox.enqueue(|pending| pending.tenants.insert(tenant.clone()));
            } else if !*has_stale_routes {
                *has_stale_routes = true;
                mailbox.stale.lock().routes.push_back(tenant.clone());
                mailbox.has_pending.notify_one();
            }
        }
    }

    pub(crate) fn handle_usage(&mut self, tenants: &[TenantId], reported_by: &Arc<Mailbox>) {
        for tenant in tenants {
            for consumer in self.of(tenant) {
                if !consumer.has_stale_usage && !consumer.is(reported_by) {
                    consumer.has_stale_usage = true;
                    consumer.mailbox.stale.lock().usage.push(tenant.clone());
                }
            }
        }
    }

    /// All that is pending for the node, and what is due of the stale.
    pub(crate) fn take_pending(&mut self, mailbox: &Arc<Mailbox>) -> Pending {
        let mut pending = take(&mut *mailbox.pending.lock());
        let mut stale = mailbox.stale.lock();
        if let Some(usage) = &mut pending.heartbeat_reply {
            stale.routes_sent = 0;
            usage.clear();
            for tenant in take(&mut stale.usage) {
                if let Some(consumer) = self.find(&tenant, mailbox)
                    && consumer.has_stale_usage
                {
                    consumer.has_stale_usage = false;
                    usage.push(tenant);
                }
            }
        }
        while stale.routes_sent < MAX_ROUTE_UPDATES
            && let Some(tenant) = stale.routes.pop_front()
        {
            if let Some(consumer) = self.find(&tenant, mailbox)
                && consumer.has_stale_routes
            {
                consumer.has_stale_routes = false;
                if pending.tenants.insert(tenant) {
                    stale.routes_sent += 1;
                }
            }
        }
        pending
    }

    fn of(&mut self, tenant: &TenantId) -> &mut [Consumer] {
        self.0.get_mut(tenant).map(Vec::as_mut_slice).unwrap_or_default()
    }

    fn find(&mut self, tenant: &TenantId, mailbox: &Arc<Mailbox>) -> Option<&mut Consumer> {
        self.of(tenant).iter_mut().find(|consumer| consumer.is(mailbox))
    }
}

impl Consumer {
    fn is(&self, mailbox: &Arc<Mailbox>) -> bool {
        Arc::ptr_eq(&self.mailbox, mailbox)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::state::NodeId;

    #[test]
    fn changed_routes_go_to_a_workers_node_at_once_and_to_others_at_a_bounded_pace() {
        let mut consumers = Consumers::default();
        let [host, other] = [1, 2].map(|incarnation| {
            Arc::new(Mailbox::new(NodeId { name: "n".into(), incarnation }, None))
        });
        let count = MAX_ROUTE_UPDATES + 10;
        let tenants: Vec<TenantId> = (0..count).map(|id| id.to_string().parse().unwrap()).collect();
        for mailbox in [&host, &other] {
            tenants.iter().for_each(|tenant| consumers.add(tenant.clone(), mailbox));
            assert_eq!(consumers.take_pending(mailbox).tenants.len(), count);
        }
        for tenant in tenants.iter().chain(&tenants) {
            consumers.handle_routes(tenant, &[Some(1), None]);
        }

        let mut told = |mailbox| consumers.take_pending(mailbox).tenants.len();
        assert_eq!([&host, &other, &other].map(&mut told), [count, MAX_ROUTE_UPDATES, 0]);
        other.enqueue(|pending| pending.heartbeat_reply = Some(Vec::new()));
        assert_eq!([&other, &other].map(told), [10, 0]);
    }
}
