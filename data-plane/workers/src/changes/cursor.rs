//! A lane's place in the stream. It does no I/O.

use belfry_postgres::replication::Position;
use belfry_postgres::{Origin, Visibility};
use belfry_proto as proto;
use belfry_rls::Start;

#[derive(Default)]
pub(super) struct Cursor {
    pub(super) origin: Option<Origin>,
    /// The replay buffer's, when the lane last looked.
    pub(super) restarts: u64,
    /// All before it has been checked.
    pub(super) next: Position,
    /// Where the bindings of `round` are, while they catch up with `next`.
    pub(super) behind: Option<Position>,
    pub(super) round: u64,
    /// Commits before `next` that may not be visible yet.
    pub(super) unseen: Vec<(Position, u32)>,
    /// The replay buffer has all from here on.
    pub(super) kept_from: Position,
}

impl Cursor {
    pub(super) fn restart(&mut self, start: Position, restarts: u64) {
        let (origin, round) = (self.origin, self.round);
        *self = Self { origin, restarts, round, next: start, kept_from: start, ..Self::default() };
    }

    /// All who are served have had everything before this.
    pub(super) fn position(&self) -> Position {
        self.behind.unwrap_or(self.next)
    }

    /// After a batch that ends at `to`, with the start and the id of each of its commits.
    pub(super) fn advance(&mut self, to: Position, commits: impl Iterator<Item = (Position, u32)>) {
        if self.behind.is_some() {
            self.behind = Some(to).filter(|&to| to < self.next);
        } else {
            self.next = to;
            self.unseen.extend(commits);
        }
    }

    pub(super) fn catch_up_from(&mut self, from: Option<Position>) {
        self.behind = from.filter(|&from| from < self.next).into_iter().chain(self.behind).min();
    }

    pub(super) fn note_visible(&mut self, seen: &Visibility) {
        self.unseen.retain(|&(_, xid)| !seen.sees(xid));
    }

    /// Where a new binding starts. An app's first fetch misses the commits that are not visible
    /// yet, also those that the stream has passed.
    pub(super) fn first_unseen(&self) -> Position {
        self.unseen.first().map_or(self.next, |&(position, _)| position)
    }

    /// What is kept stays while bindings wait, so that they need wait only for the commits before
    /// it, and not for a moment at which none is on its way.
    pub(super) fn keep(&mut self, do_bindings_wait: bool) {
        self.kept_from =
            if do_bindings_wait { self.kept_from.max(self.first_unseen()) } else { self.next };
    }

    /// As other nodes know it.
    pub(super) fn name(&self, position: Position) -> Option<proto::Position> {
        Some(self.origin?.name(position))
    }

    /// Where a binding that began at `start` stands now.
    pub(super) fn reached_by(&self, start: &Start) -> Start {
        let reached = if start.round == self.round { self.position() } else { self.next };
        Start { from: start.from.max(reached), ..start.clone() }
    }

    /// As its node is to restate it.
    pub(super) fn stated(&self, start: &Start, tables: u64) -> proto::Start {
        proto::Start {
            position: self.name(start.from),
            snapshot: start.seen.to_string(),
            seen_before: start.seen_before,
            tables,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pass_commit(cursor: &mut Cursor, xid: u32) {
        let lsn = 10 * u64::from(xid);
        cursor.advance(Position::at(lsn + 5), [(Position::at(lsn), xid)].into_iter());
    }

    #[test]
    fn a_waiting_binding_can_start_though_the_latest_commit_is_never_visible() {
        let mut cursor = Cursor::default();
        pass_commit(&mut cursor, 1);
        cursor.keep(false);
        assert!(cursor.first_unseen() < cursor.kept_from);

        pass_commit(&mut cursor, 2);
        cursor.keep(true);
        cursor.note_visible(&Visibility::read("2:3:2").unwrap());
        assert_eq!((cursor.kept_from.lsn, cursor.first_unseen().lsn), (15, 20));
    }

    #[test]
    fn those_who_start_behind_catch_up_while_the_others_stand() {
        let mut cursor = Cursor::default();
        pass_commit(&mut cursor, 3);
        cursor.catch_up_from(Some(Position::at(10)));
        pass_commit(&mut cursor, 1);
        assert_eq!((cursor.position().lsn, cursor.next.lsn, cursor.unseen.len()), (15, 35, 1));
        pass_commit(&mut cursor, 3);
        assert_eq!(cursor.behind, None);
    }
}
