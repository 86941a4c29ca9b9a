//! Postgres Changes under a team's policy, to subscribers who have no filter.

use super::{beside, keeps_up, named, within};
use crate::database::changes::{BUSY, Filter, Policy, Shape, Trial};
use crate::metric::Metric;
use crate::scenario::{Contender, Plan, Scenario};

const UNFILTERED: Contender = named("no filter");
const FILTERED: Contender = named("filter");
const OWNERS: Contender = named("owner policy");

pub(super) const SCENARIOS: &[Scenario] = &[
    rate(
        "teams-subquery",
        "Inserts to 1,000 users in teams of 20 under a subquery, without a filter and with one",
        Policy::Membership,
        1000,
    ),
    rate("teams-subquery-10k", "The same to 10,000 users", Policy::Membership, 10_000),
    rate(
        "teams-function",
        "Inserts to 1,000 users in teams of 20 under a SQL function, without a filter and with one",
        Policy::MemberFunction,
        1000,
    ),
    rate("teams-function-10k", "The same to 10,000 users", Policy::MemberFunction, 10_000),
    rate(
        "teams-plpgsql",
        "The same to 1,000 users under a PL/pgSQL function that has no member lookup",
        Policy::MemberProcedure,
        1000,
    ),
    latency(
        "teams-latency",
        "Up to 50 inserts a second to teams among 1,000 users under a SQL function, and to owners",
        1000,
    ),
    latency("teams-latency-10k", "The same among 10,000 users", 10_000),
];

const fn rate(
    name: &'static str,
    description: &'static str,
    policy: Policy,
    users: usize,
) -> Scenario {
    let filtered = Shape { policy, ..Shape::members(users) };
    let unfiltered = Shape { filter: Filter::None, ..filtered };
    Scenario {
        name,
        description,
        plan: Plan::Changes(Trial::Sequence([(unfiltered, BUSY), (filtered, BUSY)])),
        subject: UNFILTERED,
        rivals: &const { [beside(FILTERED)] },
        goals: &const { [keeps_up(0.5, Metric::ChangesPerSecond, FILTERED)] },
    }
}

const fn latency(name: &'static str, description: &'static str, users: usize) -> Scenario {
    let teams =
        Shape { policy: Policy::MemberFunction, filter: Filter::None, ..Shape::members(users) };
    Scenario {
        name,
        description,
        plan: Plan::Changes(Trial::Latencies([teams, Shape::owners(users)])),
        subject: UNFILTERED,
        rivals: &const { [within(3.0, OWNERS)] },
        goals: &[],
    }
}
