//! Keeps partitions ahead where no worker does, or `realtime.send` would fail after three days
//! without a client.

use std::convert::Infallible;

use belfry_proto::JobKind;
use belfry_shared::tenant::TenantId;
use futures_util::future::join_all;
use tokio::time::sleep;

use super::jobs::Jobs;

/// Databases that are visited at once.
const CONCURRENCY: usize = 8;

pub(super) async fn run(jobs: &Jobs) -> Infallible {
    let timings = &jobs.timings;
    loop {
        // Nodes need a moment to reach a new leader, and to say which tenants they hold.
        sleep(timings.node_down).await;
        if !jobs.consensus.replica.state().has_node_up() {
            continue;
        }
        let mut tenants: Vec<_> = jobs
            .consensus
            .replica
            .state()
            .tenants
            .values()
            .filter(|tenant| tenant.database.is_some())
            .map(|tenant| tenant.id.clone())
            .collect();
        // From anywhere, so that leaders who come and go still reach every tenant.
        let start = rand::random_range(0..=tenants.len());
        tenants.rotate_left(start);
        let visits = async {
            for group in tenants.chunks(CONCURRENCY) {
                join_all(group.iter().map(|id| tidy(jobs, id))).await;
            }
        };
        tokio::join!(visits, sleep(timings.janitor));
    }
}

async fn tidy(jobs: &Jobs, id: &TenantId) {
    // One with clients is between two workers, and must keep its slot.
    let is_idle = !jobs.consensus.replica.state().has_clients(id.as_str());
    if let Some(tenant) = jobs.consensus.replica.tenant(id.as_str()).filter(|_| is_idle)
        && let Some(cause) = jobs.run(JobKind::Tidy, &tenant, jobs.timings.migration).await.error
    {
        tracing::warn!(tenant = %id, cause, "cannot keep an idle tenant's partitions");
    }
}
