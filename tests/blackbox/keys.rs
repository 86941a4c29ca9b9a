//! The keys that verify a tenant's tokens: its secret, and its JWKS.

use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{self, EcdsaKeyPair, Ed25519KeyPair, KeyPair, RsaKeyPair};
use aws_lc_rs::{hmac, rsa};
use belfry_test_support::{Ask, Dev, Tenant, base64url, claims, sign_with};
use serde_json::{Value, json};

const BAD_SIGNATURE: &str = "Failed to validate JWT signature";
const NO_SIGNER: &str =
    "Failed to generate JWT signer, check your JWT secret or JWKS configuration";

type Signer = Box<dyn Fn(&[u8]) -> Vec<u8>>;

/// A public JWK, and what signs for it.
pub(crate) struct Key(pub(crate) Value, Signer);

impl Key {
    pub(crate) fn secret(algorithm: hmac::Algorithm, secret: &str) -> Self {
        let key = hmac::Key::new(algorithm, secret.as_bytes());
        let sign = move |text: &[u8]| hmac::sign(&key, text).as_ref().to_vec();
        Self(json!({"kty": "oct", "k": base64url(secret)}), Box::new(sign))
    }

    fn rsa() -> Self {
        let pair = RsaKeyPair::generate(rsa::KeySize::Rsa2048).unwrap();
        let n = base64url(pair.public_key().modulus().big_endian_without_leading_zero());
        let e = base64url(pair.public_key().exponent().big_endian_without_leading_zero());
        let sign = move |text: &[u8]| {
            let mut out = vec![0; pair.public_modulus_len()];
            pair.sign(&signature::RSA_PKCS1_SHA256, &SystemRandom::new(), text, &mut out).unwrap();
            out
        };
        Self(json!({"kty": "RSA", "n": n, "e": e}), Box::new(sign))
    }

    fn elliptic(curve: &str, algorithm: &'static signature::EcdsaSigningAlgorithm) -> Self {
        let pair = EcdsaKeyPair::generate(algorithm).unwrap();
        let point = &pair.public_key().as_ref()[1..];
        let (x, y) = point.split_at(point.len() / 2);
        let jwk = json!({"kty": "EC", "crv": curve, "x": base64url(x), "y": base64url(y)});
        Self(
            jwk,
            Box::new(move |text| pair.sign(&SystemRandom::new(), text).unwrap().as_ref().into()),
        )
    }

    pub(crate) fn p256() -> Self {
        Self::elliptic("P-256", &signature::ECDSA_P256_SHA256_FIXED_SIGNING)
    }

    fn ed25519() -> Self {
        let pair = Ed25519KeyPair::generate().unwrap();
        let jwk = json!({"kty": "OKP", "crv": "Ed25519", "x": base64url(pair.public_key())});
        Self(jwk, Box::new(move |text| pair.sign(text).as_ref().into()))
    }

    pub(crate) fn token(&self, header: Value) -> String {
        sign_with(&header, &claims(), &self.1)
    }
}

/// A tenant without a secret, whose keys are each named for their `alg`.
async fn tenant_with(dev: &Dev, keys: &[(&str, Key)]) -> Tenant {
    let named = |(kid, Key(jwk, _)): &(&str, Key)| {
        let mut jwk = jwk.clone();
        jwk["kid"] = json!(kid);
        jwk
    };
    let keys: Vec<_> = keys.iter().map(named).collect();
    dev.admin.put("shop", json!({"jwt_jwks": {"keys": keys}})).await.assert_status(201);
    Tenant::new("shop", "", dev.tenant.address)
}

#[tokio::test]
async fn the_secret_verifies_every_hmac_whatever_its_kid() {
    let dev = Dev::start().await;
    for (alg, algorithm) in
        [("HS256", hmac::HMAC_SHA256), ("HS384", hmac::HMAC_SHA384), ("HS512", hmac::HMAC_SHA512)]
    {
        let key = Key::secret(algorithm, &dev.tenant.secret);
        for header in [json!({"alg": alg}), json!({"alg": alg, "kid": "any", "typ": "any"})] {
            dev.tenant.with_key(&key.token(header)).joined("room", json!({})).await;
        }
    }
}

#[tokio::test]
async fn each_kind_of_jwks_key_admits_its_own_tokens_and_no_forgery() {
    let dev = Dev::start().await;
    let keys = [
        ("HS256", Key::secret(hmac::HMAC_SHA256, "a-secret-of-the-jwks")),
        ("RS256", Key::rsa()),
        ("ES256", Key::p256()),
        ("EdDSA", Key::ed25519()),
    ];
    let shop = tenant_with(&dev, &keys).await;
    for (alg, key) in &keys {
        let header = json!({"alg": alg, "kid": alg});
        let holder = shop.with_key(&key.token(header.clone()));
        holder.joined("room", json!({})).await;
        holder.post("/api/broadcast/other/events/e").ask().await.assert_empty(202);

        let forged = sign_with(&header, &claims(), |_| key.1(b"another text"));
        shop.with_key(&forged).expect_refusal(401, BAD_SIGNATURE).await;
    }
}

