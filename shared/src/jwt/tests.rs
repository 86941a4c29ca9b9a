use std::time::Duration;

use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{self, EcdsaKeyPair, Ed25519KeyPair, KeyPair, RsaKeyPair};
use aws_lc_rs::{hmac, rsa};
use axum::http::HeaderMap;
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use secrecy::SecretString;
use serde_json::{Value, json};

use super::*;

const NOW: u64 = 1_800_000_000;

fn b64(bytes: impl AsRef<[u8]>) -> String {
    URL_SAFE_NO_PAD.encode(bytes)
}

fn token(header: Value, sign: impl Fn(&[u8]) -> Vec<u8>) -> String {
    let claims = json!({"role": "anon", "exp": NOW + 60});
    let signed = format!("{}.{}", b64(header.to_string()), b64(claims.to_string()));
    format!("{signed}.{}", b64(sign(signed.as_bytes())))
}

fn mac(algorithm: hmac::Algorithm, secret: &str) -> impl Fn(&[u8]) -> Vec<u8> {
    let key = hmac::Key::new(algorithm, secret.as_bytes());
    move |message| hmac::sign(&key, message).as_ref().to_vec()
}

fn verify(keyring: &Keyring, token: &str) -> Result<(), TokenError> {
    keyring.verify(token, &ClaimValidators::default(), Duration::from_secs(NOW)).map(drop)
}

fn judge(claims: Value) -> Result<Claims, TokenError> {
    let token = sign(&claims, &"secret".into()).unwrap();
    let validators = r#"{"iss": "us"}"#.parse().unwrap();
    Keyring::new(Some("secret"), None).verify(&token, &validators, Duration::from_secs(NOW))
}

fn with_key(mut jwk: Value) -> Keyring {
    jwk["kid"] = json!("k");
    Keyring::new(Some("secret"), Some(&json!({"keys": [7, {"kty": "new"}, jwk]})))
}

fn assert_verifies(jwk: Value, alg: &str, sign: impl Fn(&[u8]) -> Vec<u8>) {
    let keyring = with_key(jwk);
    let good = token(json!({"alg": alg, "kid": "k"}), &sign);
    assert_eq!(verify(&keyring, &good), Ok(()), "{alg}");
    let forged = token(json!({"alg": alg, "kid": "k"}), |_| sign(b"another message"));
    assert_eq!(verify(&keyring, &forged), Err(TokenError::Signature), "{alg}");
}

#[test]
fn hmac_uses_the_named_key_or_else_the_secret() {
    let jwk = json!({"kty": "oct", "k": b64("named")});
    for (alg, algorithm) in
        [("HS256", hmac::HMAC_SHA256), ("HS384", hmac::HMAC_SHA384), ("HS512", hmac::HMAC_SHA512)]
    {
        assert_verifies(jwk.clone(), alg, mac(algorithm, "named"));
        for header in [json!({"alg": alg}), json!({"alg": alg, "kid": "other"})] {
            let token = token(header, mac(algorithm, "secret"));
            assert_eq!(verify(&with_key(jwk.clone()), &token), Ok(()));
        }
    }
}

#[test]
fn rsa_keys_verify() {
    let pair = RsaKeyPair::generate(rsa::KeySize::Rsa2048).unwrap();
    let public = pair.public_key();
    let jwk = json!({
        "kty": "RSA",
        "n": b64(public.modulus().big_endian_without_leading_zero()),
        "e": b64(public.exponent().big_endian_without_leading_zero()),
    });
    for (alg, padding) in [
        ("RS256", &signature::RSA_PKCS1_SHA256),
        ("RS384", &signature::RSA_PKCS1_SHA384),
        ("RS512", &signature::RSA_PKCS1_SHA512),
    ] {
        assert_verifies(jwk.clone(), alg, |message| {
            let mut signature = vec![0; pair.public_modulus_len()];
            pair.sign(padding, &SystemRandom::new(), message, &mut signature).unwrap();
            signature
        });
    }
}

#[test]
fn elliptic_keys_verify() {
    for (alg, crv, algorithm) in [
        ("ES256", "P-256", &signature::ECDSA_P256_SHA256_FIXED_SIGNING),
        ("ES384", "P-384", &signature::ECDSA_P384_SHA384_FIXED_SIGNING),
    ] {
        let pair = EcdsaKeyPair::generate(algorithm).unwrap();
        let point = &pair.public_key().as_ref()[1..];
        let (x, y) = point.split_at(point.len() / 2);
        assert_verifies(json!({"kty": "EC", "crv": crv, "x": b64(x), "y": b64(y)}), alg, |m| {
            pair.sign(&SystemRandom::new(), m).unwrap().as_ref().to_vec()
        });
    }
    let pair = Ed25519KeyPair::generate().unwrap();
    let jwk = json!({"kty": "OKP", "crv": "Ed25519", "x": b64(pair.public_key())});
    for alg in ["EdDSA", "Ed25519"] {
        assert_verifies(jwk.clone(), alg, |message| pair.sign(message).as_ref().to_vec());
    }
}

