//! What only the leader does and knows. None of it is in the log, and a new leader starts afresh.

mod election;
mod failure_detector;
mod janitor;
mod jobs;
mod leadership;
mod left_slots;
mod node_health;
mod placement_queue;
mod scheduler;
mod state;
#[cfg(test)]
mod tests;
mod usage_totals;

pub(crate) use election::Elections;
pub(crate) use jobs::Jobs;
pub(crate) use leadership::Leadership;
pub(crate) use left_slots::LeftSlots;
pub(crate) use node_health::LastHeartbeat;
#[cfg(test)]
pub(crate) use placement_queue::MAX_BATCH;
pub(crate) use state::{Leader, MAX_ROUTES_IN_FLIGHT};
#[cfg(test)]
pub(crate) use usage_totals::{TOTALS_PACE, UsageTotals};
