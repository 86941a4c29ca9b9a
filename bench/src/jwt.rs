//! Signs tokens.

use anyhow::Result;
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use hmac::{Hmac, Mac};
use rand::distr::{Alphanumeric, SampleString};
use sha2::Sha256;

/// A tenant's.
pub(crate) struct Keys {
    pub(crate) secret: String,
    pub(crate) anon_key: String,
}

impl Keys {
    pub(crate) fn random() -> Result<Self> {
        let secret = random_secret();
        Ok(Self { anon_key: anon_key(&secret)?, secret })
    }
}

pub(crate) fn random_secret() -> String {
    Alphanumeric.sample_string(&mut rand::rng(), 64)
}

/// It expires in the year 2100.
pub(crate) fn anon_key(secret: &str) -> Result<String> {
    sign(r#"{"exp":4102444800,"role":"anon"}"#, secret)
}

pub(crate) fn sign(claims: &str, secret: &str) -> Result<String> {
    let parts = [r#"{"alg":"HS256","typ":"JWT"}"#, claims];
    let signed = parts.map(|part| URL_SAFE_NO_PAD.encode(part)).join(".");
    let mac = Hmac::<Sha256>::new_from_slice(secret.as_bytes())?.chain_update(&signed);
    Ok(format!("{signed}.{}", URL_SAFE_NO_PAD.encode(mac.finalize().into_bytes())))
}
