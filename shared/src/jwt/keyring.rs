//! Finds the key for a token and checks its signature.

use std::borrow::Cow;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use jsonwebtoken::{Algorithm, AlgorithmFamily, DecodingKey};
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::{OPERATOR_KID, TokenError, payload};

/// Well above the few kilobytes of a token with many custom claims.
const MAX_TOKEN_BYTES: usize = 64 * 1024;

/// A secret and a key set, parsed once.
pub struct Keyring {
    secret: Option<DecodingKey>,
    jwks: Option<Vec<NamedKey>>,
    operator: Option<DecodingKey>,
}

struct NamedKey {
    kid: String,
    family: AlgorithmFamily,
    /// `None` where the key is damaged, or of a curve that cannot be verified.
    key: Option<DecodingKey>,
}

#[derive(Deserialize)]
struct Header {
    alg: String,
    kid: Option<String>,
}

impl Header {
    fn decode(part: &str) -> Result<Self, TokenError> {
        serde_json::from_slice(&decode_part(part)?).map_err(|_| TokenError::Malformed)
    }
}

impl Keyring {
    /// One unusable key of `jwks` does not spoil the others.
    pub fn new(secret: Option<&str>, jwks: Option<&Value>) -> Self {
        Self {
            secret: secret.and_then(|secret| DecodingKey::from_secret(secret.as_bytes()).ok()),
            jwks: jwks
                .and_then(|jwks| jwks["keys"].as_array())
                .map(|keys| keys.iter().filter_map(NamedKey::from_jwk).collect()),
            operator: None,
        }
    }

    /// Also admits what [`sign_as_operator`](super::sign_as_operator) signs with `secret`.
    pub fn with_operator(self, secret: Option<&str>) -> Self {
        let operator = secret.and_then(|secret| DecodingKey::from_secret(secret.as_bytes()).ok());
        Self { operator, ..self }
    }

    /// Returns the wanted claims of a token that one of the keys signed, without judging them.
    pub(super) fn open(
        &self,
        token: &str,
        is_wanted: impl Fn(&str) -> bool,
    ) -> Result<Map<String, Value>, TokenError> {
        if token.len() > MAX_TOKEN_BYTES {
            return Err(TokenError::Malformed);
        }
        let token = clean(token)?;
        let (signed, signature) = token.rsplit_once('.').ok_or(TokenError::Malformed)?;
        let (header, claims) = signed.split_once('.').ok_or(TokenError::Malformed)?;
        let header = Header::decode(header)?;
        let claims =
            payload::read(&decode_part(claims)?, is_wanted).ok_or(TokenError::Malformed)?;

        let algorithm = algorithm_named(&header.alg).ok_or(TokenError::NoSigner)?;
        let key = self.key_for(algorithm.family(), header.kid)?;
        match jsonwebtoken::crypto::verify(signature, signed.as_bytes(), key, algorithm) {
            Ok(true) => Ok(claims),
            Ok(false) | Err(_) => Err(TokenError::Signature),
        }
    }

    /// Whether `token` names a key that the set does not have. It checks no signature.
    pub fn lacks_key_of(&self, token: &str) -> bool {
        let key = || {
            let token = clean(token).ok().filter(|_| token.len() <= MAX_TOKEN_BYTES)?;
            let header = Header::decode(token.split('.').next()?).ok()?;
            Some(self.key_for(algorithm_named(&header.alg)?.family(), header.kid))
        };
        matches!(key(), Some(Err(TokenError::UnknownKey(_))))
    }

    fn key_for(
        &self,
        family: AlgorithmFamily,
        kid: Option<String>,
    ) -> Result<&DecodingKey, TokenError> {
        if family == AlgorithmFamily::Hmac && kid.as_deref() == Some(OPERATOR_KID) {
            return self.operator.as_ref().ok_or(TokenError::NoSigner);
        }
        let secret = self.secret.as_ref().filter(|_| family == AlgorithmFamily::Hmac);
        let (Some(jwks), Some(kid)) = (&self.jwks, kid) else {
            return secret.ok_or(TokenError::NoSigner);
        };
        match jwks.iter().find(|named| named.kid == kid && named.family == family) {
            Some(named) => named.key.as_ref().ok_or(TokenError::NoSigner),
            None => secret.ok_or(TokenError::UnknownKey(kid)),
        }
    }
}

impl NamedKey {
    fn from_jwk(jwk: &Value) -> Option<Self> {
        let text = |name: &str| jwk[name].as_str();
        // Some issuers pad their base64url.
        let part = |name: &str| text(name).unwrap_or_default().trim_end_matches('=');
        let (family, key) = match (text("kty")?, text("crv")) {
            ("oct", _) => {
                let secret = URL_SAFE_NO_PAD.decode(part("k")).unwrap_or_default();
                (AlgorithmFamily::Hmac, DecodingKey::from_secret(&secret).ok())
            }
            ("RSA", _) => {
                (AlgorithmFamily::Rsa, DecodingKey::from_rsa_components(part("n"), part("e")).ok())
            }
            ("EC", Some("P-256" | "P-384")) => {
                (AlgorithmFamily::Ec, DecodingKey::from_ec_components(part("x"), part("y")).ok())
            }
            ("EC", _) => (AlgorithmFamily::Ec, None),
            ("OKP", Some("Ed25519")) => {
                (AlgorithmFamily::Ed, DecodingKey::from_ed_components(part("x")).ok())
            }
            ("OKP", _) => (AlgorithmFamily::Ed, None),
            _ => return None,
        };
        Some(Self { kid: text("kid")?.to_owned(), family, key })
    }
}

/// ES512 and Ed448 are missing because `jsonwebtoken` lacks them.
fn algorithm_named(name: &str) -> Option<Algorithm> {
    match name {
        "Ed25519" => Some(Algorithm::EdDSA),
        "HS256" | "HS384" | "HS512" | "RS256" | "RS384" | "RS512" | "ES256" | "ES384" | "EdDSA" => {
            name.parse().ok()
        }
        _ => None,
    }
}

/// Tokens are pasted with line breaks, and reach us percent-encoded twice through some gateways.
pub(super) fn clean(token: &str) -> Result<Cow<'_, str>, TokenError> {
    // Unlike `all`, a fold has no early exit, and so is vectorized.
    if token
        .bytes()
        .fold(true, |is_clean, byte| is_clean & byte.is_ascii_graphic() & (byte != b'%'))
    {
        return Ok(token.into());
    }
    let decoded = percent_decode_str(token).decode_utf8().map_err(|_| TokenError::Malformed)?;
    Ok(decoded.split_whitespace().collect::<String>().into())
}

fn decode_part(part: &str) -> Result<Vec<u8>, TokenError> {
    URL_SAFE_NO_PAD.decode(part).map_err(|_| TokenError::Malformed)
}
