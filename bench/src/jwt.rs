//! Signs tokens.

use anyhow::Result;
use jsonwebtoken::{EncodingKey, Header};
use rand::distr::{Alphanumeric, SampleString};
use serde_json::value::RawValue;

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

/// With HS256. `claims` is JSON, and goes into the token as it is written.
pub(crate) fn sign(claims: &str, secret: &str) -> Result<String> {
    let claims: &RawValue = serde_json::from_str(claims)?;
    let key = EncodingKey::from_secret(secret.as_bytes())?;
    Ok(jsonwebtoken::encode(&Header::default(), &claims, &key)?)
}

#[cfg(test)]
mod tests {
    use jsonwebtoken::{DecodingKey, Validation};
    use serde_json::Value;

    use super::*;

    #[test]
    fn a_token_holds_its_claims_as_an_object() {
        let secret = random_secret();
        let (token, key) =
            (anon_key(&secret).unwrap(), DecodingKey::from_secret(secret.as_bytes()).unwrap());
        let decoded = jsonwebtoken::decode::<Value>(&token, &key, &Validation::default()).unwrap();
        assert_eq!(decoded.claims["role"], "anon");
    }
}
