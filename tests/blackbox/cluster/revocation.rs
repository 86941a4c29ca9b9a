//! A revoked user is out on every node, and stays out.

use belfry_test_support::cluster::{Cluster, Everywhere, Plan};
use belfry_test_support::{Answer, Ask, Dev, Format, Socket, Tenant, eventually, now, run};
use reqwest::Method;
use rustix::process::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;

const REVOKED: &str = "Token has been revoked";

fn as_user(tenant: &Tenant, claims: Value) -> Tenant {
    tenant.with_key(&tenant.token(claims))
}

fn ann(tenant: &Tenant) -> Tenant {
    as_user(tenant, json!({"sub": "ann", "iat": now() - 3600}))
}

async fn enter(tenant: Tenant) -> Socket {
    tenant.joined("room", json!({})).await
}

async fn call_as(tenant: &Tenant, role: &str, method: Method, body: Value) -> Answer {
    let request = tenant.anonymous(method, "/realtime/v1/api/revoke");
    request.bearer_auth(tenant.token(json!({"role": role}))).json(&body).ask().await
}

async fn revoke_ann(cluster: &Cluster) {
    let admin = cluster.admin_at(cluster.leader().await);
    let request = admin.request(Method::POST, "/api/tenants/shop/revoke");
    request.json(&json!({"sub": "ann"})).ask().await.assert_empty(204);
}

#[tokio::test]
async fn a_revoked_token_opens_nothing_on_any_node_and_a_later_one_does() {
    let cluster = Plan::of(3, &["a", "c"]).start().await;
    let shop = cluster.add_tenant("shop", json!({})).await;
    let other = cluster.add_tenant("other", json!({})).await;
    let (a, c) = (shop.at("a"), shop.at("c"));
    let token = json!({"config": {}, "access_token": ann(&a).key});
    let (mut by_handshake, mut by_join) = (enter(ann(&a)).await, c.connect().await);
    by_join.try_join("room", token.clone()).await.unwrap();
    let mut bob = enter(as_user(&c, json!({"sub": "bob"}))).await;
    let mut namesake = enter(ann(&other.at("a"))).await;

    call_as(&a, "service_role", Method::POST, json!({"sub": "ann"})).await.assert_empty(204);
    by_handshake.expect_disconnect("room").await;
    by_join.expect_disconnect("room").await;
    bob.expect_quiet().await;
    namesake.expect_quiet().await;
    // A write to the tenant keeps its revocations.
    cluster.admin().update("shop", json!({"max_channels_per_client": 9})).await;

    for node in [&a, &c] {
        ann(node).expect_refusal(401, REVOKED).await;
        as_user(node, json!({"sub": "ann"})).expect_refusal(401, REVOKED).await;
        let refusal = node.connect().await.try_join("room", token.clone()).await.unwrap_err();
        assert_eq!(refusal, format!("InvalidJWTToken: {REVOKED}"));
        let mut refreshing = enter(node.clone()).await;
        refreshing.push("room", "access_token", json!({"access_token": ann(node).key})).await;
        assert_eq!(refreshing.ended("room").await, REVOKED);
        let broadcast = ann(node).post("/api/broadcast/room/events/e").json(&json!({}));
        broadcast.ask().await.assert_status(401);
        enter(as_user(node, json!({"sub": "ann", "iat": now() + 1}))).await;
    }

    call_as(&c, "service_role", Method::DELETE, json!({"sub": "ann"})).await.assert_empty(204);
    enter(ann(&a)).await;
}

