//! Short jobs on a tenant's database, which the leader hands to a node instead of connecting.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use belfry_postgres::slot::Slot;
use belfry_postgres::{self as postgres, DatabaseError, schema};
use belfry_proto::{Database, Job, JobKind, JobResult, WorkerKind};
use belfry_shared::tasks::guard;
use belfry_workers::diagnosis;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use parking_lot::Mutex;
use sqlx::Connection;
use tokio::sync::Semaphore;

use super::topics;
use crate::node::Node;
use crate::tenant::Directory;

const JOB_TIMEOUT: Duration = Duration::from_secs(30);

/// Jobs that run at once. The rest wait, and the leader bounds their number.
const MAX_RUNNING: usize = 32;

pub(crate) struct Jobs {
    directory: Arc<Directory>,
    turns: Semaphore,
    /// By the job without its id. Anyone may ask for a tenant's health, as often as they like.
    under_way: Mutex<HashMap<Job, Shared<BoxFuture<'static, JobResult>>>>,
}

impl Jobs {
    pub(crate) fn new(directory: Arc<Directory>) -> Arc<Self> {
        Arc::new(Self {
            directory,
            turns: Semaphore::new(MAX_RUNNING),
            under_way: Mutex::default(),
        })
    }

    /// Equal jobs that overlap are done once, unless they may be asking whether a fix has worked.
    pub(crate) async fn run(self: Arc<Self>, job: Job) -> JobResult {
        let (id, jobs) = (job.id, self.clone());
        if job.kind() == JobKind::Workers {
            let report = self.directory.get(&job.tenant).map(|tenant| tenant.workers.report());
            return JobResult { id, ..report.unwrap_or_default() };
        }
        if matches!(job.kind(), JobKind::Topics | JobKind::Presence) {
            return JobResult { id, ..topics::run(job, &self.directory).await };
        }
        let job = if is_diagnosis(&job) { job } else { Job { id: 0, ..job } };
        let key = job.clone();
        let running = async move {
            let _turn = jobs.turns.acquire().await;
            let result = guard(run_job(&job, &jobs.directory)).await;
            jobs.under_way.lock().remove(&job);
            result.unwrap_or_else(|| JobResult {
                error: Some("the job has panicked; see the node's log".into()),
                ..JobResult::default()
            })
        };
        let shared =
            self.under_way.lock().entry(key).or_insert_with(|| running.boxed().shared()).clone();
        JobResult { id, ..shared.await }
    }
}

fn is_diagnosis(job: &Job) -> bool {
    matches!(job.kind(), JobKind::Doctor | JobKind::Explain)
}

async fn run_job(job: &Job, directory: &Directory) -> JobResult {
    if is_diagnosis(job) {
        return diagnose(job, directory).await;
    }
    let worker = directory.get(&job.tenant).and_then(|tenant| tenant.workers.connect.current());
    if let Some(worker) = worker.filter(|worker| {
        job.kind() == JobKind::Check && Some(worker.database()) == job.database.as_ref()
    }) {
        return worker.health().await;
    }
    let working = work(job, job.database.as_ref(), &directory.node);
    let outcome = tokio::time::timeout(JOB_TIMEOUT, working)
        .await
        .unwrap_or_else(|_| Err(DatabaseError::no_answer()));
    JobResult { error: outcome.err().map(|error| error.to_string()), ..JobResult::default() }
}

async fn diagnose(job: &Job, directory: &Directory) -> JobResult {
    let host = &directory.node.host;
    let Some(question) = &job.question else {
        return diagnosis::run(job, host, None, JOB_TIMEOUT).await;
    };
    let Some(tenant) = directory.find_by_name(&job.tenant).await else {
        return JobResult {
            error: Some("the node lacks the tenant".into()),
            ..JobResult::default()
        };
    };
    if let Some(fetched) = tenant.fetch_key_of(&question.token) {
        fetched.await;
    }
    let (config, token) = (tenant.config(), tenant.verify(&question.token).map(drop));
    let asking = diagnosis::Asking { question, settings: &config.settings, token };
    diagnosis::run(job, host, Some(asking), JOB_TIMEOUT).await
}

async fn work(job: &Job, database: Option<&Database>, node: &Node) -> Result<(), DatabaseError> {
    let Some(database) = database else { return Ok(()) };
    let mut connection = postgres::connect(&postgres::options(database)).await?;
    if job.kind() != JobKind::DropSlots {
        let drops_expired = node.settings.drops_old_partitions && job.kind() == JobKind::Tidy;
        schema::maintain(&mut connection, drops_expired)
            .await
            .inspect_err(|error| node.counters.add_failed_migration(error.sqlstate.as_deref()))?;
    }
    if job.kind() != JobKind::Check {
        // A worker placed since then has a later epoch, and keeps its slot.
        for kind in [WorkerKind::Connect, WorkerKind::Changes] {
            Slot::of(kind, &job.tenant, database).drop(&mut connection, job.epoch).await?;
        }
    }
    Ok(connection.close().await?)
}
