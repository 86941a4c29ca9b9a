//! Draws a run's faults from its seed.
//!
//! A run has two rounds. The first has one kind of trouble, so that little excuses a notice, and
//! consecutive seeds take the kinds in turn. The second has two or three kinds that overlap.

use std::time::Duration;

use belfry_shared::timings::Timings;
use belfry_test_support::cluster::{Cut, Damage, MEMBER_FILES, Manner, Party};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use crate::cast::{NODES, Node, SEATS, TENANTS, Variant, WORKERS, nodes_of};
use crate::fault::Fault;
use crate::pace::Pace;

const KINDS: [fn(&mut Draw) -> Vec<Fault>; 26] = [
    |draw| vec![Fault::Stop(draw.node())],
    |draw| vec![Fault::Kill(draw.node())],
    |draw| vec![draw.region_from_region()],
    |draw| vec![Fault::PowerCut { seats: SEATS.into(), seed: draw.rng.random() }],
    |_| vec![Fault::Kill(Party::Database)],
    |draw| vec![Fault::Freeze(draw.node())],
    |draw| vec![draw.leader_from_followers()],
    |_| vec![Fault::Failover { keeps_old_primary: true }],
    |draw| vec![Fault::Migrate(draw.one_of(&TENANTS))],
    |_| vec![Fault::Failover { keeps_old_primary: false }],
    |draw| vec![draw.nodes_from_database()],
    |draw| vec![Fault::Wipe(draw.seat())],
    |draw| vec![draw.node_from_node()],
    |draw| vec![Fault::DropSlot { tenant: draw.one_of(&TENANTS), worker: draw.one_of(WORKERS) }],
    |draw| vec![draw.stalled_reader()],
    |draw| vec![draw.node_from_members()],
    |draw| vec![Fault::FullDisk(draw.seat())],
    |draw| vec![Fault::Drain(draw.node_name())],
    |_| vec![Fault::Stop(Party::Database)],
    |draw| vec![Fault::Freeze(Party::Member(draw.seat()))],
    |draw| vec![Fault::MoveWorkers(draw.one_of(&TENANTS))],
    |draw| vec![draw.node_from_everyone()],
    |draw| vec![draw.one_of(&[Fault::Kill, Fault::Stop])(Party::Member(draw.seat()))],
    |_| SEATS.map(|seat| Fault::Kill(Party::Member(seat))).into(),
    |draw| vec![Fault::PowerCut { seats: vec![draw.seat()], seed: draw.rng.random() }],
    |draw| vec![draw.damage()],
];

/// Who matters most as a round begins. Faults are aimed at them more often than at others.
pub(crate) struct Roles {
    pub(crate) leader: u16,
    pub(crate) worker_nodes: Vec<Node>,
}

pub(crate) enum Step {
    Begin(Fault),
    End(Fault),
}

pub(crate) struct Schedule {
    seed: u64,
    rng: StdRng,
    pub(crate) variant: Variant,
}

impl Schedule {
    pub(crate) const ROUNDS: usize = 2;

    pub(crate) fn new(seed: u64) -> Self {
        let mut rng = StdRng::seed_from_u64(seed);
        let variant = Variant {
            has_temporary_slots: rng.random_bool(0.25),
            has_team_policy: rng.random(),
            has_full_identity: rng.random(),
            has_two_lanes: rng.random(),
        };
        Self { seed, rng, variant }
    }

