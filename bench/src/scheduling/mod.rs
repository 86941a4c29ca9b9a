//! How a node shares out its threads when one tenant's fan-out gives it all that it can do.

pub(crate) mod neighbour;
pub(crate) mod threads;

use crate::workload::{Fanout, Pace};

/// With so few in flight, a write carries little. The server is then the bottleneck, and not the
/// generator, whose reads cost less.
const SATURATING: Fanout = Fanout::rooms_of(1, 4000, Pace::InFlight(4));
