//! Takes in a tenant from elsewhere, with the name, id and date that it had there.

use belfry_shared::jwt::unix_now;
use belfry_shared::tenant::TenantId;
use jiff::civil::DateTime;
use jiff::tz::Offset;
use serde::Serialize;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use super::OpenTenant;
use super::fields::INVALID;
use crate::member::{Member, WriteError};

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

impl Member {
    /// A new tenant's database is left for whoever needs it first, so that an import of thousands
    /// does not wait for each.
    pub(crate) async fn import_tenant(
        &self,
        id: &TenantId,
        fields: &Map<String, Value>,
        mode: ImportMode,
    ) -> Result<ImportOutcome, WriteError> {
        let (now, defaults) = (unix_now().as_secs().cast_signed(), &self.settings.tenant_defaults);
        let edit = |known: Option<OpenTenant>| {
            if known.is_some() && !mode.overwrites {
                return Err(WriteError::Refused("The tenant was created meanwhile".into()));
            }
            let before =
                known.unwrap_or_else(|| OpenTenant::blank(id.clone(), defaults.clone(), now));
            let patched = before.patched(fields, defaults, now);
            patched.and_then(|tenant| tenant.with_origin(fields)).map_err(WriteError::Invalid)
        };
        let known = self.tenant(id.as_str());
        let replaced = if known.is_some() && !mode.overwrites {
            return Ok(ImportOutcome::Kept);
        } else if mode.is_dry_run {
            edit(known.as_ref().map(|known| known.open(&self.vault)).transpose()?)?;
            known
        } else {
            let written = self.edit_tenant(id, edit).await?;
            if let Some(replaced) = &written.replaced {
                self.follow_database(Some(replaced), Some(&written.record)).await;
            }
            written.replaced
        };
        Ok(if replaced.is_some() { ImportOutcome::Replaced } else { ImportOutcome::Created })
    }
}

impl OpenTenant {
    /// Sets the fields that are otherwise read-only. The error is a 422's `errors`.
    fn with_origin(mut self, fields: &Map<String, Value>) -> Result<Self, Value> {
        let given = |name| fields.get(name).filter(|value| !value.is_null());
        if let Some(id) = given("id") {
            let uuid = id.as_str().and_then(|id| id.parse().ok());
            self.record.uuid = uuid.ok_or(json!({"id": [INVALID]}))?;
        }
        if let Some(time) = given("inserted_at") {
            let time = time.as_str().and_then(|time| time.parse::<DateTime>().ok());
            let time = time.and_then(|time| Offset::UTC.to_timestamp(time).ok());
            self.record.inserted_at = time.ok_or(json!({"inserted_at": [INVALID]}))?.as_second();
        }
        Ok(self)
    }
}
