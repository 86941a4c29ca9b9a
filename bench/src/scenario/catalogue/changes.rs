//! Postgres Changes.

use super::{BELFRY, COMMIT, RECVLOGICAL, at_most, beside, keeps_up, named, within};
use crate::database::changes::{BUSY, Filter, Policy, Shape, Trial, Write};
use crate::metric::Metric;
use crate::scenario::{Contender, Plan, Scenario};

const LOOK_UPS: Contender = named("look-ups");
const CHANGES: Contender = named("changes");
const BROADCAST: Contender = named("broadcast");
const SAME_SIZE: Contender = named("same-size broadcast");
const INSERTS: Contender = named("inserts");
const PLAIN_EQ: Contender = named("plain eq");
const OWNERS: Shape = Shape::owners(1000);
const FILTERED_OWNERS: Shape = Shape { filter: Filter::Owner, ..OWNERS };
const MEMBERS: Shape = Shape::members(1000);
const EVERYONE: Shape = Shape { policy: Policy::True, groups: 1, ..OWNERS };
const TEAMS: Shape = Shape { policy: Policy::True, filter: Filter::Team, ..OWNERS };

pub(super) const SCENARIOS: &[Scenario] = &[
    Scenario {
        name: "changes-owner",
        description: "Inserts to 1,000 subscribers under an owner policy, with no filter",
        plan: Plan::Changes(Trial::Rate(OWNERS)),
        subject: BELFRY,
        rivals: &[beside(LOOK_UPS), beside(RECVLOGICAL)],
        goals: &[
            keeps_up(500.0, Metric::ChangesPerSecond, LOOK_UPS),
            keeps_up(0.6, Metric::ChangesPerSecond, RECVLOGICAL),
        ],
    },
    Scenario {
        name: "changes-owner-filter",
        description: "Inserts to 1,000 subscribers under an owner policy, filtered by owner",
        plan: Plan::Changes(Trial::Rate(FILTERED_OWNERS)),
        subject: BELFRY,
        rivals: &[beside(LOOK_UPS), beside(RECVLOGICAL)],
        goals: &[keeps_up(500.0, Metric::ChangesPerSecond, LOOK_UPS)],
    },
    Scenario {
        name: "changes-members",
        description: "Inserts to 50 teams of 20 under a membership policy, filtered by team",
        plan: Plan::Changes(Trial::Rate(MEMBERS)),
        subject: BELFRY,
        rivals: &[beside(LOOK_UPS), beside(RECVLOGICAL)],
        goals: &[keeps_up(100.0, Metric::ChangesPerSecond, LOOK_UPS)],
    },
    rewrite(
        "changes-update",
        "Updates to 1,000 owners who ask for `leave`, beside inserts",
        Shape { write: Write::Update, ..OWNERS },
    ),
    rewrite(
        "changes-update-members",
        "Updates to 50 teams of 20 who ask for `leave`, beside inserts",
        Shape { write: Write::Update, ..MEMBERS },
    ),
    rewrite(
        "changes-delete",
        "Deletes to 1,000 owners, beside inserts",
        Shape { write: Write::Delete, ..OWNERS },
    ),
    rewrite(
        "changes-delete-members",
        "Deletes to 50 teams of 20, beside inserts",
        Shape { write: Write::Delete, ..MEMBERS },
    ),
    Scenario {
        name: "changes-true",
        description: "Inserts that all 1,000 subscribers get, under the policy `using (true)`",
        plan: Plan::Changes(Trial::Fanout(EVERYONE)),
        subject: CHANGES,
        rivals: &[within(2.0, BROADCAST), within(2.0, SAME_SIZE)],
        goals: &[],
    },
    Scenario {
        name: "changes-no-rls",
        description: "Inserts that all 1,000 subscribers get, with no row security",
        plan: Plan::Changes(Trial::Fanout(Shape { policy: Policy::None, ..EVERYONE })),
        subject: CHANGES,
        rivals: &[within(2.0, BROADCAST), within(2.0, SAME_SIZE)],
        goals: &[],
    },
    super::growth::SUBSCRIBERS,
    Scenario {
        name: "changes-json",
        description: "1,000 subscribers with a filter each: on a JSON path, and on a column",
        plan: Plan::Changes(Trial::Pair([
            (Shape { filter: Filter::TeamInJson, ..TEAMS }, BUSY),
            (TEAMS, BUSY),
        ])),
        subject: named("JSON path"),
        rivals: &[beside(PLAIN_EQ)],
        goals: &[keeps_up(0.7, Metric::ChangesPerSecond, PLAIN_EQ)],
    },
    latency(
        "changes-latency",
        "Up to 50 inserts a second, from before COMMIT to 1 of 1,000 owners",
        OWNERS,
    ),
    latency(
        "changes-latency-members",
        "Up to 50 inserts a second, from before COMMIT to all of 1 of 50 teams",
        MEMBERS,
    ),
    latency(
        "changes-latency-delete",
        "Up to 50 deletes a second, from before COMMIT to 1 of 1,000 owners",
        Shape { write: Write::Delete, ..OWNERS },
    ),
    latency(
        "changes-latency-delete-members",
        "Up to 50 deletes a second, from before COMMIT to all of 1 of 50 teams",
        Shape { write: Write::Delete, ..MEMBERS },
    ),
    Scenario {
        name: "changes-idle",
        description: "Statements that the database gets for 1,000 idle subscribers, in one run",
        plan: Plan::Changes(Trial::Idle(OWNERS)),
        subject: BELFRY,
        rivals: &[],
        goals: &[at_most(1.0, Metric::StatementsPerSecond)],
    },
];

const fn rewrite(name: &'static str, description: &'static str, shape: Shape) -> Scenario {
    Scenario {
        name,
        description,
        plan: Plan::Changes(Trial::Rewrite(shape)),
        subject: BELFRY,
        rivals: &const { [beside(INSERTS)] },
        goals: &const { [keeps_up(0.5, Metric::ChangesPerSecond, INSERTS)] },
    }
}

const fn latency(name: &'static str, description: &'static str, shape: Shape) -> Scenario {
    Scenario {
        name,
        description,
        plan: Plan::Changes(Trial::Latency(shape)),
        subject: BELFRY,
        rivals: &const { [beside(COMMIT)] },
        goals: &const { [at_most(5.0, Metric::P50Millis)] },
    }
}