#[tokio::test]
async fn only_the_service_role_revokes_and_a_bad_request_changes_nothing() {
    let dev = Dev::start().await;
    let shop = dev.add_tenant("shop", json!({})).await;
    let mut socket = enter(ann(&shop)).await;
    for role in ["anon", "authenticated"] {
        for method in [Method::POST, Method::DELETE] {
            call_as(&shop, role, method, json!({"sub": "ann"})).await.assert_status(403);
        }
    }
    let forger = Tenant { secret: "another secret".into(), ..shop.clone() };
    call_as(&forger, "service_role", Method::POST, json!({"sub": "ann"})).await.assert_status(401);
    for (body, field) in [
        (json!({}), "sub"),
        (json!({"sub": "x".repeat(1025)}), "sub"),
        (json!({"sub": "ann", "until": now() - 1}), "until"),
        (json!({"sub": "ann", "until": now() * 1000}), "until"),
        (json!({"sub": "ann", "expires": now() + 9}), "expires"),
    ] {
        let answer = call_as(&shop, "service_role", Method::POST, body).await;
        assert!(answer.assert_status(422).json()["errors"][field].is_array(), "{}", answer.body);
    }
    socket.expect_quiet().await;
}

#[tokio::test]
async fn a_revocation_ends_at_its_until() {
    let dev = Dev::start().await;
    let (shop, until) = (dev.add_tenant("shop", json!({})).await, now() + 4);
    let body = json!({"sub": "ann", "until": until});
    call_as(&shop, "service_role", Method::POST, body).await.assert_empty(204);
    eventually("the user to be let in", async || {
        ann(&shop).try_connect(Format::V2).await.map(drop)
    })
    .await;
    assert!(now() >= until);
    let listed = dev.admin.request(Method::GET, "/api/tenants/shop/revoke").ask().await;
    listed.assert_json(200, json!({"data": []}));
}

#[tokio::test]
async fn a_node_that_was_down_at_the_time_closes_the_users_sockets_when_it_is_back() {
    let mut cluster = Plan::of(1, &["a"]).start().await;
    let shop = cluster.add_tenant("shop", json!({})).await.at("a");
    let mut socket = enter(ann(&shop)).await;
    let mut later = enter(as_user(&shop, json!({"sub": "ann", "iat": now() + 600}))).await;
    cluster.signal_node("a", Signal::STOP);
    cluster.until_column("nodes", "state", json!(["down"])).await;
    revoke_ann(&cluster).await;
    cluster.signal_node("a", Signal::CONT);
    socket.expect_disconnect("room").await;
    later.expect_quiet().await;
}

#[tokio::test]
async fn a_revocation_outlasts_restarts_and_is_in_a_backup() {
    let dir = TempDir::new().unwrap();
    let files = ["earlier", "backup"].map(|name| dir.path().join(name));
    let [earlier, file] = files.each_ref().map(|file| file.to_str().unwrap());
    let mut old = Plan::of(1, &["a"]).start().await;
    let shop = old.add_tenant("shop", json!({})).await;
    let revoke = ["tenant", "revoke", "shop", "ann\r", "--until", "2999-01-01T01:00:00+01:00"];
    run(&mut old.client(&["cluster", "backup", earlier])).await.success();
    run(&mut old.client(&revoke)).await.success();
    old.stop_node("a", Signal::TERM).await;
    old.stop_member(1, Signal::KILL).await;
    old.start_members(&[1]).await;
    old.start_nodes(&["a"]).await;
    ann(&shop.at("a")).expect_refusal(401, REVOKED).await;
    run(&mut old.client(&["cluster", "backup", file])).await.success();
    drop(old);

    let new = Plan::of(1, &["a"]).timings("receipt=20000").start().await;
    let shop = Everywhere { site: new.site, ..shop }.at("a");
    for backup in [file, earlier] {
        run(&mut new.client(&["cluster", "restore", backup])).await.success();
        ann(&shop).expect_refusal(401, REVOKED).await;
    }
    let listed = run(&mut new.client(&["tenant", "revocations", "shop"])).await.success();
    assert!(listed.contains("ann") && listed.contains("2999-01-01T00:00:00Z"), "{listed}");
    run(&mut new.client(&["tenant", "unrevoke", "shop", "ann"])).await.success();
    enter(ann(&shop)).await;
    run(&mut new.client(&["cluster", "restore", file])).await.success();
    ann(&shop).expect_refusal(401, REVOKED).await;
}
