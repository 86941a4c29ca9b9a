//! Keeps the index of tenants' secrets in step with the state.

use std::sync::Arc;

use belfry_shared::jwt::SecretDigest;
use parking_lot::RwLock;

use crate::consensus::Consensus;
use crate::state::Change;
use crate::tenant::SecretIndex;
use crate::vault::Vault;

pub(crate) struct TenantSecrets {
    consensus: Arc<Consensus>,
    vault: Arc<Vault>,
    index: RwLock<SecretIndex>,
}

impl TenantSecrets {
    pub(crate) fn new(consensus: Arc<Consensus>, vault: Arc<Vault>) -> Self {
        Self { consensus, vault, index: RwLock::default() }
    }

    /// Returns the secrets that a changed tenant had or has.
    pub(crate) fn handle_change(&self, change: &Change) -> Vec<SecretDigest> {
        let replica = &self.consensus.replica;
        match change {
            Change::Tenant(id) => {
                self.index.write().update(id, replica.tenant(id.as_str()).as_deref(), &self.vault)
            }
            Change::Everything => {
                let mut index = self.index.write();
                *index = SecretIndex::default();
                for (id, record) in &replica.state().tenants {
                    index.update(id, Some(record), &self.vault);
                }
                Vec::new()
            }
            _ => Vec::new(),
        }
    }

    /// Whether it is certain that no tenant has this secret.
    pub(crate) fn is_unshared(&self, secret: SecretDigest) -> bool {
        self.consensus.knows_tenants() && !self.index.read().contains(secret)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::consensus::testing::consensus;
    use crate::state::Command;
    use crate::testing::{create_tenant, vault};

    #[tokio::test]
    async fn a_secret_is_shared_for_as_long_as_a_tenant_has_it() {
        let (consensus, _directory) = consensus().await;
        let secrets = TenantSecrets::new(consensus.clone(), Arc::new(vault()));
        let (id, secret) = ("shop".parse().unwrap(), SecretDigest::of(&[b's'; 64]));
        assert!(secrets.is_unshared(secret));

        consensus.write(create_tenant(&vault(), &id, "r")).await.unwrap();
        secrets.handle_change(&Change::Everything);
        assert!(!secrets.is_unshared(secret));

        consensus.write(Command::DeleteTenant { id: id.clone() }).await.unwrap();
        assert!(secrets.handle_change(&Change::Tenant(id)) == [secret]);
        assert!(secrets.is_unshared(secret));
    }
}
