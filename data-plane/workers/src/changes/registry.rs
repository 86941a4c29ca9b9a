//! The subscriptions that the worker serves, and the table-roles that their bindings subscribe to.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Weak};

use belfry_accounting::{Budget, Charge};
use belfry_postgres::replication::Position;
use belfry_rls::binding::Binding;
use belfry_rls::{Principal, Recipient, Start, SubscriberId, SubscriptionId, TableRole};
use tokio::time::Instant;
use uuid::Uuid;

use super::subscription_table::SubscriptionTable;

#[derive(Default)]
pub(super) struct Registry {
    pub(super) subscriptions: BTreeMap<SubscriptionId, ServedSubscription>,
    pub(super) table_roles: TableRoles,
    /// Each socket's share of the memory budget, for as long as it has subscriptions.
    budgets: HashMap<u64, Weak<Budget>>,
}

/// By table, and then by role.
#[derive(Default)]
pub(super) struct TableRoles(HashMap<u32, HashMap<Arc<str>, TableRole>>);

pub(super) struct ServedSubscription {
    pub(super) principal: Principal,
    /// As its node numbers its socket.
    pub(super) client: u64,
    /// When this lane admitted it.
    pub(super) since: Instant,
    /// Without those that have failed for good.
    pub(super) bindings: Vec<Bound>,
}

pub(super) struct Bound {
    /// As the client sent it.
    pub(super) entry: String,
    pub(super) charge: Charge,
    pub(super) id: u32,
    pub(super) binding: Arc<Binding>,
    /// `None` until it has had its snapshot.
    pub(super) start: Option<Start>,
    /// By table. It waits for a table while there is none.
    pub(super) subscribers: BTreeMap<u32, SubscriberId>,
    /// Its `subscription_id` in `realtime.subscription`.
    pub(super) listed_as: Uuid,
}

impl TableRoles {
    pub(super) fn of_table(&mut self, table: u32) -> impl Iterator<Item = &mut TableRole> {
        self.0.get_mut(&table).into_iter().flat_map(HashMap::values_mut)
    }

    /// One that nobody watches lasts until [`Self::forget_unwatched`].
    pub(super) fn open(&mut self, table: u32, role: &Arc<str>) -> &mut TableRole {
        self.0
            .entry(table)
            .or_default()
            .entry(role.clone())
            .or_insert_with(|| TableRole::new(table, role.clone()))
    }

    pub(super) fn with_live_queries(&self) -> Vec<u32> {
        let live =
            self.0.iter().filter(|(_, roles)| roles.values().any(TableRole::has_live_queries));
        live.map(|(&table, _)| table).collect()
    }

    pub(super) fn forget_unwatched(&mut self) {
        self.0.retain(|_, table_roles| {
            table_roles.retain(|_, table_role| !table_role.is_empty());
            !table_roles.is_empty()
        });
    }

    /// Takes the binding off the tables that `goes` picks.
    pub(super) fn unbind(
        &mut self,
        bound: &mut Bound,
        role: &Arc<str>,
        subscription_table: &SubscriptionTable,
        goes: impl Fn(u32) -> bool,
    ) {
        for (table, place) in bound.subscribers.extract_if(.., |&table, _| goes(table)) {
            self.open(table, role).remove(place);
            subscription_table.remove(bound.listed_as, table);
        }
    }
}

impl Registry {
    pub(super) fn budget_of(&mut self, client: u64, tenant: &Arc<Budget>) -> Arc<Budget> {
        if self.budgets.len() > 2 * self.subscriptions.len() {
            self.budgets.retain(|_, budget| budget.strong_count() > 0);
        }
        self.budgets.get(&client).and_then(Weak::upgrade).unwrap_or_else(|| {
            let budget = tenant.for_socket();
            self.budgets.insert(client, Arc::downgrade(&budget));
            budget
        })
    }
    pub(super) fn remove(&mut self, id: SubscriptionId, subscription_table: &SubscriptionTable) {
        let Some(ServedSubscription { principal, mut bindings, .. }) =
            self.subscriptions.remove(&id)
        else {
            return;
        };
        bindings.iter_mut().for_each(|bound| {
            self.table_roles.unbind(bound, &principal.role, subscription_table, |_| true)
        });
    }

    /// For a binding that has failed for good.
    pub(super) fn remove_binding(
        &mut self,
        recipient: Recipient,
        subscription_table: &SubscriptionTable,
    ) {
        let Some(served) = self.subscriptions.get_mut(&recipient.subscription) else { return };
        for mut bound in served.bindings.extract_if(.., |bound| bound.id == recipient.binding) {
            self.table_roles
                .unbind(&mut bound, &served.principal.role, subscription_table, |_| true);
        }
    }

    /// For a stream that begins anew: bindings that wait for a table will start there.
    pub(super) fn restart_unserved(&mut self, from: Position) {
        let bindings = self.subscriptions.values_mut().flat_map(|served| &mut served.bindings);
        for start in bindings.filter_map(|bound| bound.start.as_mut()) {
            *start = Start { from, seen_before: 0, ..start.clone() };
        }
    }

    pub(super) fn of_link(&self, link: u64) -> Vec<SubscriptionId> {
        let all = SubscriptionId { link, key: 0 }..=SubscriptionId { link, key: u64::MAX };
        self.subscriptions.range(all).map(|(&id, _)| id).collect()
    }

    pub(super) fn starts(&self) -> impl Iterator<Item = &Start> {
        let bindings = self.subscriptions.values().flat_map(|it| &it.bindings);
        bindings.filter_map(|bound| bound.start.as_ref())
    }

    /// Those that have been promised any changes.
    pub(super) fn served(&self) -> impl Iterator<Item = SubscriptionId> {
        let is_served = |served: &ServedSubscription| {
            served.bindings.iter().any(|bound| !bound.subscribers.is_empty())
        };
        self.subscriptions.iter().filter(move |(_, served)| is_served(served)).map(|(&id, _)| id)
    }

    /// A binding that has one table, with its table-role and its place there.
    pub(super) fn subscriber(
        &mut self,
        recipient: Recipient,
    ) -> Option<(&mut Bound, &mut TableRole, SubscriberId)> {
        let served = self.subscriptions.get_mut(&recipient.subscription)?;
        let bound = served.bindings.iter_mut().find(|bound| bound.id == recipient.binding)?;
        let (&table, &place) = bound.subscribers.first_key_value()?;
        Some((bound, self.table_roles.open(table, &served.principal.role), place))
    }
}
