//! A tenant's revoked users.

use std::collections::BTreeMap;

use belfry_shared::revocation::Revocation;
use serde::{Deserialize, Serialize};

/// Every node that serves the tenant holds them all.
pub(crate) const MAX_REVOCATIONS: usize = 10_000;

/// By `sub`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Revocations(BTreeMap<String, Revocation>);

impl Revocations {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn in_force(&self, now: i64) -> impl Iterator<Item = (&String, Revocation)> {
        self.0.iter().filter(move |(_, it)| !it.has_ended(now)).map(|(sub, it)| (sub, *it))
    }

    /// False if there is no room. Only those that had ended by the new one's time make any.
    pub(crate) fn try_insert(&mut self, sub: String, revocation: Revocation) -> bool {
        self.0.retain(|_, known| !known.has_ended(revocation.revoked_at));
        if let Some(known) = self.0.get_mut(&sub) {
            *known = known.merged(revocation);
        } else if self.0.len() < MAX_REVOCATIONS {
            self.0.insert(sub, revocation);
        } else {
            return false;
        }
        true
    }

    pub(crate) fn remove(&mut self, sub: &str) {
        self.0.remove(sub);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn at_the_limit_a_new_user_is_refused_and_nobody_is_evicted() {
        let at = |revoked_at, until| Revocation { revoked_at, until };
        let lasting = (1..MAX_REVOCATIONS).map(|user| (user.to_string(), at(0, None)));
        let mut revocations = Revocations(lasting.collect());
        assert!(revocations.try_insert("brief".into(), at(1, Some(10))));

        assert!(!revocations.try_insert("new".into(), at(9, None)));
        assert!(revocations.try_insert("1".into(), at(9, None)));
        assert_eq!(revocations.in_force(9).count(), MAX_REVOCATIONS);
        assert!(revocations.try_insert("new".into(), at(10, None)));
        assert!(revocations.in_force(0).all(|(sub, _)| sub != "brief"));
    }
}
