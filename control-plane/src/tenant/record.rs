//! A tenant as it is stored, and the same with its secrets in clear.

use std::sync::Arc;

use belfry_proto as proto;
use belfry_shared::jwt::unix_seconds;
use belfry_shared::tenant::{TenantId, TenantSettings};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use uuid::Uuid;

use super::database::Database;
use super::revocations::Revocations;
use crate::vault::{Sealed, Sealer, Unopenable, Vault};

/// A tenant in the Raft log and in snapshots.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct TenantRecord {
    pub(crate) id: TenantId,
    pub(crate) uuid: Uuid,
    pub(crate) name: String,
    /// Seconds since the Unix epoch.
    pub(crate) inserted_at: i64,
    pub(crate) settings: TenantSettings,
    pub(crate) database: Option<Database>,
    /// As it is shown. The whole one is among the secrets.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) webhook_url: Option<String>,
    secrets: Sealed,
    /// Which of the cluster's keys has sealed them.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) key_number: u32,
    /// Says in clear what `secrets` holds, for [`Self::format`].
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) has_jwt_secret_next: bool,
    /// Commands of their own change these. A write of the tenant neither carries nor replaces them.
    #[serde(default, skip_serializing_if = "Revocations::is_empty")]
    pub(crate) revocations: Arc<Revocations>,
    /// Drawn afresh whenever the tenant's sockets must close. Being state and not an event, it
    /// reaches a node that was cut off at the time.
    pub(super) sockets_generation: u64,
    /// The same whenever a key is removed, which concerns only the sockets whose tokens it signed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(super) keys_generation: u64,
    /// The same for its workers, which start again when they are next needed.
    pub(crate) workers_generation: u64,
    /// Drawn afresh by every write, so that a write can tell whether another came first.
    pub(crate) revision: u64,
}

/// Has no `Debug`, to stay out of logs.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Secrets {
    pub(super) jwt_secret: Option<String>,
    pub(super) jwt_secret_next: Option<String>,
    pub(super) jwt_jwks: Option<Value>,
    /// Some issuers take an API key in its query.
    pub(super) jwt_jwks_url: Option<String>,
    pub(super) db_password: Option<String>,
    pub(super) webhook_url: Option<String>,
    /// The bytes that sign its webhooks.
    pub(super) webhook_key: Option<Vec<u8>>,
}

/// A tenant with its secrets in clear, while it is changed or sent to a node.
#[derive(Clone, PartialEq)]
pub(crate) struct OpenTenant {
    pub(super) record: TenantRecord,
    pub(super) secrets: Secrets,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl Secrets {
    pub(super) fn jwt_secrets(&self) -> impl Iterator<Item = &String> {
        self.jwt_secret.iter().chain(&self.jwt_secret_next)
    }

    /// Whether every key of `before` is still there.
    pub(super) fn has_keys_of(&self, before: &Self) -> bool {
        before.jwt_secrets().all(|old| self.jwt_secrets().any(|new| new == old))
            && before.key_set().iter().all(|old| self.key_set().contains(old))
            && (before.jwt_jwks_url.is_none() || before.jwt_jwks_url == self.jwt_jwks_url)
    }

    pub(super) fn key_set(&self) -> &[Value] {
        self.jwt_jwks.as_ref().and_then(|set| set["keys"].as_array()).map_or(&[], Vec::as_slice)
    }
}

impl TenantRecord {
    /// The oldest format that has all of its fields. An older member would drop the others.
    pub(crate) fn format(&self) -> u32 {
        if self.has_jwt_secret_next || self.keys_generation != 0 || self.key_number != 0 {
            return 2;
        }
        let settings = &self.settings;
        let newer = [
            settings.max_client_events_per_second,
            settings.max_resume_seconds,
            settings.max_resume_size_in_kb,
            settings.max_replay_messages,
            settings.webhook_grace_seconds,
        ];
        let has_newer = newer.iter().any(Option::is_some) || self.webhook_url.is_some();
        if has_newer || !self.revocations.is_empty() { 2 } else { 1 }
    }

