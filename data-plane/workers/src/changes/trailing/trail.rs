//! The trailing snapshots that may still be needed, and the changes since. It does no I/O.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;

use belfry_postgres::replication::Position;
use belfry_postgres::{Entry, Visibility};
use belfry_rls::{Change, TrailingSnapshot};
use tokio::time::Instant;

use crate::changes::horizon::Horizon;

/// Most of it is in the replay buffer too. Only a very large transaction fills it.
const MAX_BYTES: usize = 48 * 1024 * 1024;

#[derive(Default)]
pub(in crate::changes) struct Trail {
    /// Oldest first.
    snapshots: VecDeque<Held>,
    changes: VecDeque<Arc<Change>>,
    bytes: usize,
    /// By relation, the last commit of which a version had to be forgotten.
    forgotten: HashMap<u32, u32>,
    /// The same for deletes, which no later change needs.
    forgotten_deletes: HashMap<u32, u32>,
    /// By relation, how many changes it has had.
    writes: BTreeMap<u32, u64>,
    /// The replay buffer's count, and where its stream began.
    restarts: u64,
    start: Position,
    /// The monitor has yet to read the changes from here on.
    pub(in crate::changes) unmonitored: Option<Position>,
}

struct Held {
    snapshot: Arc<TrailingSnapshot>,
    horizon: Horizon,
    /// Of the holder's transaction that exported it.
    generation: u64,
}

impl Trail {
    /// Forgets everything if the stream has not gone on from where it stopped.
    pub(in crate::changes) fn follow(&mut self, restarts: u64, start: Position) {
        if self.restarts != restarts {
            let writes = std::mem::take(&mut self.writes);
            *self = Self { writes, restarts, start, ..Self::default() };
        }
    }

    pub(super) fn start(&self) -> Position {
        self.start
    }

    pub(super) fn floor(&self) -> Position {
        self.changes.front().map_or(Position::at(u64::MAX), |first| first.position)
    }

    pub(in crate::changes) fn append(&mut self, change: Arc<Change>) {
        self.bytes += change.cost();
        *self.writes.entry(change.row.relation.id).or_default() += 1;
        self.changes.push_back(change);
        while self.bytes > MAX_BYTES
            && let Some(oldest) = self.changes.pop_front()
        {
            self.bytes -= oldest.cost();
            let is_delete = oldest.row.new.is_none();
            let forgotten =
                if is_delete { &mut self.forgotten_deletes } else { &mut self.forgotten };
            forgotten.insert(oldest.row.relation.id, oldest.commit.xid);
        }
    }

    /// The first change that a new snapshot does not see. The stream had come to `head` before it
    /// was taken.
    pub(super) fn first_unseen(&self, seen: &Visibility, head: Position) -> Position {
        let earlier = self.snapshots.back().map_or(self.start, |last| last.snapshot.from);
        let unseen = self.changes_from(earlier).find(|change| !seen.sees(change.commit.xid));
        unseen.map_or(head, |change| change.position.min(head))
    }

    pub(super) fn add(&mut self, snapshot: TrailingSnapshot, horizon: Horizon, generation: u64) {
        self.snapshots.push_back(Held { snapshot: snapshot.into(), horizon, generation });
    }

    pub(super) fn note_flushed(&mut self, flushed: (u64, Instant)) {
        self.snapshots.iter_mut().for_each(|held| held.horizon.note_flushed(flushed));
    }

    /// Keeps what is needed for the changes from `floor` on.
    pub(super) fn trim(&mut self, floor: Position) {
        let floor = self.unmonitored.map_or(floor, |from| from.min(floor));
        while self.snapshots.get(1).is_some_and(|next| next.horizon.is_passed_at(floor)) {
            self.snapshots.pop_front();
        }
        let kept = self.snapshots.front().map_or(floor, |first| first.snapshot.from.min(floor));
        while let Some(oldest) = self.changes.pop_front_if(|change| change.position < kept) {
            self.bytes -= oldest.cost();
        }
        if let Some(first) = self.snapshots.front() {
            for forgotten in [&mut self.forgotten, &mut self.forgotten_deletes] {
                forgotten.retain(|_, &mut commit| !first.snapshot.seen.sees(commit));
            }
        }
    }

    pub(super) fn has_any_of(&self, generation: u64) -> bool {
        self.snapshots.iter().any(|held| held.generation == generation)
    }

    pub(super) fn drop_up_to(&mut self, generation: u64) {
        self.snapshots.retain(|held| held.generation > generation);
    }

