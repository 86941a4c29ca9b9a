//! Operators' bearer tokens, for the admin API and `/metrics`.

use axum::http::{HeaderMap, header};
use secrecy::{ExposeSecret, SecretString};
use serde_json::{Map, Value};

use super::{ClaimValidators, Keyring, claims, keyring, unix_now};

/// Admits tokens signed with one of its secrets. With none, it admits nobody.
#[derive(Default)]
pub struct BearerGuard {
    keyrings: Vec<Keyring>,
    blocklist: Vec<String>,
    validators: ClaimValidators,
}

impl BearerGuard {
    pub fn new<'a>(
        secrets: impl IntoIterator<Item = &'a SecretString>,
        blocklist: &[String],
        validators: ClaimValidators,
    ) -> Self {
        let keyring = |secret: &SecretString| Keyring::new(Some(secret.expose_secret()), None);
        Self {
            keyrings: secrets.into_iter().map(keyring).collect(),
            blocklist: blocklist
                .iter()
                .filter_map(|token| Some(keyring::clean(token).ok()?.into()))
                .collect(),
            validators,
        }
    }

    /// The claims of the request's bearer token, if it is good.
    pub fn admit(&self, headers: &HeaderMap) -> Option<Map<String, Value>> {
        let token = bearer_token(headers)?;
        // Compare the spelling that gets verified, or another would slip past the blocklist.
        if self.blocklist.contains(&keyring::clean(token).ok()?.into()) {
            return None;
        }
        let claims = self.keyrings.iter().find_map(|keyring| keyring.open(token, |_| true).ok())?;
        claims::check(&claims, &self.validators, unix_now()).ok()?;
        Some(claims)
    }
}

/// The value after `Bearer`, in any letter case, in the `Authorization` header.
pub fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then_some(token)
}
