//! Signs tokens.

use jsonwebtoken::{EncodingKey, Header};
use secrecy::{ExposeSecret, SecretString};

use super::error::SignError;
use super::keyring::OPERATOR_KID;

/// Signs `claims` with HS256.
pub fn sign(claims: &serde_json::Value, secret: &SecretString) -> Result<String, SignError> {
    sign_with(&Header::default(), claims, secret)
}

/// The same, for a keyring that has `secret` from `Keyring::with_operator`.
pub fn sign_as_operator(
    claims: &serde_json::Value,
    secret: &SecretString,
) -> Result<String, SignError> {
    sign_with(&Header { kid: Some(OPERATOR_KID.into()), ..Header::default() }, claims, secret)
}

fn sign_with(
    header: &Header,
    claims: &serde_json::Value,
    secret: &SecretString,
) -> Result<String, SignError> {
    let key = EncodingKey::from_secret(secret.expose_secret().as_bytes())?;
    Ok(jsonwebtoken::encode(header, claims, &key)?)
}
