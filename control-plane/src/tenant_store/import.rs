//! Takes in a tenant from elsewhere, with the name, id and date that it had there.

use belfry_shared::jwt::unix_seconds;
use belfry_shared::tenant::TenantId;
use serde::Serialize;
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::store::TenantStore;
use crate::consensus::WriteError;
use crate::leader::LeftSlots;
use crate::tenant::{OpenTenant, with_nulls_for_unset};

#[derive(Clone, Copy)]
pub(crate) struct ImportMode {
    pub(crate) overwrites: bool,
    pub(crate) is_dry_run: bool,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum ImportOutcome {
    Created,
    Replaced,
    Kept,
}

impl TenantStore {
    /// A new tenant's database is left for whoever needs it first, so that an import of thousands
    /// does not wait for each.
    pub(crate) async fn import(
        &self,
        id: &TenantId,
        fields: &Map<String, Value>,
        mode: ImportMode,
    ) -> Result<(ImportOutcome, Option<LeftSlots>), WriteError> {
        let (now, defaults) = (unix_seconds(), &self.defaults);
        let fields = &with_nulls_for_unset(fields.clone());
        let edit = |known: Option<OpenTenant>| {
            if known.is_some() && !mode.overwrites {
                return Err(WriteError::Refused("The tenant was created meanwhile".into()));
            }
            let before =
                known.unwrap_or_else(|| OpenTenant::blank(id.clone(), defaults.clone(), now));
            let patched = before.patched(fields, defaults, now);
            patched.and_then(|tenant| tenant.with_origin(fields)).map_err(WriteError::Invalid)
        };
        let known = self.consensus.replica.tenant(id.as_str());
        let mut left = None;
        let replaced = if known.is_some() && !mode.overwrites {
            return Ok((ImportOutcome::Kept, None));
        } else if mode.is_dry_run {
            edit(known.as_ref().map(|known| known.open(&self.vault)).transpose()?)?;
            known
        } else {
            let written = self.edit(id, edit).await?;
            if let Some(replaced) = &written.replaced {
                left = self.jobs.follow_database(Some(replaced), Some(&written.record)).await;
            }
            written.replaced
        };
        let outcome =
            if replaced.is_some() { ImportOutcome::Replaced } else { ImportOutcome::Created };
        Ok((outcome, left))
    }
}
