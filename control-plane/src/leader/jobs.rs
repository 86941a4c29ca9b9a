//! Work on tenants' databases. The control plane never connects to one, so it asks a node: the one
//! that runs the tenant's Connect worker, or one that could.

use std::sync::Arc;
use std::time::Duration;

use belfry_proto::{Job, JobKind, JobResult, Question};
use belfry_shared::timings::Timings;
use futures_util::future::join_all;
use tokio::time::{Instant, timeout};

use super::leadership::Leadership;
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

    /// What the nodes that run the tenant's workers say of them. One that does not answer is left out.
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
            timeout(self.timings.heartbeat, self.mailboxes.run_job(node, job)).await.ok()?
        });
        join_all(answers).await.into_iter().flatten().collect()
    }

    /// After a tenant has changed: drops its slots from a database that it has left, and migrates one
    /// that it has come to. Failing is no reason to refuse the change, and `health` shows the error.
    pub(crate) async fn follow_database(
        &self,
        before: Option<&TenantRecord>,
        after: Option<&TenantRecord>,
    ) {
        let database = |tenant: Option<&TenantRecord>| tenant?.open(&self.vault).ok()?.database();
        let (old, new) = (database(before), database(after));
        // Not by host, which may be another name for the same server and the same slot.
        let has_left = old.as_ref().is_some_and(|old| {
            new.as_ref().is_none_or(|new| (old.port, &old.name) != (new.port, &new.name))
        });
        if let (Some(tenant), Some(old), Some(new)) = (after.filter(|_| !has_left), &old, &new)
            && old.host != new.host
        {
            tracing::warn!(tenant = %tenant.id, host = old.host, "if the tenant has left this server, drop its belfry_ replication slots there");
        }
        let jobs = [
            (JobKind::DropSlots, before.filter(|_| has_left)),
            (JobKind::Check, after.filter(|_| new.is_some() && old != new)),
        ];
        let [dropping, migrating] = jobs.map(|(kind, tenant)| self.run_or_warn(kind, tenant));
        tokio::join!(dropping, migrating);
    }

    async fn run_or_warn(&self, kind: JobKind, tenant: Option<&TenantRecord>) -> Option<()> {
        let (tenant, has_nodes) = (tenant?, self.consensus.replica.state().has_node_up());
        let cause = self.run(kind, tenant, self.timings.database_job).await.error?;
        match kind {
            JobKind::DropSlots => {
                tracing::warn!(tenant = %tenant.id, cause, "its replication slots may be left behind")
            }
            _ if has_nodes => {
                tracing::warn!(tenant = %tenant.id, cause, "its database is not migrated yet")
            }
            _ => {}
        }
        Some(())
    }
}
