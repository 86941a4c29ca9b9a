//! Who may call the admin API, and where tenants' secrets must never show.

use std::path::Path;

use belfry_test_support::{Admin, Ask, Dev, base64url, now, sign};
use reqwest::Method;
use rustix::process::Signal;
use serde_json::{Value, json};

fn admin_secret(dev: &Dev) -> String {
    let file = std::fs::read(dev.dir.path().join("secrets.json")).unwrap();
    serde_json::from_slice::<Value>(&file).unwrap()["api_jwt_secret"].as_str().unwrap().into()
}

async fn assert_shut_out(admin: &Admin, token: Option<&str>) {
    for (method, path) in [
        (Method::GET, "/api/tenants"),
        (Method::POST, "/api/tenants"),
        (Method::GET, "/api/tenants/dev"),
        (Method::GET, "/api/tenants/unknown"),
        (Method::PUT, "/api/tenants/dev"),
        (Method::PATCH, "/api/tenants/dev"),
        (Method::DELETE, "/api/tenants/dev"),
        (Method::POST, "/api/tenants/dev/reload"),
        (Method::POST, "/api/tenants/dev/disconnect"),
        (Method::GET, "/api/tenants/dev/revoke"),
        (Method::POST, "/api/tenants/dev/revoke"),
        (Method::DELETE, "/api/tenants/dev/revoke"),
    ] {
        let body = json!({"tenant": {"external_id": "dev", "suspend": true}, "sub": "ann"});
        let mut request = admin.anonymous(method, path).json(&body);
        if let Some(token) = token {
            request = request.bearer_auth(token);
        }
        request.ask().await.assert_empty(403);
    }
}

#[tokio::test]
async fn only_an_administrators_token_is_admitted() {
    let dev = Dev::start().await;
    let secret = admin_secret(&dev);
    let mut ann = dev.tenant.joined("room", json!({})).await;

    assert_shut_out(&dev.admin, None).await;
    for token in [
        "junk",
        &dev.tenant.key,
        dev.info["service_role_key"].as_str().unwrap(),
        &sign(&json!({"exp": now() - 1}), &secret),
        // When self-hosting, users' tokens are signed with this same secret.
        &sign(&json!({"role": "anon"}), &secret),
        &sign(&json!({"role": "authenticated"}), &secret),
    ] {
        assert_shut_out(&dev.admin, Some(token)).await;
    }
    ann.expect_quiet().await;

    for claims in [json!({}), json!({"role": "service_role"}), json!({"role": "supabase_admin"})] {
        let admin = Admin { url: dev.admin.url.clone(), token: sign(&claims, &secret) };
        admin.get("dev").await.assert_status(200);
    }
}

#[tokio::test]
async fn a_blocklisted_token_is_shut_out() {
    let dev = Dev::start().await;
    let leaked = sign(&json!({"sub": "leaked"}), &admin_secret(&dev));
    let dir = dev.stop(Signal::TERM).await;
    let mut command = Dev::command(dir.path());
    let dev = Dev::launch(command.env("API_TOKEN_BLOCKLIST", format!("other,{leaked}")), dir).await;
    assert_shut_out(&dev.admin, Some(&leaked)).await;
    dev.admin.get("dev").await.assert_status(200);
}

#[tokio::test]
async fn the_clients_port_serves_no_admin_route() {
    let dev = Dev::start().await;
    for path in ["/api/tenants", "/realtime/v1/api/tenants"] {
        let request = dev.tenant.anonymous(Method::GET, path).bearer_auth(&dev.admin.token);
        request.ask().await.assert_status(404);
    }
}

fn all_files(directory: &Path) -> String {
    let read = |entry: std::io::Result<std::fs::DirEntry>| match entry.unwrap().path() {
        path if path.is_dir() => all_files(&path),
        path => String::from_utf8_lossy(&std::fs::read(path).unwrap()).into_owned(),
    };
    std::fs::read_dir(directory).unwrap().map(read).collect()
}

#[tokio::test]
async fn no_secret_shows_in_answers_metrics_logs_or_on_disk() {
    let mut dev = Dev::with_flags(&["--log-level", "debug"]).await;
    let (password, jwk) = ("the-password-of-the-database", base64url("the-key-in-the-jwks"));
    let settings = json!({"db_host": "127.0.0.1", "db_port": "1", "db_name": "shop", "db_user": "u",
                          "db_password": password, "region": "local"});
    let fields = json!({"jwt_jwks": {"keys": [{"kty": "oct", "kid": "k", "k": jwk}]},
                        "extensions": [{"type": "postgres_cdc_rls", "settings": settings}]});
    let shop = dev.add_tenant("shop", fields.clone()).await;

    let payload = "what-ann-said-in-confidence";
    let mut ann = shop.joined("room", json!({"broadcast": {"self": true}})).await;
    ann.say("room", payload).await;
    ann.hear("room", payload).await;
    let expired = shop.token(json!({"exp": 1}));
    shop.with_key(&expired).expect_refusal(401, "Token has expired").await;
    drop(ann);

    let mut places = vec![
        ("an update", dev.admin.put("shop", fields).await.body),
        ("a refusal", dev.admin.put("shop", json!({"jwt_secret": [shop.secret]})).await.body),
        ("a tenant", dev.admin.get("shop").await.body),
        ("the list", dev.admin.request(Method::GET, "/api/tenants").ask().await.body),
        ("the metrics", dev.metrics().await.0),
    ];
    dev.process.signal(Signal::TERM);
    places.push(("the log", dev.process.outcome().await.stderr));
    let disk = all_files(&dev.dir.path().join("control-plane"));
    assert!(disk.contains("shop"), "the store is not readable in this way");
    places.push(("the disk", disk));

    let (admin_token, dev_secret) = (&dev.admin.token, &dev.tenant.secret);
    for secret in
        [&shop.secret, password, &jwk, &shop.key, &expired, admin_token, dev_secret, payload]
    {
        for (place, text) in &places {
            assert!(!text.contains(secret), "{place} shows {secret}");
        }
    }
}
