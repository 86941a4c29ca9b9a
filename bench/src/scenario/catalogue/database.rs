//! Broadcasts from the database and private joins, beside Postgres's own tools.

use super::{BELFRY, COMMIT, RECVLOGICAL, at_most, beside, keeps_up, named};
use crate::database::Trial;
use crate::metric::Metric;
use crate::scenario::{Contender, Plan, Scenario};

const PGBENCH: Contender = named("pgbench");

pub(super) const SCENARIOS: &[Scenario] = &[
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
];
