//! The events that a worker has read and some follower has not acknowledged. It does no I/O.
//!
//! Postgres is told only of its floor, so whatever is in here can be read again from a durable slot.

use std::collections::{HashMap, VecDeque};

use belfry_proto::{self as proto, EventBatch};
use belfry_shared::timings::Timings;
use tokio::time::Instant;

use crate::postgres::replication::Position;
use crate::protocol::wire::{self, Message};

/// At this size the stream is not read, and Postgres waits.
const WINDOW_BYTES: usize = 4 * 1024 * 1024;
const MAX_BATCH_BYTES: usize = 256 * 1024;

pub(super) struct Journal {
    /// `None` until the slot has been read.
    lineage: Option<u64>,
    /// It has every event from `floor` up to `head`.
    floor: Position,
    head: Position,
    /// Where the WAL ended when the stream began. An old slot's history is not for newcomers.
    present: Position,
    events: VecDeque<(Position, Message)>,
    bytes: usize,
    /// By node.
    followers: HashMap<u64, Follower>,
}

struct Follower {
    acked: Position,
    heard_at: Instant,
}

impl Journal {
    /// Keeps everything for `routes` until they have had their chance to say where they stand.
    pub(super) fn new(routes: &[u64], now: Instant) -> Self {
        let awaited = |&node| (node, Follower { acked: Position::default(), heard_at: now });
        let (floor, head, present, events) = Default::default();
        Self {
            lineage: None,
            floor,
            head,
            present,
            events,
            bytes: 0,
            followers: routes.iter().map(awaited).collect(),
        }
    }

    pub(super) fn floor(&self) -> Position {
        self.floor
    }

    pub(super) fn is_full(&self) -> bool {
        self.bytes >= WINDOW_BYTES
    }

    /// A stream begins at `start`. Unless it overlaps what is here, followers will see a gap. So they
    /// will if the WAL has gone back, as when a copy of the server was restored.
    pub(super) fn begin(&mut self, lineage: u64, start: Position, present: Position) {
        if self.lineage.replace(lineage) != Some(lineage)
            || start > self.head
            || present < self.head
        {
            (self.floor, self.head, self.bytes) = (start, start, 0);
            self.events.clear();
            self.followers.values_mut().for_each(|follower| follower.acked = start);
        }
        self.present = present;
    }

    /// Ignores an event that a restarted stream repeats. `message` is `None` for a row to skip.
    pub(super) fn append(&mut self, position: Position, message: impl FnOnce() -> Option<Message>) {
        if position >= self.head {
            self.head = position.next();
            if let Some(message) = message() {
                self.bytes += message.cost();
                self.events.push_back((position, message));
            }
        }
    }

    pub(super) fn advance(&mut self, reached: Position) {
        self.head = self.head.max(reached);
        self.trim();
    }

    pub(super) fn has_events_from(&self, cursor: &proto::Position) -> bool {
        self.own(cursor)
            .is_none_or(|cursor| self.events.back().is_some_and(|&(last, _)| last >= cursor))
    }

    /// What follows `cursor`, or the nearest thing to it. `None` until the slot has been read.
    pub(super) fn read(
        &mut self,
        node: u64,
        cursor: Option<&proto::Position>,
        now: Instant,
    ) -> Option<EventBatch> {
        let lineage = self.lineage?;
        let from = match cursor {
            None => self.head.max(self.present),
            Some(cursor) => self.own(cursor).unwrap_or(self.floor).max(self.floor),
        };
        self.followers.entry(node).or_insert(Follower { acked: from, heard_at: now });
        let (first, mut bytes) = (self.events.partition_point(|&(position, _)| position < from), 0);
        let fits = |(_, message): &&(Position, Message)| {
            let had_room = bytes < MAX_BATCH_BYTES;
            bytes += message.cost();
            had_room
        };
        let broadcasts =
            wire::encode(self.events.range(first..).take_while(fits).map(|(_, message)| message));
        let to = self
            .events
            .get(first + broadcasts.len())
            .map_or(self.head.max(from), |&(next, _)| next);
        let [from, to] =
            [from, to].map(|Position { lsn, index }| Some(proto::Position { lineage, lsn, index }));
        Some(EventBatch {
            from,
            to,
            broadcasts,
            others_wait: self.is_full() && self.followers.len() > 1,
        })
    }

    pub(super) fn handle_ack(
        &mut self,
        node: u64,
        position: Option<&proto::Position>,
        now: Instant,
    ) {
        let acked = position.and_then(|position| self.own(position)).unwrap_or_default();
        let follower = self.followers.entry(node).or_insert(Follower { acked, heard_at: now });
        *follower = Follower { acked: acked.max(follower.acked), heard_at: now };
        self.trim();
    }

