//! The console's files, and the admin routes that it needs. `tests/browser` drives the page itself.

use std::path::{Path, PathBuf};

use belfry_test_support::{Answer, Ask, Dev, Socket, Tenant, eventually, get, sign};
use reqwest::Method;
use serde_json::{Value, json};

const RELAY: &str = "/api/nodes/dev/tenants/shop/websocket";

async fn read(dev: &Dev, path: &str) -> Value {
    dev.admin.request(Method::GET, path).ask().await.assert_status(200).json()["data"].take()
}

async fn mint(dev: &Dev, tenant: &str, claims: Value) -> Answer {
    let request = dev.admin.request(Method::POST, &format!("/api/tenants/{tenant}/token"));
    request.json(&json!({"claims": claims})).ask().await
}

async fn relayed(dev: &Dev, path: &str, key: &str) -> Result<Socket, Answer> {
    let address = dev.admin.url.trim_start_matches("http://").parse().unwrap();
    let member = Tenant { address, ..dev.tenant.clone() };
    let protocols = format!("belfry.bearer, {}", dev.admin.token);
    let target = format!("{path}?vsn=2.0.0&apikey={key}");
    member.handshake(&target, &[("sec-websocket-protocol", &protocols)]).await
}

fn files_under(directory: &Path) -> Vec<PathBuf> {
    let paths = std::fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect()
}

#[tokio::test]
async fn every_file_of_the_console_is_served_under_its_policy_and_on_the_admin_port_alone() {
    let dev = Dev::start().await;
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("control-plane/console");
    let files = files_under(&root);
    assert!(files.contains(&root.join("main.js")));
    for file in files {
        let path = match file.strip_prefix(&root).unwrap().to_str().unwrap() {
            "index.html" => "/".into(),
            name => format!("/console/{name}"),
        };
        let answer = get(&format!("{}{path}", dev.admin.url)).ask().await;
        assert_eq!(answer.status, 200, "{path} is not listed in admin/console.rs");
        let policy = answer.header("content-security-policy").unwrap();
        assert!(policy.starts_with("default-src 'none';") && !policy.contains("unsafe"));
        get(&format!("{}{path}", dev.url)).ask().await.assert_status(404);
    }
}

#[tokio::test]
async fn the_consoles_routes_are_for_operators_alone() {
    let dev = Dev::start().await;
    let secrets = std::fs::read(dev.dir.path().join("secrets.json")).unwrap();
    let secrets: Value = serde_json::from_slice(&secrets).unwrap();
    // When self-hosting, the public key is signed with the admin secret.
    let anon = sign(&json!({"role": "anon"}), secrets["api_jwt_secret"].as_str().unwrap());
    let minted = mint(&dev, "dev", json!({"role": "supabase_admin"})).await.json();
    for token in ["", &anon, minted["data"]["token"].as_str().unwrap()] {
        for (method, path) in [
            (Method::GET, "/api/cluster/activity"),
            (Method::GET, "/api/cluster/tenants"),
            (Method::GET, "/api/tenants/dev/usage"),
            (Method::GET, "/api/tenants/dev/keys"),
            (Method::GET, "/api/tenants/dev/channels"),
            (Method::GET, "/api/tenants/dev/presence?topic=room"),
            (Method::POST, "/api/tenants/dev/token"),
            (Method::GET, "/api/nodes/dev/tenants/dev/websocket"),
        ] {
            let request = || dev.admin.anonymous(method.clone(), path);
            request().bearer_auth(token).ask().await.assert_empty(403);
            let protocols = format!("belfry.bearer, {token}");
            request().header("sec-websocket-protocol", protocols).ask().await.assert_empty(403);
        }
    }
}

