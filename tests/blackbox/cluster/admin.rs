//! The admin API of a cluster.

use belfry_test_support::cluster::{EU, Everywhere, Party, Plan, US};
use belfry_test_support::{Ask, Socket, eventually};
use reqwest::Method;
use rustix::process::Signal;
use serde_json::{Value, json};

#[tokio::test]
async fn any_member_answers_any_call_and_shows_what_another_was_told() {
    let cluster = Plan::of(3, &[]).start().await;
    for seat in 1..=3 {
        let [first, second, third] = [0, 1, 2].map(|step| cluster.admin_at((seat + step) % 3 + 1));
        let secret = first.create("shop", json!({})).await;
        second.update("shop", json!({"max_concurrent_users": seat})).await;
        let shown = third.get("shop").await;
        assert_eq!(shown.assert_status(200).json()["data"]["max_concurrent_users"], seat);
        assert!(!shown.body.contains(&secret));
        first.put("shop", json!({"max_concurrent_users": "many"})).await.assert_status(422);
        let anonymous = first.anonymous(Method::DELETE, "/api/tenants/shop").ask().await;
        anonymous.assert_status(403);

        let write = async |header, value: &str| {
            let request = first.request(Method::PUT, "/api/tenants/shop").header(header, value);
            request.json(&json!({"tenant": {"jwt_secret": "other"}})).ask().await.status
        };
        let read = shown.header("etag").unwrap();
        assert_eq!([write("if-match", read).await, write("if-match", read).await], [200, 412]);
        assert_eq!([write("if-none-match", "*").await, write("if-match", "?").await], [412, 400]);
        second.delete("shop").await;
        assert_eq!(write("if-match", "*").await, 412);
        third.get("shop").await.assert_status(404);
    }
}

#[tokio::test]
async fn a_member_without_a_quorum_refuses_writes_and_is_not_ready() {
    let mut cluster = Plan::of(3, &[]).timings("leader_wait=500").start().await;
    let survivor = cluster.follower().await;
    for seat in (1..=3).filter(|&seat| seat != survivor) {
        cluster.stop_member(seat, Signal::KILL).await;
    }
    let admin = cluster.admin();
    admin.put("shop", json!({"jwt_secret": "secret"})).await.assert_status(503);
    eventually("it to say so", async || {
        let answer = admin.anonymous(Method::GET, "/readyz").ask().await;
        if answer.status == 503 { Ok(()) } else { Err(answer) }
    })
    .await;
    admin.anonymous(Method::GET, "/healthcheck").ask().await.assert_status(200);
}

async fn on_both_nodes(tenant: &Everywhere, sub: &str) -> [Socket; 2] {
    let key = tenant.at("a").token(json!({"sub": sub}));
    let enter = async |node| tenant.at(node).with_key(&key).joined("room", json!({})).await;
    [enter("a").await, enter("c").await]
}

async fn expect_disconnects(sockets: [Socket; 2]) {
    for mut socket in sockets {
        socket.expect_disconnect("room").await;
    }
}

#[tokio::test]
async fn an_operators_changes_reach_sockets_on_every_node() {
    // The answer to a write then always waits for the nodes to have it.
    let cluster = Plan::of(3, &["a", "c"]).timings("receipt=20000").start().await;
    let admin = cluster.admin_at(cluster.follower().await);
    let post = |action| admin.request(Method::POST, &format!("/api/tenants/shop/{action}"));
    let mut shop = cluster.add_tenant("shop", json!({})).await;
    let neighbours = on_both_nodes(&cluster.add_tenant("other", json!({})).await, "ann").await;
    let refuses = async |shop: &Everywhere, status, error| {
        for node in ["a", "c"] {
            shop.at(node).expect_refusal(status, error).await;
        }
    };

    let (ann, mut bob) = (on_both_nodes(&shop, "ann").await, on_both_nodes(&shop, "bob").await);
    post("disconnect").json(&json!({"sub": "ann"})).ask().await.assert_empty(204);
    expect_disconnects(ann).await;
    admin.update("shop", json!({"max_channels_per_client": 1})).await;
    for socket in &mut bob {
        assert!(socket.refused_join("second", json!({})).await.starts_with("ChannelRateLimit"));
    }
    post("reload").ask().await.assert_empty(204);
    expect_disconnects(bob).await;

    let ann = on_both_nodes(&shop, "ann").await;
    admin.update("shop", json!({"jwt_secret": "a new secret"})).await;
    refuses(&shop, 401, "Failed to validate JWT signature").await;
    expect_disconnects(ann).await;
    shop.secret = "a new secret".into();

    let ann = on_both_nodes(&shop, "ann").await;
    admin.update("shop", json!({"suspend": true})).await;
    refuses(&shop, 403, "Realtime was disabled for this tenant").await;
    expect_disconnects(ann).await;
    admin.update("shop", json!({"suspend": false})).await;

    let ann = on_both_nodes(&shop, "ann").await;
    admin.delete("shop").await;
    refuses(&shop, 404, "Tenant not found").await;
    expect_disconnects(ann).await;
    on_both_nodes(&cluster.add_tenant("shop", json!({})).await, "ann").await;

    for mut neighbour in neighbours {
        neighbour.expect_quiet().await;
    }
}

