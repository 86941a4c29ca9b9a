//! Presence of clients on different nodes.

use belfry_test_support::cluster::{Plan, Roster};
use serde_json::json;

#[tokio::test]
async fn clients_on_different_nodes_see_each_other_come_change_and_go() {
    let cluster = Plan::of(1, &["a", "b", "c"]).start().await;
    let shop = cluster.add_tenant("shop", json!({})).await;
    let mut ann = Roster::enter(&shop.at("a"), "ann").await;
    let mut bob = Roster::enter(&shop.at("b"), "bob").await;
    ann.track("calm").await;
    bob.track("busy").await;
    for roster in [&mut ann, &mut bob] {
        roster.sees(&["ann:calm", "bob:busy"]).await;
    }

    // A node's first client has everyone in its state, and may share another node's key.
    let mut phone = Roster::enter(&shop.at("c"), "ann").await;
    assert_eq!(phone.present(), ["ann:calm", "bob:busy"]);
    phone.track("mobile").await;
    bob.track("idle").await;
    for roster in [&mut ann, &mut bob, &mut phone] {
        roster.sees(&["ann:calm", "ann:mobile", "bob:idle"]).await;
    }

    drop(ann);
    bob.socket.push("room", "presence", json!({"event": "untrack"})).await;
    for roster in [&mut bob, &mut phone] {
        roster.sees(&["ann:mobile"]).await;
    }
}

#[tokio::test]
async fn each_side_of_a_partition_loses_the_other_and_gets_all_of_it_back() {
    let timings = "heartbeat=200,peer_silent=3000";
    let cluster = Plan::of(1, &["a", "c"]).timings(timings).with_proxies().start().await;
    let shop = cluster.add_tenant("shop", json!({})).await;
    let mut ann = Roster::enter(&shop.at("a"), "ann").await;
    let mut bob = Roster::enter(&shop.at("c"), "bob").await;
    let mut cat = Roster::enter(&shop.at("c"), "cat").await;
    for roster in [&mut ann, &mut bob, &mut cat] {
        roster.track("old").await;
    }
    for roster in [&mut ann, &mut bob] {
        roster.sees(&["ann:old", "bob:old", "cat:old"]).await;
    }

    cluster.partition();
    ann.sees(&["ann:old"]).await;
    bob.sees(&["bob:old", "cat:old"]).await;
    drop(cat);
    bob.track("new").await;
    let mut dan = Roster::enter(&shop.at("c"), "dan").await;
    dan.track("new").await;
    bob.sees(&["bob:new", "dan:new"]).await;

    cluster.heal();
    for roster in [&mut ann, &mut bob, &mut dan] {
        roster.sees(&["ann:old", "bob:new", "dan:new"]).await;
    }
}

#[tokio::test]
async fn changes_during_a_short_partition_arrive_after_it() {
    let timings = "heartbeat=200,peer_silent=60000";
    let cluster = Plan::of(1, &["a", "c"]).timings(timings).with_proxies().start().await;
    let shop = cluster.add_tenant("shop", json!({})).await;
    let mut ann = Roster::enter(&shop.at("a"), "ann").await;
    let mut bob = Roster::enter(&shop.at("c"), "bob").await;
    let mut cat = Roster::enter(&shop.at("c"), "cat").await;
    cat.track("old").await;
    ann.sees(&["cat:old"]).await;

    cluster.partition();
    drop(cat);
    bob.track("new").await;
    bob.sees(&["bob:new"]).await;
    ann.socket.expect_quiet().await;
    cluster.heal();
    ann.sees(&["bob:new"]).await;
}
