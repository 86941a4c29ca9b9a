use std::collections::HashSet;

use belfry_protocol::Broadcast;
use belfry_testing::seeded;
use proptest::prelude::*;

use super::*;

const A: PeerId = PeerId(0);
const B: PeerId = PeerId(1);

/// One tenant on two nodes: A publishes and tracks, and B has the clients who listen.
struct Pair {
    nodes: [TenantRouter; 2],
    now: Instant,
    delivered: usize,
    gaps: Vec<Interruption>,
    mirrored: HashSet<u64>,
}

fn linked() -> PeerStatus {
    let path = Path { remote_region: None, is_heard: true, is_live: true };
    PeerStatus { path, is_listed: true, silent_streams: 0 }
}

fn unlinked(is_silent: bool) -> PeerStatus {
    PeerStatus { is_listed: true, silent_streams: is_silent.into(), ..PeerStatus::default() }
}

impl Pair {
    fn new(status: PeerStatus) -> Self {
        let now = Instant::now();
        let nodes = [A, B].map(|id| {
            TenantRouter::new(FeedSender::new(id, 1, None, Arc::default()), Arc::default(), now)
        });
        let mut pair =
            Self { nodes, now, delivered: 0, gaps: Vec::new(), mirrored: HashSet::new() };
        pair.set_link(&status);
        pair
    }

    fn set_link(&mut self, status: &PeerStatus) {
        self.nodes[0].set_peer(B, status.clone());
        self.nodes[1].set_peer(A, status.clone());
    }

    fn publish(&mut self) {
        self.now += Duration::from_millis(5);
        let message = || Message::new(Topic::named("t", false), Broadcast::Text("{}".into()));
        self.nodes[0].feed_sender.publish(self.now, message);
        self.now += Duration::from_millis(5);
    }

    fn tick(&mut self, millis: u64, sockets: u64) {
        self.now += Duration::from_millis(millis);
        let conditions = Conditions { sockets, ..Conditions::default() };
        self.nodes.iter_mut().for_each(|node| node.handle_tick(self.now, conditions));
    }

    /// Carries items both ways until there are none.
    fn talk(&mut self) {
        while [(A, B), (B, A)].map(|(from, to)| self.carry(from, to)) != [0, 0] {}
        for effect in std::mem::take(&mut self.nodes[1].effects) {
            match effect {
                Effect::Deliver(messages) => self.delivered += messages.len(),
                Effect::Gap(cause) => self.gaps.push(cause),
                Effect::Presence(Mirrored { joins, leaves }) => {
                    assert!(joins.iter().all(|(_, entry)| self.mirrored.insert(entry.phx_ref)));
                    assert!(leaves.iter().all(|(phx_ref, _)| self.mirrored.remove(phx_ref)));
                }
                Effect::OthersWait => {}
            }
        }
    }

    fn carry(&mut self, from: PeerId, to: PeerId) -> usize {
        let items = self.nodes[from.0 as usize].poll_transmit(to, self.now);
        let node = &mut self.nodes[to.0 as usize];
        let hand_over = |item| match item {
            Item::Announce(Announce { interest }) => {
                node.set_announcement(
                    from,
                    Some(Announcement::new(interest, node.feed_sender.uncovered(from))),
                );
            }
            Item::Withdraw(_) => node.set_announcement(from, None),
            other => node.handle_item(from, other, self.now),
        };
        items.into_iter().map(hand_over).count()
    }

    fn join(&mut self) -> bool {
        self.nodes[1].is_reachable(self.now)
    }
}

#[test]
fn a_join_waits_for_its_confirmation_and_then_misses_nothing() {
    let mut pair = Pair::new(linked());
    assert!(!pair.join());
    pair.publish();
    pair.talk();
    assert!(pair.join());
    pair.publish();
    pair.talk();
    assert_eq!((pair.delivered, pair.gaps.len()), (1, 0));
}

#[test]
fn a_join_that_could_not_wait_is_told_at_the_heal_if_the_peer_published_since() {
    for publishes_after_the_join in [false, true] {
        let mut pair = Pair::new(unlinked(false));
        pair.publish();
        assert!(pair.join());
        if publishes_after_the_join {
            pair.publish();
        }
        pair.set_link(&linked());
        pair.talk();
        assert_eq!(pair.gaps.len(), usize::from(publishes_after_the_join));

        // The same publish is not held against those who have rejoined.
        assert!(pair.join());
        pair.nodes[1].announce_again(A);
        pair.talk();
        assert_eq!(pair.gaps.len(), usize::from(publishes_after_the_join));
    }
}