    pub(super) fn snapshot_before(&self, commits: &[u32]) -> Option<Arc<TrailingSnapshot>> {
        let oldest = &self.snapshots.front()?.snapshot;
        let mut commits = commits.to_vec();
        commits.dedup();
        commits.retain(|&commit| !oldest.seen.sees(commit));
        let is_before = |held: &Held| !commits.iter().any(|&it| held.snapshot.seen.sees(it));
        let count = self.snapshots.partition_point(is_before);
        (!commits.is_empty()).then(|| self.snapshots[count - 1].snapshot.clone())
    }

    pub(super) fn changes_since(
        &self,
        snapshot: &TrailingSnapshot,
        end: Position,
        is_of_table: impl Fn(u32) -> bool,
    ) -> Option<Vec<Arc<Change>>> {
        let is_missed = |(&relation, &commit)| is_of_table(relation) && !snapshot.seen.sees(commit);
        if self.forgotten.iter().any(is_missed) {
            return None;
        }
        let (mut changes, mut last) = (Vec::new(), None);
        for change in self.changes_from(snapshot.from).take_while(|it| it.position < end) {
            let relation = change.row.relation.id;
            last = last
                .filter(|&(id, _)| id == relation)
                .or_else(|| Some((relation, is_of_table(relation))));
            if last == Some((relation, true)) && !snapshot.seen.sees(change.commit.xid) {
                changes.push(change.clone());
            }
        }
        Some(changes)
    }

    /// A restart counts as one, since it may have skipped some.
    pub(super) fn count_writes(&self, is_of_table: impl Fn(u32) -> bool) -> u64 {
        let counts = self.writes.iter().filter(|&(&relation, _)| is_of_table(relation));
        self.restarts + counts.map(|(_, count)| count).sum::<u64>()
    }

    pub(super) fn lacks_deletes(&self, is_of_table: impl Fn(u32) -> bool) -> bool {
        self.forgotten_deletes.keys().copied().any(is_of_table)
    }

    pub(in crate::changes) fn changes_from(
        &self,
        from: Position,
    ) -> impl Iterator<Item = &Arc<Change>> {
        self.changes.range(self.changes.partition_point(|change| change.position < from)..)
    }
}

#[cfg(test)]
mod tests {
    use belfry_postgres::replication::Commit;
    use belfry_postgres::{Datum, Relation, Row};
    use belfry_proto::Action;

    use super::*;

    /// Transaction `xid` commits at ten times its id.
    fn insert(trail: &mut Trail, xid: u32, table: u32, bytes: usize) {
        let relation = Arc::new(Relation { id: table, columns: Vec::new() });
        let new = Some([Datum::Text(&"x".repeat(bytes))].into_iter().collect());
        let row = Row { relation, action: Action::Insert, new, old: None, is_old_whole: false };
        let position = Position::at(10 * u64::from(xid));
        trail.append(Arc::new(Change { position, commit: Commit { xid, at_micros: 0 }, row }));
    }

    fn export(trail: &mut Trail, snapshot: &str, head: u64) {
        let seen = Visibility::read(snapshot).unwrap();
        let from = trail.first_unseen(&seen, Position::at(head));
        trail.add(TrailingSnapshot { name: snapshot.into(), seen, from }, Horizon::new(head), 1);
    }

    fn since(trail: &Trail, commit: u32, table: u32) -> Option<(String, Vec<u32>)> {
        let snapshot = trail.snapshot_before(&[commit])?;
        let changes = trail.changes_since(&snapshot, Position::at(u64::MAX), |it| it == table)?;
        Some((snapshot.name.clone(), changes.iter().map(|change| change.commit.xid).collect()))
    }

    #[test]
    fn a_commit_that_was_streamed_before_it_became_visible_is_kept() {
        let mut trail = Trail::default();
        export(&mut trail, "1:1:", 5);
        (1..=2).for_each(|xid| insert(&mut trail, xid, 7, 1));
        export(&mut trail, "1:3:1", 25);
        insert(&mut trail, 3, 7, 1);
        assert_eq!(since(&trail, 2, 7), Some(("1:1:".into(), vec![1, 2, 3])));

        trail.trim(Position::at(30));
        assert_eq!(since(&trail, 3, 7), Some(("1:3:1".into(), vec![1, 3])));
        assert_eq!(since(&trail, 2, 7), None);
    }

    #[test]
    fn an_overflow_spoils_only_its_table_and_only_the_snapshots_before_it() {
        let mut trail = Trail::default();
        export(&mut trail, "1:1:", 5);
        insert(&mut trail, 1, 7, MAX_BYTES);
        insert(&mut trail, 2, 8, 1);
        export(&mut trail, "3:3:", 25);
        insert(&mut trail, 3, 7, 1);

        assert_eq!(since(&trail, 2, 7), None);
        assert_eq!(since(&trail, 2, 8), Some(("1:1:".into(), vec![2])));
        assert_eq!(since(&trail, 3, 7), Some(("3:3:".into(), vec![3])));
    }
}