#[tokio::test]
async fn a_token_must_name_a_key_that_the_tenant_has() {
    let dev = Dev::start().await;
    let keys = [("ES256", Key::p256())];
    let (shop, key) = (tenant_with(&dev, &keys).await, &keys[0].1);
    shop.with_key(&key.token(json!({"alg": "ES256"}))).expect_refusal(401, NO_SIGNER).await;

    let unknown = "Failed to generate JWT signer for key ID (kid) \"old\", \
                   check your JWT secret or JWKS configuration";
    let token = key.token(json!({"alg": "ES256", "kid": "old"}));
    shop.with_key(&token).expect_refusal(401, unknown).await;
    dev.tenant.with_key(&token).expect_refusal(401, NO_SIGNER).await;

    // No secret is not the empty secret.
    shop.expect_refusal(401, NO_SIGNER).await;
}

#[tokio::test]
async fn es512_and_ed448_get_the_signer_error() {
    let dev = Dev::start().await;
    let ed448 = json!({"kty": "OKP", "crv": "Ed448", "x": base64url([1; 57])});
    let keys = [
        ("ES512", Key::elliptic("P-521", &signature::ECDSA_P521_SHA512_FIXED_SIGNING)),
        ("Ed448", Key(ed448.clone(), Box::new(|_| vec![1; 114]))),
        ("EdDSA", Key(ed448, Box::new(|_| vec![1; 114]))),
        // A set with no usable key is refused.
        ("ES256", Key::p256()),
    ];
    let shop = tenant_with(&dev, &keys).await;
    for (alg, key) in &keys[..3] {
        let token = key.token(json!({"alg": alg, "kid": alg}));
        shop.with_key(&token).expect_refusal(401, NO_SIGNER).await;
    }
}

#[tokio::test]
async fn a_key_serves_only_its_stated_use_and_algorithm() {
    let dev = Dev::start().await;
    let with = |changes: Value| {
        let Key(mut jwk, sign) = Key::secret(hmac::HMAC_SHA256, "the-key");
        jwk.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        Key(jwk, sign)
    };
    let keys = [
        ("fits", with(json!({"use": "sig", "alg": "HS256", "key_ops": ["verify"]}))),
        ("encrypts", with(json!({"use": "enc"}))),
        ("wraps", with(json!({"key_ops": ["wrapKey"]}))),
        ("longer", with(json!({"alg": "HS512"}))),
    ];
    let shop = tenant_with(&dev, &keys).await;
    let admits = async |kid: &str, header: Value| {
        let mut whole = json!({"alg": "HS256", "kid": kid});
        whole.as_object_mut().unwrap().extend(header.as_object().unwrap().clone());
        let answer =
            shop.with_key(&keys[0].1.token(whole)).post("/api/broadcast/a/events/b").ask().await;
        answer.status == 202
    };
    for (kid, _) in &keys {
        assert_eq!(admits(kid, json!({})).await, *kid == "fits", "{kid}");
    }
    assert!(!admits("fits", json!({"crit": ["b64"], "b64": false})).await);
}

#[tokio::test]
async fn a_modulus_may_have_a_leading_zero() {
    use base64::Engine;
    let dev = Dev::start().await;
    let mut key = Key::rsa();
    let modulus =
        base64::engine::general_purpose::URL_SAFE_NO_PAD.decode(key.0["n"].as_str().unwrap());
    key.0["n"] = json!(base64url([vec![0], modulus.unwrap()].concat()));
    let token = key.token(json!({"alg": "RS256", "kid": "padded"}));
    tenant_with(&dev, &[("padded", key)]).await.with_key(&token).joined("room", json!({})).await;
}

#[tokio::test]
async fn an_audience_may_be_a_list() {
    let dev = Dev::with_flags(&["--jwt-claim-validators", r#"{"aud": "authenticated"}"#]).await;
    for (audience, status) in [
        (json!("authenticated"), 202),
        (json!(["other", "authenticated"]), 202),
        (json!(["other"]), 401),
        (json!([]), 401),
    ] {
        let tenant = dev.tenant.with_key(&dev.tenant.token(json!({"aud": audience})));
        tenant.post("/api/broadcast/a/events/b").ask().await.assert_status(status);
    }
}