    /// In order, each with its time from the round's start.
    pub(crate) fn round(
        &mut self,
        round: usize,
        roles: Roles,
        pace: &Pace,
    ) -> Vec<(Duration, Step)> {
        let mut draw = Draw { rng: StdRng::from_rng(&mut self.rng), roles };
        let kinds = match round {
            0 => vec![KINDS[self.seed as usize % KINDS.len()]],
            _ => (0..draw.one_of(&[2, 3])).map(|_| draw.one_of(&KINDS)).collect(),
        };
        let (mut steps, mut subjects, mut start) = (Vec::new(), Vec::new(), Duration::ZERO);
        let mut has_wiped = false;
        for kind in kinds {
            let length = draw.length(pace);
            for fault in kind(&mut draw) {
                // A cluster that has lost two of three disks is not promised to recover.
                let is_second_wipe =
                    fault.may_lose_a_disk() && std::mem::replace(&mut has_wiped, true);
                if !is_second_wipe && !fault.subjects().iter().any(|it| subjects.contains(it)) {
                    subjects.extend(fault.subjects());
                    steps.push((start, Step::Begin(fault.clone())));
                    steps.push((start + length, Step::End(fault)));
                }
            }
            start += length.min(pace.seconds(8.0)).mul_f64(draw.rng.random());
        }
        steps.sort_by_key(|&(at, _)| at);
        steps
    }
}

struct Draw {
    rng: StdRng,
    roles: Roles,
}

impl Draw {
    fn one_of<T: Copy>(&mut self, all: &[T]) -> T {
        *all.choose(&mut self.rng).unwrap()
    }

    /// Within every wait, or about as long as one of those after which something is given up.
    fn length(&mut self, pace: &Pace) -> Duration {
        let Timings { node_down, peer_silent, .. } = pace.timings;
        let early = pace.seconds(1.0);
        let shortest = [
            early / 5,
            node_down - early,
            peer_silent - early,
            pace.stream_notice_within() + early,
        ];
        self.one_of(&shortest) + pace.seconds(self.rng.random_range(0.0..4.0))
    }

    fn node_name(&mut self) -> Node {
        self.one_of(&[&NODES[..], &self.roles.worker_nodes].concat())
    }

    fn node(&mut self) -> Party {
        Party::Node(self.node_name())
    }

    fn seat(&mut self) -> u16 {
        self.one_of(&[SEATS, [self.roles.leader; 3]].concat())
    }

    fn damage(&mut self) -> Fault {
        let (file, damage) = (self.one_of(&MEMBER_FILES), self.one_of(&Damage::ALL));
        Fault::Damage { seat: self.seat(), file, damage, seed: self.rng.random() }
    }

    fn stalled_reader(&mut self) -> Fault {
        let tenant = self.one_of(&TENANTS);
        Fault::StalledReader { tenant, node: self.one_of(nodes_of(tenant)) }
    }

    fn node_from_node(&mut self) -> Fault {
        let node = self.node();
        let other = self.one_of(&without(node, &nodes()));
        self.cut(vec![node], vec![other])
    }

    fn node_from_members(&mut self) -> Fault {
        let node = self.node();
        self.cut(vec![node], members())
    }

    fn node_from_everyone(&mut self) -> Fault {
        let node = self.node();
        self.cut(vec![node], without(node, &[nodes(), members()].concat()))
    }

    fn leader_from_followers(&mut self) -> Fault {
        let leader = Party::Member(self.roles.leader);
        self.cut(vec![leader], without(leader, &members()))
    }

    fn region_from_region(&mut self) -> Fault {
        self.cut(nodes()[..2].into(), nodes()[2..].into())
    }

    fn nodes_from_database(&mut self) -> Fault {
        let manner = self.one_of(&[Manner::Break, Manner::Hold, Manner::Hold, Manner::Forget]);
        Fault::Cut(Cut { from: nodes(), to: vec![Party::Database], is_one_way: false, manner })
    }

    fn cut(&mut self, one: Vec<Party>, other: Vec<Party>) -> Fault {
        let (from, to) = if self.rng.random() { (one, other) } else { (other, one) };
        let manner = self.one_of(&[Manner::Break, Manner::Hold]);
        Fault::Cut(Cut { from, to, is_one_way: self.rng.random_bool(0.4), manner })
    }
}

fn nodes() -> Vec<Party> {
    NODES.map(Party::Node).into()
}

fn members() -> Vec<Party> {
    SEATS.map(Party::Member).into()
}

fn without(party: Party, all: &[Party]) -> Vec<Party> {
    all.iter().copied().filter(|&other| other != party).collect()
}
