//! The catalogue: each scenario's load, who takes part, and what Belfry must reach.

use crate::server::Server;
use crate::wire::Dialect;
use crate::workload::{Fanout, Pace, Workload};

pub(crate) struct Scenario {
    pub(crate) name: &'static str,
    pub(crate) description: &'static str,
    pub(crate) workload: Workload,
    /// The contender under test. The others are what it is compared with.
    pub(crate) subject: Contender,
    pub(crate) rivals: &'static [Rival],
    /// The most that the subject's headline figure may be, in that figure's unit.
    pub(crate) ceiling: Option<f64>,
}

/// A server, and how clients speak to it.
#[derive(Clone, Copy)]
pub(crate) struct Contender {
    pub(crate) name: &'static str,
    pub(crate) server: Server,
    pub(crate) dialect: Dialect,
}

pub(crate) struct Rival {
    pub(crate) contender: Contender,
    /// The most that the subject's headline figure may be, over this rival's.
    pub(crate) max_ratio: Option<f64>,
}

impl Scenario {
    pub(crate) fn contenders(&self) -> impl Iterator<Item = Contender> {
        std::iter::once(self.subject).chain(self.rivals.iter().map(|rival| rival.contender))
    }
}

const BELFRY: Contender =
    Contender { name: "belfry", server: Server::Belfry, dialect: Dialect::PhoenixText };
const BUN: Contender =
    Contender { name: "bun", server: Server::Bun, dialect: Dialect::PhoenixText };
const NATS: Contender = Contender { name: "nats", server: Server::Nats, dialect: Dialect::Nats };

const BURST: Fanout =
    Fanout { rooms: 1, subscribers: 1000, publishers: 1, pace: Pace::InFlight(64) };
const CROWD: Fanout = Fanout { publishers: 64, pace: Pace::InFlight(1), ..BURST };
const ROOMS: Fanout =
    Fanout { rooms: 1000, subscribers: 4, publishers: 1, pace: Pace::InFlight(1) };

const fn within(max_ratio: f64, contender: Contender) -> Rival {
    Rival { contender, max_ratio: Some(max_ratio) }
}

const fn beside(contender: Contender) -> Rival {
    Rival { contender, max_ratio: None }
}

pub(crate) const SCENARIOS: &[Scenario] = &[
    Scenario {
        name: "burst",
        description: "1 topic, 1,000 subscribers, one publisher keeping 64 messages in flight",
        workload: Workload::Fanout(BURST),
        subject: BELFRY,
        rivals: &[within(0.7, BUN), within(0.2, NATS)],
        ceiling: None,
    },
    Scenario {
        name: "crowd",
        description: "1 topic, 1,000 subscribers, 64 publishers with one message in flight each",
        workload: Workload::Fanout(CROWD),
        subject: BELFRY,
        rivals: &[within(1.0, BUN), beside(NATS)],
        ceiling: None,
    },
    Scenario {
        name: "crowd-256",
        description: "1 topic, 1,000 subscribers, 64 publishers with four messages in flight each",
        workload: Workload::Fanout(Fanout { pace: Pace::InFlight(4), ..CROWD }),
        subject: BELFRY,
        rivals: &[beside(BUN), beside(NATS)],
        ceiling: None,
    },
    Scenario {
        name: "busy",
        description: "1 topic, 1,000 subscribers, 1,000 messages a second",
        workload: Workload::Fanout(Fanout { pace: Pace::PerSecond(1000), ..BURST }),
        subject: BELFRY,
        rivals: &[beside(BUN), beside(NATS)],
        ceiling: None,
    },
    Scenario {
        name: "paced",
        description: "1 topic, 1,000 subscribers, 50 messages a second",
        workload: Workload::Fanout(Fanout { pace: Pace::PerSecond(50), ..BURST }),
        subject: BELFRY,
        rivals: &[within(1.2, BUN), beside(NATS)],
        ceiling: None,
    },
    Scenario {
        name: "rooms",
        description: "1,000 topics of 4 subscribers, one message in flight in each",
        workload: Workload::Fanout(ROOMS),
        subject: BELFRY,
        rivals: &[within(1.35, BUN), beside(NATS)],
        ceiling: None,
    },
    Scenario {
        name: "quiet",
        description: "1,000 topics of 4 subscribers, 5,000 messages a second in all",
        workload: Workload::Fanout(Fanout { pace: Pace::PerSecond(5000), ..ROOMS }),
        subject: BELFRY,
        rivals: &[beside(BUN), beside(NATS)],
        ceiling: None,
    },
    Scenario {
        name: "binary",
        description: "The burst scenario in binary frames, as supabase-js sends broadcasts",
        workload: Workload::Fanout(BURST),
        subject: Contender { dialect: Dialect::PhoenixBinary, ..BELFRY },
        rivals: &[
            within(1.0, Contender { name: "belfry (text)", ..BELFRY }),
            beside(Contender { dialect: Dialect::PhoenixBinary, ..BUN }),
        ],
        ceiling: None,
    },
    Scenario {
        name: "idle",
        description: "Memory held by 10,000 silent sockets that have joined one topic",
        workload: Workload::Idle { sockets: 10_000 },
        subject: BELFRY,
        rivals: &[beside(BUN), beside(NATS)],
        ceiling: Some(5.0),
    },
    Scenario {
        name: "presence",
        description: "1,000 clients in one room track within a second, until each sees them all",
        workload: Workload::Presence { clients: 1000 },
        subject: BELFRY,
        rivals: &[],
        ceiling: Some(3.0),
    },
];
