//! Finds subscribers by the values of the claims that a member lookup names.

use std::collections::{BTreeSet, HashMap};

use crate::executor::{Answer, Failure, PolicyExecutor, Statement, has_timed_out};
use crate::index::SubscriberId;
use crate::lookup::claim_key;
use crate::subscribers::Subscribers;

/// The key of those whose claims could not be computed.
const UNKNOWN: u64 = 0;

#[derive(Default)]
pub(super) struct ClaimIndex {
    /// Of the statement that gives the claims.
    pub statement: u64,
    /// Each subscriber is under its claims' keys, and under its user.
    entries: BTreeSet<(u64, SubscriberId)>,
    keys: HashMap<SubscriberId, Vec<u64>>,
    uncomputed: BTreeSet<SubscriberId>,
}

impl ClaimIndex {
    pub(super) fn new(statement: &Statement, subscribers: &Subscribers) -> Self {
        let uncomputed = subscribers.iter().map(|(place, _)| place).collect();
        Self { statement: statement.key, uncomputed, ..Self::default() }
    }

    pub(super) fn insert(&mut self, place: SubscriberId) {
        self.uncomputed.insert(place);
    }

    pub(super) fn remove(&mut self, place: SubscriberId) {
        self.uncomputed.remove(&place);
        for key in self.keys.remove(&place).unwrap_or_default() {
            self.entries.remove(&(key, place));
        }
    }

    /// Before any search, for those who have come since the last.
    pub(super) async fn compute(
        &mut self,
        executor: &mut PolicyExecutor,
        (role, statement): (&str, &Statement),
        subscribers: &Subscribers,
    ) -> Result<(), Failure> {
        let answers = subscribers.ask_each_identity(executor, role, statement, &self.uncomputed);
        for (places, answer) in answers.await? {
            for place in places {
                self.put(place, subscribers[place].user, &answer);
            }
        }
        Ok(())
    }

    fn put(&mut self, place: SubscriberId, user: u64, claims: &Answer) {
        let mut keys = vec![user];
        match claims {
            Ok(values) => keys.extend(
                values.iter().enumerate().filter_map(|(at, it)| Some(claim_key(at, it.as_ref()?))),
            ),
            Err(_) => keys.push(UNKNOWN),
        }
        self.remove(place);
        self.entries.extend(keys.iter().map(|&key| (key, place)));
        self.keys.insert(place, keys);
        // Or one slow moment would leave a crowd on every list for good.
        if has_timed_out(claims) {
            self.uncomputed.insert(place);
        }
    }

    /// In order. A key is a claim's, or a user.
    pub(super) fn find<'a>(&self, keys: impl Iterator<Item = &'a u64>) -> Vec<SubscriberId> {
        let under = |&key: &u64| self.entries.range((key, 0)..=(key, SubscriberId::MAX));
        let mut places: Vec<_> = keys.chain(&[UNKNOWN]).flat_map(under).map(|it| it.1).collect();
        places.sort_unstable();
        places.dedup();
        places
    }
}

#[cfg(test)]
mod tests {
    use belfry_postgres::sqlstate::{INSUFFICIENT_PRIVILEGE, QUERY_CANCELED};

    use super::*;

    #[test]
    fn claims_that_timed_out_are_on_every_list_until_they_are_computed() {
        let mut index = ClaimIndex::default();
        let of_user = |index: &ClaimIndex, id| index.find([claim_key(0, id)].iter());
        index.put(1, 10, &Err(QUERY_CANCELED.into()));
        index.put(2, 20, &Err(INSUFFICIENT_PRIVILEGE.into()));
        assert_eq!(of_user(&index, "bob"), [1, 2]);
        assert_eq!(index.uncomputed, [1].into());

        index.put(1, 10, &Ok(vec![Some("ann".into())]));
        assert_eq!((of_user(&index, "ann"), of_user(&index, "bob")), (vec![1, 2], vec![2]));
        assert!(index.uncomputed.is_empty());
    }
}
