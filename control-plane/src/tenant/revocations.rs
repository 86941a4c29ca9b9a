//! A tenant's revoked users.

use std::collections::BTreeMap;

use belfry_shared::revocation::Revocation;
use serde::{Deserialize, Serialize};

/// Every node that serves the tenant holds them all, and a restore puts them in one log entry.
pub(crate) const MAX_REVOCATIONS: usize = 10_000;

/// Of their `sub`s together.
pub(crate) const MAX_REVOKED_BYTES: usize = 512 * 1024;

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
        let bytes = sub.len() + self.0.keys().map(String::len).sum::<usize>();
        let is_full = self.0.len() >= MAX_REVOCATIONS || bytes > MAX_REVOKED_BYTES;
        if is_full && !self.0.contains_key(&sub) {
            return false;
        }
        self.merge(sub, revocation);
        true
    }

    pub(crate) fn merge_all(&mut self, others: &Self) {
        others.0.iter().for_each(|(sub, revocation)| self.merge(sub.clone(), *revocation));
    }

    fn merge(&mut self, sub: String, revocation: Revocation) {
        self.0.entry(sub).and_modify(|it| *it = it.merged(revocation)).or_insert(revocation);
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

    #[test]
    fn long_subs_fill_it_sooner() {
        let (mut revocations, revocation) =
            (Revocations::default(), Revocation { revoked_at: 0, until: None });
        let fits = |user: &usize| revocations.try_insert(format!("{user:1024}"), revocation);
        assert_eq!((0..MAX_REVOCATIONS).take_while(fits).count(), 512);
    }
}
