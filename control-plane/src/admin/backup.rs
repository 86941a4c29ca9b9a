//! The routes that take a backup, and restore one into a new cluster.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::body::{Body, Bytes};
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use belfry_shared::http::{Failure, read_body_within};
use belfry_shared::jwt::unix_now;
use serde::Serialize;
use utoipa::ToSchema;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::openapi::Message;
use super::request::{Answer, confirm_leadership};
use super::view::Data;
use crate::consensus::WriteError;
use crate::member::Member;
use crate::state::{Command, Outcome};
use crate::store::backup::Backup;
use crate::tenant::TenantRecord;
use crate::vault::{SealingKey, Vault};

pub(super) const RESTORE_PATH: &str = "/api/cluster/restore";

/// Room for about a million tenants.
const MAX_BACKUP_BYTES: usize = 1024 * 1024 * 1024;
const UPLOAD_TIMEOUT: Duration = Duration::from_secs(600);

/// Of each log entry of a restore.
const ENTRY_BYTES: usize = 256 * 1024;

const IDS_PER_ENTRY: usize = 1000;

/// The old cluster may have gone on placing workers after the backup, but not this many.
const EPOCH_HEADROOM: u64 = 1_000_000_000;

pub(super) fn routes() -> OpenApiRouter<Arc<Member>> {
    OpenApiRouter::new().routes(routes!(backup)).routes(routes!(restore))
}

#[derive(Serialize, ToSchema)]
struct Restored {
    tenants: usize,
}

/// Download all tenants, with their secrets still encrypted.
#[utoipa::path(get, path = "/api/cluster/backup", responses(
    (status = OK, body = String, content_type = "application/x-ndjson"),
))]
async fn backup(State(member): State<Arc<Member>>) -> Answer<impl IntoResponse> {
    confirm_leadership(&member).await?;
    let file = off_runtime(move || {
        let state = member.consensus.replica.state();
        let mut backup = Backup {
            tenants: state.tenants.values().cloned().collect(),
            deleted: state.deleted.in_order(),
            last_epoch: state.last_epoch,
            cluster_id: member.consensus.identity.read().cluster_id,
        };
        drop(state);
        // Halfway through a change of the key, the backup still needs only one.
        let key = member.consensus.encryption().sealing;
        let older = backup.tenants.iter_mut().filter(|tenant| tenant.key_number != key.number);
        reseal(older, &member.vault, &key)?;
        Ok::<_, WriteError>(backup.encode(&key.fingerprint))
    });
    Ok(([(header::CONTENT_TYPE, "application/x-ndjson")], file.await??))
}

/// Restore a backup into a cluster that has no other tenants. One that was cut short can be repeated.
#[utoipa::path(post, path = RESTORE_PATH,
    request_body(content = String, content_type = "application/x-ndjson"),
    responses(
        (status = OK, body = Data<Restored>),
        (status = CONFLICT, body = Message),
        (status = UNPROCESSABLE_ENTITY, body = Message),
    )
)]
async fn restore(State(member): State<Arc<Member>>, body: Body) -> Answer<Json<Data<Restored>>> {
    let file = read_backup(body).await?;
    let (vault, key) = (member.vault.clone(), member.consensus.encryption().sealing);
    let reading = off_runtime(move || {
        let mut backup = Backup::decode(&file, &vault.fingerprints())
            .map_err(|error| Failure::message(StatusCode::UNPROCESSABLE_ENTITY, error))?;
        reseal(backup.tenants.iter_mut(), &vault, &key)?;
        Ok::<_, Failure>(backup)
    });
    let backup = reading.await??;

    let revisions: HashMap<_, _> =
        backup.tenants.iter().map(|tenant| (&tenant.id, tenant.revision)).collect();
    let stranger = member.consensus.replica.state().tenants.values().find_map(|tenant| {
        (revisions.get(&tenant.id) != Some(&tenant.revision)).then(|| tenant.id.clone())
    });
    if let Some(id) = stranger {
        let cause = format!(
            "This cluster already has a tenant {id} of its own; restore into a new cluster"
        );
        return Err(WriteError::Refused(cause).into());
    }

    for ids in backup.deleted.chunks(IDS_PER_ENTRY) {
        member.consensus.write(Command::RetireTenants { ids: ids.into() }).await?;
    }
    // The clock keeps two restores of one backup apart.
    let epoch_floor =
        backup.last_epoch.saturating_add(EPOCH_HEADROOM).max(unix_now().as_millis() as u64);
    let (count, mut tenants) = (backup.tenants.len(), backup.tenants.into_iter().peekable());
    loop {
        let (mut entry, mut bytes) = (Vec::new(), 0);
        while bytes < ENTRY_BYTES
            && let Some(tenant) = tenants.next()
        {
            bytes += serde_json::to_vec(&tenant).map_or(0, |json| json.len());
            entry.push(tenant);
        }
        let completes = backup.cluster_id.filter(|_| tenants.peek().is_none());
        let command = Command::Restore { tenants: entry, epoch_floor, completes };
        if member.consensus.write(command).await? == Outcome::Conflict {
            let cause = "The encryption key was changed during the restore";
            return Err(WriteError::Refused(cause.into()).into());
        }
        if tenants.peek().is_none() {
            member.mailboxes.settle_all(member.settings.timings.receipt).await;
            return Ok(Json(Data { data: Restored { tenants: count } }));
        }
    }
}

fn reseal<'a>(
    tenants: impl Iterator<Item = &'a mut Arc<TenantRecord>>,
    vault: &Vault,
    key: &SealingKey,
) -> Result<(), WriteError> {
    let sealer = vault.sealer(key)?;
    for tenant in tenants {
        *tenant = Arc::new(tenant.resealed(vault, &sealer)?);
    }
    Ok(())
}

pub(super) async fn read_backup(body: Body) -> Answer<Bytes> {
    read_body_within(body, MAX_BACKUP_BYTES, UPLOAD_TIMEOUT).await
}

async fn off_runtime<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Answer<T> {
    let done = tokio::task::spawn_blocking(work).await;
    done.map_err(|error| Failure::message(StatusCode::INTERNAL_SERVER_ERROR, error))
}
