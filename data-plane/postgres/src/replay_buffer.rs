//! The events that a worker has read and some consumer has not acknowledged. It does no I/O.
//!
//! Postgres is told only of its floor,
//! so whatever is in here can be read again from a durable slot.

use std::collections::{HashMap, VecDeque};

use belfry_proto as proto;
use belfry_shared::timings::Timings;
use tokio::time::Instant;

use crate::Timelines;
use crate::history::{History, Origin};
use crate::replication::{Commit, Position};

/// At this size the stream is not read, and Postgres waits.
const WINDOW_BYTES: usize = 4 * 1024 * 1024;
/// The same while a second reader may fall behind the first.
const WIDE_WINDOW_BYTES: usize = 32 * 1024 * 1024;
const MAX_BATCH_BYTES: usize = 256 * 1024;

/// What a replay buffer keeps.
pub trait Entry {
    fn cost(&self) -> usize;
}

impl<T: Entry> Entry for std::sync::Arc<T> {
    fn cost(&self) -> usize {
        T::cost(self)
    }
}

/// All events from `from` up to `to`.
pub struct EventRange<T> {
    pub from: proto::Position,
    pub to: proto::Position,
    pub events: Vec<T>,
}

pub struct ReplayBuffer<T> {
    /// `None` until the slot has been read.
    history: Option<History>,
    /// How often a stream began that did not go on from the last.
    restarts: u64,
    /// It has every event from `floor` up to `head`.
    floor: Position,
    head: Position,
    /// Where the WAL ended when the stream began. An old slot's history is not for newcomers.
    present: Position,
    events: VecDeque<(Position, T)>,
    bytes: usize,
    /// By node.
    consumers: HashMap<u64, Consumer>,
    /// Since when it keeps everything for consumers that it has not been told of.
    awaits_unknown_since: Option<Instant>,
    /// The worker itself needs all from here on.
    pinned: Option<Position>,
    /// The same for a second reader in the worker, which may lag.
    lagging: Option<Position>,
    /// A successor would read the slot again from here.
    kept_in_slot: Option<Position>,
}

struct Consumer {
    acked: Position,
    /// When it last showed that it hears this worker.
    heard_at: Instant,
    /// When it last opened a stream, which it also does while it hears nothing.
    opened_at: Instant,
    /// False once it has been given up on, until it is heard again.
    is_awaited: bool,
}

impl Consumer {
    fn new(acked: Position, now: Instant) -> Self {
        Self { acked, heard_at: now, opened_at: now, is_awaited: true }
    }
}

impl<T: Entry + Clone> ReplayBuffer<T> {
    /// Keeps everything for `routes` until they have had their chance to say where they stand.
    pub fn new(routes: &[u64], now: Instant) -> Self {
        let awaited = |&node| (node, Consumer::new(Position::default(), now));
        let (floor, head, present, events) = Default::default();
        Self {
            history: None,
            restarts: 0,
            awaits_unknown_since: None,
            pinned: None,
            lagging: None,
            kept_in_slot: None,
            floor,
            head,
            present,
            events,
            bytes: 0,
            consumers: routes.iter().map(awaited).collect(),
        }
    }

    /// A node becomes a route only with its next heartbeat, and may have followed the last worker
    /// before that. It gets as long as any other consumer that is no route, but holds up nobody.
    pub fn await_unknown_consumers(&mut self, now: Instant) {
        self.awaits_unknown_since = Some(now);
    }

    pub fn floor(&self) -> Position {
        self.floor
    }

    pub fn head(&self) -> Position {
        self.head
    }

    /// `None` until the slot has been read.
    pub fn origin(&self) -> Option<Origin> {
        self.history.as_ref().map(|history| history.origin)
    }

    /// What the slot may forget. Nothing, while its repeats are still to be compared.
    pub fn confirmable(&self) -> Option<Position> {
        self.history.as_ref().filter(|history| !history.is_in_doubt())?;
        Some(self.kept_in_slot.map_or(self.floor, |kept| kept.min(self.floor)))
    }