#[tokio::test]
async fn tenants_are_found_by_id_or_name_a_page_at_a_time() {
    let dev = Dev::start().await;
    for id in ["a-shop", "bank", "shop", "shop-2"] {
        dev.admin.create(id, json!({})).await;
    }
    dev.admin.update("bank", json!({"name": "Émile's SHOP"})).await;
    for (query, total, ids) in [
        ("", 5, json!(["a-shop", "bank", "dev", "shop", "shop-2"])),
        ("offset=1&limit=2", 5, json!(["bank", "dev"])),
        ("offset=18446744073709551615", 5, json!([])),
        ("search=+Shop+", 4, json!(["shop", "a-shop", "bank", "shop-2"])),
        ("search=shop&offset=3", 4, json!(["shop-2"])),
        ("search=%C3%A9mile", 1, json!(["bank"])),
        ("search=%25", 0, json!([])),
    ] {
        let page = read(&dev, &format!("/api/cluster/tenants?{query}")).await;
        let found = page["tenants"].as_array().unwrap().iter().map(|it| it["external_id"].clone());
        assert_eq!((&page["total"], found.collect::<Value>()), (&json!(total), ids), "{query}");
    }
    for (query, named) in [("limit=1001", "limit"), ("offset=-1", "offset"), ("active=2", "active")]
    {
        let request = dev.admin.request(Method::GET, &format!("/api/cluster/tenants?{query}"));
        let answer = request.ask().await;
        assert!(answer.assert_status(400).json()["message"].as_str().unwrap().contains(named));
    }
}

#[tokio::test]
async fn what_clients_do_shows_in_usage_in_the_active_tenants_and_in_a_nodes_history() {
    let dev = Dev::with_timings("heartbeat=50,rate_tick=200").await;
    let bank = dev.add_tenant("bank", json!({})).await;
    let shop = dev.add_tenant("shop", json!({"max_events_per_second": 5000})).await;
    let _cat = bank.joined("room", json!({})).await;
    let mut ann = shop.joined("room", json!({})).await;
    let _bob = shop.joined("room", json!({})).await;

    let usage = eventually("a rate of events", async || {
        ann.say("room", "hello").await;
        let usage = read(&dev, "/api/tenants/shop/usage").await;
        let counts =
            usage["events_per_second"]["used"] != 0.0 && usage["connections"]["used"] == 2.0;
        if counts { Ok(usage) } else { Err(usage) }
    })
    .await;
    assert_eq!(usage["connections"]["limit"], 200);
    assert_eq!(usage["events_per_second"]["limit"], 5000);

    eventually("three connections in the node's history", async || {
        let node = read(&dev, "/api/cluster/activity").await["nodes"][0].take();
        let last = node["history"].as_array().unwrap().last();
        let counts = last.is_some_and(|sample| sample["connections"] == 3) && node["routes"] == 2;
        if counts { Ok(()) } else { Err(node) }
    })
    .await;
    for query in ["active=true", "node=DEV"] {
        let page = read(&dev, &format!("/api/cluster/tenants?{query}")).await;
        assert_eq!(page["total"], 2);
        assert_eq!(page["tenants"][0]["external_id"], "shop");
        assert_eq!(page["tenants"][0]["placement"]["routes"], json!(["dev"]));
    }
    assert_eq!(read(&dev, "/api/cluster/tenants?node=other").await["total"], 0);
}

#[tokio::test]
async fn a_minted_token_opens_its_own_tenant_and_is_not_signed_with_the_tenants_secret() {
    let dev = Dev::start().await;
    let shop = dev.add_tenant("shop", json!({})).await;
    let bank = dev.add_tenant("bank", json!({})).await;
    let key = json!({"kty": "oct", "kid": "k", "k": "c2VjcmV0"});
    dev.admin.update("shop", json!({"jwt_secret": null, "jwt_jwks": {"keys": [key]}})).await;

    let minted = mint(&dev, "shop", json!({"role": "authenticated", "exp": 1})).await;
    let token = minted.assert_status(200).json()["data"]["token"].take();
    let token = token.as_str().unwrap();
    shop.with_key(token).joined("room", json!({})).await;
    bank.with_key(token).expect_refusal(401, "Failed to validate JWT signature").await;

    // A new tenant under the old id is another tenant.
    dev.admin.delete("shop").await;
    let shop = dev.add_tenant("shop", json!({})).await;
    shop.with_key(token).expect_refusal(401, "Failed to validate JWT signature").await;

    for (claims, fault) in [
        (json!([]), "must be an object"),
        (json!({"sub": "ann"}), "must have a role"),
        (json!({"role": "anon", "more": "x".repeat(40_000)}), "is too large"),
    ] {
        mint(&dev, "shop", claims).await.assert_json(422, json!({"errors": {"claims": [fault]}}));
    }
    mint(&dev, "unknown", json!({"role": "anon"})).await.assert_status(404);
}

