//! Broadcasts between nodes that cannot reach each other for a while.

use belfry_test_support::cluster::{Cluster, Plan, chatter_during, with_acks};
use belfry_test_support::{Socket, eventually, note};
use serde_json::json;

const LINKED: &str = "belfry_peers_linked";

/// A publisher on `a`, and a reader on `c` that has heard it.
async fn pair(cluster: &Cluster) -> (Socket, Socket) {
    let shop = cluster.add_tenant("shop", json!({})).await;
    let mut reader = shop.at("c").joined("room", json!({})).await;
    let mut publisher = shop.at("a").joined("room", with_acks()).await;
    publisher.call_ok("room", "broadcast", note("before")).await;
    reader.hear("room", "before").await;
    (publisher, reader)
}

#[tokio::test]
async fn short_partitions_lose_nothing() {
    const NODES: &[&str] = &["a", "c", "d"];
    // They are then short however slow the machine is.
    let timings = "heartbeat=200,feed_drop=60000,peer_silent=60000";
    let cluster = Plan::of(1, NODES).timings(timings).with_proxies().start().await;
    let (mut publisher, mut reader) = pair(&cluster).await;
    let busy = cluster.add_tenant("busy", json!({})).await;

    let flapping = async {
        for _ in 0..3 {
            cluster.partition();
            cluster.until_metric("a", LINKED, 0).await;
            for number in 0..50 {
                publisher.call_ok("room", "broadcast", note(&number.to_string())).await;
            }
            reader.expect_quiet().await;
            cluster.heal();
            for number in 0..50 {
                reader.hear("room", &number.to_string()).await;
            }
        }
    };
    assert!(chatter_during(&busy, NODES, flapping).await.is_empty());
    reader.expect_quiet().await;
}

#[tokio::test]
async fn a_long_partition_is_told_while_it_lasts() {
    let timings = "heartbeat=200,feed_drop=1500,peer_silent=3000,gap_spread=1";
    let cluster = Plan::of(1, &["a", "c"]).timings(timings).with_proxies().start().await;
    let (mut publisher, mut reader) = pair(&cluster).await;

    cluster.partition();
    publisher.call_ok("room", "broadcast", note("lost")).await;
    assert!(reader.interrupted("room").await.contains("missed"));

    cluster.heal();
    for node in ["a", "c"] {
        cluster.until_metric(node, LINKED, 1).await;
    }
    // The heal may bring a second notice, for what was lost since the first.
    for _ in 0..2 {
        reader.join("room", json!({})).await;
        publisher.call_ok("room", "broadcast", note("after")).await;
        let frame = reader.next().await;
        if *frame.payload() == note("after") {
            return;
        }
        assert_eq!(frame.payload()["status"], "error", "{frame:?}");
        assert!(reader.next().await.payload()["reason"].is_string());
    }
    panic!("the reader is told again and again, and hears nothing");
}

#[tokio::test]
async fn a_node_that_the_publishers_node_gave_up_on_is_told_when_it_returns() {
    let timings = "heartbeat=200,feed_drop=1500,peer_silent=60000,gap_spread=1";
    let cluster = Plan::of(1, &["a", "c"]).timings(timings).with_proxies().start().await;
    let (mut publisher, mut reader) = pair(&cluster).await;

    // Far more than whatever else the node holds.
    let lost = "x".repeat(100_000);
    cluster.partition();
    publisher.call_ok("room", "broadcast", note(&lost)).await;
    // The broadcast is kept for `c` until then.
    let is_dropped = async || {
        let held = cluster.metric("a", "belfry_buffered_bytes", &[]).await;
        if held < lost.len() { Ok(()) } else { Err(held) }
    };
    eventually("the feed to let go", is_dropped).await;
    cluster.heal();
    assert!(reader.interrupted("room").await.contains("missed"));

    reader.join("room", json!({})).await;
    publisher.call_ok("room", "broadcast", note("after")).await;
    reader.hear("room", "after").await;
}