    pub fn keep_in_slot(&mut self, from: Option<Position>) {
        self.kept_in_slot = from;
    }

    pub fn is_full(&self) -> bool {
        self.bytes >= if self.lagging.is_some() { WIDE_WINDOW_BYTES } else { WINDOW_BYTES }
    }

    /// The stream waits, and only for the second reader.
    pub fn is_held_by_lagging(&self) -> bool {
        let bytes_from = |from: Position| {
            let events = self.events.iter().rev().take_while(|&&(position, _)| position >= from);
            events.map(|(_, event)| event.cost()).sum::<usize>()
        };
        self.is_full()
            && self.pinned.is_some_and(|pinned| bytes_from(pinned) < WINDOW_BYTES)
            && self.lagging.is_some_and(|from| bytes_from(from) > WIDE_WINDOW_BYTES - WINDOW_BYTES)
    }

    pub fn pin_lagging(&mut self, position: Option<Position>) {
        self.lagging = position;
        self.trim();
    }

    /// Acknowledgements are needed soon, or the stream will have to wait.
    pub fn is_filling(&self) -> bool {
        self.bytes >= WINDOW_BYTES / 4
    }

    pub fn restarts(&self) -> u64 {
        self.restarts
    }

    pub fn pin(&mut self, position: Position) {
        self.pinned = Some(position);
        self.trim();
    }

    /// One that has been given up on is remembered, or its next stream would give it a new place.
    pub fn forget(&mut self, node: u64) {
        self.consumers.retain(|&other, consumer| other != node || !consumer.is_awaited);
        self.trim();
    }

    /// A stream begins at `start`. Unless it overlaps what is here, consumers will see a gap. So
    /// they will if the WAL has gone back, as when a copy of the server was restored or a standby
    /// was promoted that lacked some of it, or if the publication has had other options.
    pub fn begin(
        &mut self,
        origin: Origin,
        timelines: &Timelines,
        start: Position,
        present: Position,
    ) {
        self.present = present;
        let known = self.history.as_mut().filter(|known| known.origin.lineage == origin.lineage);
        let Some(known) = known else {
            self.history = Some(History::new(origin));
            return self.restart(start);
        };
        let fork = Position::at(timelines.shared_with(known.origin.timeline));
        let shared = self.head.min(fork);
        let overlaps = start <= shared && shared <= present;
        if overlaps && shared == self.head && known.origin.revision == origin.revision {
            return known.resume(origin, start, fork);
        }
        *known = History::new(origin);
        self.restart(if overlaps { shared } else { start });
    }

    fn restart(&mut self, start: Position) {
        (self.floor, self.head, self.bytes) = (start, start, 0);
        self.events.clear();
        self.restarts += 1;
        self.pinned = self.pinned.and(Some(start));
        self.lagging = self.lagging.and(Some(start));
        self.consumers.values_mut().for_each(|consumer| consumer.acked = start);
    }

    fn end_replay_at(&mut self, reached: Position) {
        let Some(known) = self.history.as_mut().filter(|_| reached >= self.head) else { return };
        let fork = known.end();
        if !known.end_replay() {
            self.restart(self.head);
        } else if fork.lsn < u64::MAX {
            // A newcomer may have been placed beyond it.
            self.consumers.values_mut().for_each(|it| it.acked = it.acked.min(fork));
        }
    }

    /// Ignores an event that a restarted stream repeats. `message` is `None` for a row to skip.
    pub fn append(
        &mut self,
        position: Position,
        commit: Commit,
        message: impl FnOnce() -> Option<T>,
    ) {
        self.end_replay_at(position);
        if let Some(history) = &mut self.history
            && (position >= self.head || history.is_in_doubt())
        {
            history.note_commit(position.lsn, commit);
        }
        if position >= self.head {
            self.head = position.next();
            if let Some(message) = message() {
                self.bytes += message.cost();
                self.events.push_back((position, message));
            }
        }
    }