#[tokio::test]
async fn a_member_carries_an_operators_socket_to_the_tenant_or_says_why_not() {
    let dev = Dev::start().await;
    let shop = dev.add_tenant("shop", json!({})).await;
    let mut ann = shop.joined("room", json!({})).await;
    let mut operator = relayed(&dev, RELAY, &shop.key).await.unwrap();
    operator.join("room", json!({})).await;
    ann.say("room", "hello").await;
    operator.hear("room", "hello").await;
    operator.say("room", "hello to you").await;
    ann.hear("room", "hello to you").await;

    let refusal = relayed(&dev, RELAY, "junk").await.unwrap_err();
    refusal.assert_json(401, json!({"error": "The token provided is not a valid JWT"}));
    for path in ["/api/nodes/dev/tenants/none/websocket", "/api/nodes/none/tenants/dev/websocket"] {
        relayed(&dev, path, &dev.tenant.key).await.unwrap_err().assert_status(404);
    }

    let mut others = Vec::new();
    for _ in 1..64 {
        others.push(relayed(&dev, RELAY, &shop.key).await.unwrap());
    }
    relayed(&dev, RELAY, &shop.key).await.unwrap_err().assert_status(429);
    drop(operator);
    eventually("room for a socket", async || relayed(&dev, RELAY, &shop.key).await).await;
}

#[tokio::test]
async fn an_operator_sees_a_tenants_own_topics_and_presence() {
    let dev = Dev::start().await;
    let shop = dev.add_tenant("shop", json!({})).await;
    let _other = dev.tenant.joined("elsewhere", json!({})).await;
    let _bob = shop.joined("hall", json!({})).await;
    let mut ann = shop.joined("a/b?", json!({"presence": {"key": "ann"}})).await;
    ann.track("a/b?", json!({"mood": "ok"})).await;
    ann.presence_diff("a/b?").await;

    let ask = async |path: &str| {
        dev.admin.request(Method::GET, &format!("/api/tenants/{path}")).ask().await
    };
    let topic = |name| json!({"topic": name, "private": false, "subscribers": 1});
    let first = ask("shop/channels?limit=1").await.assert_status(200).json();
    assert_eq!(first["data"], json!([topic("a/b?")]));
    let rest = ask(&format!("shop/channels?after={}", first["next"].as_str().unwrap())).await;
    rest.assert_json(200, json!({"data": [topic("hall")], "next": null}));
    let presence = read(&dev, "/api/tenants/shop/presence?topic=a%2Fb%3F").await;
    assert_eq!(presence["ann"][0]["mood"], "ok");

    ask("shop/channels?limit=0").await.assert_status(422);
    ask("none/channels").await.assert_status(404);
    ask("shop/channels?after=%21").await.assert_status(422);
    ask("shop/presence").await.assert_status(400);

    // A URL's path would lose these.
    for (name, encoded) in [("ha\tl\nl", "ha%09l%0Al"), (".", "."), ("..", "..")] {
        let mut socket = shop.joined(name, json!({"presence": {"key": encoded}})).await;
        socket.track(name, json!({})).await;
        socket.presence_diff(name).await;
        let presence = read(&dev, &format!("/api/tenants/shop/presence?topic={encoded}")).await;
        assert_eq!(Vec::from_iter(presence.as_object().unwrap().keys()), [encoded]);
    }
}