#[tokio::test]
async fn the_cluster_and_a_tenants_placement_are_shown_as_they_change() {
    let timings = "heartbeat=200,route_cooldown=100,rate_tick=200";
    let cluster = Plan::of(3, &["a", "b", "c"]).timings(timings).start().await;
    let shop = cluster.add_tenant("shop", json!({})).await;
    let nowhere = json!({"connect": null, "changes": null, "routes": []});
    assert_eq!(cluster.placement("shop").await, nowhere);
    let unknown = cluster.admin().request(Method::GET, "/api/tenants/unknown/placement");
    unknown.ask().await.assert_status(404);

    let addresses = [1, 2, 3].map(|seat| cluster.site.member(seat).to_string());
    assert_eq!(cluster.column("members", "id").await, json!([1, 2, 3]));
    assert_eq!(cluster.column("members", "address").await, json!(addresses));
    assert_eq!(cluster.column("nodes", "name").await, json!(["a", "b", "c"]));
    assert_eq!(cluster.column("nodes", "region").await, json!([US, US, EU]));
    let loads = cluster.column("nodes", "load").await;
    let is_share = |load: &Value| (0.0..=1.0).contains(&load.as_f64().unwrap());
    assert!(loads.as_array().unwrap().iter().all(is_share), "{loads}");

    let mut sockets = Vec::new();
    for node in ["a", "c", "c"] {
        sockets.push(shop.at(node).joined("room", json!({})).await);
    }
    cluster.until_column("nodes", "connections", json!([1, 0, 2])).await;
    cluster.until_routes("shop", &["a", "c"]).await;
    sockets.truncate(1);
    cluster.until_column("nodes", "connections", json!([1, 0, 0])).await;
    cluster.until_routes("shop", &["a"]).await;
}

#[tokio::test]
async fn the_openapi_document_has_the_clusters_routes_and_every_schema_it_refers_to() {
    let cluster = Plan::of(1, &[]).start().await;
    let answer = cluster.admin().anonymous(Method::GET, "/api/openapi").ask().await;
    let document = answer.assert_status(200).json();
    for (method, path) in [
        ("get", "/api/cluster"),
        ("get", "/api/cluster/backup"),
        ("post", "/api/cluster/restore"),
        ("put", "/api/cluster/members/{id}"),
        ("delete", "/api/cluster/members/{id}"),
        ("post", "/api/nodes/{name}/drain"),
        ("get", "/api/tenants/{id}/placement"),
        ("post", "/api/tenants/{id}/disconnect"),
    ] {
        assert!(document["paths"][path][method]["responses"].is_object(), "{method} {path}");
    }
    for rest in answer.body.split("\"$ref\":\"#").skip(1) {
        let pointer = rest.split('"').next().unwrap();
        assert!(document.pointer(pointer).is_some(), "{pointer} is missing");
    }
}

#[tokio::test]
async fn what_a_silent_member_or_node_holds_is_not_shown_as_well_or_as_nothing() {
    // The node is not declared down within the test.
    let mut cluster = Plan::of(3, &["a", "c"]).timings("node_down=120000").start().await;
    let shop = cluster.add_tenant("shop", json!({})).await;
    cluster.add_tenant("idle", json!({})).await;
    let _ann = shop.at("a").joined("room", json!({})).await;
    cluster.until_routes("shop", &["a"]).await;
    cluster.until_column("members", "state", json!(["up", "up", "up"])).await;
    cluster.until_column("nodes", "reporting", json!([true, true])).await;
    assert_eq!(cluster.read("/api/cluster").await["degraded"], false);
    assert_eq!(cluster.read("/api/tenants/shop/usage").await["complete"], true);

    cluster.stop_node("a", Signal::KILL).await;
    cluster.until_column("nodes", "reporting", json!([false, true])).await;
    assert_eq!(cluster.read("/api/tenants/shop/usage").await["complete"], false);
    assert_eq!(cluster.read("/api/tenants/shop/health").await["incomplete"], true);
    let found = cluster.read("/api/cluster/tenants").await;
    assert_eq!([0, 1].map(|row| &found["tenants"][row]["usage"]["complete"]), [true, false]);

    // The leader is frozen, and another member is asked before it has been replaced.
    let (frozen, asked) = (cluster.leader().await, cluster.follower().await);
    cluster.process(Party::Member(frozen)).signal(Signal::STOP);
    let problems = json!([format!("member {frozen} is down"), "node a is not reporting"]);
    eventually("the frozen member to be named", async || {
        let answer = cluster.admin_at(asked).request(Method::GET, "/api/cluster").ask().await;
        let status = answer.assert_status(200).json()["data"].take();
        if status["problems"] == problems && status["degraded"] == true {
            Ok(())
        } else {
            Err(status)
        }
    })
    .await;
}

#[tokio::test]
async fn a_node_that_has_left_is_no_problem_even_to_the_next_leader() {
    let mut cluster = Plan::of(3, &["a", "c"]).start().await;
    cluster.until_column("members", "state", json!(["up", "up", "up"])).await;
    cluster.until_column("nodes", "reporting", json!([true, true])).await;
    cluster.stop_node("a", Signal::TERM).await;
    cluster.until_column("nodes", "name", json!(["c"])).await;
    assert_eq!(cluster.read("/api/cluster").await["problems"], json!([]));

    let leader = cluster.leader().await;
    cluster.stop_member(leader, Signal::TERM).await;
    cluster.start_members(&[leader]).await;
    eventually("the cluster to be whole", async || {
        let status = cluster.read("/api/cluster").await;
        if status["problems"] == json!([]) { Ok(()) } else { Err(status) }
    })
    .await;
}