    pub fn advance(&mut self, reached: Position) {
        self.end_replay_at(reached);
        self.head = self.head.max(reached);
        self.trim();
    }

    pub fn has_events_from(&self, cursor: &proto::Position) -> bool {
        self.own(cursor)
            .is_none_or(|cursor| self.events.back().is_some_and(|&(last, _)| last >= cursor))
    }

    /// What follows `cursor`, or the nearest thing to it. `None` until the slot has been read.
    pub fn read(
        &mut self,
        node: u64,
        cursor: Option<&proto::Position>,
        now: Instant,
    ) -> Option<EventRange<T>> {
        let history = self.history.as_ref()?;
        let from = match cursor {
            None => self.head.max(self.present).min(history.end()),
            Some(cursor) => {
                let known = self.own(cursor).or(self.within_stream_id(cursor));
                known.unwrap_or(self.floor).max(self.floor)
            }
        };
        // Nodes tell events apart by stream id, so an event has the same one whenever it is read.
        let (origin, end) =
            history.earlier_timeline_at(from).unwrap_or((history.origin, Position::at(u64::MAX)));
        let count_before = |end| self.events.partition_point(|&(position, _)| position < end);
        let count = count_before(end).saturating_sub(count_before(from));
        let (events, to) = self.events_from(from, count, MAX_BATCH_BYTES);
        let to = to.min(end);
        // A consumer takes any other name than its own for a gap.
        let unbroken = cursor.copied().filter(|cursor| self.own(cursor) == Some(from));
        let range =
            EventRange { from: unbroken.unwrap_or(origin.name(from)), to: origin.name(to), events };
        self.consumers.entry(node).or_insert(Consumer::new(from, now));
        Some(range)
    }

    /// At most `count` events and about `max_bytes`, and the position that follows them.
    pub fn events_from(
        &self,
        from: Position,
        count: usize,
        max_bytes: usize,
    ) -> (Vec<T>, Position) {
        let (first, mut bytes) = (self.events.partition_point(|&(position, _)| position < from), 0);
        let fits = |event: &&T| {
            let had_capacity = bytes < max_bytes;
            bytes += event.cost();
            had_capacity
        };
        let waiting = self.events.range(first..).map(|(_, event)| event);
        let events: Vec<_> = waiting.take(count).take_while(fits).cloned().collect();
        let next = self.events.get(first + events.len());
        (events, next.map_or(self.head.max(from), |&(next, _)| next))
    }

    /// Other nodes wait for whichever holds the events back.
    pub fn do_others_wait(&self) -> bool {
        self.is_full() && self.awaited().count() > 1
    }

    /// A stream's first request. It renews no timeout, except while there is nothing to hear yet.
    pub fn handle_open(&mut self, node: u64, position: Option<&proto::Position>, now: Instant) {
        if self.history.is_none() {
            self.handle_ack(node, position, now);
        }
        self.note_position(node, position, now).opened_at = now;
        self.trim();
    }

    /// Any later request, which shows that the node has heard an answer.
    pub fn handle_ack(&mut self, node: u64, position: Option<&proto::Position>, now: Instant) {
        let consumer = self.note_position(node, position, now);
        (consumer.heard_at, consumer.is_awaited) = (now, true);
        self.trim();
    }

    /// The node goes on from `position`, and may ask for it again until it has passed it.
    pub fn take_back_ack(&mut self, node: u64, position: &proto::Position) {
        if let Some((position, consumer)) = self.own(position).zip(self.consumers.get_mut(&node)) {
            consumer.acked = consumer.acked.min(position);
        }
    }

    fn note_position(
        &mut self,
        node: u64,
        position: Option<&proto::Position>,
        now: Instant,
    ) -> &mut Consumer {
        let acked = position.and_then(|position| self.own(position)).unwrap_or_default();
        let consumer = self.consumers.entry(node).or_insert(Consumer::new(acked, now));
        consumer.acked = acked.max(consumer.acked);
        consumer
    }

