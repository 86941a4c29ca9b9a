//! Each tenant's usage, summed over the sessions that report it.
//!
//! The sums are kept running, so a report or an answer costs the same on any number of nodes.

use std::array;
use std::collections::HashMap;

use belfry_proto::Usage;
use belfry_shared::tenant::TenantId;

/// Rates are summed in millionths, since a float would not give back exactly what was put in.
const RATE_UNIT: f64 = 1e6;

#[derive(Default)]
pub(crate) struct UsageTotals {
    totals: HashMap<TenantId, Amount>,
    /// By session.
    sessions: HashMap<u64, SessionUsage>,
}

#[derive(Default)]
struct SessionUsage {
    total: Amount,
    by_tenant: HashMap<TenantId, Amount>,
}

/// Connections, then the three rates.
#[derive(Clone, Copy, Default, PartialEq)]
struct Amount([u64; 4]);

impl UsageTotals {
    pub(crate) fn set(&mut self, tenant: &TenantId, session: u64, usage: Usage) {
        let (reported, amount) = (self.sessions.entry(session).or_default(), Amount::from(usage));
        let total = self.totals.entry(tenant.clone());
        let before = if amount == Amount::default() {
            reported.by_tenant.remove(tenant)
        } else {
            reported.by_tenant.insert(total.key().clone(), amount)
        };
        let change = amount.minus(before.unwrap_or_default());
        reported.total.add(change);
        let total = total.or_default();
        total.add(change);
        if *total == Amount::default() {
            self.totals.remove(tenant);
        }
    }

    /// Returns the tenants whose usage has fallen by what the session had reported.
    pub(crate) fn close(&mut self, session: u64) -> Vec<TenantId> {
        let reported = self.sessions.get(&session).into_iter().flat_map(|it| it.by_tenant.keys());
        let fallen: Vec<_> = reported.cloned().collect();
        fallen.iter().for_each(|tenant| self.set(tenant, session, Usage::default()));
        self.sessions.remove(&session);
        fallen
    }

    pub(crate) fn usage(&self, tenant: &TenantId) -> Usage {
        self.total(tenant).into()
    }

    pub(crate) fn usage_elsewhere(&self, tenant: &TenantId, session: u64) -> Usage {
        let own = self.sessions.get(&session).and_then(|reported| reported.by_tenant.get(tenant));
        self.total(tenant).minus(own.copied().unwrap_or_default()).into()
    }

    /// Of every tenant that has any.
    pub(crate) fn usages(&self) -> HashMap<TenantId, Usage> {
        self.totals.iter().map(|(tenant, &total)| (tenant.clone(), total.into())).collect()
    }

    /// Of all tenants on the session's node.
    pub(super) fn connections(&self, session: u64) -> u64 {
        self.sessions.get(&session).map_or(0, |reported| Usage::from(reported.total).connections)
    }

    fn total(&self, tenant: &TenantId) -> Amount {
        self.totals.get(tenant).copied().unwrap_or_default()
    }
}

/// These wrap, so that a fall can be added like a rise.
impl Amount {
    fn add(&mut self, other: Self) {
        self.0 = array::from_fn(|index| self.0[index].wrapping_add(other.0[index]));
    }

    fn minus(self, other: Self) -> Self {
        Self(array::from_fn(|index| self.0[index].wrapping_sub(other.0[index])))
    }
}

impl From<Usage> for Amount {
    fn from(usage: Usage) -> Self {
        let units = |rate: f64| (rate * RATE_UNIT).round() as u64;
        Self([
            usage.connections,
            units(usage.events_per_second),
            units(usage.joins_per_second),
            units(usage.presence_events_per_second),
        ])
    }
}

impl From<Amount> for Usage {
    fn from(Amount([connections, events, joins, presence_events]): Amount) -> Self {
        Self {
            connections,
            events_per_second: events as f64 / RATE_UNIT,
            joins_per_second: joins as f64 / RATE_UNIT,
            presence_events_per_second: presence_events as f64 / RATE_UNIT,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_session_reported_leaves_no_trace() {
        let (mut totals, shop) = (UsageTotals::default(), "shop".parse().unwrap());
        let usage = |connections, events_per_second| Usage {
            connections,
            events_per_second,
            ..Usage::default()
        };
        totals.set(&shop, 1, usage(1, 0.1));
        totals.set(&shop, 2, usage(7, 1e9 / 3.0));
        totals.set(&shop, 2, usage(2, 0.2));
        assert_eq!(totals.usage(&shop), usage(3, 0.3));
        assert_eq!((totals.usage_elsewhere(&shop, 2), totals.connections(2)), (usage(1, 0.1), 2));

        assert_eq!(totals.close(2), std::slice::from_ref(&shop));
        assert_eq!(totals.usage_elsewhere(&shop, 1), Usage::default());
        totals.set(&shop, 1, Usage::default());
        assert!(totals.usages().is_empty() && totals.close(1).is_empty());
    }
}
