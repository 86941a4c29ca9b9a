//! Whether a stream that is opened again goes on with what the last one brought. It does no I/O.
//!
//! A server that has restarted looks like a copy of it that was restored: both have the same id,
//! the same timeline and the slot. They differ in the commits that the slot repeats. A promoted
//! standby is held to the same test, and its timeline must also have forked after all that was read.

use belfry_proto as proto;

use crate::replication::{Commit, Position};

/// Eras before the present one whose positions are still taken.
const MAX_EARLIER: usize = 16;

/// What a stream is read from.
#[derive(Clone, Copy, PartialEq)]
pub struct Origin {
    /// Of the server's id and the publication's id. It outlasts a promotion.
    pub lineage: u64,
    /// Of those and the timeline. To a node that knows no eras, nothing else shows a promotion.
    pub stream_id: u64,
    pub timeline: u32,
    /// Of the publication's options.
    pub revision: i64,
    /// When the server started.
    pub server: i64,
}

pub(crate) struct History {
    pub origin: Origin,
    /// The latest first, each with the position up to which its WAL is also the present one's.
    earlier: Vec<(Origin, Position)>,
    /// With its LSN.
    last_commit: Option<(u64, Commit)>,
    replay: Option<Replay>,
}

/// A stream from a server that has started since, while it repeats what the replay buffer has had.
struct Replay {
    origin: Origin,
    /// Where its timeline left that of the replay buffer, if it has.
    fork: Position,
    expected: Option<(u64, Commit)>,
    last_commit: Option<(u64, Commit)>,
}

impl Origin {
    /// As other nodes know it.
    pub fn name(self, Position { lsn, index }: Position) -> proto::Position {
        proto::Position { stream_id: self.stream_id, lsn, index, era: self.era() }
    }

    fn has_named(self, position: &proto::Position) -> bool {
        position.stream_id == self.stream_id && [0, self.era()].contains(&position.era)
    }

    fn era(self) -> u64 {
        (self.server ^ self.revision.rotate_left(32)).cast_unsigned().max(1)
    }
}

impl History {
    pub(crate) fn new(origin: Origin) -> Self {
        Self { origin, earlier: Vec::new(), last_commit: None, replay: None }
    }

    pub(crate) fn has(&self, position: &proto::Position) -> bool {
        let place = Position { lsn: position.lsn, index: position.index };
        self.origin.has_named(position)
            || self.earlier.iter().any(|&(origin, end)| origin.has_named(position) && place <= end)
    }

    /// No position beyond it may be named for `origin`.
    pub(crate) fn end(&self) -> Position {
        self.replay.as_ref().map_or(Position::at(u64::MAX), |replay| replay.fork)
    }

    /// The earlier timeline that has the event at `position`, if one does, and where it was left.
    pub(crate) fn earlier_timeline_at(&self, position: Position) -> Option<(Origin, Position)> {
        let mut oldest_first = self.earlier.iter().rev().copied();
        oldest_first
            .find(|&(origin, end)| origin.timeline != self.origin.timeline && position < end)
    }

    /// A stream of the same publication begins at `start`, which the replay buffer has passed.
    pub(crate) fn resume(&mut self, origin: Origin, start: Position, fork: Position) {
        let expected = self.last_commit.filter(|&(lsn, _)| lsn >= start.lsn);
        let has_restarted = origin != self.origin;
        self.replay = has_restarted.then_some(Replay { origin, fork, expected, last_commit: None });
    }

    pub(crate) fn is_in_doubt(&self) -> bool {
        self.replay.is_some()
    }

    pub(crate) fn note_commit(&mut self, lsn: u64, commit: Commit) {
        match &mut self.replay {
            Some(replay) => replay.last_commit = Some((lsn, commit)),
            None => self.last_commit = Some((lsn, commit)),
        }
    }

    /// The stream has come as far as the replay buffer. False if it came another way.
    pub(crate) fn end_replay(&mut self) -> bool {
        let Some(Replay { origin, fork, expected, last_commit }) = self.replay.take() else {
            return true;
        };
        if last_commit != expected {
            *self = Self { last_commit, ..Self::new(origin) };
            return false;
        }
        self.earlier.insert(0, (std::mem::replace(&mut self.origin, origin), fork));
        self.earlier.iter_mut().for_each(|(_, end)| *end = fork.min(*end));
        self.earlier.truncate(MAX_EARLIER);
        true
    }
}