    /// Drops followers that have fallen silent. One that returns finds the floor above it.
    ///
    /// While that holds up nobody, a route gets time enough for a successor to take over, so that a
    /// worker that was cut off and replaced does not confirm events that no node has.
    pub(super) fn handle_tick(&mut self, now: Instant, routes: &[u64], timings: &Timings) {
        let is_full = self.is_full();
        self.followers.retain(|node, follower| {
            let patience = if routes.contains(node) && !is_full {
                timings.peer_forgotten
            } else {
                timings.feed_drop
            };
            now - follower.heard_at < patience
        });
        self.trim();
    }

    /// `None` for a position in another lineage, or in WAL that this server does not have.
    fn own(&self, position: &proto::Position) -> Option<Position> {
        let own = Position { lsn: position.lsn, index: position.index };
        (Some(position.lineage) == self.lineage && own <= self.head.max(self.present))
            .then_some(own)
    }

    fn trim(&mut self) {
        let needed =
            self.followers.values().map(|follower| follower.acked).fold(self.head, Position::min);
        self.floor = self.floor.max(needed);
        while let Some((_, message)) =
            self.events.pop_front_if(|(position, _)| *position < self.floor)
        {
            self.bytes -= message.cost();
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::protocol::{Broadcast, Topic};
    use crate::testing::seeded;

    const ROWS: u64 = 3;

    /// Transaction `n` commits at LSN `10n`, ends at `10n + 5`, and has three rows.
    fn stream(journal: &mut Journal, next: &mut Position) {
        let (lsn, index) = (next.lsn.next_multiple_of(10), next.index);
        // Large enough for a batch to end within a transaction.
        let payload = format!("{}{:010}", " ".repeat(199_990), lsn / 10 * ROWS + index).into();
        journal.append(Position { lsn, index }, || {
            Some(Message { topic: Topic::named("t", true), broadcast: Broadcast::Text(payload) })
        });
        *next = if index + 1 < ROWS {
            Position { lsn, index: index + 1 }
        } else {
            Position::at(lsn + 5)
        };
        if next.index == 0 {
            journal.advance(*next);
        }
    }

    #[test]
    fn a_stream_that_starts_later_or_in_another_lineage_is_a_gap_and_history_is_not_for_newcomers()
    {
        let (now, at) =
            (Instant::now(), |lineage, lsn| Some(proto::Position { lineage, lsn, index: 0 }));
        let mut journal = Journal::new(&[], now);
        assert_eq!(journal.read(1, None, now), None);
        journal.begin(7, Position::at(50), Position::at(90));
        let mut from =
            |cursor: Option<proto::Position>| journal.read(1, cursor.as_ref(), now).unwrap().from;
        assert_eq!(
            [at(7, 60), at(7, 40), at(8, 60), None].map(&mut from),
            [at(7, 60), at(7, 50), at(7, 50), at(7, 90)]
        );
    }

    #[test]
    fn wal_that_has_gone_back_is_a_gap_and_its_new_rows_are_no_repeats() {
        let (now, mut next) = (Instant::now(), Position::at(100));
        let mut journal = Journal::new(&[1], now);
        journal.begin(7, next, next);
        stream(&mut journal, &mut next);
        let cursor = journal.read(1, None, now).unwrap().to;

        next = Position::at(20);
        journal.begin(7, next, next);
        stream(&mut journal, &mut next);
        let batch = journal.read(1, cursor.as_ref(), now).unwrap();
        assert_eq!((batch.from.unwrap().lsn, batch.broadcasts.len()), (20, 1));
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, ..seeded() })]

        /// Streams restart and workers die at any moment, and two nodes read and acknowledge at theirs.
        #[test]
        fn on_a_durable_slot_every_node_gets_every_row_once(steps in prop::collection::vec((0..12, 0..2_usize), 0..120)) {
            let now = Instant::now();
            let (mut journal, mut confirmed, mut next) = (Journal::new(&[0, 1], now), 0, Position::default());
            journal.begin(7, next, Position::at(u64::MAX));
            let mut nodes = [(proto::Position { lineage: 7, lsn: 0, index: 0 }, 0_u64); 2];
            for (action, node) in steps {
                let (position, expected) = &mut nodes[node];
                match action {
                    0 | 1 => {
                        if action == 0 {
                            journal = Journal::new(&[0, 1], now);
                        }
                        next = Position::at(confirmed);
                        journal.begin(7, next, Position::at(u64::MAX));
                    }
                    2 => confirmed = confirmed.max(journal.floor().lsn),
                    3 | 4 => journal.handle_ack(node as u64, Some(position), now),
                    5..=7 => {
                        let batch = journal.read(node as u64, Some(position), now).unwrap();
                        prop_assert_eq!(batch.from, Some(*position));
                        *position = batch.to.unwrap();
                        for broadcast in batch.broadcasts {
                            prop_assert_eq!(str::from_utf8(&broadcast.payload[199_990..]).unwrap().parse(), Ok(*expected));
                            *expected += 1;
                        }
                        prop_assert_eq!(*expected, position.lsn.div_ceil(10) * ROWS + position.index);
                    }
                    _ => stream(&mut journal, &mut next),
                }
            }
        }
    }
}
