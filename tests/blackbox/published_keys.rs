//! Keys from a tenant's `jwt_jwks_url`, which an issuer of the test's own serves.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use aws_lc_rs::hmac;
use belfry_test_support::{Ask, Dev, Format, Tenant, eventually, run};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::PrivateKeyDer;
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::keys::Key;

const UNPUBLISHED: &str = "The token's key is not among those that its issuer publishes";

struct Issuer {
    url: String,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    /// The status line's end and the body. While there is none, requests wait.
    answer: Option<(String, String)>,
    requests: usize,
}

impl Issuer {
    fn start(tls: Option<Arc<ServerConfig>>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let scheme = if tls.is_some() { "https" } else { "http" };
        let url = format!("{scheme}://{}/jwks?apikey=hush", listener.local_addr().unwrap());
        let issuer = Self { url, state: Arc::default() };
        issuer.publish(&[]);
        let state = issuer.state.clone();
        std::thread::spawn(move || {
            for tcp in listener.incoming().flatten() {
                let _ = match tls.clone().map(|tls| ServerConnection::new(tls).unwrap()) {
                    Some(tls) => serve(StreamOwned::new(tls, tcp), &state),
                    None => serve(tcp, &state),
                };
            }
        });
        issuer
    }

    fn publish(&self, keys: &[&Named]) {
        let keys: Vec<_> = keys.iter().map(|key| &key.jwk).collect();
        self.answer(Some(("200 OK", &json!({"keys": keys}).to_string())));
    }

    fn answer(&self, answer: Option<(&str, &str)>) {
        self.state.lock().unwrap().answer =
            answer.map(|(status, body)| (status.into(), body.into()));
    }

    fn requests(&self) -> usize {
        self.state.lock().unwrap().requests
    }

    /// A tenant with no other key.
    async fn tenant(&self, dev: &Dev) -> Tenant {
        let created = dev.admin.put("shop", json!({"jwt_jwks_url": self.url})).await;
        assert!(!created.assert_status(201).body.contains("hush"));
        Tenant::new("shop", "", dev.tenant.address)
    }
}

