//! Work on tenants' databases. The control plane never connects to one, so it asks a node: the one
//! that runs the tenant's Connect worker, or one that could.

use std::sync::Arc;
use std::time::Duration;

use belfry_proto::{Database, Finding, Job, JobKind, JobResult, Question};
use belfry_shared::timings::Timings;
use futures_util::future::join_all;
use tokio::time::{Instant, timeout};

use super::leadership::Leadership;
use super::left_slots::LeftSlots;
use crate::consensus::Consensus;
use crate::mailboxes::Mailboxes;
use crate::state::WorkerKind;
use crate::tenant::TenantRecord;
use crate::vault::Vault;

pub(crate) struct Jobs {
    pub(crate) consensus: Arc<Consensus>,
    pub(crate) mailboxes: Arc<Mailboxes>,
    pub(crate) leadership: Arc<Leadership>,
    pub(crate) vault: Arc<Vault>,
    pub(crate) timings: Arc<Timings>,
}

impl Jobs {
    /// A job that outlasts `limit` goes on. A tenant without a database has nothing to fail.
    pub(crate) async fn run(
        &self,
        kind: JobKind,
        tenant: &TenantRecord,
        limit: Duration,
    ) -> JobResult {
        self.run_with(kind, None, tenant, limit).await
    }

    pub(crate) async fn run_with(
        &self,
        kind: JobKind,
        question: Option<Question>,
        tenant: &TenantRecord,
        limit: Duration,
    ) -> JobResult {
        let asking = async {
            let database = tenant.open(&self.vault).map_err(|error| error.to_string())?.database();
            if database.is_none() && !matches!(kind, JobKind::Doctor | JobKind::Explain) {
                return Ok(JobResult::default());
            }
            let leader = self.leadership.local().ok_or("this member does not lead")?;
            let (worker, epoch) = {
                let state = self.consensus.replica.state();
                (state.worker(tenant.id.as_str(), WorkerKind::Connect).cloned(), state.last_epoch)
            };
            let node = match worker {
                Some(_) if kind == JobKind::Tidy => return Ok(JobResult::default()),
                Some(worker) => worker.node,
                None => leader
                    .scheduler
                    .choose_node(tenant, "", Instant::now())
                    .map_err(|error| error.to_string())?,
            };
            let job = Job {
                id: rand::random(),
                kind: kind.into(),
                tenant: tenant.id.to_string(),
                database,
                epoch,
                question,
                ..Job::default()
            };
            let answered = timeout(limit, self.mailboxes.run_job(&node, job)).await;
            answered
                .map_err(|_| "the database has not answered yet".to_owned())?
                .ok_or(format!("node {} does not answer", node.name))
        };
        asking
            .await
            .unwrap_or_else(|error| JobResult { error: Some(error), ..JobResult::default() })
    }

    /// What the nodes that run the tenant's workers say of them. Silence is an error.
    pub(crate) async fn ask_workers(&self, tenant: &TenantRecord) -> Vec<JobResult> {
        let mut nodes = Vec::new();
        for kind in [WorkerKind::Connect, WorkerKind::Changes] {
            let state = self.consensus.replica.state();
            nodes.extend(state.worker(tenant.id.as_str(), kind).map(|worker| worker.node.clone()));
        }
        nodes.dedup();
        let answers = nodes.iter().map(async |node| {
            let (id, kind) = (rand::random(), JobKind::Workers.into());
            let job = Job { id, kind, tenant: tenant.id.to_string(), ..Job::default() };
            let answer =
                timeout(self.timings.control_call, self.mailboxes.run_job(node, job)).await;
            answer.ok().flatten().unwrap_or_else(|| no_report(&node.name))
        });
        join_all(answers).await
    }

    /// After a tenant has changed: drops its slots from a database that it has left, and migrates one
    /// that it has come to. Failing is no reason to refuse the change, and `health` shows the error.
    pub(crate) async fn follow_database(
        &self,
        before: Option<&TenantRecord>,
        after: Option<&TenantRecord>,
    ) -> Option<LeftSlots> {
        let database = |tenant: Option<&TenantRecord>| tenant?.open(&self.vault).ok()?.database();
        let (old, new) = (database(before), database(after));
        let dropping = async { self.leave(before?, old.as_ref()?, new.as_ref()).await };
        let migrating = async {
            if let Some(tenant) = after.filter(|_| new.is_some() && old != new) {
                self.migrate(tenant).await;
            }
        };
        tokio::join!(dropping, migrating).0
    }

    async fn leave(
        &self,
        tenant: &TenantRecord,
        old: &Database,
        new: Option<&Database>,
    ) -> Option<LeftSlots> {
        let left = LeftSlots::of(&tenant.id, old);
        let cause = match new.filter(|new| (old.port, &old.name) == (new.port, &new.name)) {
            Some(new) if new.host == old.host => return None,
            Some(_) => "the new host may be another name for the same server".into(),
            None => {
                // If this member dies while it waits, nothing else remembers the database.
                tracing::info!(tenant = %tenant.id, host = old.host, sql = left.sql, "dropping its replication slots");
                self.run(JobKind::DropSlots, tenant, self.timings.database_job).await.error?
            }
        };
        tracing::warn!(tenant = %tenant.id, host = old.host, cause, fix = left.sql, "its replication slots may be left behind");
        Some(left)
    }

    async fn migrate(&self, tenant: &TenantRecord) {
        let has_nodes = self.consensus.replica.state().has_node_up();
        let checked = self.run(JobKind::Check, tenant, self.timings.database_job).await;
        if let Some(cause) = checked.error.filter(|_| has_nodes) {
            tracing::warn!(tenant = %tenant.id, cause, "its database is not migrated yet");
        }
    }
}

fn no_report(node: &str) -> JobResult {
    let error = format!("node {node}, which runs a worker, does not answer");
    let message = format!("The check could not finish: {error}.");
    let finding = Finding { code: "unfinished".into(), is_fault: true, message, fix: None };
    JobResult { error: Some(error), stall: Some(finding), ..JobResult::default() }
}
