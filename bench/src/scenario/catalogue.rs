//! Every scenario.

use super::{Contender, Plan, Rival, Scenario};
use crate::database::Trial;
use crate::database::changes::{self, Filter, Policy, Shape};
use crate::goal::{Basis, Bound, Goal};
use crate::metric::Metric;
use crate::overload::Flood;
use crate::server::{Layout, Server};
use crate::wire::Dialect;
use crate::workload::{Fanout, Pace, Workload};

const BELFRY: Contender = Contender {
    name: "belfry",
    server: Server::Belfry,
    layout: Layout::Alone,
    dialect: Dialect::PhoenixText,
};
const BUN: Contender = Contender {
    name: "bun",
    server: Server::Bun,
    layout: Layout::Alone,
    dialect: Dialect::PhoenixText,
};
const NATS: Contender =
    Contender { name: "nats", server: Server::Nats, layout: Layout::Alone, dialect: Dialect::Nats };
const ONE_NODE: Contender = Contender { name: "one node", layout: Layout::OneNode, ..BELFRY };
const TWO_NODES: Contender = Contender { name: "two nodes", layout: Layout::TwoNodes, ..BELFRY };
const MANY_TENANTS: Contender = Contender { name: "many tenants", ..BELFRY };
const FEW_TENANTS: Contender = Contender { name: "few tenants", ..BELFRY };
const RECVLOGICAL: Contender = Contender { name: "pg_recvlogical", ..BELFRY };
const COMMIT: Contender = Contender { name: "commit alone", ..BELFRY };
const PGBENCH: Contender = Contender { name: "pgbench", ..BELFRY };
const LOOK_UPS: Contender = Contender { name: "look-ups", ..BELFRY };
const CHANGES: Contender = Contender { name: "changes", ..BELFRY };
const BROADCAST: Contender = Contender { name: "broadcast", ..BELFRY };
const SAME_SIZE: Contender = Contender { name: "same-size broadcast", ..BELFRY };
const THOUSAND: Contender = Contender { name: "1,000", ..BELFRY };
const PLAIN_EQ: Contender = Contender { name: "plain eq", ..BELFRY };
const ONE_LISTENER: Contender = Contender { name: "one listener", ..BELFRY };
const HEALTHCHECK: Contender = Contender { name: "/healthcheck", ..BELFRY };
const CALM: Contender = Contender { name: "calm", ..BELFRY };
const SECOND_QUARTER: Contender = Contender { name: "second quarter", ..BELFRY };

/// "No slower", with a tenth allowed for the noise between two like control planes.
const NO_SLOWER: f64 = 1.1;

/// Growth of under a tenth counts as none.
const LEVEL: f64 = 1.1;

const BURST: Fanout = Fanout {
    rooms: 1,
    subscribers: 1000,
    publishers: 1,
    pace: Pace::InFlight(64),
    min_message_bytes: 0,
};
const CROWD: Fanout = Fanout { publishers: 64, pace: Pace::InFlight(1), ..BURST };
const ROOMS: Fanout = Fanout { rooms: 1000, subscribers: 4, pace: Pace::InFlight(1), ..BURST };
const LINK: Fanout = Fanout { subscribers: 1, pace: Pace::InFlight(1024), ..BURST };

const OWNERS: Shape =
    Shape { policy: Policy::Owner, filter: Filter::None, subscribers: 1000, groups: 1000 };
const FILTERED_OWNERS: Shape = Shape { filter: Filter::Owner, ..OWNERS };
const MEMBERS: Shape =
    Shape { policy: Policy::Membership, filter: Filter::Team, groups: 50, ..OWNERS };
const EVERYONE: Shape = Shape { policy: Policy::True, groups: 1, ..OWNERS };
const TEAMS: Shape = Shape { policy: Policy::True, filter: Filter::Team, ..OWNERS };

const fn at_most(most: f64, metric: Metric) -> Goal {
    Goal { rival: None, metric, basis: Basis::Alone, bound: Some(Bound::AtMost(most)) }
}

const fn keeps_up(least: f64, metric: Metric, baseline: Contender) -> Goal {
    Goal {
        rival: None,
        metric,
        basis: Basis::Over(baseline.name),
        bound: Some(Bound::AtLeast(least)),
    }
}

const fn within(max_ratio: f64, contender: Contender) -> Rival {
    Rival { contender, max_ratio: Some(max_ratio) }
}

const fn beside(contender: Contender) -> Rival {
    Rival { contender, max_ratio: None }
}

const fn levels_off(metric: Metric) -> Goal {
    Goal { basis: Basis::Over(SECOND_QUARTER.name), ..at_most(LEVEL, metric) }
}

const fn overload(name: &'static str, description: &'static str, flood: Flood) -> Scenario {
    const RIVALS: &[Rival] = &[within(3.0, CALM)];
    let subject = Contender { name: "flooded", ..BELFRY };
    Scenario { name, description, plan: Plan::Overload(flood), subject, rivals: RIVALS, goals: &[] }
}

