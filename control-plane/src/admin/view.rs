//! Tenants and measures as the admin API shows them. No type here has a field for a secret.

use belfry_shared::tenant::TenantSettings;
use serde::Serialize;
use serde_json::{Map, Value};
use utoipa::ToSchema;

use crate::tenant::{Database, TenantRecord};
use crate::tenant_store::ImportOutcome;

#[derive(Serialize, ToSchema)]
pub(super) struct Data<T> {
    pub(super) data: T,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Tenant {
    #[schema(format = "uuid")]
    id: String,
    external_id: String,
    name: String,
    /// UTC, as `2026-01-02T03:04:05`.
    inserted_at: String,
    extensions: Vec<Extension>,
    webhook_url: Option<String>,
    /// Present while the tenant has a `jwt_secret_next`.
    #[serde(skip_serializing_if = "Option::is_none")]
    has_jwt_secret_next: Option<bool>,
    #[serde(flatten)]
    settings: TenantSettings,
}

#[derive(Serialize, ToSchema)]
struct Extension {
    r#type: &'static str,
    /// Without `db_password`.
    #[schema(value_type = Object)]
    settings: Map<String, Value>,
    inserted_at: String,
    updated_at: String,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Imported {
    pub(super) outcome: ImportOutcome,
    /// If replication slots remain in a database that the tenant has left, the SQL that drops them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) drop_slots: Option<String>,
}

impl From<&TenantRecord> for Tenant {
    fn from(record: &TenantRecord) -> Self {
        let extension = |database: &Database| Extension {
            r#type: Database::EXTENSION_TYPE,
            settings: (database.settings.clone().into_iter())
                .filter(|(name, _)| name != Database::UNUSED_PASSWORD)
                .collect(),
            inserted_at: timestamp(database.inserted_at),
            updated_at: timestamp(database.updated_at),
        };
        Self {
            id: record.uuid.to_string(),
            external_id: record.id.to_string(),
            name: record.name.clone(),
            inserted_at: timestamp(record.inserted_at),
            extensions: record.database.iter().map(extension).collect(),
            webhook_url: record.webhook_url.clone(),
            has_jwt_secret_next: record.has_jwt_secret_next.then_some(true),
            settings: record.settings.clone(),
        }
    }
}

pub(super) fn rounded(measure: f64) -> f64 {
    (measure * 1000.0).round() / 1000.0
}

fn timestamp(seconds: i64) -> String {
    jiff::Timestamp::from_second(seconds).unwrap_or_default().strftime("%FT%T").to_string()
}
