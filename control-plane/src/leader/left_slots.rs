//! The replication slots that a tenant may have left in a database, for an operator to drop.

use aws_lc_rs::digest::{SHA256, digest};
use belfry_proto::Database;
use belfry_shared::tenant::TenantId;

pub(crate) struct LeftSlots {
    /// Drops those that exist. It is ASCII, as a tenant's id is.
    pub(crate) sql: String,
}

impl LeftSlots {
    /// Named as nodes name them. None can be asked, since that may be the very fault.
    pub(super) fn of(tenant: &TenantId, database: &Database) -> Self {
        let hash = digest(&SHA256, format!("{tenant}/{}", database.name).as_bytes());
        let readable: String = tenant.as_str().replace('-', "_").chars().take(32).collect();
        let suffix = format!("{readable}_{}", hex::encode(&hash.as_ref()[..6]));
        let sql = format!(
            "select pg_drop_replication_slot(slot_name) from pg_replication_slots \
             where slot_name in ('belfry_connect_{suffix}', 'belfry_changes_{suffix}');"
        );
        Self { sql }
    }
}