    /// Gives up on consumers that have fallen silent. One that returns finds the floor above it.
    ///
    /// While that holds up nobody, a route gets time enough for a successor to take over, so that a
    /// worker that was cut off and replaced does not confirm events that no node has.
    pub fn handle_tick(&mut self, now: Instant, routes: &[u64], timings: &Timings) {
        self.awaits_unknown_since.take_if(|since| now - *since >= timings.feed_drop);
        let is_full = self.is_full();
        self.consumers.retain(|node, consumer| {
            let time_limit = if routes.contains(node) && !is_full {
                timings.peer_forgotten
            } else {
                timings.feed_drop
            };
            consumer.is_awaited &= now - consumer.heard_at < time_limit;
            let is_deaf = consumer.opened_at > consumer.heard_at;
            consumer.is_awaited || is_deaf && now - consumer.opened_at < timings.peer_forgotten
        });
        self.trim();
    }

    /// `None` for a position that this stream may not go on from.
    pub fn own(&self, position: &proto::Position) -> Option<Position> {
        self.history.as_ref().filter(|history| history.has(position))?;
        self.within_wal(position)
    }

    /// Whether the WAL up to `lsn`, as it was when `position` was named, is still the server's.
    /// A failover can lose commits that a snapshot has seen and the stream has not.
    pub fn still_has(&self, position: &proto::Position, lsn: u64) -> bool {
        let end = proto::Position { lsn, index: 0, ..*position };
        self.history.as_ref().is_some_and(|known| known.has(&end))
    }

    /// `None` for a position under another stream id, or in WAL that this server does not have.
    fn within_stream_id(&self, position: &proto::Position) -> Option<Position> {
        let stream_id = self.origin()?.stream_id;
        self.within_wal(position).filter(|_| position.stream_id == stream_id)
    }

    fn within_wal(&self, position: &proto::Position) -> Option<Position> {
        let own = Position { lsn: position.lsn, index: position.index };
        (own <= self.head.max(self.present)).then_some(own)
    }

    fn awaited(&self) -> impl Iterator<Item = &Consumer> {
        self.consumers.values().filter(|consumer| consumer.is_awaited)
    }

