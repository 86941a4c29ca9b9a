//! Which sessions follow each tenant, and how soon each hears of a change.

use std::collections::HashMap;
use std::mem::{replace, take};
use std::sync::Arc;

use belfry_shared::tenant::TenantId;

use super::mailbox::{Mailbox, Owed};

/// Tenants that a node is sent between two heartbeats for a change of their routes alone. Every node
/// of a tenant both changes them and is told of them, which would grow with the square of the nodes.
/// A sender needs the table only for a peer that it cannot hear, and what that misses is a gap.
pub(super) const MAX_ROUTE_UPDATES: usize = 256;

#[derive(Default)]
pub(super) struct Followers(HashMap<TenantId, Vec<Follower>>);

/// The flags say that the tenant already waits in the mailbox's `stale`.
struct Follower {
    mailbox: Arc<Mailbox>,
    has_stale_usage: bool,
    has_stale_routes: bool,
}

impl Followers {
    pub(super) fn add(&mut self, tenant: TenantId, mailbox: &Arc<Mailbox>) {
        let entry = self.0.entry(tenant);
        // The one copy of the id that all sessions share.
        let tenant = entry.key().clone();
        if mailbox.followed.lock().insert(tenant.clone()) {
            let mailbox = mailbox.clone();
            let follower = Follower { mailbox, has_stale_usage: false, has_stale_routes: false };
            entry.or_default().push(follower);
        }
        mailbox.owe(|owed| owed.tenants.insert(tenant));
    }

    pub(super) fn remove(&mut self, tenant: &str, mailbox: &Arc<Mailbox>) {
        mailbox.followed.lock().remove(tenant);
        mailbox.owed.lock().tenants.remove(tenant);
        let Some(followers) = self.0.get_mut(tenant) else { return };
        followers.retain(|follower| !follower.is(mailbox));
        if followers.is_empty() {
            self.0.remove(tenant);
        }
    }

    pub(super) fn mailboxes(&self, tenant: &TenantId) -> impl Iterator<Item = &Arc<Mailbox>> {
        self.0.get(tenant).into_iter().flatten().map(|follower| &follower.mailbox)
    }

    /// A worker waits for the nodes in the table, so its own node hears at once.
    pub(super) fn handle_routes(&mut self, tenant: &TenantId, worker_nodes: &[Option<u64>]) {
        for Follower { mailbox, has_stale_routes, .. } in self.of(tenant) {
            if worker_nodes.contains(&Some(mailbox.node.incarnation)) {
                mailbox.owe(|owed| owed.tenants.insert(tenant.clone()));
            } else if !replace(has_stale_routes, true) {
                mailbox.stale.lock().routes.push_back(tenant.clone());
                mailbox.has_owed.notify_one();
            }
        }
    }

    pub(super) fn handle_usage(&mut self, tenants: &[TenantId], reported_by: &Arc<Mailbox>) {
        for tenant in tenants {
            for follower in self.of(tenant) {
                if !follower.has_stale_usage && !follower.is(reported_by) {
                    follower.has_stale_usage = true;
                    follower.mailbox.stale.lock().usage.push(tenant.clone());
                }
            }
        }
    }

    /// All that the node is owed, and what is due of the stale.
    pub(super) fn take_owed(&mut self, mailbox: &Arc<Mailbox>) -> Owed {
        let mut owed = take(&mut *mailbox.owed.lock());
        let mut stale = mailbox.stale.lock();
        if let Some(usage) = &mut owed.heartbeat_reply {
            stale.routes_sent = 0;
            *usage = take(&mut stale.usage);
            usage.retain(|tenant| {
                self.find(tenant, mailbox).is_some_and(|it| take(&mut it.has_stale_usage))
            });
        }
        while stale.routes_sent < MAX_ROUTE_UPDATES
            && let Some(tenant) = stale.routes.pop_front()
        {
            if self.find(&tenant, mailbox).is_some_and(|it| take(&mut it.has_stale_routes)) {
                stale.routes_sent += usize::from(owed.tenants.insert(tenant));
            }
        }
        owed
    }

    fn of(&mut self, tenant: &TenantId) -> &mut [Follower] {
        self.0.get_mut(tenant).map(Vec::as_mut_slice).unwrap_or_default()
    }

    fn find(&mut self, tenant: &TenantId, mailbox: &Arc<Mailbox>) -> Option<&mut Follower> {
        self.of(tenant).iter_mut().find(|follower| follower.is(mailbox))
    }
}

impl Follower {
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
        let mut followers = Followers::default();
        let [host, other] = [1, 2].map(|incarnation| {
            Arc::new(Mailbox::new(NodeId { name: "n".into(), incarnation }, None))
        });
        let count = MAX_ROUTE_UPDATES + 10;
        let tenants: Vec<TenantId> = (0..count).map(|id| id.to_string().parse().unwrap()).collect();
        for mailbox in [&host, &other] {
            tenants.iter().for_each(|tenant| followers.add(tenant.clone(), mailbox));
            assert_eq!(followers.take_owed(mailbox).tenants.len(), count);
        }
        for tenant in tenants.iter().chain(&tenants) {
            followers.handle_routes(tenant, &[Some(1), None]);
        }

        let mut told = |mailbox| followers.take_owed(mailbox).tenants.len();
        assert_eq!([&host, &other, &other].map(&mut told), [count, MAX_ROUTE_UPDATES, 0]);
        other.owe(|owed| owed.heartbeat_reply = Some(Vec::new()));
        assert_eq!([&other, &other].map(told), [10, 0]);
    }
}
