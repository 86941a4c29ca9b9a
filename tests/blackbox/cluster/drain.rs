//! Processes that leave in good order.

use std::time::{Duration, Instant};

use belfry_test_support::cluster::{Everywhere, NODES, Plan, Roster, chatter_during};
use belfry_test_support::{Ask, Format, Socket, get};
use futures_util::future::join_all;
use reqwest::Method;
use rustix::process::Signal;
use serde_json::json;

#[tokio::test]
async fn a_rolling_restart_of_every_node_and_member_under_traffic_loses_nothing() {
    let mut cluster = Plan::full().start().await;
    let shop = cluster.add_tenant("shop", json!({})).await;
    for node in NODES {
        let restart = async {
            cluster.stop_node(node, Signal::TERM).await;
            cluster.start_nodes(&[node]).await;
        };
        assert_eq!(chatter_during(&shop, &NODES, restart).await, [node]);
    }
    let restarts = async {
        for seat in 1..=3 {
            cluster.stop_member(seat, Signal::TERM).await;
            cluster.start_members(&[seat]).await;
        }
        cluster.admin().update("shop", json!({"name": "Still here"})).await;
    };
    assert!(chatter_during(&shop, &NODES, restarts).await.is_empty());
    cluster.until_column("nodes", "state", json!(["up"; 5].to_vec())).await;
}

async fn crowd(tenant: &Everywhere, node: &str) -> Vec<Socket> {
    let tenant = tenant.at(node);
    join_all((0..100).map(|_| tenant.joined("crowd", json!({})))).await
}

/// Clients that were all closed at once would all come back at once.
async fn expect_gradual_closes(crowd: Vec<Socket>) {
    let closing = async |mut socket: Socket| {
        assert_eq!(socket.expect_close(1012).await, "Server is restarting");
        Instant::now()
    };
    let times = join_all(crowd.into_iter().map(closing)).await;
    let spread = *times.iter().max().unwrap() - *times.iter().min().unwrap();
    assert!(spread > Duration::from_millis(500), "all were closed within {spread:?}");
}

#[tokio::test]
async fn a_node_that_is_asked_to_drain_sheds_its_sockets_gradually_and_takes_no_more() {
    let mut cluster = Plan::of(1, &["a", "c"]).start().await;
    let shop = cluster.add_tenant("shop", json!({})).await;
    let admin = cluster.admin();
    let drain = |node| admin.request(Method::POST, &format!("/api/nodes/{node}/drain")).ask();
    drain("nowhere").await.assert_status(404);

    let crowd = crowd(&shop, "a").await;
    let draining = async {
        let (answer, ()) = tokio::join!(drain("a"), expect_gradual_closes(crowd));
        answer.assert_status(202);
        // The talker's socket may be the last to go.
        cluster.until_metric("a", "realtime_connections_global_connected", 0).await;
    };
    assert_eq!(chatter_during(&shop, &["a", "c"], draining).await, ["a"]);

    assert_eq!(cluster.column("nodes", "state").await, json!(["draining", "up"]));
    get(&format!("http://{}/readyz", cluster.site.clients("a"))).ask().await.assert_status(503);
    shop.at("a").try_connect(Format::V2).await.unwrap_err().assert_status(503);

    cluster.stop_node("a", Signal::TERM).await;
    cluster.start_nodes(&["a"]).await;
    assert_eq!(cluster.column("nodes", "state").await, json!(["up", "up"]));
    shop.at("a").joined("room", json!({})).await;
}

#[tokio::test]
async fn sigterm_sheds_sockets_gradually_and_nobody_elsewhere_hears_of_a_gap() {
    let timings = "heartbeat=200,peer_silent=3000,gap_spread=1";
    let mut cluster = Plan::of(1, &["a", "b", "c"]).timings(timings).start().await;
    let shop = cluster.add_tenant("shop", json!({})).await;
    let mut bob = Roster::enter(&shop.at("c"), "bob").await;
    let mut ann = Roster::enter(&shop.at("a"), "ann").await;
    ann.track("leaving").await;
    bob.sees(&["ann:leaving"]).await;

    let crowd = crowd(&shop, "a").await;
    let stopping = async {
        tokio::join!(cluster.stop_node("a", Signal::TERM), expect_gradual_closes(crowd));
    };
    assert_eq!(chatter_during(&shop, &["a", "c"], stopping).await, ["a"]);
    bob.sees(&[]).await;

    // The marker is a notice for a later crash: one for `a` would have come before it.
    let other = cluster.add_tenant("other", json!({})).await;
    let mut witness = other.at("c").joined("room", json!({})).await;
    let mut publisher = other.at("b").joined("room", json!({})).await;
    publisher.say("room", "last words").await;
    witness.hear("room", "last words").await;
    cluster.stop_node("b", Signal::KILL).await;
    witness.interrupted("room").await;
    bob.socket.expect_quiet().await;
}
