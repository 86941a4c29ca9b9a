//! Operators' bearer tokens, for the admin API and `/metrics`.

use aws_lc_rs::digest;
use axum::http::{HeaderMap, header};
use secrecy::{ExposeSecret, SecretString};

use super::claims::{self, ClaimValidators};
use super::clock::unix_now;
use super::keyring::{self, Keyring};

/// Admits tokens signed with one of its secrets. With none, it admits nobody.
#[derive(Default)]
pub struct BearerGuard {
    keyrings: Vec<(SecretDigest, Keyring)>,
    blocklist: Vec<String>,
    validators: ClaimValidators,
}

/// What a good token makes its bearer. Self-hosted Supabase signs its anon key, its users' tokens and
/// its links to files with the operators' secret, so a good signature alone makes no operator.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Bearer {
    Operator,
    /// An operator only while no tenant has the secret that signed it.
    WithoutRole(SecretDigest),
    User,
}

/// Tells secrets apart without holding them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SecretDigest(pub u64);

impl SecretDigest {
    pub fn of(secret: &[u8]) -> Self {
        let hash = digest::digest(&digest::SHA256, &[b"belfry secret ", secret].concat());
        Self(hash.as_ref().first_chunk().copied().map_or(0, u64::from_be_bytes))
    }
}

impl BearerGuard {
    pub fn new<'a>(
        secrets: impl IntoIterator<Item = &'a SecretString>,
        blocklist: &[String],
        validators: ClaimValidators,
    ) -> Self {
        let keyring = |secret: &SecretString| {
            let secret = secret.expose_secret();
            (SecretDigest::of(secret.as_bytes()), Keyring::new(Some(secret), None))
        };
        Self {
            keyrings: secrets.into_iter().map(keyring).collect(),
            blocklist: blocklist
                .iter()
                .filter_map(|token| Some(keyring::clean(token).ok()?.into()))
                .collect(),
            validators,
        }
    }

    pub fn secrets(&self) -> impl Iterator<Item = SecretDigest> {
        self.keyrings.iter().map(|&(secret, _)| secret)
    }

    /// `None` unless the request has a good bearer token.
    pub fn admit(&self, headers: &HeaderMap) -> Option<Bearer> {
        let token = bearer_token(headers)?;
        // Compare the spelling that gets verified, or another would slip past the blocklist.
        if self.blocklist.contains(&keyring::clean(token).ok()?.into()) {
            return None;
        }
        let (secret, claims) = self
            .keyrings
            .iter()
            .find_map(|(secret, keyring)| Some((*secret, keyring.open(token, |_| true).ok()?)))?;
        claims::check(&claims, &self.validators, unix_now()).ok()?;
        Some(match claims.get("role") {
            Some(role) if role == "service_role" || role == "supabase_admin" => Bearer::Operator,
            Some(_) => Bearer::User,
            None => Bearer::WithoutRole(secret),
        })
    }
}

/// The value after `Bearer`, in any letter case, in the `Authorization` header.
pub fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then_some(token)
}
