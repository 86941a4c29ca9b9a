//! What a tenant's running workers say of themselves. A sound database does not prove them well.

use std::collections::HashSet;
use std::time::Duration;

use belfry_proto::{Finding, JobResult};
use tokio::time::{Instant, sleep};

use crate::member::Member;
use crate::state::WorkerKind;
use crate::tenant::TenantRecord;

/// For every node to answer. Each try waits only for a heartbeat.
const PATIENCE: Duration = Duration::from_secs(3);
const PAUSE: Duration = Duration::from_millis(100);

/// The workers that a question depends on.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Needed {
    Both,
    Connect,
}

/// `None` if they are well, or if none runs.
pub(super) async fn trouble(
    member: &Member,
    tenant: &TenantRecord,
    needed: Needed,
) -> Option<Finding> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        let reports = member.jobs.ask_workers(tenant).await;
        if let Some(finding) = first_trouble(&reports, needed) {
            return Some(finding);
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

fn first_trouble(reports: &[JobResult], needed: Needed) -> Option<Finding> {
    let of_connect = reports.iter().find_map(|it| it.diagnosis.as_ref()?.findings.first().cloned());
    if needed == Needed::Connect {
        return of_connect;
    }
    let stall = reports.iter().find_map(|report| report.stall.clone());
    let of_changes = reports.iter().find_map(|report| report.error.as_ref()).map(|error| Finding {
        code: "worker_failing".into(),
        is_fault: true,
        message: format!("The Changes worker fails: {}.", error.trim_end_matches('.')),
        fix: Some("It tries again by itself. If this stays, see the node's log.".into()),
    });
    stall.or(of_changes).or(of_connect)
}

fn nodes_with_workers(member: &Member, tenant: &TenantRecord) -> usize {
    let state = member.consensus.replica.state();
    let workers = [WorkerKind::Connect, WorkerKind::Changes]
        .into_iter()
        .filter_map(|kind| state.worker(tenant.id.as_str(), kind));
    workers.map(|worker| &worker.node.name).collect::<HashSet<_>>().len()
}
