//! What a tenant's two workers, Connect and Changes, have in common.
//!
//! Every node that serves the tenant has a [`Post`] for each, which knows where the worker runs. The
//! one node that the control plane names runs it for a [`Term`].

mod history;
mod journal;
mod post;
mod progress;
mod status;
mod stream;
mod term;

use std::time::Duration;

pub(crate) use history::Origin;
pub(crate) use journal::{Entry, Journal};
pub(crate) use post::{Post, not_here};
pub(crate) use progress::Stall;
pub(crate) use status::{Backoff, Status};
pub(crate) use stream::moved;
pub(crate) use term::{PoolTerms, Term};

/// Between two tries to claim or reach a worker.
pub(crate) const RETRY: Duration = Duration::from_millis(100);
