//! The rules that a signed token's claims must meet.

use std::str::FromStr;
use std::time::Duration;

use serde_json::{Map, Value};

use super::error::TokenError;
use super::keyring::Keyring;

/// How far ahead an issuer's clock may run.
const NOT_BEFORE_LEEWAY_SECONDS: i64 = 30;

const JUDGED: [&str; 5] = ["exp", "iat", "nbf", "role", "sub"];

/// Values that claims must equal when they are present.
#[derive(Clone, Debug, Default)]
pub struct ClaimValidators(Map<String, Value>);

impl FromStr for ClaimValidators {
    type Err = serde_json::Error;

    fn from_str(json: &str) -> Result<Self, Self::Err> {
        serde_json::from_str(json).map(Self)
    }
}

/// What Belfry keeps of a tenant's verified token.
#[derive(Clone, Debug, PartialEq)]
pub struct Claims {
    pub sub: Option<Box<str>>,
    /// Since the Unix epoch.
    pub expires_at: Duration,
    /// In whole seconds since the Unix epoch.
    pub issued_at: Option<i64>,
}

impl Keyring {
    /// Verifies a tenant's token, at `now` since the Unix epoch.
    pub fn verify(
        &self,
        token: &str,
        validators: &ClaimValidators,
        now: Duration,
    ) -> Result<Claims, TokenError> {
        let is_judged = |name: &str| JUDGED.contains(&name) || validators.0.contains_key(name);
        let claims = self.open(token, is_judged)?;
        let expires_at = check(&claims, validators, now)?;
        let (Some(expires_at), Some(Value::String(_))) = (expires_at, claims.get("role")) else {
            return Err(TokenError::MissingClaims);
        };
        Ok(Claims {
            sub: claims.get("sub").and_then(Value::as_str).map(Box::from),
            expires_at,
            issued_at: claims.get("iat").and_then(Value::as_f64).map(|iat| iat.floor() as i64),
        })
    }
}

/// Applies the rules that hold for every token, and returns its expiry if it has one.
pub(super) fn check(
    claims: &Map<String, Value>,
    validators: &ClaimValidators,
    now: Duration,
) -> Result<Option<Duration>, TokenError> {
    let now = now.as_secs().cast_signed();
    let seconds = |name: &str| match claims.get(name) {
        None => Ok(None),
        Some(value) => value.as_f64().map(|n| Some(n.round() as i64)).ok_or(TokenError::Malformed),
    };
    seconds("iat")?;
    let expiry = seconds("exp")?;
    if let Some(expiry) = expiry.filter(|&expiry| expiry <= now) {
        return Err(TokenError::Expired { seconds_ago: now.abs_diff(expiry) });
    }
    let is_early = seconds("nbf")?.is_some_and(|start| start > now + NOT_BEFORE_LEEWAY_SECONDS);
    let differs = |(name, wanted): (&String, &Value)| {
        claims.get(name).is_some_and(|found| !satisfies(name, found, wanted))
    };
    if is_early || validators.0.iter().any(differs) {
        return Err(TokenError::Malformed);
    }
    Ok(expiry.map(|expiry| Duration::from_secs(expiry.unsigned_abs())))
}

/// An audience is one name or a list of names, and one in common is enough (RFC 7519, 4.1.3).
fn satisfies(name: &str, found: &Value, wanted: &Value) -> bool {
    fn as_list(value: &Value) -> &[Value] {
        value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
    }
    if name == "aud" {
        return as_list(found).iter().any(|audience| as_list(wanted).contains(audience));
    }
    found == wanted
}
