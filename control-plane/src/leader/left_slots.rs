//! The replication slots that a tenant may have left in a database, for an operator to drop.

use belfry_proto::Database;
use belfry_shared::slot::slot_name;
use belfry_shared::tenant::TenantId;

pub(crate) struct LeftSlots {
    /// Drops those that exist. It is ASCII, as a tenant's id is.
    pub(crate) sql: String,
}

impl LeftSlots {
    /// No node can be asked, since that may be the very fault.
    pub(super) fn of(tenant: &TenantId, database: &Database) -> Self {
        let [connect, changes] =
            ["connect", "changes"].map(|worker| slot_name(worker, tenant.as_str(), &database.name));
        let sql = format!(
            "select pg_drop_replication_slot(slot_name) from pg_replication_slots \
             where slot_name in ('{connect}', '{changes}');"
        );
        Self { sql }
    }
}
