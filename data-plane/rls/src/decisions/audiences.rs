//! Who was admitted to the versions since the trailing snapshot. It does no I/O.
//!
//! Access that began after the snapshot and ended with a cascade shows in neither it nor the present.

use std::collections::BTreeMap;

use belfry_postgres::replication::Position;

/// Over all versions. Beyond it the oldest are forgotten.
const MAX_USERS: usize = 1_000_000;

#[derive(Default)]
pub(crate) struct RecentAudiences {
    /// By the change that wrote the version. Each is sorted.
    users: BTreeMap<Position, Vec<u64>>,
    count: usize,
}

impl RecentAudiences {
    pub(super) fn add(&mut self, version: Position, admitted: impl Iterator<Item = u64>) {
        let users = self.users.entry(version).or_default();
        self.count -= users.len();
        users.extend(admitted);
        users.sort_unstable();
        users.dedup();
        self.count += users.len();
    }

    /// `None` if nobody was asked about the version, or that is forgotten.
    pub(super) fn includes(&self, version: Position, user: u64) -> Option<bool> {
        Some(self.users.get(&version)?.binary_search(&user).is_ok())
    }

    pub(crate) fn of(&self, version: Position) -> &[u64] {
        self.users.get(&version).map_or(&[], Vec::as_slice)
    }

    pub(super) fn forget_before(&mut self, floor: Position) {
        while let Some(oldest) = self.users.first_entry()
            && (*oldest.key() < floor || self.count > MAX_USERS)
        {
            self.count -= oldest.remove().len();
        }
    }
}
