//! What this crate's tests share.

use std::sync::Arc;
use std::time::Duration;

use belfry_shared::grpc::Trust;
use belfry_shared::tenant::{TenantId, TenantSettings};
use openraft::ServerState;
use serde_json::json;
use tempfile::TempDir;

use crate::consensus::{Consensus, Joiner};
use crate::member::{Member, Settings};
use crate::placement::PlacementSettings;
use crate::raft::MemberInfo;
use crate::state::Command;
use crate::store::Store;
use crate::tenant::OpenTenant;
use crate::vault::Vault;

pub(crate) fn vault() -> Vault {
    Vault::new(&"key".into())
}

/// A Raft group of one that has elected itself, and its data directory.
pub(crate) async fn consensus() -> (Arc<Consensus>, TempDir) {
    let directory = TempDir::new().unwrap();
    let store = Store::open(directory.path(), 1, vault().fingerprint()).unwrap();
    let trust = Trust::new(&"secret".into());
    let (consensus, _) = Consensus::start(store, trust, 10_000).await.unwrap();
    let joiner =
        Joiner { consensus: &consensus, data_dir: directory.path(), is_leading: &|| false };
    joiner.join(&MemberInfo { id: 1, address: "member:1".into() }, &[]).await.unwrap();
    let election = consensus.raft.wait(Some(Duration::from_secs(60)));
    election.state(ServerState::Leader, "alone").await.unwrap();
    (Arc::new(consensus), directory)
}

/// A member that has joined no cluster, and its data directory.
pub(crate) async fn member() -> (Arc<Member>, TempDir) {
    let directory = TempDir::new().unwrap();
    let settings = Settings {
        member_id: 1,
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
pub(crate) fn create_tenant(vault: &Vault, id: &TenantId, region: &str) -> Command {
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
    Command::PutTenant { record: Arc::new(tenant.seal(vault)), replaces: None }
}
