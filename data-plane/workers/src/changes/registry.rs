//! The subscriptions that the worker serves, and the views that their bindings are targets of.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Weak};

use belfry_accounting::{Budget, Charge};
use belfry_postgres::replication::Position;
use belfry_rls::binding::Binding;
use belfry_rls::{Place, Principal, Recipient, Start, SubscriptionId, View};
use tokio::time::Instant;
use uuid::Uuid;

use super::listing::Listing;

#[derive(Default)]
pub(super) struct Registry {
    pub(super) subscribers: BTreeMap<SubscriptionId, Subscriber>,
    pub(super) views: Views,
    /// Each socket's share of the memory budget, for as long as it has subscriptions.
    budgets: HashMap<u64, Weak<Budget>>,
}

/// By table, and then by role.
#[derive(Default)]
pub(super) struct Views(HashMap<u32, HashMap<Arc<str>, View>>);

pub(super) struct Subscriber {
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
    pub(super) targets: BTreeMap<u32, Place>,
    /// Its `subscription_id` in `realtime.subscription`.
    pub(super) listed_as: Uuid,
}

impl Views {
    pub(super) fn of_table(&mut self, table: u32) -> impl Iterator<Item = &mut View> {
        self.0.get_mut(&table).into_iter().flat_map(HashMap::values_mut)
    }

    /// One that nobody watches lasts until [`Self::forget_unwatched`].
    pub(super) fn open(&mut self, table: u32, role: &Arc<str>) -> &mut View {
        self.0
            .entry(table)
            .or_default()
            .entry(role.clone())
            .or_insert_with(|| View::new(table, role.clone()))
    }

    pub(super) fn forget_unwatched(&mut self) {
        self.0.retain(|_, views| {
            views.retain(|_, view| !view.is_empty());
            !views.is_empty()
        });
    }

    /// Takes the binding off the tables that `goes` picks.
    pub(super) fn unbind(
        &mut self,
        bound: &mut Bound,
        role: &Arc<str>,
        listing: &Listing,
        goes: impl Fn(u32) -> bool,
    ) {
        for (table, place) in bound.targets.extract_if(.., |&table, _| goes(table)) {
            self.open(table, role).remove(place);
            listing.remove(bound.listed_as, table);
        }
    }
}

impl Registry {
    pub(super) fn budget_of(&mut self, client: u64, tenant: &Arc<Budget>) -> Arc<Budget> {
        if self.budgets.len() > 2 * self.subscribers.len() {
            self.budgets.retain(|_, budget| budget.strong_count() > 0);
        }
        self.budgets.get(&client).and_then(Weak::upgrade).unwrap_or_else(|| {
            let budget = tenant.for_socket();
            self.budgets.insert(client, Arc::downgrade(&budget));
            budget
        })
    }
    pub(super) fn remove(&mut self, id: SubscriptionId, listing: &Listing) {
        let Some(Subscriber { principal, mut bindings, .. }) = self.subscribers.remove(&id) else {
            return;
        };
        bindings
            .iter_mut()
            .for_each(|bound| self.views.unbind(bound, &principal.role, listing, |_| true));
    }

    /// For a binding that has failed for good.
    pub(super) fn remove_binding(&mut self, recipient: Recipient, listing: &Listing) {
        let Some(subscriber) = self.subscribers.get_mut(&recipient.subscription) else { return };
        for mut bound in subscriber.bindings.extract_if(.., |bound| bound.id == recipient.binding) {
            self.views.unbind(&mut bound, &subscriber.principal.role, listing, |_| true);
        }
    }

    /// For a stream that begins anew: bindings that wait for a table will start there.
    pub(super) fn restart_unserved(&mut self, from: Position) {
        let bindings =
            self.subscribers.values_mut().flat_map(|subscriber| &mut subscriber.bindings);
        for start in bindings.filter_map(|bound| bound.start.as_mut()) {
            *start = Start { from, seen_before: 0, ..start.clone() };
        }
    }

    pub(super) fn of_link(&self, link: u64) -> Vec<SubscriptionId> {
        let all = SubscriptionId { link, key: 0 }..=SubscriptionId { link, key: u64::MAX };
        self.subscribers.range(all).map(|(&id, _)| id).collect()
    }

    /// Those that have been promised any changes.
    pub(super) fn served(&self) -> impl Iterator<Item = SubscriptionId> {
        let is_served = |subscriber: &Subscriber| {
            subscriber.bindings.iter().any(|bound| !bound.targets.is_empty())
        };
        self.subscribers
            .iter()
            .filter(move |(_, subscriber)| is_served(subscriber))
            .map(|(&id, _)| id)
    }

    /// A binding that has one table, with its view and its place there.
    pub(super) fn target(
        &mut self,
        recipient: Recipient,
    ) -> Option<(&mut Bound, &mut View, Place)> {
        let subscriber = self.subscribers.get_mut(&recipient.subscription)?;
        let bound = subscriber.bindings.iter_mut().find(|bound| bound.id == recipient.binding)?;
        let (&table, &place) = bound.targets.first_key_value()?;
        Some((bound, self.views.open(table, &subscriber.principal.role), place))
    }
}
