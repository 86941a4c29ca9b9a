//! Who gets in where one secret signs the app's tokens and the operators', as in the compose file.

use belfry_test_support::{Admin, Ask, Tenant, get, now, run, sign};
use reqwest::Method;
use serde_json::{Value, json};

use super::stack::{JWT_SECRET, SEEDED, Stack, Standalone, key};

async fn statuses(server: &Standalone, token: &str) -> [u16; 3] {
    let admin = Admin { url: server.admin.url.clone(), token: token.into() };
    let mint = admin.request(Method::POST, &format!("/api/tenants/{SEEDED}/token"));
    [
        mint.json(&json!({"claims": {"role": "service_role"}})).ask().await.status,
        admin.request(Method::GET, "/api/cluster").ask().await.status,
        admin.request(Method::GET, "/metrics").ask().await.status,
    ]
}

#[tokio::test]
async fn nothing_that_an_app_hands_out_opens_the_admin_api_or_the_metrics() {
    let stack = Stack::without_database();
    let server = stack.start().await;
    let link = json!({"url": "avatars/a.png", "exp": now() + 60});
    for claims in [link, json!({}), json!({"role": null}), json!({"role": ["service_role"]})] {
        assert_eq!(statuses(&server, &sign(&claims, JWT_SECRET)).await, [403; 3], "{claims}");
    }
    for role in ["anon", "authenticated"] {
        assert_eq!(statuses(&server, &key(role)).await, [403; 3], "{role}");
    }
    for role in ["service_role", "supabase_admin"] {
        assert_eq!(statuses(&server, &key(role)).await, [200; 3], "{role}");
    }
}

#[tokio::test]
async fn a_token_without_a_role_works_only_while_no_tenant_has_its_secret() {
    let stack = Stack::without_database();
    let server = Standalone::launch(stack.command().env("SEED_SELF_HOST", "false")).await;
    server.admin.create(SEEDED, json!({})).await;
    let bare = sign(&json!({}), JWT_SECRET);
    assert_eq!(statuses(&server, &bare).await, [200; 3]);

    let in_set = json!({"keys": [{"kty": "oct", "kid": "k", "k": belfry_test_support::base64url(JWT_SECRET)}]});
    for fields in [json!({"jwt_secret": JWT_SECRET}), json!({"jwt_jwks": in_set})] {
        server.admin.put("twin", fields).await.assert_status(201);
        assert_eq!(statuses(&server, &bare).await, [403; 3]);
        server.admin.delete("twin").await;
        assert_eq!(statuses(&server, &bare).await, [200; 3]);
    }
}

#[tokio::test]
async fn a_short_or_quoted_secret_is_refused_by_name() {
    let (stack, quoted) = (Stack::without_database(), format!("\"{JWT_SECRET}\""));
    for name in ["API_JWT_SECRET", "API_JWT_SECRET_NEXT", "METRICS_JWT_SECRET"] {
        run(stack.command().env(name, "x")).await.assert_complains_of(&[name, "32 characters"]);
        run(stack.command().env(name, &quoted)).await.assert_complains_of(&[name, "quotes"]);
    }
}

#[tokio::test]
async fn a_deleted_tenants_clients_do_not_reach_the_default_tenant() {
    let stack = Stack::without_database();
    let mut server = stack.start().await;
    let twin = |server: &Standalone, id| Tenant::new(id, JWT_SECRET, server.tenant.address);
    server.admin.put("twin", json!({"jwt_secret": JWT_SECRET})).await.assert_status(201);
    let mut client = twin(&server, "twin").joined("room", json!({})).await;
    server.admin.delete("twin").await;
    server.admin.delete("never").await;
    client.expect_disconnect("room").await;
    for _ in 0..2 {
        twin(&server, "twin").expect_refusal(404, "Tenant not found").await;
        twin(&server, "twin").post("/api/broadcast/room/events/e").ask().await.assert_status(401);
        twin(&server, "never").joined("room", json!({})).await;
        server.stop().await;
        server = stack.start().await;
    }
    server.admin.put("twin", json!({"jwt_secret": JWT_SECRET})).await.assert_status(201);
    twin(&server, "twin").joined("room", json!({})).await;
}

#[tokio::test]
async fn a_node_that_runs_alone_is_not_drained() {
    let stack = Stack::without_database();
    let server = stack.start().await;
    let answer = server.admin.request(Method::POST, "/api/nodes/standalone/drain").ask().await;
    assert!(answer.assert_status(409).body.contains("runs alone"));
    server.tenant.joined("room", json!({})).await;
}

#[tokio::test]
async fn no_admin_route_is_served_through_the_gateway() {
    let stack = Stack::without_database();
    let server = stack.start().await;
    let kong = [
        ("x-forwarded-prefix", "/realtime/v1/api"),
        ("x-forwarded-path", "/realtime/v1/api/cluster"),
    ];
    // Envoy keeps a prefix that the caller has sent.
    let envoy =
        [("x-forwarded-prefix", "/"), ("x-envoy-original-path", "/realtime//%761/api/cluster")];
    for headers in [kong, envoy] {
        let through = |request: reqwest::RequestBuilder| {
            headers.iter().fold(request, |request, (name, value)| request.header(*name, *value))
        };
        for (method, path) in [
            (Method::GET, "/api/cluster"),
            (Method::GET, "/api/cluster/backup"),
            (Method::POST, "/api/nodes/standalone/drain"),
            (Method::GET, "/api/tenants"),
        ] {
            let answer = through(server.admin.request(method, path)).ask().await;
            let message: Value = answer.assert_status(403).json()["message"].take();
            assert!(message.as_str().unwrap().contains("gateway"), "{path}");
        }
        through(server.tenant.post("/api/broadcast/room/events/e")).ask().await.assert_empty(202);
        through(get(&format!("{}/healthcheck", server.admin.url))).ask().await.assert_status(200);
    }
    let behind_a_proxy =
        server.admin.request(Method::GET, "/api/cluster").header("x-forwarded-prefix", "/ops");
    behind_a_proxy.ask().await.assert_status(200);
}