    fn trim(&mut self) {
        if self.awaits_unknown_since.is_some() && !self.is_filling() {
            return;
        }
        self.awaits_unknown_since = None;
        let acked = self.awaited().map(|consumer| consumer.acked);
        let needed = acked.chain(self.pinned).chain(self.lagging).fold(self.head, Position::min);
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
    use belfry_testing::seeded;

    /// Large enough for a batch to end within a transaction.
    impl Entry for u64 {
        fn cost(&self) -> usize {
            200_000
        }
    }

    const ROWS: u64 = 3;
    const ORIGIN: Origin = Origin { lineage: 3, stream_id: 7, timeline: 1, revision: 1, server: 1 };
    const PROMOTED: Origin = Origin { stream_id: 9, timeline: 2, server: 2, ..ORIGIN };

    fn first_timeline() -> Timelines {
        Timelines::read(1, "")
    }

    /// It has read the commit at 10, up to 15, though the WAL went on to 40. The standby is then
    /// promoted at `fork`, and its slot repeats that commit and brings one at 30.
    fn fail_over(fork: u64) -> ReplayBuffer<u64> {
        let mut replay_buffer = ReplayBuffer::new(&[1], Instant::now());
        let commit = |xid| Commit { xid, at_micros: 0 };
        replay_buffer.begin(ORIGIN, &first_timeline(), Position::at(5), Position::at(40));
        replay_buffer.append(Position::at(10), commit(1), || Some(1));
        replay_buffer.advance(Position::at(15));
        let timelines = Timelines::read(2, &format!("1\t0/{fork:X}\tpromoted"));
        replay_buffer.begin(PROMOTED, &timelines, Position::at(5), Position::at(90));
        replay_buffer.append(Position::at(10), commit(1), || Some(1));
        replay_buffer.append(Position::at(30), commit(2), || Some(2));
        replay_buffer
    }

    /// As a node keeps it that knows eras, and as one that does not.
    fn cursors_at(position: Position) -> [proto::Position; 2] {
        let cursor = ORIGIN.name(position);
        [cursor, proto::Position { era: 0, ..cursor }]
    }

    #[test]
    fn a_failover_is_a_gap_only_for_those_who_stand_beyond_its_fork() {
        let cases = [
            (15, Position::at(5), false, vec![1, 2]),
            (15, Position::at(15), false, vec![2]),
            (20, Position::at(20), false, vec![2]),
            (20, Position { lsn: 20, index: 1 }, true, vec![1, 2]),
            (20, Position::at(40), true, vec![1, 2]),
            (14, Position::at(15), true, vec![2]),
        ];
        for (fork, position, is_gap, events) in cases {
            for cursor in cursors_at(position) {
                let mut replay_buffer = fail_over(fork);
                let first = replay_buffer.read(1, Some(&cursor), Instant::now()).unwrap();
                let second = replay_buffer.read(1, Some(&first.to), Instant::now()).unwrap();
                let without_era = |position| proto::Position { era: 0, ..position };
                let gaps = [first.from != cursor, without_era(first.from) != without_era(cursor)];
                let found = (gaps, [first.events, second.events].concat());
                assert_eq!(found, ([is_gap; 2], events.clone()), "{cursor:?}, forked at {fork}");
                assert_eq!((second.from, second.to.stream_id), (first.to, PROMOTED.stream_id));
            }
        }
    }

    #[test]
    fn an_event_from_before_the_fork_keeps_its_stream_id() {
        let (mut replay_buffer, mut cursor) = (fail_over(20), ORIGIN.name(Position::at(5)));
        for (origin, event) in [(ORIGIN, 1), (PROMOTED, 2)] {
            let range = replay_buffer.read(1, Some(&cursor), Instant::now()).unwrap();
            assert_eq!((range.to.stream_id, range.events), (origin.stream_id, vec![event]));
            cursor = range.to;
        }
    }

    #[test]
    fn what_a_snapshot_saw_beyond_the_fork_is_lost() {
        let replay_buffer = fail_over(20);
        for cursor in cursors_at(Position { lsn: 10, index: 1 }) {
            assert_eq!([20, 21].map(|lsn| replay_buffer.still_has(&cursor, lsn)), [true, false]);
        }
        assert!(replay_buffer.still_has(&PROMOTED.name(Position::at(15)), 21));
    }

    #[test]
    fn a_successor_takes_no_position_from_before_a_failover() {
        let mut successor = ReplayBuffer::<u64>::new(&[], Instant::now());
        let timelines = Timelines::read(2, "1\t0/14\tpromoted");
        successor.begin(PROMOTED, &timelines, Position::at(5), Position::at(90));
        assert_eq!(cursors_at(Position::at(40)).map(|cursor| successor.own(&cursor)), [None; 2]);
    }

    /// Transaction `n` commits at LSN `10n`, ends at `10n + 5`, and has three rows.
    fn stream(replay_buffer: &mut ReplayBuffer<u64>, next: &mut Position) {
        let (lsn, index) = (next.lsn.next_multiple_of(10), next.index);
        replay_buffer
            .append(Position { lsn, index }, Commit::default(), || Some(lsn / 10 * ROWS + index));
        *next = if index + 1 < ROWS {
            Position { lsn, index: index + 1 }
        } else {
            Position::at(lsn + 5)
        };
        if next.index == 0 {
            replay_buffer.advance(*next);
        }
    }

    #[test]
    fn a_stream_that_starts_later_or_in_another_stream_id_is_a_gap_and_history_is_not_for_newcomers()
     {
        let (now, at) = (Instant::now(), |stream_id, lsn| {
            Some(Origin { stream_id, ..ORIGIN }.name(Position::at(lsn)))
        });
        let mut replay_buffer = ReplayBuffer::<u64>::new(&[], now);
        assert!(replay_buffer.read(1, None, now).is_none());
        replay_buffer.begin(ORIGIN, &first_timeline(), Position::at(50), Position::at(90));
        let mut from = |cursor: Option<proto::Position>| {
            Some(replay_buffer.read(1, cursor.as_ref(), now).unwrap().from)
        };
        assert_eq!(
            [at(7, 60), at(7, 40), at(8, 60), None].map(&mut from),
            [at(7, 60), at(7, 50), at(7, 50), at(7, 90)]
        );
    }

    #[test]
    fn wal_that_has_gone_back_is_a_gap_and_its_new_rows_are_no_repeats() {
        let (now, mut next) = (Instant::now(), Position::at(100));
        let mut replay_buffer = ReplayBuffer::new(&[1], now);
        replay_buffer.begin(ORIGIN, &first_timeline(), next, next);
        stream(&mut replay_buffer, &mut next);
        let cursor = replay_buffer.read(1, None, now).unwrap().to;

        next = Position::at(20);
        replay_buffer.begin(ORIGIN, &first_timeline(), next, next);
        stream(&mut replay_buffer, &mut next);
        let batch = replay_buffer.read(1, Some(&cursor), now).unwrap();
        assert_eq!((batch.from.lsn, batch.events.len()), (20, 1));
    }

    #[test]
    fn a_restarted_server_is_a_gap_unless_it_repeats_the_last_commit() {
        let (now, commit) = (Instant::now(), |xid| Commit { xid, at_micros: 0 });
        for (repeated, is_gap) in [(Some(1), false), (Some(2), true), (None, true)] {
            let mut replay_buffer = ReplayBuffer::<u64>::new(&[], now);
            replay_buffer.begin(ORIGIN, &first_timeline(), Position::at(5), Position::at(5));
            replay_buffer.append(Position::at(10), commit(1), || Some(1));
            replay_buffer.advance(Position::at(15));
            let cursor = replay_buffer.read(1, None, now).unwrap().to;

            replay_buffer.begin(
                Origin { server: 2, ..ORIGIN },
                &first_timeline(),
                Position::at(5),
                Position::at(90),
            );
            assert_eq!(replay_buffer.confirmable(), None);
            repeated
                .inspect(|&xid| replay_buffer.append(Position::at(10), commit(xid), || Some(1)));
            replay_buffer.append(Position::at(20), commit(3), || Some(3));
            let range = replay_buffer.read(1, Some(&cursor), now).unwrap();
            assert_eq!((range.from != cursor, range.events), (is_gap, vec![3]));
        }
    }

    #[test]
    fn a_node_that_opens_streams_but_hears_nothing_is_given_up_on_until_it_acknowledges() {
        let (mut now, mut next, timings) =
            (Instant::now(), Position::default(), Timings::default());
        let mut replay_buffer = ReplayBuffer::new(&[1], now);
        replay_buffer.begin(ORIGIN, &first_timeline(), next, next);
        let stuck = Some(ORIGIN.name(next));
        let given_up_at = now + timings.peer_forgotten;
        for _ in 0..3 * timings.peer_forgotten.as_secs() {
            now += timings.heartbeat;
            replay_buffer.handle_open(1, stuck.as_ref(), now);
            replay_buffer.read(1, stuck.as_ref(), now);
            if next.lsn < 20 || now > given_up_at {
                stream(&mut replay_buffer, &mut next);
            }
            replay_buffer.handle_tick(now, &[1], &timings);
            assert_eq!(replay_buffer.floor() == replay_buffer.head, now >= given_up_at);
        }

        let floor = replay_buffer.floor();
        replay_buffer.handle_ack(1, Some(&ORIGIN.name(floor)), now);
        (0..ROWS).for_each(|_| stream(&mut replay_buffer, &mut next));
        assert_eq!(replay_buffer.floor(), floor);
    }

    #[test]
    fn a_node_that_left_in_good_order_has_a_place_as_soon_as_it_returns() {
        let (mut now, mut next, timings) =
            (Instant::now(), Position::default(), Timings::default());
        let mut replay_buffer = ReplayBuffer::new(&[], now);
        replay_buffer.begin(ORIGIN, &first_timeline(), next, next);
        replay_buffer.handle_open(1, None, now);
        replay_buffer.handle_ack(1, None, now + timings.heartbeat);
        now += timings.heartbeat + timings.feed_drop;
        replay_buffer.handle_tick(now, &[], &timings);

        replay_buffer.handle_open(1, None, now);
        let cursor = replay_buffer.read(1, None, now).unwrap().to;
        (0..ROWS).for_each(|_| stream(&mut replay_buffer, &mut next));
        assert_eq!(replay_buffer.read(1, Some(&cursor), now).unwrap().from, cursor);
    }

    fn awaiting_unknown_consumers(now: Instant) -> ReplayBuffer<u64> {
        let mut replay_buffer = ReplayBuffer::new(&[], now);
        replay_buffer.await_unknown_consumers(now);
        replay_buffer.begin(ORIGIN, &first_timeline(), Position::default(), Position::default());
        replay_buffer
    }

    #[test]
    fn a_node_that_is_no_route_yet_goes_on_from_its_place_unless_it_comes_late() {
        let (now, timings) = (Instant::now(), Timings::default());
        for (delay, is_gap) in [(timings.heartbeat, false), (timings.feed_drop, true)] {
            let (mut replay_buffer, mut next) =
                (awaiting_unknown_consumers(now), Position::default());
            let cursor = ORIGIN.name(next);
            (0..ROWS).for_each(|_| stream(&mut replay_buffer, &mut next));
            replay_buffer.handle_tick(now + delay, &[], &timings);

            let range = replay_buffer.read(1, Some(&cursor), now + delay).unwrap();
            assert_eq!((range.from != cursor, range.events.is_empty()), (is_gap, is_gap));
        }
    }

    #[test]
    fn the_stream_never_waits_for_an_unknown_consumer() {
        let (mut replay_buffer, mut next) =
            (awaiting_unknown_consumers(Instant::now()), Position::default());
        for _ in 0..2 * WINDOW_BYTES / 0_u64.cost() {
            stream(&mut replay_buffer, &mut next);
            assert!(!replay_buffer.is_full());
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, ..seeded() })]

