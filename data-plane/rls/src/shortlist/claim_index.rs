//! Finds subscribers by the values of the claims that a member lookup names.

use std::collections::{BTreeSet, HashMap};

use crate::executor::{Failure, PolicyExecutor, Statement};
use crate::index::SubscriberId;
use crate::lookup::claim_key;
use crate::subscribers::Subscribers;

/// The key of those whose claims could not be computed.
const UNKNOWN: u64 = 0;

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
        Self {
            statement: statement.key,
            entries: BTreeSet::new(),
            keys: HashMap::new(),
            uncomputed: subscribers.iter().map(|(place, _)| place).collect(),
        }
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
            let mut keys = vec![subscribers[places[0]].user];
            match answer {
                Ok(values) => keys.extend(
                    (values.iter().enumerate())
                        .filter_map(|(at, it)| Some(claim_key(at, it.as_ref()?))),
                ),
                Err(_) => keys.push(UNKNOWN),
            }
            for place in places {
                self.entries.extend(keys.iter().map(|&key| (key, place)));
                self.keys.insert(place, keys.clone());
            }
        }
        self.uncomputed.clear();
        Ok(())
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
