use belfry_shared::tenant::TenantSettings;

use super::*;
use crate::tenant::OpenTenant;
use crate::vault::Vault;

fn record(id: &str) -> Arc<TenantRecord> {
    let tenant = OpenTenant::blank(id.parse().unwrap(), TenantSettings::default(), 0);
    Arc::new(tenant.seal(&Vault::new(&"key".into())))
}

#[test]
fn a_write_based_on_a_stale_read_changes_nothing() {
    let (mut state, mut changes) = (ClusterState::default(), Vec::new());
    let (first, second, third) = (record("shop"), record("shop"), record("shop"));
    let mut put = |record: &Arc<TenantRecord>, replaces| {
        state.apply(Command::PutTenant { record: record.clone(), replaces }, &mut changes)
    };

    assert_eq!(put(&first, None), Outcome::Done);
    assert_eq!(put(&second, None), Outcome::Conflict);
    assert_eq!(put(&second, Some(first.revision)), Outcome::Done);
    assert_eq!(put(&third, Some(first.revision)), Outcome::Conflict);

    assert_eq!(state.tenants["shop"], second);
    assert_eq!(changes.len(), 2);
}