        /// Streams restart and workers die at any moment,
        /// and two nodes read and acknowledge at theirs.
        #[test]
        fn on_a_durable_slot_every_node_gets_every_row_once(steps in prop::collection::vec((0..12, 0..2_usize), 0..120)) {
            let now = Instant::now();
            let (mut replay_buffer, mut confirmed, mut next) = (ReplayBuffer::new(&[0, 1], now), 0, Position::default());
            replay_buffer.begin(ORIGIN, &first_timeline(), next, Position::at(u64::MAX));
            let mut nodes = [(ORIGIN.name(Position::default()), 0_u64); 2];
            for (action, node) in steps {
                let (position, expected) = &mut nodes[node];
                match action {
                    0 | 1 => {
                        if action == 0 {
                            replay_buffer = ReplayBuffer::new(&[0, 1], now);
                        }
                        next = Position::at(confirmed);
                        replay_buffer.begin(ORIGIN, &first_timeline(), next, Position::at(u64::MAX));
                    }
                    2 => confirmed = confirmed.max(replay_buffer.floor().lsn),
                    3 | 4 => replay_buffer.handle_ack(node as u64, Some(position), now),
                    5..=7 => {
                        let batch = replay_buffer.read(node as u64, Some(position), now).unwrap();
                        prop_assert_eq!(batch.from, *position);
                        *position = batch.to;
                        for number in batch.events {
                            prop_assert_eq!(number, *expected);
                            *expected += 1;
                        }
                        prop_assert_eq!(*expected, position.lsn.div_ceil(10) * ROWS + position.index);
                    }
                    _ => stream(&mut replay_buffer, &mut next),
                }
            }
        }
    }
}