    /// Closes all sockets in place of those of a removed key, which the first format cannot say.
    pub(crate) fn merge_generations(&mut self) {
        self.sockets_generation ^= std::mem::take(&mut self.keys_generation);
    }

    /// Where its database is.
    pub(crate) fn region(&self) -> Option<&str> {
        self.database.as_ref()?.settings.get("region")?.as_str()
    }

    pub(crate) fn open(&self, vault: &Vault) -> Result<OpenTenant, Unopenable> {
        Ok(OpenTenant { secrets: vault.open(&self.id, &self.secrets)?, record: self.clone() })
    }

    /// The same in all but the key that seals it.
    pub(crate) fn resealed(&self, vault: &Vault, sealer: &Sealer) -> Result<Self, Unopenable> {
        if vault.has_one_key() {
            return Ok(Self { key_number: sealer.number, ..self.clone() });
        }
        let secrets: Secrets = vault.open(&self.id, &self.secrets)?;
        let secrets = sealer.seal(&self.id, &secrets);
        Ok(Self { secrets, key_number: sealer.number, ..self.clone() })
    }

    /// For a node, with its secrets in clear.
    pub(crate) fn to_proto(&self, vault: &Vault) -> Result<proto::Tenant, Unopenable> {
        let tenant = self.open(vault)?;
        let revocations = self.revocations.in_force(unix_seconds());
        Ok(proto::Tenant {
            database: tenant.database(),
            webhook: (tenant.secrets.webhook_url.zip(tenant.secrets.webhook_key))
                .map(|(url, key)| proto::Webhook { url, key: key.into() }),
            jwt_secret: tenant.secrets.jwt_secret,
            jwt_secret_next: tenant.secrets.jwt_secret_next,
            jwt_jwks: tenant.secrets.jwt_jwks.map(|jwks| jwks.to_string()),
            jwt_jwks_url: tenant.secrets.jwt_jwks_url,
            operator_secret: Some(vault.operator_secret(self.uuid)),
            second_operator_secret: vault.second_operator_secret(self.uuid),
            settings: Some((&self.settings).into()),
            sockets_generation: self.sockets_generation ^ self.keys_generation,
            admission_generation: Some(self.sockets_generation),
            revocations: revocations.map(|(sub, it)| (sub.clone(), it.into())).collect(),
        })
    }
}

impl OpenTenant {
    /// A tenant that has no keys yet, and so is not valid until patched.
    pub(crate) fn blank(id: TenantId, settings: TenantSettings, now: i64) -> Self {
        let record = TenantRecord {
            name: id.to_string(),
            id,
            uuid: Uuid::new_v4(),
            inserted_at: now,
            settings,
            database: None,
            webhook_url: None,
            secrets: Sealed::default(),
            key_number: 0,
            has_jwt_secret_next: false,
            revocations: Arc::default(),
            sockets_generation: rand::random(),
            keys_generation: 0,
            workers_generation: 0,
            revision: 0,
        };
        Self { record, secrets: Secrets::default() }
    }

    pub(crate) fn revision(&self) -> u64 {
        self.record.revision
    }

    pub(crate) fn close_sockets(&mut self) {
        self.record.sockets_generation = rand::random();
    }

    pub(crate) fn stop_workers(&mut self) {
        self.record.workers_generation = rand::random();
    }

    pub(crate) fn database(&self) -> Option<proto::Database> {
        Some(self.record.database.as_ref()?.to_proto(self.secrets.db_password.clone()?))
    }

    /// As an admin request would give them.
    pub(crate) fn into_database_settings(self) -> Option<Map<String, Value>> {
        let mut settings = self.record.database?.settings;
        settings.insert("db_password".into(), self.secrets.db_password.into());
        Some(settings)
    }

    pub(crate) fn seal(self, sealer: &Sealer) -> TenantRecord {
        TenantRecord {
            secrets: sealer.seal(&self.record.id, &self.secrets),
            key_number: sealer.number,
            has_jwt_secret_next: self.secrets.jwt_secret_next.is_some(),
            revocations: Arc::default(),
            revision: rand::random(),
            ..self.record
        }
    }
}
