//! What a tenant's running workers say of themselves. A sound database does not prove them well.

use std::collections::HashSet;
use std::time::Duration;

use belfry_proto::Finding;
use tokio::time::{Instant, sleep};

use crate::member::Member;
use crate::state::WorkerKind;
use crate::tenant::TenantRecord;

/// For every node to answer. Each try waits only for a heartbeat.
const PATIENCE: Duration = Duration::from_secs(3);
const PAUSE: Duration = Duration::from_millis(100);

/// `None` if they are well, or if none runs.
pub(super) async fn trouble(member: &Member, tenant: &TenantRecord) -> Option<Finding> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        let reports = member.jobs.ask_workers(tenant).await;
        if let Some(stall) = reports.iter().find_map(|report| report.stall.clone()) {
            return Some(stall);
        } else if let Some(error) = reports.iter().find_map(|report| report.error.as_ref()) {
            return Some(Finding {
                code: "worker_failing".into(),
                is_fault: true,
                message: format!("The Changes worker fails: {}.", error.trim_end_matches('.')),
                fix: Some("It tries again by itself. If this stays, see the node's log.".into()),
            });
        } else if reports.len() >= nodes_with_workers(member, tenant) {
            return None;
        } else if Instant::now() > deadline {
            return Some(Finding {
                code: "unchecked".into(),
                is_fault: false,
                message: "A node that runs one of the tenant's workers does not answer.".into(),
                fix: Some("Look at the nodes with `belfry cluster status`.".into()),
            });
        }
        sleep(PAUSE).await;
    }
}

fn nodes_with_workers(member: &Member, tenant: &TenantRecord) -> usize {
    let state = member.consensus.replica.state();
    let workers = [WorkerKind::Connect, WorkerKind::Changes]
        .into_iter()
        .filter_map(|kind| state.worker(tenant.id.as_str(), kind));
    workers.map(|worker| &worker.node.name).collect::<HashSet<_>>().len()
}
