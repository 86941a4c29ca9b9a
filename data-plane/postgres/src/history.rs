//! Whether a stream that is opened again goes on with what the last one brought. It does no I/O.
//!
//! A server that has restarted looks like a copy of it that was restored: both have the same id,
//! the same timeline and the slot. They differ in the commits that the slot repeats.

use belfry_proto as proto;

use crate::replication::{Commit, Position};

/// Eras before the present one whose positions are still taken.
const MAX_EARLIER: usize = 16;

/// What a stream is read from.
#[derive(Clone, Copy, PartialEq)]
pub struct Origin {
    /// Of the server's id, its timeline and the publication's id.
    pub stream_id: u64,
    /// Of the publication's options.
    pub revision: i64,
    /// When the server started.
    pub server: i64,
}

pub(crate) struct History {
    pub origin: Origin,
    earlier: Vec<u64>,
    /// With its LSN.
    last_commit: Option<(u64, Commit)>,
    replay: Option<Replay>,
}

/// A stream from a server that has started since, while it repeats what the replay buffer has had.
struct Replay {
    origin: Origin,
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

    pub(crate) fn has(&self, position: &proto::Position) -> bool {
        position.stream_id == self.origin.stream_id
            && ([0, self.origin.era()].contains(&position.era)
                || self.earlier.contains(&position.era))
    }

    /// A stream of the same publication begins at `start`, which the replay buffer has passed.
    pub(crate) fn resume(&mut self, origin: Origin, start: Position) {
        let expected = self.last_commit.filter(|&(lsn, _)| lsn >= start.lsn);
        let has_restarted = origin.server != self.origin.server;
        self.replay = has_restarted.then_some(Replay { origin, expected, last_commit: None });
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
        let Some(Replay { origin, expected, last_commit }) = self.replay.take() else {
            return true;
        };
        if last_commit != expected {
            *self = Self { last_commit, ..Self::new(origin) };
            return false;
        }
        self.earlier.insert(0, std::mem::replace(&mut self.origin, origin).era());
        self.earlier.truncate(MAX_EARLIER);
        true
    }
}
