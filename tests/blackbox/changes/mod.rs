//! Postgres Changes, on real Postgres. Cases that leave the server as they found it share one.

pub(crate) mod support;

mod bad_policies;
mod bindings;
mod caching;
mod differential;
mod extents;
mod failovers;
mod floods;
mod guard;
mod isolation;
mod layouts;
mod live;
mod memory;
mod moves;
mod neighbours;
mod panics;
mod partitions;
mod probe;
mod protocol;
mod publications;
mod records;
mod report;
mod roles;
mod slots;
mod slow_lane;
mod stalls;
mod starting;
mod upheavals;
mod values;
mod versions;
mod visibility;
