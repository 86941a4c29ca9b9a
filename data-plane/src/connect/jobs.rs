//! Short jobs on a tenant's database, which the leader hands to a node since it never connects itself.

use std::time::Duration;

use belfry_proto::{Database, Job, JobKind, JobResult};
use sqlx::Connection;

use crate::postgres::slot::Slot;
use crate::postgres::{self, Trouble, schema};
use crate::tenant::Directory;

const JOB_TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) async fn run_job(job: Job, directory: &Directory) -> JobResult {
    let worker =
        directory.get(&job.tenant).and_then(|tenant| tenant.connect.local.borrow().clone());
    if let Some(worker) = worker.filter(|worker| {
        job.kind() == JobKind::Check && Some(&*worker.database) == job.database.as_ref()
    }) {
        return JobResult { id: job.id, ..worker.health().await };
    }
    let working = work(&job, job.database.as_ref(), directory.node.settings.drops_old_partitions);
    let outcome = tokio::time::timeout(JOB_TIMEOUT, working)
        .await
        .unwrap_or_else(|_| Err(Trouble::no_answer()));
    JobResult {
        id: job.id,
        error: outcome.err().map(|trouble| trouble.to_string()),
        ..JobResult::default()
    }
}

async fn work(
    job: &Job,
    database: Option<&Database>,
    drops_old_partitions: bool,
) -> Result<(), Trouble> {
    let Some(database) = database else { return Ok(()) };
    let mut connection = postgres::connect(database).await?;
    if job.kind() != JobKind::DropSlots {
        schema::maintain(&mut connection, drops_old_partitions && job.kind() == JobKind::Tidy)
            .await?;
    }
    if job.kind() != JobKind::Check {
        // A worker placed since then has a later epoch, and keeps its slot.
        Slot::for_connect(&job.tenant, database).drop(&mut connection, job.epoch).await?;
    }
    Ok(connection.close().await?)
}