#[test]
fn a_peer_whose_word_is_not_known_is_sent_to_by_the_table_or_else_flooded() {
    let receivers = |status, routes: Option<&[PeerId]>| {
        let mut pair = Pair::new(status);
        pair.nodes[0].set_routes(routes.map(|routes| routes.iter().copied().collect()));
        pair.nodes[0].feed_sender.receivers().len()
    };
    assert_eq!(receivers(unlinked(false), Some(&[])), 0);
    assert_eq!(receivers(unlinked(false), Some(&[B])), 1);
    assert_eq!(receivers(unlinked(false), None), 1);
    assert_eq!(receivers(linked(), None), 0);
}

#[test]
fn silence_is_a_gap_only_while_the_feed_is_open() {
    for (idle_ms, gaps) in [(1_000, vec![Interruption::PeerSilent]), (31_000, vec![])] {
        let mut pair = Pair::new(linked());
        pair.join();
        pair.talk();
        pair.publish();
        pair.talk();
        pair.tick(100, 1);
        pair.talk();
        pair.tick(idle_ms, 1);
        pair.talk();
        pair.set_link(&unlinked(true));
        pair.nodes[1].remove_peer(A);
        pair.talk();
        assert_eq!(pair.gaps, gaps);
    }
}

#[test]
fn a_peer_that_dies_with_one_stream_already_silent_leaves_no_ghost_and_is_reported() {
    let mut pair = Pair::new(linked());
    pair.join();
    pair.set_link(&unlinked(true));
    pair.talk();
    pair.nodes[0].add_entry(
        Topic::named("t", false),
        Entry { key: "k".into(), phx_ref: 1, meta: "{}".into() }.into(),
    );
    pair.publish();
    pair.talk();
    assert_eq!((pair.mirrored.len(), pair.gaps.len()), (1, 0));
    pair.set_link(&PeerStatus { silent_streams: 2, ..unlinked(true) });
    pair.nodes[1].remove_peer(A);
    pair.talk();
    assert_eq!((pair.mirrored.len(), pair.gaps), (0, vec![Interruption::PeerSilent]));
}

#[test]
fn a_flooded_peer_that_declines_is_not_asked_again() {
    let mut pair = Pair::new(unlinked(false));
    pair.nodes[0].set_routes(None);
    pair.publish();
    let carried = [(A, B), (B, A), (A, B)].map(|(from, to)| pair.carry(from, to) > 0);
    assert_eq!(carried, [true, true, false]);
}

#[test]
fn a_node_stops_being_a_route_after_the_cooldown() {
    let mut pair = Pair::new(linked());
    pair.join();
    for (millis, receivers) in [(9_000, 1), (1_000, 0)] {
        pair.tick(millis, 0);
        pair.talk();
        assert_eq!(pair.nodes[0].feed_sender.receivers().len(), receivers);
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn presence_converges_after_lost_deltas_and_silences(steps in prop::collection::vec((0..7, 0..5_usize), 0..40)) {
        let mut pair = Pair::new(linked());
        pair.join();
        pair.talk();
        let mut tracked = [None; 5];
        for (phx_ref, (action, channel)) in (0..).zip(steps) {
            match action {
                0 => drop(pair.nodes[0].poll_transmit(B, pair.now)),
                1 => drop(pair.carry(A, B)),
                2 => pair.talk(),
                3 => [unlinked(true), linked()].iter().for_each(|status| pair.set_link(status)),
                _ => {
                    tracked[channel].take().into_iter().for_each(|(number, _)| pair.nodes[0].remove_entry(number));
                    if action > 4 {
                        // Large enough for a snapshot to come in pieces.
                        let entry = Entry { key: "k".into(), phx_ref, meta: " ".repeat(150_000).into() };
                        tracked[channel] = Some((pair.nodes[0].add_entry(Topic::named("t", false), entry.into()), phx_ref));
                    }
                }
            }
        }
        pair.talk();
        pair.tick(5_000, 1);
        pair.talk();
        prop_assert_eq!(pair.mirrored, tracked.iter().flatten().map(|&(_, phx_ref)| phx_ref).collect::<HashSet<_>>());
    }
}