pub(crate) const SCENARIOS: &[Scenario] = &[
    Scenario {
        name: "burst",
        description: "1 topic, 1,000 subscribers, one publisher keeping 64 messages in flight",
        plan: Plan::Rounds(Workload::Fanout(BURST)),
        subject: BELFRY,
        rivals: &[within(0.5, BUN), within(0.2, NATS)],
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
        rivals: &[within(1.1, BUN), beside(NATS)],
        goals: &[],
    },
    Scenario {
        name: "rooms",
        description: "1,000 topics of 4 subscribers, one message in flight in each",
        plan: Plan::Rounds(Workload::Fanout(ROOMS)),
        subject: BELFRY,
        rivals: &[within(1.1, BUN), beside(NATS)],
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
            within(1.0, Contender { name: "belfry (text)", ..BELFRY }),
            beside(Contender { dialect: Dialect::PhoenixBinary, ..BUN }),
        ],
        goals: &[],
    },
    Scenario {
        name: "connect",
        description: "Users connect, join with an HS256 token of their own and close, 32 at a time",
        plan: Plan::Rounds(Workload::Connect),
        subject: BELFRY,
        rivals: &[within(1.5, BUN)],
        goals: &[],
    },
    Scenario {
        name: "http-broadcast",
        description: "One message a request, over 16 connections that are kept alive",
        plan: Plan::HttpBroadcast,
        subject: Contender { name: "no listener", ..BELFRY },
        rivals: &[beside(ONE_LISTENER), within(2.0, HEALTHCHECK)],
        goals: &[Goal {
            rival: Some(ONE_LISTENER.name),
            metric: Metric::CpuMicrosPerRequest,
            basis: Basis::Over(HEALTHCHECK.name),
            bound: None,
        }],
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
    Scenario {
        name: "two-nodes",
        description: "The burst scenario with the publisher on one node and the rest on another",
        plan: Plan::Rounds(Workload::Fanout(BURST)),
        subject: TWO_NODES,
        rivals: &[within(1.3, ONE_NODE)],
        goals: &[],
    },
    Scenario {
        name: "link",
        description: "1 subscriber, and a publisher on another node with 1,024 messages in flight",
        plan: Plan::Rounds(Workload::Fanout(LINK)),
        subject: TWO_NODES,
        rivals: &[beside(ONE_NODE)],
        goals: &[Goal {
            rival: None,
            metric: Metric::DeliveriesPerSecond,
            basis: Basis::Alone,
            bound: Some(Bound::AtLeast(100_000.0)),
        }],
    },
    Scenario {
        name: "link-latency",
        description: "1 subscriber, and a publisher on another node sending 500 messages a second",
        plan: Plan::Rounds(Workload::Fanout(Fanout { pace: Pace::PerSecond(500), ..LINK })),
        subject: TWO_NODES,
        rivals: &[beside(ONE_NODE)],
        goals: &[Goal { basis: Basis::Minus(ONE_NODE.name), ..at_most(1.0, Metric::P99Millis) }],
    },
    Scenario {
        name: "db-broadcast",
        description: "One large transaction of rows in realtime.messages, to 1 subscriber",
        plan: Plan::Database(Trial::Broadcast),
        subject: BELFRY,
        rivals: &[beside(RECVLOGICAL)],
        goals: &[keeps_up(0.7, Metric::RowsPerSecond, RECVLOGICAL)],
    },
    Scenario {
        name: "db-latency",
        description: "realtime.send up to 50 times a second, from before COMMIT to 1 subscriber",
        plan: Plan::Database(Trial::Latency),
        subject: BELFRY,
        rivals: &[beside(COMMIT)],
        goals: &[at_most(3.0, Metric::P50Millis)],
    },
    Scenario {
        name: "private-joins",
        description: "Private joins by distinct users under a membership policy, 32 in flight",
        plan: Plan::Database(Trial::Joins),
        subject: BELFRY,
        rivals: &[beside(PGBENCH)],
        goals: &[keeps_up(0.7, Metric::JoinsPerSecond, PGBENCH)],
    },
    Scenario {
        name: "changes-owner",
        description: "Inserts to 1,000 subscribers under an owner policy, with no filter",
        plan: Plan::Changes(changes::Trial::Rate(OWNERS)),
        subject: BELFRY,
        rivals: &[beside(LOOK_UPS), beside(RECVLOGICAL)],
        goals: &[keeps_up(500.0, Metric::ChangesPerSecond, LOOK_UPS)],
    },
    Scenario {
        name: "changes-owner-filter",
        description: "Inserts to 1,000 subscribers under an owner policy, filtered by owner",
        plan: Plan::Changes(changes::Trial::Rate(FILTERED_OWNERS)),
        subject: BELFRY,
        rivals: &[beside(LOOK_UPS), beside(RECVLOGICAL)],
        goals: &[keeps_up(500.0, Metric::ChangesPerSecond, LOOK_UPS)],
    },
    Scenario {
        name: "changes-members",
        description: "Inserts to 50 teams of 20 under a membership policy, filtered by team",
        plan: Plan::Changes(changes::Trial::Rate(MEMBERS)),
        subject: BELFRY,
        rivals: &[beside(LOOK_UPS), beside(RECVLOGICAL)],
        goals: &[keeps_up(100.0, Metric::ChangesPerSecond, LOOK_UPS)],
    },
    Scenario {
        name: "changes-true",
        description: "Inserts that all 1,000 subscribers get, under the policy `using (true)`",
        plan: Plan::Changes(changes::Trial::Fanout(EVERYONE)),
        subject: CHANGES,
        rivals: &[within(2.0, BROADCAST), within(2.0, SAME_SIZE)],
        goals: &[],
    },
    Scenario {
        name: "changes-no-rls",
        description: "Inserts that all 1,000 subscribers get, with no row security",
        plan: Plan::Changes(changes::Trial::Fanout(Shape { policy: Policy::None, ..EVERYONE })),
        subject: CHANGES,
        rivals: &[within(2.0, BROADCAST), within(2.0, SAME_SIZE)],
        goals: &[],
    },
    Scenario {
        name: "changes-crowd",
        description: "The changes-owner scenario with 10,000 subscribers and with 1,000",
        plan: Plan::Changes(changes::Trial::Pair([
            Shape { subscribers: 10_000, groups: 10_000, ..OWNERS },
            OWNERS,
        ])),
        subject: Contender { name: "10,000", ..BELFRY },
        rivals: &[beside(THOUSAND)],
        goals: &[keeps_up(0.7, Metric::ChangesPerSecond, THOUSAND)],
    },
    Scenario {
        name: "changes-json",
        description: "1,000 subscribers with a filter each: on a JSON path, and on a column",
        plan: Plan::Changes(changes::Trial::Pair([
            Shape { filter: Filter::TeamInJson, ..TEAMS },
            TEAMS,
        ])),
        subject: Contender { name: "JSON path", ..BELFRY },
        rivals: &[beside(PLAIN_EQ)],
        goals: &[keeps_up(0.7, Metric::ChangesPerSecond, PLAIN_EQ)],
    },
    Scenario {
        name: "changes-latency",
        description: "Up to 50 inserts a second, from before COMMIT to 1 of 1,000 owners",
        plan: Plan::Changes(changes::Trial::Latency(OWNERS)),
        subject: BELFRY,
        rivals: &[beside(COMMIT)],
        goals: &[at_most(5.0, Metric::P50Millis)],
    },
    Scenario {
        name: "changes-idle",
        description: "Statements that the database gets for 1,000 idle subscribers, in one run",
        plan: Plan::Changes(changes::Trial::Idle(OWNERS)),
        subject: BELFRY,
        rivals: &[],
        goals: &[at_most(1.0, Metric::StatementsPerSecond)],
    },
    overload(
        "overload-oversized",
        "A tenant beside messages of 6 MB, 10 a second",
        Flood::Oversized,
    ),
    overload(
        "overload-nested",
        "A tenant beside messages nested 100,000 deep, 100 a second",
        Flood::Nested,
    ),
    overload(
        "overload-joins",
        "A tenant beside joins over the limit of channels, 10,000 a second",
        Flood::Joins,
    ),
    overload(
        "overload-hosts",
        "A tenant beside handshakes for unknown hosts, 1,000 a second",
        Flood::UnknownHosts,
    ),
    overload(
        "overload-tokens",
        "A tenant beside handshakes with a forged token, 1,000 a second",
        Flood::BadTokens,
    ),
    overload(
        "overload-half-open",
        "A tenant beside handshakes that stop halfway, 1,000 a second",
        Flood::HalfOpen,
    ),
    overload(
        "overload-descriptors",
        "A tenant beside handshakes at a node that is full, 1,000 a second",
        Flood::Descriptors,
    ),
    Scenario {
        name: "reconnect",
        description: "10,000 clients on private channels with changes lose their node, in one run",
        plan: Plan::Reconnect,
        subject: Contender { name: "after", ..BELFRY },
        rivals: &[within(1.0, Contender { name: "before", ..BELFRY })],
        goals: &[at_most(30.0, Metric::SecondsToReturn)],
    },
    Scenario {
        name: "soak",
        description: "Sockets, channels and tenants come and go on two nodes, in one long run",
        plan: Plan::Soak,
        subject: Contender { name: "last quarter", ..BELFRY },
        rivals: &[within(LEVEL, SECOND_QUARTER)],
        goals: &[
            levels_off(Metric::MemberMegabytes),
            levels_off(Metric::Tasks),
            levels_off(Metric::Descriptors),
        ],
    },
    Scenario {
        name: "tenants",
        description: "Three control-plane members with many tenants and three with few, in one run",
        plan: Plan::Tenants,
        subject: MANY_TENANTS,
        rivals: &[within(NO_SLOWER, FEW_TENANTS)],
        goals: &[
            at_most(500.0, Metric::MemberMegabytes),
            at_most(500.0, Metric::MemberPeakMegabytes),
            at_most(10.0, Metric::SecondsToRestartOne),
            at_most(10.0, Metric::SecondsToRestartAll),
            Goal {
                basis: Basis::Over(FEW_TENANTS.name),
                ..at_most(NO_SLOWER, Metric::FirstPingP50Millis)
            },
        ],
    },
];
