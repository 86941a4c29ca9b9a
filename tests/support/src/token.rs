//! JWTs, put together here so that the server's own code does not vouch for itself.

use std::time::SystemTime;

use aws_lc_rs::hmac;
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde_json::{Value, json};

/// Seconds since the Unix epoch.
pub fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs()
}

/// The least that a tenant's token needs.
pub fn claims() -> Value {
    json!({"role": "anon", "exp": now() + 3600})
}

pub fn base64url(bytes: impl AsRef<[u8]>) -> String {
    URL_SAFE_NO_PAD.encode(bytes)
}

/// With HS256.
pub fn sign(claims: &Value, secret: &str) -> String {
    let key = hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes());
    sign_with(&json!({"alg": "HS256"}), claims, |text| hmac::sign(&key, text).as_ref().to_vec())
}

pub fn sign_with(header: &Value, claims: &Value, sign: impl Fn(&[u8]) -> Vec<u8>) -> String {
    let text = format!("{}.{}", base64url(header.to_string()), base64url(claims.to_string()));
    format!("{text}.{}", base64url(sign(text.as_bytes())))
}
