//! A well-behaved tenant beside each kind of flood.

use super::{CALM, named, within};
use crate::overload::Flood;
use crate::scenario::{Plan, Rival, Scenario};

const fn overload(name: &'static str, description: &'static str, flood: Flood) -> Scenario {
    const RIVALS: &[Rival] = &[within(3.0, CALM)];
    let subject = named("flooded");
    Scenario { name, description, plan: Plan::Overload(flood), subject, rivals: RIVALS, goals: &[] }
}

pub(super) const SCENARIOS: &[Scenario] = &[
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
];