#[test]
fn a_missing_or_unsupported_key_is_a_signer_error() {
    let ed448 = with_key(json!({"kty": "OKP", "crv": "Ed448", "x": b64([1; 57])}));
    let refusal = |keyring, header| verify(keyring, &token(header, |_| vec![0; 64])).unwrap_err();
    for alg in ["ES512", "Ed448", "EdDSA", "none", "PS256"] {
        assert_eq!(refusal(&ed448, json!({"alg": alg, "kid": "k"})), TokenError::NoSigner, "{alg}");
    }
    assert_eq!(refusal(&ed448, json!({"alg": "RS256"})), TokenError::NoSigner);
    assert_eq!(
        refusal(&ed448, json!({"alg": "RS256", "kid": "k"})),
        TokenError::UnknownKey("k".into())
    );
    let no_jwks = Keyring::new(Some("secret"), None);
    assert_eq!(refusal(&no_jwks, json!({"alg": "RS256", "kid": "k"})), TokenError::NoSigner);
}

#[test]
fn a_public_key_is_never_an_hmac_secret() {
    let jwks = json!({"keys": [{"kid": "k", "kty": "OKP", "crv": "Ed25519", "x": b64("public")}]});
    let forged = token(json!({"alg": "HS256", "kid": "k"}), mac(hmac::HMAC_SHA256, "public"));
    let refusal = verify(&Keyring::new(None, Some(&jwks)), &forged);
    assert_eq!(refusal, Err(TokenError::UnknownKey("k".into())));
}

#[test]
fn tokens_are_percent_decoded_and_stripped_of_whitespace() {
    let keyring = Keyring::new(Some("secret"), None);
    let good = token(json!({"alg": "HS256"}), mac(hmac::HMAC_SHA256, "secret"));
    assert_eq!(verify(&keyring, &format!(" {}%0D%0A\n", good.replace('.', "%2E"))), Ok(()));
    for bad in ["", "a.b", "a.b.c", "sb_publishable_x", &format!("Bearer {good}")] {
        assert_eq!(verify(&keyring, bad), Err(TokenError::Malformed), "{bad}");
    }
}

#[test]
fn claims_follow_supabase_rules() {
    let soon = NOW + 1;
    let good = json!({"role": "a", "sub": "ann", "exp": NOW as f64 + 0.6, "aud": "x", "iss": "us",
                      "nbf": NOW + 30, "iat": 1.5});
    let expires_at = Duration::from_secs(soon);
    assert_eq!(judge(good), Ok(Claims { sub: Some("ann".into()), expires_at, issued_at: Some(1) }));
    assert!(judge(json!({"role": "a", "exp": 1e300})).is_ok());

    for (claims, refusal) in [
        (json!({"role": "a", "exp": NOW}), TokenError::Expired { seconds_ago: 0 }),
        (json!({"role": "a", "exp": -5}), TokenError::Expired { seconds_ago: NOW + 5 }),
        (json!({"role": "a"}), TokenError::MissingClaims),
        (json!({"exp": soon}), TokenError::MissingClaims),
        (json!({"role": null, "exp": soon}), TokenError::MissingClaims),
        (json!({"role": "a", "exp": "soon"}), TokenError::Malformed),
        (json!({"role": "a", "exp": soon, "iat": "now"}), TokenError::Malformed),
        (json!({"role": "a", "exp": soon, "nbf": NOW + 31}), TokenError::Malformed),
        (json!({"role": "a", "exp": soon, "iss": "them"}), TokenError::Malformed),
    ] {
        assert_eq!(judge(claims.clone()), Err(refusal), "{claims}");
    }
}

#[test]
fn bearer_tokens_need_a_known_secret_and_no_place_on_the_blocklist() {
    let secrets: [SecretString; 2] = ["now".into(), "next".into()];
    let blocked = sign(&json!({"n": 1}), &secrets[0]).unwrap();
    let guard = BearerGuard::new(&secrets, &[format!(" {blocked}")], ClaimValidators::default());
    let admits = |value: String| {
        let headers =
            HeaderMap::from_iter([("authorization".parse().unwrap(), value.parse().unwrap())]);
        guard.admit(&headers).is_some()
    };
    let bearer =
        |claims, secret: &str| format!("bEaReR {}", sign(&claims, &secret.into()).unwrap());

    assert!(admits(bearer(json!({}), "now")));
    assert!(admits(bearer(json!({}), "next")));
    assert!(!admits(bearer(json!({}), "other")));
    assert!(!admits(bearer(json!({"exp": 1}), "now")));
    assert!(!admits(format!("Bearer {blocked}")));
    assert!(!admits(format!("Bearer {}", blocked.replace('.', "%2E"))));
    assert!(!admits(format!("Bearer {blocked}=")));
    assert!(!admits("Bearer".into()));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn no_changed_token_verifies(at in any::<prop::sample::Index>(), to in "[A-Za-z0-9_.-]") {
        let good = token(json!({"alg": "HS256"}), mac(hmac::HMAC_SHA256, "secret"));
        let mut changed = good.clone();
        let at = at.index(good.len());
        changed.replace_range(at..=at, &to);
        prop_assert_eq!(verify(&Keyring::new(Some("secret"), None), &changed).is_ok(), changed == good);
    }
}
