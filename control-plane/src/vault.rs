//! Encrypts tenants' secrets before they are proposed, so that no log entry, snapshot or backup
//! holds one in clear.

use aws_lc_rs::aead::{AES_256_GCM, Aad, NONCE_LEN, Nonce, RandomizedNonceKey};
use aws_lc_rs::{hkdf, hmac};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use belfry_shared::tenant::TenantId;
use secrecy::{ExposeSecret, SecretString};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

/// Base64 of a nonce, then AES-256-GCM's ciphertext and tag.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Sealed(Box<str>);

/// Tells encryption keys apart without revealing them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct KeyFingerprint(pub(crate) String);

#[derive(Debug, thiserror::Error)]
#[error("the secrets of tenant {0} do not open with this BELFRY_ENCRYPTION_KEY")]
pub(crate) struct Unopenable(TenantId);

pub(crate) struct Vault {
    key: RandomizedNonceKey,
    fingerprint: KeyFingerprint,
    operator_key: hmac::Key,
}

impl Vault {
    pub(crate) fn new(encryption_key: &SecretString) -> Self {
        let material = hkdf::Salt::new(hkdf::HKDF_SHA256, b"belfry")
            .extract(encryption_key.expose_secret().as_bytes());
        let derive = |purpose: &[u8]| {
            let mut derived = [0; 32];
            material
                .expand(&[purpose], hkdf::HKDF_SHA256)
                .and_then(|output| output.fill(&mut derived))
                .expect("HKDF-SHA256 yields 32 bytes");
            derived
        };
        Self {
            key: RandomizedNonceKey::new(&AES_256_GCM, &derive(b"tenant secrets"))
                .expect("AES-256 takes 32 bytes"),
            fingerprint: KeyFingerprint(hex::encode(derive(b"fingerprint"))),
            operator_key: hmac::Key::new(hmac::HMAC_SHA256, &derive(b"operator tokens")),
        }
    }

    /// Signs the tokens that operators mint for a tenant. The tenant's own secret does not, since
    /// that would also open the project's other services to whoever has an admin token.
    pub(crate) fn operator_secret(&self, tenant: Uuid) -> String {
        hex::encode(hmac::sign(&self.operator_key, tenant.as_bytes()))
    }

    pub(crate) fn fingerprint(&self) -> &KeyFingerprint {
        &self.fingerprint
    }

    /// The tenant's id is bound in, so one tenant's secrets cannot be passed off as another's.
    pub(crate) fn seal(&self, tenant: &TenantId, secrets: &impl Serialize) -> Sealed {
        let mut text = serde_json::to_vec(secrets).expect("secrets are plain data");
        let nonce = self
            .key
            .seal_in_place_append_tag(Aad::from(tenant.as_str()), &mut text)
            .expect("secrets are far below GCM's size limit");
        Sealed(STANDARD.encode([nonce.as_ref(), text.as_slice()].concat()).into())
    }

    pub(crate) fn open<T: DeserializeOwned>(
        &self,
        tenant: &TenantId,
        sealed: &Sealed,
    ) -> Result<T, Unopenable> {
        let open = || {
            let mut bytes = STANDARD.decode(&*sealed.0).ok()?;
            let (nonce, text) = bytes.split_first_chunk_mut::<NONCE_LEN>()?;
            let nonce = Nonce::assume_unique_for_key(*nonce);
            let clear = self.key.open_in_place(nonce, Aad::from(tenant.as_str()), text).ok()?;
            serde_json::from_slice(clear).ok()
        };
        open().ok_or_else(|| Unopenable(tenant.clone()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_open_only_with_their_key_and_for_their_tenant() {
        let (vault, other) = (Vault::new(&"one".into()), Vault::new(&"two".into()));
        let (shop, bank) = ("shop".parse().unwrap(), "bank".parse().unwrap());
        let sealed = vault.seal(&shop, &"hunter2");

        assert_eq!(vault.open::<String>(&shop, &sealed).unwrap(), "hunter2");
        assert!(vault.open::<String>(&bank, &sealed).is_err());
        assert!(other.open::<String>(&shop, &sealed).is_err());
        assert_ne!(sealed, vault.seal(&shop, &"hunter2"));
        assert_ne!(vault.fingerprint(), other.fingerprint());
    }
}
