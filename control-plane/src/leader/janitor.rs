//! Keeps partitions ahead where no worker does, or `realtime.send` would fail after three days
//! without a client. It also drops the slots that such tenants have left behind.

use std::convert::Infallible;

use belfry_proto::JobKind;
use belfry_shared::tenant::TenantId;
use futures_util::future::join_all;
use tokio::time::sleep;

use super::jobs::Jobs;
use crate::state::{ClusterState, WorkerKind};

/// Databases that are visited at once.
const CONCURRENCY: usize = 8;

/// How often a tenant must be found idle before its slots are dropped.
const LOOKS: u32 = 20;

pub(super) async fn run(jobs: &Jobs) -> Infallible {
    let timings = &jobs.timings;
    let grace = timings.worker_idle.min(timings.janitor);
    // Partitions cannot wait: this leader may not last until its first full round.
    visit(jobs, JobKind::Check, &idle_tenants(jobs).await).await;
    loop {
        // A tenant whose nodes have just been declared down looks idle too, and needs its slots.
        let mut idle = idle_tenants(jobs).await;
        for _ in 0..LOOKS {
            sleep(grace / LOOKS).await;
            let state = jobs.consensus.replica.state();
            idle.retain(|id| is_idle(&state, id));
        }
        tokio::join!(visit(jobs, JobKind::Tidy, &idle), sleep(timings.janitor - grace));
    }
}

/// Waits for a node that could visit them.
async fn idle_tenants(jobs: &Jobs) -> Vec<TenantId> {
    loop {
        // Nodes need a moment to reach a new leader, and to say which tenants they hold.
        sleep(jobs.timings.node_down).await;
        let state = jobs.consensus.replica.state();
        if state.has_node_up() {
            let with_database = state.tenants.values().filter(|it| it.database.is_some());
            let mut idle: Vec<_> =
                with_database.map(|it| &it.id).filter(|id| is_idle(&state, id)).cloned().collect();
            // From anywhere, so that leaders who come and go still reach every tenant.
            let start = rand::random_range(0..=idle.len());
            idle.rotate_left(start);
            return idle;
        }
    }
}

fn is_idle(state: &ClusterState, id: &TenantId) -> bool {
    !state.has_clients(id.as_str()) && state.worker(id.as_str(), WorkerKind::Connect).is_none()
}

async fn visit(jobs: &Jobs, kind: JobKind, tenants: &[TenantId]) {
    for group in tenants.chunks(CONCURRENCY) {
        join_all(group.iter().map(|id| visit_if_idle(jobs, kind, id))).await;
    }
}

async fn visit_if_idle(jobs: &Jobs, kind: JobKind, id: &TenantId) {
    let is_still_idle = is_idle(&jobs.consensus.replica.state(), id);
    if let Some(tenant) = jobs.consensus.replica.tenant(id.as_str()).filter(|_| is_still_idle)
        && let Some(cause) = jobs.run(kind, &tenant, jobs.timings.migration).await.error
    {
        tracing::warn!(tenant = %id, cause, "cannot keep an idle tenant's partitions");
    }
}
