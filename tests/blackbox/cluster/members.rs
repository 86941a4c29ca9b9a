//! Members that are replaced, added and removed while the cluster serves.

use belfry_test_support::cluster::{Cluster, Plan, chatter_during};
use belfry_test_support::{Ask, eventually, run};
use reqwest::Method;
use rustix::process::Signal;
use serde_json::json;

const NODES: &[&str] = &["a", "c"];

/// Returns once a write has gone through, which may take an election.
async fn write(cluster: &Cluster, id: &str) {
    eventually("a write", async || {
        let answer = cluster.admin().put(id, json!({"jwt_secret": "secret"})).await;
        if matches!(answer.status, 200 | 201) { Ok(()) } else { Err(answer) }
    })
    .await;
}

async fn until_not_ready(cluster: &Cluster, seat: u16) {
    eventually("a removed member to say so", async || {
        let answer = cluster.admin_at(seat).anonymous(Method::GET, "/readyz").ask().await;
        if answer.status == 503 { Ok(()) } else { Err(answer) }
    })
    .await;
}

async fn wipe(cluster: &mut Cluster, seat: u16) {
    cluster.stop_member(seat, Signal::KILL).await;
    std::fs::remove_dir_all(cluster.data_dir(seat)).unwrap();
    cluster.start_members(&[seat]).await;
    cluster.until_column("members", "id", json!([1, 2, 3])).await;
}

/// In the end no member has its first directory, so all that is known has been copied.
async fn wipe_each_member_in_turn(plan: Plan) -> Cluster {
    let mut cluster = plan.start().await;
    for number in 0..30 {
        cluster.add_tenant(&format!("shop-{number}"), json!({})).await;
    }
    let shop = cluster.add_tenant("shop", json!({})).await;
    let tenants = cluster.read("/api/tenants").await;
    // Seat 1, which founded the cluster, must not found another.
    for seat in 1..=3 {
        wipe(&mut cluster, seat).await;
    }
    cluster.leader().await;
    assert_eq!(cluster.read("/api/tenants").await, tenants);
    shop.at("a").joined("room", json!({})).await;

    // The old ids are gone, or two members would be no quorum.
    cluster.stop_member(1, Signal::KILL).await;
    write(&cluster, "later").await;
    cluster
}

#[tokio::test]
async fn a_wiped_member_rejoins_from_the_log() {
    let cluster = wipe_each_member_in_turn(Plan::of(3, &["a"])).await;
    assert!(!cluster.data_dir(3).join("snapshot").exists());
}

#[tokio::test]
async fn a_wiped_member_rejoins_from_a_snapshot_once_the_log_is_compacted() {
    let plan = Plan::of(3, &["a"]).variable("BELFRY_SNAPSHOT_EVERY", 10);
    let cluster = wipe_each_member_in_turn(plan).await;
    assert!(cluster.data_dir(3).join("snapshot").exists());
}

#[tokio::test]
async fn every_member_is_replaced_by_a_new_seat_while_nodes_serve() {
    let mut cluster = Plan::of(3, NODES).start().await;
    let shop = cluster.add_tenant("shop", json!({})).await;
    let replacing = async {
        for seat in 4..=5 {
            cluster.spawn_member(seat).await;
            let (id, address) = (seat.to_string(), cluster.site.member(seat).to_string());
            run(&mut cluster.client(&["cluster", "add-member", &id, &address])).await.success();
        }
        assert_eq!(cluster.column("members", "id").await, json!([1, 2, 3, 4, 5]));

        // The leader first, as it has to hand over too.
        let mut seats = [1, 2, 3];
        let leader = cluster.leader().await;
        seats.sort_by_key(|&seat| seat != leader);
        for seat in seats {
            let id = seat.to_string();
            run(&mut cluster.client(&["cluster", "remove-member", &id])).await.success();
            until_not_ready(&cluster, seat).await;
            cluster.stop_member(seat, Signal::TERM).await;
            write(&cluster, &format!("after-{seat}")).await;
        }
        assert_eq!(cluster.column("members", "id").await, json!([4, 5]));

        // The nodes were started with none of these two.
        let late = cluster.add_tenant("late", json!({})).await;
        for node in NODES {
            late.at(node).joined("room", json!({})).await;
        }
    };
    assert!(chatter_during(&shop, NODES, replacing).await.is_empty());
}

#[tokio::test]
async fn a_change_of_members_that_cannot_work_is_refused() {
    let mut cluster = Plan::of(3, &[]).start().await;
    let (leader, dead) = (cluster.leader().await.to_string(), cluster.follower().await);
    cluster.stop_member(dead, Signal::KILL).await;
    let absent = cluster.site.member(4).to_string();
    for (args, words) in [
        (&["cluster", "add-member", "4", &absent][..], &[absent.as_str()][..]),
        (&["cluster", "remove-member", "9"], &["9", "not found"]),
        (&["cluster", "remove-member", &leader], &["quorum"]),
    ] {
        run(&mut cluster.client(args)).await.assert_complains_of(words);
    }
    assert_eq!(cluster.column("members", "id").await, json!([1, 2, 3]));
    cluster.add_tenant("shop", json!({})).await;
}

#[tokio::test]
async fn a_member_that_was_removed_while_it_was_down_is_never_ready() {
    let mut cluster = Plan::of(3, &[]).start().await;
    let seat = cluster.follower().await;
    cluster.stop_member(seat, Signal::KILL).await;
    run(&mut cluster.client(&["cluster", "remove-member", &seat.to_string()])).await.success();

    // Its directory still names it as a voter, and names a leader.
    cluster.spawn_member(seat).await;
    cluster.admin_at(seat).anonymous(Method::GET, "/readyz").ask().await.assert_status(503);
}