fn serve(mut stream: impl Read + Write, state: &Mutex<State>) -> std::io::Result<()> {
    let mut lines = BufReader::new(&mut stream).lines();
    while lines.next().transpose()?.is_some_and(|line| !line.is_empty()) {}
    state.lock().unwrap().requests += 1;
    loop {
        if let Some((status, body)) = state.lock().unwrap().answer.clone() {
            return write!(
                stream,
                "HTTP/1.1 {status}\r\ncontent-length: {}\r\n\r\n{body}",
                body.len()
            );
        }
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// A public key, and a token that names it.
struct Named {
    jwk: Value,
    token: String,
}

fn named(kid: &str) -> Named {
    named_key(kid, "ES256", Key::p256())
}

fn named_key(kid: &str, alg: &str, key: Key) -> Named {
    let (token, mut jwk) = (key.token(json!({"alg": alg, "kid": kid})), key.0);
    jwk["kid"] = json!(kid);
    Named { jwk, token }
}

async fn is_admitted(shop: &Tenant, key: &Named) -> bool {
    shop.with_key(&key.token).try_connect(Format::V2).await.is_ok()
}

async fn until_admitted(shop: &Tenant, key: &Named) {
    eventually("the key", async || is_admitted(shop, key).await.then_some(()).ok_or("a refusal"))
        .await;
}

async fn until_logged(dev: &mut Dev, words: &str) {
    dev.process.until(words, |it| it.log().find(words)).await;
    assert!(!dev.process.log().contains("hush"));
}

#[tokio::test]
async fn a_token_with_a_new_key_waits_for_the_fetch_wherever_it_is_taken() {
    let (dev, issuer) = (Dev::with_timings("jwks_fetch=60000").await, Issuer::start(None));
    issuer.answer(None);
    let (shop, key) =
        (dev.add_tenant("shop", json!({"jwt_jwks_url": issuer.url})).await, named("new"));
    let (holder, payload) =
        (shop.with_key(&key.token), json!({"config": {}, "access_token": key.token}));
    let mut ann = shop.joined("room", json!({"broadcast": {"self": true}})).await;
    let mut bob = shop.connect().await;

    let renewal = async {
        ann.push("room", "access_token", payload.clone()).await;
        ann.say("room", "still here").await;
        // The socket's other topics do not wait.
        ann.join("other", json!({})).await;
        issuer.publish(&[&key]);
        ann.hear("room", "still here").await;
    };
    let (_socket, joined, sent, ()) = tokio::join!(
        holder.connect(),
        bob.try_join("hall", payload.clone()),
        holder.post("/api/broadcast/nowhere/events/e").ask(),
        renewal
    );
    assert_eq!((joined, sent.status, issuer.requests()), (Ok(()), 202, 1));
}

#[tokio::test]
async fn an_unknown_key_is_fetched_long_before_the_timer_and_a_known_one_is_not() {
    let (dev, issuer) = (Dev::with_timings("jwks_rest=1").await, Issuer::start(None));
    let (shop, old, new) = (issuer.tenant(&dev).await, named("old"), named("new"));
    issuer.publish(&[&old]);
    assert!(is_admitted(&shop, &old).await);
    issuer.publish(&[&old, &new]);
    until_admitted(&shop, &new).await;
    let requests = issuer.requests();
    for key in [&old, &new, &old] {
        assert!(is_admitted(&shop, key).await);
    }
    assert_eq!(issuer.requests(), requests);
}

#[tokio::test]
async fn made_up_key_ids_cause_no_more_fetches_and_end_no_channel_for_good() {
    let (dev, issuer) = (Dev::with_timings("jwks_rest=600000").await, Issuer::start(None));
    let (shop, known) = (issuer.tenant(&dev).await, named("known"));
    issuer.publish(&[&known]);
    let mut ann = shop.with_key(&known.token).joined("room", json!({})).await;
    for number in 0..20 {
        assert!(!is_admitted(&shop, &named(&number.to_string())).await);
    }
    let stranger = json!({"config": {}, "access_token": named("new").token});
    let refusal = ann.try_join("other", stranger.clone()).await.unwrap_err();
    assert!(refusal.starts_with("JwtSignerError") && refusal.contains("\"new\""), "{refusal}");
    ann.push("room", "access_token", stranger).await;
    assert_eq!(ann.interrupted("room").await, UNPUBLISHED);
    assert_eq!(issuer.requests(), 1);
}

#[tokio::test]
async fn a_withdrawn_key_stops_working_by_the_timer_alone() {
    let dev = Dev::with_timings("jwks_rest=10,jwks_refresh=50,token_recheck=50").await;
    let (issuer, old, kept) = (Issuer::start(None), named("old"), named("kept"));
    issuer.publish(&[&old, &kept]);
    let shop = issuer.tenant(&dev).await;
    let mut ann = shop.with_key(&old.token).joined("room", json!({})).await;
    let mut bob =
        shop.with_key(&kept.token).joined("room", json!({"broadcast": {"self": true}})).await;

    issuer.publish(&[&kept]);
    assert_eq!(ann.interrupted("room").await, UNPUBLISHED);
    assert!(!is_admitted(&shop, &old).await);
    bob.say("room", "still here").await;
    bob.hear("room", "still here").await;
}

#[tokio::test]
async fn a_failing_issuer_is_logged_and_leaves_the_keys_as_they_were() {
    let mut dev = Dev::with_timings("jwks_rest=10,jwks_refresh=50,jwks_fetch=2000").await;
    let (issuer, key) = (Issuer::start(None), named("key"));
    issuer.publish(&[&key]);
    let shop = issuer.tenant(&dev).await;
    assert!(is_admitted(&shop, &key).await);
    let elsewhere = Issuer::start(None);
    let redirect = format!("302 Found\r\nlocation: {}", elsewhere.url);
    for (answer, cause) in [
        (Some(("500 Oops", r#"{"keys": []}"#)), "it answers 500"),
        (Some((&*redirect, "")), "it answers 302"),
        (Some(("200 OK", "<html>")), "not a JSON key set"),
        (Some(("200 OK", &" ".repeat(300_000))), "over 262144 bytes"),
        (None, "does not answer in time"),
    ] {
        issuer.answer(answer);
        until_logged(&mut dev, cause).await;
        assert!(is_admitted(&shop, &key).await, "{cause}");
    }
    assert_eq!(elsewhere.requests(), 0);
    issuer.publish(&[&key]);
    until_logged(&mut dev, "jwt_jwks_url answers again").await;
}

#[tokio::test]
async fn a_published_secret_is_ignored_and_the_tenants_own_keys_still_count() {
    let (dev, issuer) = (Dev::start().await, Issuer::start(None));
    let secret = named_key("secret", "HS256", Key::secret(hmac::HMAC_SHA256, "anyone can read it"));
    let (published, own) = (named("published"), named("own"));
    issuer.publish(&[&secret, &published]);
    let shop = issuer.tenant(&dev).await;
    assert!(!is_admitted(&shop, &secret).await);

    dev.admin.update("shop", json!({"jwt_secret": "s", "jwt_jwks": {"keys": [&own.jwk]}})).await;
    assert!(is_admitted(&shop, &own).await);
    Tenant::new("shop", "s", shop.address).connect().await;
    let mut ann = shop.with_key(&published.token).joined("room", json!({})).await;

    dev.admin.update("shop", json!({"jwt_jwks_url": null})).await;
    ann.expect_disconnect("room").await;
    assert!(!is_admitted(&shop, &published).await);
    for bad in ["auth.example.com/jwks", "file:///jwks.json", "https://"] {
        let errors = json!({"jwt_jwks_url": ["must be an http:// or https:// URL"]});
        let answer = dev.admin.put("shop", json!({"jwt_jwks_url": bad})).await;
        answer.assert_json(422, json!({"errors": errors}));
    }
}

/// The authority in PEM, and a server's settings with a certificate that it signed.
fn certified() -> (String, Arc<ServerConfig>) {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, format!("{}", rand::random::<u64>()));
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let authority = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
    let (key, params) =
        (KeyPair::generate().unwrap(), CertificateParams::new(["127.0.0.1".into()]));
    let chain = vec![params.unwrap().signed_by(&key, &authority).unwrap().der().clone()];
    let key = PrivateKeyDer::Pkcs8(key.serialize_der().into());
    let config = ServerConfig::builder_with_provider(Arc::new(default_provider()));
    let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    let config = config.with_single_cert(chain, key);
    (authority.pem(), Arc::new(config.unwrap()))
}

// Elsewhere the system's own store decides, and reads no variable.
#[cfg(target_os = "linux")]
#[tokio::test]
async fn over_https_the_issuer_needs_a_certificate_that_the_system_trusts() {
    let (dir, (authority, trusted), key) = (TempDir::new().unwrap(), certified(), named("key"));
    let file = dir.path().join("authority.pem");
    std::fs::write(&file, authority).unwrap();
    let mut dev = Dev::launch(Dev::command(dir.path()).env("SSL_CERT_FILE", file), dir).await;
    let [impostor, issuer] = [certified().1, trusted].map(|tls| Issuer::start(Some(tls)));
    impostor.publish(&[&key]);
    issuer.publish(&[&key]);

    let shop = impostor.tenant(&dev).await;
    assert!(!is_admitted(&shop, &key).await);
    until_logged(&mut dev, "invalid peer certificate").await;
    let set = format!("jwt_jwks_url={}", issuer.url);
    run(&mut dev.client(&["tenant", "update", "shop", "--set", &set])).await.success();
    until_admitted(&shop, &key).await;
}
