//! The leader's writes to tenants: read, change, and propose unless another write came first.

use std::sync::Arc;

use belfry_shared::jwt::unix_seconds;
use belfry_shared::tenant::{TenantId, TenantSettings};
use belfry_shared::timings::Timings;
use serde_json::{Map, Value};

use crate::consensus::{Consensus, WRITE_TIMEOUT, WriteError};
use crate::leader::{Jobs, LeftSlots};
use crate::mailboxes::Mailboxes;
use crate::state::{Command, Outcome};
use crate::tenant::{OpenTenant, TenantRecord};
use crate::vault::Vault;

pub(crate) struct Written {
    pub(crate) record: Arc<TenantRecord>,
    pub(crate) replaced: Option<Arc<TenantRecord>>,
}

/// What a write takes for granted. If that is not so, nothing changes.
#[derive(Clone, Copy, Default)]
pub(crate) enum Precondition {
    #[default]
    None,
    Absent,
    Present,
    Revision(u64),
}

impl Precondition {
    fn check(self, known: Option<&OpenTenant>) -> Result<(), WriteError> {
        match (self, known) {
            (Self::Absent, Some(_)) => Err(WriteError::Stale("The tenant exists")),
            (Self::Present | Self::Revision(_), None) => {
                Err(WriteError::Stale("The tenant does not exist"))
            }
            (Self::Revision(read), Some(known)) if read != known.revision() => {
                Err(WriteError::Stale("The tenant has changed since it was read"))
            }
            _ => Ok(()),
        }
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) struct PutMode {
    pub(crate) precondition: Precondition,
    /// Otherwise a creation ignores `name`, as Supabase Realtime's callers expect.
    pub(crate) names_new_tenant: bool,
}

pub(crate) struct TenantStore {
    pub(crate) consensus: Arc<Consensus>,
    pub(crate) mailboxes: Arc<Mailboxes>,
    pub(crate) jobs: Arc<Jobs>,
    pub(crate) vault: Arc<Vault>,
    /// What a new tenant gets unless its request says otherwise.
    pub(crate) defaults: TenantSettings,
    pub(crate) timings: Arc<Timings>,
}

impl TenantStore {
    /// Creates the tenant or changes the fields in `patch`.
    pub(crate) async fn put(
        &self,
        id: &TenantId,
        patch: &Map<String, Value>,
        mode: PutMode,
    ) -> Result<Written, WriteError> {
        let now = unix_seconds();
        self.edit(id, |known| {
            let blank = || OpenTenant::blank(id.clone(), self.defaults.clone(), now);
            let mut patch = patch.clone();
            mode.precondition.check(known.as_ref())?;
            if known.is_none() && !mode.names_new_tenant {
                patch.remove("name");
            }
            let before = known.unwrap_or_else(blank);
            let after = before.patched(&patch, &self.defaults, now).map_err(WriteError::Invalid)?;
            after.require_usable_key(&patch).map_err(WriteError::Invalid)?;
            Ok(after)
        })
        .await
    }

    /// What `put` would refuse in `patch` on creation, whatever the tenant's id.
    pub(crate) fn errors_of_new_tenant(&self, patch: &Map<String, Value>) -> Value {
        let id = "any".parse().expect("a host label");
        let blank = OpenTenant::blank(id, self.defaults.clone(), 0);
        blank.patched(patch, &self.defaults, 0).err().unwrap_or_default()
    }

    /// Replaces a tenant by what `edit` makes of it, again if another write came first. Returns
    /// once the nodes that serve the tenant have the result, or have had their chance.
    pub(crate) async fn edit(
        &self,
        id: &TenantId,
        edit: impl Fn(Option<OpenTenant>) -> Result<OpenTenant, WriteError>,
    ) -> Result<Written, WriteError> {
        let attempts = async {
            loop {
                let known = self.consensus.replica.tenant(id.as_str());
                let before = known.as_ref().map(|known| known.open(&self.vault)).transpose()?;
                let sealer = self.vault.sealer(&self.consensus.encryption().sealing)?;
                let mut record = edit(before)?.seal(&sealer);
                // Halfway through an upgrade, a key that has leaked must still be replaced.
                if self.consensus.require_format(record.format()).await.is_err() {
                    record.merge_generations();
                }
                let record = Arc::new(record);
                let replaces = known.as_ref().map(|known| known.revision);
                let command = Command::PutTenant { record: record.clone(), replaces };
                if self.consensus.write(command).await? == Outcome::Done {
                    return Ok(Written { record, replaced: known });
                }
            }
        };
        let written = tokio::time::timeout(WRITE_TIMEOUT, attempts).await;
        let written = written.unwrap_or(Err(WriteError::NoQuorum))?;
        self.mailboxes.settle(id, self.timings.receipt).await;
        Ok(written)
    }

    pub(crate) async fn delete(&self, id: &TenantId) -> Result<Option<LeftSlots>, WriteError> {
        let deleted = self.consensus.replica.tenant(id.as_str());
        let mut command = Command::RetireTenants { ids: vec![id.clone()] };
        // Halfway through an upgrade the id cannot be remembered, and the tenant must still go.
        if deleted.is_none() || self.consensus.require_format(command.format()).await.is_err() {
            command = Command::DeleteTenant { id: id.clone() };
        }
        self.consensus.write(command).await?;
        self.mailboxes.settle(id, self.timings.receipt).await;
        Ok(self.jobs.follow_database(deleted.as_deref(), None).await)
    }
}
