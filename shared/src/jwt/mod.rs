//! JSON Web Tokens: tenants' tokens for sockets and broadcasts, and operators' bearer tokens.
//!
//! The crate `jsonwebtoken` checks signatures. The rules about claims are Supabase's, which differ
//! from that crate's, and live in `claims`.

mod bearer;
mod claims;
mod keyring;
mod payload;
#[cfg(test)]
mod tests;

use std::time::{Duration, SystemTime};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use jsonwebtoken::{EncodingKey, Header};
use secrecy::{ExposeSecret, SecretString};

pub use bearer::{Bearer, BearerGuard, SecretDigest, bearer_token};
pub use claims::{ClaimValidators, Claims};
pub use keyring::{Keyring, symmetric_keys};

/// For a key set. It has room for some hundreds of RSA keys.
pub const MAX_JWKS_BYTES: usize = 256 * 1024;

/// In the header of a token that the admin API has minted.
const OPERATOR_KID: &str = "belfry-operator";

/// Why a token was refused. Clients tell these apart by their exact text.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum TokenError {
    #[error("The token provided is not a valid JWT")]
    Malformed,
    #[error("Failed to validate JWT signature")]
    Signature,
    #[error("Failed to generate JWT signer, check your JWT secret or JWKS configuration")]
    NoSigner,
    #[error(
        "Failed to generate JWT signer for key ID (kid) \"{0}\", check your JWT secret or JWKS configuration"
    )]
    UnknownKey(String),
    #[error("Token has expired {seconds_ago} seconds ago")]
    Expired { seconds_ago: u64 },
    #[error("Fields `role` and `exp` are required in JWT")]
    MissingClaims,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot sign a token: {0}")]
pub struct SignError(#[from] jsonwebtoken::errors::Error);

/// Signs `claims` with HS256.
pub fn sign(claims: &serde_json::Value, secret: &SecretString) -> Result<String, SignError> {
    sign_with(&Header::default(), claims, secret)
}

/// The same, for a keyring that has `secret` from [`Keyring::with_operator`].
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

/// The claims of a token that has been verified, as the JSON that its issuer wrote.
pub fn claims_json(token: &str) -> Option<String> {
    let token = keyring::clean(token).ok()?;
    String::from_utf8(URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?).ok()?).ok()
}

/// The wall clock, as time since the Unix epoch.
pub fn unix_now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}
