//! One node, beside its peers.

use super::{BELFRY, BUN, BURST, ROOMS, at_most, beside, named, within};
use crate::goal::{Basis, Goal};
use crate::metric::Metric;
use crate::scenario::{Contender, Plan, Scenario};
use crate::server::{Layout, Server};
use crate::wire::Dialect;
use crate::workload::{Fanout, Pace, Workload};

const NATS: Contender =
    Contender { name: "nats", server: Server::Nats, layout: Layout::Alone, dialect: Dialect::Nats };
const AS_USER: Contender = named("a user's token");
const ONE_LISTENER: Contender = named("one listener");
const HEALTHCHECK: Contender = named("healthcheck");
const CROWD: Fanout = Fanout { publishers: 64, pace: Pace::InFlight(1), ..BURST };

const fn over_healthcheck(rival: Contender) -> Goal {
    Goal {
        rival: Some(rival.name),
        metric: Metric::CpuMicrosPerRequest,
        basis: Basis::Over(HEALTHCHECK.name),
        bound: None,
    }
}

pub(super) const SCENARIOS: &[Scenario] = &[
    Scenario {
        name: "burst",
        description: "1 topic, 1,000 subscribers, one publisher keeping 64 messages in flight",
        plan: Plan::Rounds(Workload::Fanout(BURST)),
        subject: BELFRY,
        rivals: &[within(0.4, BUN), within(0.2, NATS)],
        goals: &[],
    },
    Scenario {
        name: "crowd",
        description: "1 topic, 1,000 subscribers, 64 publishers with one message in flight each",
        plan: Plan::Rounds(Workload::Fanout(CROWD)),
        subject: BELFRY,
        rivals: &[within(1.0, BUN), beside(NATS)],
        goals: &[],
    },
    Scenario {
        name: "crowd-256",
        description: "1 topic, 1,000 subscribers, 64 publishers with four messages in flight each",
        plan: Plan::Rounds(Workload::Fanout(Fanout { pace: Pace::InFlight(4), ..CROWD })),
        subject: BELFRY,
        rivals: &[beside(BUN), beside(NATS)],
        goals: &[],
    },
    Scenario {
        name: "busy",
        description: "1 topic, 1,000 subscribers, 1,000 messages a second",
        plan: Plan::Rounds(Workload::Fanout(Fanout { pace: Pace::PerSecond(1000), ..BURST })),
        subject: BELFRY,
        rivals: &[beside(BUN), beside(NATS)],
        goals: &[],
    },
    Scenario {
        name: "paced",
        description: "1 topic, 1,000 subscribers, 50 messages a second",
        plan: Plan::Rounds(Workload::Fanout(Fanout { pace: Pace::PerSecond(50), ..BURST })),
        subject: BELFRY,
        rivals: &[within(0.85, BUN), beside(NATS)],
        goals: &[],
    },
    Scenario {
        name: "rooms",
        description: "1,000 topics of 4 subscribers, one message in flight in each",
        plan: Plan::Rounds(Workload::Fanout(ROOMS)),
        subject: BELFRY,
        rivals: &[within(0.85, BUN), beside(NATS)],
        goals: &[],
    },
    Scenario {
        name: "quiet",
        description: "1,000 topics of 4 subscribers, 5,000 messages a second in all",
        plan: Plan::Rounds(Workload::Fanout(Fanout { pace: Pace::PerSecond(5000), ..ROOMS })),
        subject: BELFRY,
        rivals: &[beside(BUN), beside(NATS)],
        goals: &[],
    },
    Scenario {
        name: "binary",
        description: "The burst scenario in binary frames, as supabase-js sends broadcasts",
        plan: Plan::Rounds(Workload::Fanout(BURST)),
        subject: Contender { dialect: Dialect::PhoenixBinary, ..BELFRY },
        rivals: &[
            within(1.0, named("belfry (text)")),
            beside(Contender { dialect: Dialect::PhoenixBinary, ..BUN }),
        ],
        goals: &[],
    },
    Scenario {
        name: "connect",
        description: "Users connect, join with an HS256 token of their own and close, 32 at a time",
        plan: Plan::Rounds(Workload::Connect),
        subject: BELFRY,
        rivals: &[within(1.2, BUN)],
        goals: &[],
    },
    Scenario {
        name: "http-broadcast",
        description: "One message a request, over 16 connections that are kept alive",
        plan: Plan::HttpBroadcast,
        subject: named("no listener"),
        rivals: &[beside(ONE_LISTENER), beside(AS_USER), within(2.0, HEALTHCHECK)],
        goals: &[over_healthcheck(ONE_LISTENER), over_healthcheck(AS_USER)],
    },
    Scenario {
        name: "idle",
        description: "Memory held by 10,000 silent sockets that have joined one topic",
        plan: Plan::Rounds(Workload::Idle { sockets: 10_000 }),
        subject: BELFRY,
        rivals: &[beside(BUN), beside(NATS)],
        goals: &[at_most(4.0, Metric::KilobytesPerSocket)],
    },
    Scenario {
        name: "presence",
        description: "1,000 clients in one room track within a second, until each sees them all",
        plan: Plan::Rounds(Workload::Presence { clients: 1000 }),
        subject: BELFRY,
        rivals: &[],
        goals: &[at_most(3.0, Metric::SecondsToConverge)],
    },
];
