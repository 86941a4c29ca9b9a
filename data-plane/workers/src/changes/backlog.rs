//! The changes that an outage of the stream has held back. It does no I/O.
//!
//! A stream that flows again has not delivered them yet. If the fast lane comes to a stop before it
//! has, nodes must count its silence from the outage, or each outage would put off their notice.

use std::time::Duration;

use belfry_postgres::replication::Position;
use belfry_shared::timings::Timings;
use tokio::time::Instant;

/// WAL that ends with a page may end within a record, which no stream can reach yet.
const WAL_PAGE: u64 = 8192;

pub(super) struct Backlog {
    /// `None` once the lane has caught up with it.
    outage: Option<Outage>,
    position: Position,
    advanced_at: Instant,
}

/// Or several, if the lane has not caught up between them.
struct Outage {
    began_at: Instant,
    last_seen_at: Instant,
    /// Where the WAL ended after that.
    wal_end: Option<u64>,
}

impl Outage {
    /// After that, nodes have given notice, or the lane has advanced and is only behind.
    fn is_recent(&self, timings: &Timings, now: Instant) -> bool {
        now - self.began_at <= timings.stream_silent + 5 * timings.heartbeat
    }
}

impl Backlog {
    pub(super) fn new(now: Instant) -> Self {
        Self { outage: None, position: Position::default(), advanced_at: now }
    }

    /// Once a heartbeat, for as long as it lasts.
    pub(super) fn note_outage(&mut self, since: Instant, timings: &Timings, now: Instant) {
        let began_at = match &self.outage {
            Some(earlier) if earlier.is_recent(timings, now) => earlier.began_at,
            _ => since,
        };
        self.outage = Some(Outage { began_at, last_seen_at: now, wal_end: None });
    }

    pub(super) fn needs_wal_end(&self) -> bool {
        self.outage.as_ref().is_some_and(|outage| outage.wal_end.is_none())
    }

    pub(super) fn note_wal_end(&mut self, (lsn, asked_at): (u64, Instant)) {
        if let Some(outage) = self.outage.as_mut().filter(|it| asked_at > it.last_seen_at) {
            let margin = if lsn.is_multiple_of(WAL_PAGE) { WAL_PAGE } else { 0 };
            outage.wal_end.get_or_insert(lsn.saturating_sub(margin));
        }
    }

    /// A lane that waits for its nodes has not stopped.
    pub(super) fn note_checked(&mut self, position: Position, awaits_nodes: bool, now: Instant) {
        if position != self.position || awaits_nodes {
            (self.position, self.advanced_at) = (position, now);
        }
        self.outage.take_if(|outage| outage.wal_end.is_some_and(|end| position.lsn >= end));
    }

    /// Since the outage began, if the lane has stopped short of its end, and else zero.
    pub(super) fn silence(&self, timings: &Timings, now: Instant) -> Duration {
        let has_stopped = now - self.advanced_at > 2 * timings.heartbeat;
        match &self.outage {
            Some(outage) if has_stopped && outage.is_recent(timings, now) => now - outage.began_at,
            _ => Duration::ZERO,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// All times are seconds since the outage began.
    struct Lane(Backlog, Instant);

    impl Lane {
        /// The WAL then ends at 100.
        fn after_an_outage_of(seconds: u64) -> Self {
            let start = Instant::now();
            let mut lane = Self(Backlog::new(start), start);
            lane.outage(0..=seconds);
            lane.0.note_wal_end((100, lane.at(seconds + 1)));
            lane
        }

        fn at(&self, second: u64) -> Instant {
            self.1 + Duration::from_secs(second)
        }

        fn outage(&mut self, seconds: std::ops::RangeInclusive<u64>) {
            for second in seconds {
                self.0.note_outage(self.at(second), &Timings::default(), self.at(second));
            }
        }

        fn check(&mut self, lsn: u64, second: u64) {
            self.0.note_checked(Position::at(lsn), false, self.at(second));
        }

        fn silence(&self, second: u64) -> u64 {
            self.0.silence(&Timings::default(), self.at(second)).as_secs()
        }
    }

    #[test]
    fn a_lane_that_stops_before_it_has_caught_up_is_silent_since_the_first_outage() {
        let mut lane = Lane::after_an_outage_of(8);
        assert_eq!(lane.silence(9), 9);
        lane.check(50, 10);
        assert_eq!((lane.silence(12), lane.silence(13)), (0, 13));
        lane.outage(13..=14);
        assert_eq!(lane.silence(16), 16);
    }

    #[test]
    fn wal_that_ends_with_a_page_need_only_be_read_up_to_that_page() {
        for (lsn, silence) in [(WAL_PAGE, 13), (2 * WAL_PAGE, 0)] {
            let mut lane = Lane::after_an_outage_of(7);
            lane.outage(8..=8);
            lane.0.note_wal_end((3 * WAL_PAGE, lane.at(9)));
            lane.check(lsn, 10);
            assert_eq!(lane.silence(13), silence);
        }
    }

    #[test]
    fn an_outage_is_over_at_the_end_of_the_wal_that_it_left() {
        let mut lane = Lane::after_an_outage_of(8);
        lane.0.note_wal_end((200, lane.at(10)));
        lane.check(100, 10);
        assert_eq!(lane.silence(16), 0);

        lane.outage(17..=18);
        lane.0.note_wal_end((100, lane.at(17)));
        lane.check(100, 19);
        assert!(lane.0.needs_wal_end());
        assert_eq!(lane.silence(20), 3);
    }

    #[test]
    fn a_lane_that_is_only_behind_or_waits_for_its_nodes_is_not_silent() {
        let mut lane = Lane::after_an_outage_of(8);
        lane.0.note_checked(Position::default(), true, lane.at(15));
        assert_eq!(lane.silence(16), 0);
        lane.check(50, 20);
        assert_eq!(lane.silence(23), 0);
    }

    #[test]
    fn an_outage_long_ago_is_not_added_to_a_later_one() {
        let mut lane = Lane::after_an_outage_of(8);
        lane.check(50, 21);
        lane.outage(25..=26);
        assert_eq!(lane.silence(27), 2);
    }
}
