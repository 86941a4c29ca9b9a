//! The two forms in which Supabase Realtime stores a secret. Each value shows which it has.

use anyhow::{Context, ensure};
use aws_lc_rs::aead::{self, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use aws_lc_rs::cipher::{self, DecryptionContext, PaddedBlockDecryptingKey, UnboundCipherKey};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use secrecy::{ExposeSecret, SecretString};

use crate::secrets;

const ECB_VARIABLE: &str = "DB_ENC_KEY";
const GCM_VARIABLE: &str = "DB_ENC_KEY_GCM";
const GCM_PREFIX: &str = "g1:";
const GCM_TAG_BYTES: usize = 16;

pub(super) struct Keys {
    ecb: Option<SecretString>,
    gcm: Option<SecretString>,
}

impl Keys {
    pub(super) fn from_variables() -> anyhow::Result<Self> {
        let (ecb, gcm) = (key(ECB_VARIABLE, 16)?, key(GCM_VARIABLE, 32)?);
        ensure!(
            ecb.is_some() || gcm.is_some(),
            "set {ECB_VARIABLE}, {GCM_VARIABLE} or both, as Supabase Realtime has them"
        );
        Ok(Self { ecb, gcm })
    }

    /// The error completes a sentence about the value.
    pub(super) fn decrypt(&self, stored: &str) -> anyhow::Result<String> {
        let (variable, key, open, encoded): (_, _, Open, _) = match stored.strip_prefix(GCM_PREFIX)
        {
            Some(encoded) => (GCM_VARIABLE, &self.gcm, open_gcm, encoded),
            None => (ECB_VARIABLE, &self.ecb, open_ecb, stored),
        };
        let mut bytes = STANDARD.decode(encoded).ok().context("is not in an encrypted form")?;
        let key = key.as_ref().with_context(|| format!("needs {variable}, which is not set"))?;
        // ECB has no tag. Under a wrong key it gives bad padding, or else bytes that are no text.
        open(key.expose_secret().as_bytes(), &mut bytes)
            .and_then(|clear| String::from_utf8(clear).ok())
            .with_context(|| format!("was not encrypted with this {variable}"))
    }
}

fn key(variable: &str, bytes: usize) -> anyhow::Result<Option<SecretString>> {
    let key = secrets::optional(variable)?;
    let found = key.as_ref().map_or(bytes, |key| key.expose_secret().len());
    ensure!(found == bytes, "{variable} must have {bytes} bytes, and has {found}");
    Ok(key)
}

type Open = fn(&[u8], &mut [u8]) -> Option<Vec<u8>>;

fn open_ecb(key: &[u8], sealed: &mut [u8]) -> Option<Vec<u8>> {
    let key = UnboundCipherKey::new(&cipher::AES_128, key).ok()?;
    let key = PaddedBlockDecryptingKey::ecb_pkcs7(key).ok()?;
    Some(key.decrypt(sealed, DecryptionContext::None).ok()?.to_vec())
}

fn open_gcm(key: &[u8], sealed: &mut [u8]) -> Option<Vec<u8>> {
    let key = LessSafeKey::new(UnboundKey::new(&aead::AES_256_GCM, key).ok()?);
    let (nonce, rest) = sealed.split_first_chunk_mut::<NONCE_LEN>()?;
    let (tag, text) = rest.split_at_mut_checked(GCM_TAG_BYTES)?;
    let nonce = Nonce::assume_unique_for_key(*nonce);
    Some(key.open_in_place_separate_tag(nonce, Aad::empty(), tag, text).ok()?.to_vec())
}

#[cfg(test)]
mod tests {
    use super::*;

    const ECB: &str = "a6CLP6HLLkjZbZ+YZyP5ag==";
    const GCM: &str = "g1:AAECAwQFBgcICQoLdk640qvL7+FAqY8Y7fIXf0mHlRmheb/cxLlf3R6i";

    fn keys(ecb: &str) -> Keys {
        Keys { ecb: Some(ecb.into()), gcm: Some("0123456789abcdef0123456789abcdef".into()) }
    }

    #[test]
    fn both_forms_open() {
        for stored in [ECB, GCM] {
            assert_eq!(keys("supabaserealtime").decrypt(stored).unwrap(), "db.example.com");
        }
    }

    #[test]
    fn no_wrong_key_opens_ecb_though_some_give_good_padding() {
        for number in 0..5_000 {
            assert!(keys(&format!("{number:016}")).decrypt(ECB).is_err(), "{number}");
        }
    }

    #[test]
    fn a_value_that_is_cut_short_is_refused() {
        for stored in [ECB, GCM] {
            for length in 0..stored.len() {
                assert!(keys("supabaserealtime").decrypt(&stored[..length]).is_err(), "{length}");
            }
        }
    }
}
