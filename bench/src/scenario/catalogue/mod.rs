//! Every scenario, in groups, and the words that they are written in.

mod access;
mod changes;
mod cluster;
mod database;
mod growth;
mod node;
mod overload;
mod resume;
mod scheduling;
mod teams;
mod tls;

use super::{Contender, Rival, Scenario};
use crate::goal::{Basis, Bound, Goal};
use crate::metric::Metric;
use crate::server::{Layout, Server};
use crate::wire::Dialect;
use crate::workload::{Fanout, Pace};

pub(crate) struct Group {
    pub(crate) name: &'static str,
    pub(crate) scenarios: &'static [Scenario],
}

pub(crate) const GROWTH: Group = Group { name: "growth", scenarios: growth::SCENARIOS };

/// A scenario may be in more than one.
pub(crate) const GROUPS: [Group; 11] = [
    Group { name: "node", scenarios: node::SCENARIOS },
    Group { name: "tls", scenarios: tls::SCENARIOS },
    Group { name: "cluster", scenarios: cluster::SCENARIOS },
    Group { name: "database", scenarios: database::SCENARIOS },
    Group { name: "changes", scenarios: changes::SCENARIOS },
    Group { name: "teams", scenarios: teams::SCENARIOS },
    Group { name: "access", scenarios: access::SCENARIOS },
    Group { name: "resume", scenarios: resume::SCENARIOS },
    GROWTH,
    Group { name: "scheduling", scenarios: scheduling::SCENARIOS },
    Group { name: "overload", scenarios: overload::SCENARIOS },
];

/// Each once, in the order of the groups.
pub(crate) fn scenarios() -> impl Iterator<Item = &'static Scenario> {
    let mut seen = std::collections::HashSet::new();
    GROUPS.iter().flat_map(|group| group.scenarios).filter(move |it| seen.insert(it.name))
}

const BELFRY: Contender = Contender {
    name: "belfry",
    server: Server::Belfry,
    layout: Layout::Alone,
    dialect: Dialect::PhoenixText,
};
const BUN: Contender = Contender { name: "bun", server: Server::Bun, ..BELFRY };
const CALM: Contender = named("calm");
const COMMIT: Contender = named("commit alone");
const RECVLOGICAL: Contender = named("pg_recvlogical");
const BURST: Fanout = Fanout::rooms_of(1, 1000, Pace::InFlight(64));
const ROOMS: Fanout = Fanout { rooms: 1000, subscribers: 4, pace: Pace::InFlight(1), ..BURST };

/// Belfry under another name, or a baseline that runs beside it.
const fn named(name: &'static str) -> Contender {
    Contender { name, ..BELFRY }
}

const fn at_most(most: f64, metric: Metric) -> Goal {
    Goal { rival: None, metric, basis: Basis::Alone, bound: Some(Bound::AtMost(most)) }
}

const fn at_least(least: f64, metric: Metric) -> Goal {
    Goal { rival: None, metric, basis: Basis::Alone, bound: Some(Bound::AtLeast(least)) }
}

const fn keeps_up(least: f64, metric: Metric, baseline: Contender) -> Goal {
    Goal { basis: Basis::Over(baseline.name), ..at_least(least, metric) }
}

const fn within(max_ratio: f64, contender: Contender) -> Rival {
    Rival { contender, max_ratio: Some(max_ratio) }
}

const fn beside(contender: Contender) -> Rival {
    Rival { contender, max_ratio: None }
}
