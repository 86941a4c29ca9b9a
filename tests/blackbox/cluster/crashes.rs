//! `kill -9`, with the default timings, since the bounds here are promises.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use belfry_test_support::cluster::{NODES, Plan, Roster, chatter_during};
use belfry_test_support::{Ask, eventually, get};
use futures_util::future::join_all;
use rustix::process::Signal;
use serde_json::json;

#[tokio::test]
async fn writes_work_within_5_s_of_the_leaders_death_and_no_acknowledged_one_is_lost() {
    let mut cluster = Plan::full().start().await;
    let (leader, admin) = (cluster.leader().await, cluster.admin_at(cluster.follower().await));
    // Each with the time at which it was sent. Several writers, so that some are in flight.
    let (acknowledged, is_over) = (RefCell::new(Vec::new()), Cell::new(false));
    let writing = async |writer: usize| {
        for number in (0..).take_while(|_| !is_over.get()) {
            let (id, sent_at) = (format!("shop-{writer}-{number}"), Instant::now());
            let answer = admin.put(&id, json!({"jwt_secret": "secret"})).await;
            match answer.status {
                200 | 201 => acknowledged.borrow_mut().push((id, sent_at)),
                _ => drop(answer.assert_status(503)),
            }
        }
    };
    let killing = async {
        let count = async || Some(acknowledged.borrow().len()).filter(|&count| count >= 30);
        eventually("some writes", async || count().await.ok_or("too few")).await;
        let killed_at = Instant::now();
        cluster.stop_member(leader, Signal::KILL).await;
        let dead_at = Instant::now();
        eventually("a write under a new leader", async || {
            acknowledged.borrow().iter().any(|(_, at)| *at > dead_at).then_some(()).ok_or("none")
        })
        .await;
        is_over.set(true);
        killed_at.elapsed()
    };
    let (outage, _) = tokio::join!(killing, join_all((0..3).map(writing)));
    println!("writes worked again after {outage:?}");
    assert!(outage < Duration::from_secs(5));

    for (id, _) in acknowledged.take() {
        admin.get(&id).await.assert_status(200);
    }
    assert_eq!(cluster.column("nodes", "state").await, json!(["up"; 5].to_vec()));
}

#[tokio::test]
async fn sockets_carry_on_without_any_member_and_the_members_come_back_with_everything() {
    let mut cluster = Plan::full().start().await;
    let shop = cluster.add_tenant("shop", json!({"max_channels_per_client": 7})).await;
    let unused = cluster.add_tenant("unused", json!({})).await;
    let tenants = cluster.read("/api/tenants").await;
    // `e` knows the tenant, but is none of its routes.
    shop.at("e").connect().await;
    let mut ann = Roster::enter(&shop.at("a"), "ann").await;

    let outage = async {
        for seat in 1..=3 {
            cluster.stop_member(seat, Signal::KILL).await;
        }
        // Nobody can say whether this one exists, and the wait for that lets the outage sink in.
        unused.at("a").post("/api/broadcast/room/events/e").ask().await.assert_status(503);
        for node in NODES {
            let url = format!("http://{}/readyz", cluster.site.clients(node));
            get(&url).ask().await.assert_status(200);
        }
        let mut bob = Roster::enter(&shop.at("e"), "bob").await;
        ann.socket.say("room", "still here").await;
        bob.socket.hear("room", "still here").await;
        bob.track("new").await;
        ann.sees(&["bob:new"]).await;

        cluster.start_members(&[1, 2, 3]).await;
        assert_eq!(cluster.read("/api/tenants").await, tenants);
        cluster.until_routes("shop", &NODES).await;
        cluster.until_column("nodes", "state", json!(["up"; 5].to_vec())).await;
        unused.at("a").joined("room", json!({})).await;
        ann.socket.expect_quiet().await;
    };
    assert!(chatter_during(&shop, &NODES[..4], outage).await.is_empty());
}

#[tokio::test]
async fn a_dead_nodes_presence_goes_within_15_s_and_those_it_published_to_are_told() {
    let mut cluster = Plan::full().start().await;
    let quiet = cluster.add_tenant("quiet", json!({})).await;
    let mut ghost = Roster::enter(&quiet.at("c"), "ghost").await;
    ghost.track("doomed").await;
    let mut watchers = Vec::new();
    for node in ["a", "d"] {
        watchers.push(Roster::enter(&quiet.at(node), node).await);
        watchers.last_mut().unwrap().sees(&["ghost:doomed"]).await;
    }
    let shop = cluster.add_tenant("shop", json!({})).await;
    let mut publisher = shop.at("c").joined("room", json!({})).await;
    let mut readers = Vec::new();
    for node in ["a", "b", "d"] {
        readers.push(shop.at(node).joined("room", json!({})).await);
    }
    publisher.say("room", "last words").await;
    for reader in &mut readers {
        reader.hear("room", "last words").await;
    }

    let killed_at = Instant::now();
    cluster.stop_node("c", Signal::KILL).await;
    for watcher in &mut watchers {
        watcher.sees(&[]).await;
    }
    println!("presence went after {:?}", killed_at.elapsed());
    assert!(killed_at.elapsed() < Duration::from_secs(15));
    for reader in &mut readers {
        assert!(reader.interrupted("room").await.contains("missed"));
        reader.join("room", json!({})).await;
    }
    println!("channels were told after {:?}", killed_at.elapsed());
    assert!(killed_at.elapsed() < Duration::from_secs(20));

    assert_eq!(cluster.column("nodes", "state").await, json!(["up", "up", "down", "up", "up"]));
    cluster.until_routes("shop", &["a", "b", "d"]).await;
    shop.at("e").joined("room", json!({})).await.say("room", "life goes on").await;
    for reader in &mut readers {
        reader.hear("room", "life goes on").await;
    }
    // The tenant that it had not published for missed nothing, and hears of no gap.
    for watcher in &mut watchers {
        watcher.socket.expect_quiet().await;
    }
}
