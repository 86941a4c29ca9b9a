//! What a tenant's two workers, Connect and Changes, have in common.
//!
//! Every node that serves the tenant has a [`Post`] for each, which knows where the worker runs. The
//! one node that the control plane names runs it for a [`Term`].

mod journal;
mod post;
mod status;
mod term;

use std::time::Duration;

pub(crate) use journal::{Entry, Journal};
pub(crate) use post::{Post, not_here};
pub(crate) use status::{Backoff, Status};
pub(crate) use term::Term;

/// Between two tries to claim or reach a worker.
pub(crate) const RETRY: Duration = Duration::from_millis(100);
