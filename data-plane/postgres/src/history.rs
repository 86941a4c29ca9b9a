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
    /// Of the server's id, the publication's id and, unless the slot outlives it, the timeline.
    pub stream_id: u64,
    pub timeline: u32,
    /// Of the publication's options.
    pub revision: i64,
    /// When the server started.
    pub server: i64,
}

pub(crate) struct History {
    pub origin: Origin,
    /// Each with the LSN up to which its WAL is also the present one's.
    earlier: Vec<(u64, u64)>,
    /// With its LSN.
    last_commit: Option<(u64, Commit)>,
    replay: Option<Replay>,
}

/// A stream from a server that has started since, while it repeats what the replay buffer has had.
struct Replay {
    origin: Origin,
    /// Where its timeline left that of the replay buffer, if it has.
    fork: u64,
    expected: Option<(u64, Commit)>,
    last_commit: Option<(u64, Commit)>,
}

impl Origin {
    /// As other nodes know it.
    pub fn name(self, Position { lsn, index }: Position) -> proto::Position {
        proto::Position { stream_id: self.stream_id, lsn, index, era: self.era() }
    }

    fn era(self) -> u64 {
        (self.server ^ self.revision.rotate_left(32)).cast_unsigned().max(1)
    }
}

impl History {
    pub(crate) fn new(origin: Origin) -> Self {
        Self { origin, earlier: Vec::new(), last_commit: None, replay: None }
    }

    /// For a stream that does not go on from this one.
    pub(crate) fn break_off(&mut self, origin: Origin) {
        let before = std::mem::replace(self, Self::new(origin)).origin;
        if before.timeline != origin.timeline {
            self.earlier.push((before.era(), 0));
        }
    }

    pub(crate) fn has(&self, position: &proto::Position) -> bool {
        position.stream_id == self.origin.stream_id
            && ([0, self.origin.era()].contains(&position.era)
                || self.end_of(position.era).is_some_and(|end| position.lsn <= end))
    }

    /// It lies in WAL that a failover has left behind.
    pub(crate) fn has_abandoned(&self, position: &proto::Position) -> bool {
        !self.has(position) && self.end_of(position.era).is_some()
    }

    /// No position beyond it may be named for `origin`.
    pub(crate) fn end(&self) -> Position {
        Position::at(self.replay.as_ref().map_or(u64::MAX, |replay| replay.fork))
    }

    fn end_of(&self, era: u64) -> Option<u64> {
        self.earlier.iter().find(|earlier| earlier.0 == era).map(|earlier| earlier.1)
    }

    /// A stream of the same publication begins at `start`, which the replay buffer has passed.
    pub(crate) fn resume(&mut self, origin: Origin, start: Position, fork: u64) {
        let expected = self.last_commit.filter(|&(lsn, _)| lsn >= start.lsn);
        let has_restarted = origin.server != self.origin.server;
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
            self.break_off(origin);
            self.last_commit = last_commit;
            return false;
        }
        self.earlier.insert(0, (std::mem::replace(&mut self.origin, origin).era(), fork));
        self.earlier.iter_mut().for_each(|(_, end)| *end = fork.min(*end));
        self.earlier.truncate(MAX_EARLIER);
        true
    }
}
