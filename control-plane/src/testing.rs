//! What this crate's tests share.

use std::sync::Arc;

use belfry_shared::grpc::Trust;
use belfry_shared::tenant::{TenantId, TenantSettings};
use serde_json::json;
use tempfile::TempDir;

use crate::member::{Member, Settings};
use crate::placement::PlacementSettings;
use crate::state::Command;
use crate::tenant::OpenTenant;

/// A member that has taken no seat, and its data directory.
pub(crate) async fn member() -> (Arc<Member>, TempDir) {
    let directory = TempDir::new().unwrap();
    let settings = Settings {
        seat: 1,
        data_dir: directory.path().into(),
        snapshot_every: 10_000,
        trust: Trust::new(&"secret".into()),
        timings: Arc::default(),
        tenant_defaults: TenantSettings::default(),
        placement: PlacementSettings::default(),
    };
    (Member::open(settings, &"key".into()).await.unwrap().0, directory)
}

/// Creates a tenant with a secret and a database, both of the usual lengths.
pub(crate) fn create_tenant(member: &Member, id: &TenantId, region: &str) -> Command {
    let settings = json!({
        "db_host": format!("db.{id}.example.com"), "db_port": "5432", "db_name": "postgres",
        "db_user": "supabase_admin", "db_password": "p".repeat(32), "region": region,
    });
    let fields = json!({
        "jwt_secret": "s".repeat(64),
        "extensions": [{"type": "postgres_cdc_rls", "settings": settings}],
    });
    let defaults = TenantSettings::default();
    let blank = OpenTenant::blank(id.clone(), defaults.clone(), 0);
    let tenant = blank.patched(fields.as_object().unwrap(), &defaults, 0).unwrap();
    Command::PutTenant { record: Arc::new(tenant.seal(&member.vault)), replaces: None }
}
