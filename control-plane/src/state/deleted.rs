//! The ids of tenants that were deleted, so that their hosts do not lead to a default tenant.

use std::collections::BTreeMap;

use belfry_shared::tenant::TenantId;
use serde::{Deserialize, Serialize};

/// Beyond this many, the one that was deleted first is forgotten.
const MAX_DELETED: usize = 10_000;

/// Each with its place in the order of deletion.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct DeletedIds {
    ids: BTreeMap<TenantId, u64>,
    deletions: u64,
}

impl DeletedIds {
    pub(crate) fn contains(&self, id: &TenantId) -> bool {
        self.ids.contains_key(id)
    }

    /// Oldest first.
    pub(crate) fn in_order(&self) -> Vec<TenantId> {
        let mut ids: Vec<_> = self.ids.iter().collect();
        ids.sort_by_key(|&(_, number)| number);
        ids.into_iter().map(|(id, _)| id.clone()).collect()
    }

    /// Returns the id that is forgotten to make room, if any.
    pub(super) fn insert(&mut self, id: TenantId) -> Option<TenantId> {
        self.deletions += 1;
        self.ids.insert(id, self.deletions);
        if self.ids.len() <= MAX_DELETED {
            return None;
        }
        let oldest = self.ids.iter().min_by_key(|&(_, number)| number)?.0.clone();
        self.ids.remove(&oldest);
        Some(oldest)
    }

    pub(super) fn remove(&mut self, id: &TenantId) {
        self.ids.remove(id);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_id_makes_room() {
        let id = |number: usize| format!("t{number}").parse::<TenantId>().unwrap();
        let mut deleted = DeletedIds::default();
        assert!((0..MAX_DELETED).all(|number| deleted.insert(id(number)).is_none()));
        assert_eq!(deleted.insert(id(0)), None);
        assert_eq!(deleted.insert(id(MAX_DELETED)), Some(id(1)));
        assert!(deleted.contains(&id(0)) && !deleted.contains(&id(1)));
        assert_eq!(deleted.in_order()[0], id(2));
    }
}
