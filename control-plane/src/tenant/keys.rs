//! Which keys a tenant has, and whether they could verify a token.

use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use belfry_shared::jwt::{ClaimValidators, Keyring, MAX_JWKS_BYTES, TokenError};
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::record::OpenTenant;

pub(super) const FIELDS: [&str; 4] = ["jwt_secret", "jwt_secret_next", "jwt_jwks", "jwt_jwks_url"];

const NO_USABLE_KEY: &str = "has no usable key: one needs a kid, and must be a whole RSA, P-256, P-384, Ed25519 or oct key for signatures";

#[derive(Serialize, utoipa::ToSchema)]
pub(crate) struct KeysSet {
    jwt_secret: bool,
    jwt_secret_next: bool,
    /// False also for a set that is empty.
    jwt_jwks: bool,
    jwt_jwks_url: bool,
}

impl OpenTenant {
    pub(crate) fn keys_set(&self) -> KeysSet {
        KeysSet {
            jwt_secret: self.secrets.jwt_secret.is_some(),
            jwt_secret_next: self.secrets.jwt_secret_next.is_some(),
            jwt_jwks: !self.secrets.key_set().is_empty(),
            jwt_jwks_url: self.secrets.jwt_jwks_url.is_some(),
        }
    }

    /// After `patch`, which must not have left it with only a key set that admits nobody.
    pub(crate) fn require_usable_key(&self, patch: &Map<String, Value>) -> Result<(), Value> {
        let is_stranded = FIELDS.iter().any(|field| patch.contains_key(*field))
            && self.secrets.jwt_secrets().next().is_none()
            && self.secrets.jwt_jwks_url.is_none()
            && !self.secrets.key_set().iter().any(is_usable);
        if is_stranded { Err(json!({"jwt_jwks": [NO_USABLE_KEY]})) } else { Ok(()) }
    }
}

/// A 422's `errors`, if `patch` has keys in its set and none is of use. An empty set withdraws keys.
pub(crate) fn useless_key_set(patch: &Map<String, Value>) -> Option<Value> {
    let set = patch.get("jwt_jwks").filter(|set| set.to_string().len() <= MAX_JWKS_BYTES)?;
    let keys = set["keys"].as_array()?;
    (!keys.is_empty() && !keys.iter().any(is_usable)).then(|| json!({"jwt_jwks": [NO_USABLE_KEY]}))
}

/// Whether a token that names the key would get as far as the check of its signature.
fn is_usable(jwk: &Value) -> bool {
    let (algorithm, parts): (_, &[_]) = match (jwk["kty"].as_str(), jwk["crv"].as_str()) {
        (Some("oct"), _) => ("HS256", &["k"]),
        (Some("RSA"), _) => ("RS256", &["n", "e"]),
        (Some("EC"), Some("P-384")) => ("ES384", &["x", "y"]),
        (Some("EC"), _) => ("ES256", &["x", "y"]),
        _ => ("EdDSA", &["x"]),
    };
    let decodes = |text: &str| {
        URL_SAFE_NO_PAD.decode(text.trim_end_matches('=')).is_ok_and(|bytes| !bytes.is_empty())
    };
    let header = json!({"alg": jwk["alg"].as_str().unwrap_or(algorithm), "kid": jwk["kid"]});
    let [header, claims] = [header, json!({})].map(|part| URL_SAFE_NO_PAD.encode(part.to_string()));
    let keyring = Keyring::new(None, Some(&json!({"keys": [jwk]})));
    let unsigned = format!("{header}.{claims}.");
    let verdict = keyring.verify(&unsigned, &ClaimValidators::default(), Duration::ZERO);
    parts.iter().all(|part| jwk[*part].as_str().is_some_and(decodes))
        && verdict.err() == Some(TokenError::Signature)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_usable_only_if_it_is_named_whole_and_for_signatures() {
        let number = URL_SAFE_NO_PAD.encode([7; 32]);
        for key in [
            json!({"kid": "k", "kty": "oct", "k": number}),
            json!({"kid": "k", "kty": "RSA", "n": number, "e": "AQAB", "alg": "RS512"}),
            json!({"kid": "k", "kty": "EC", "crv": "P-256", "x": number, "y": number}),
            json!({"kid": "k", "kty": "OKP", "crv": "Ed25519", "x": number}),
        ] {
            assert!(is_usable(&key), "{key}");
            for name in key.as_object().unwrap().keys().filter(|name| *name != "alg") {
                let mut lacking = key.clone();
                lacking[name] = Value::Null;
                assert!(!is_usable(&lacking), "{lacking}");
            }
            for (name, value) in [("use", "enc"), ("alg", "PS256")] {
                let mut other = key.clone();
                other[name] = value.into();
                assert!(!is_usable(&other), "{other}");
            }
        }
        assert!(!is_usable(&json!("text")));
    }
}
