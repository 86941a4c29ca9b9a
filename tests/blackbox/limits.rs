//! A tenant's limits that count things or bytes. Those that measure a rate are in `rates`.

use belfry_test_support::{BYTES, Dev, Format, Frame, Socket, eventually, numbered};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::{Value, json};

#[tokio::test]
async fn a_socket_counts_as_a_user_from_its_first_join_until_it_closes() {
    let dev = Dev::start().await;
    let shop = dev.add_tenant("shop", json!({"max_concurrent_users": 1})).await;
    let mut bob = shop.connect().await;
    let mut ann = shop.joined("room", json!({})).await;
    ann.join("second", json!({})).await;
    ann.leave("room").await;
    ann.leave("second").await;

    shop.expect_refusal(429, "Too many connected users").await;
    let reason = bob.refused_join("room", json!({})).await;
    assert_eq!(reason, "ConnectionRateLimitReached: Too many connected users");
    dev.tenant.joined("room", json!({})).await;

    drop(ann);
    eventually("the seat", async || bob.try_join("room", json!({"config": {}})).await).await;
}

#[tokio::test]
async fn a_tenant_has_only_so_many_sockets_that_never_join() {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: maximum.or(Some(8192)), maximum }).unwrap();
    let dev = Dev::start().await;
    let shop = dev.add_tenant("shop", json!({"max_concurrent_users": 2})).await;
    let mut unseated = Vec::new();
    for _ in 0..1000 {
        unseated.push(shop.connect().await);
    }
    // A socket is counted just after its handshake.
    for socket in &mut unseated {
        socket.expect_quiet().await;
    }
    shop.expect_refusal(429, "Too many connected users").await;
    dev.tenant.joined("room", json!({})).await;

    unseated[0].join("room", json!({})).await;
    shop.connect().await;
}

#[tokio::test]
async fn a_socket_has_only_so_many_channels() {
    let dev = Dev::start().await;
    let shop = dev.add_tenant("shop", json!({"max_channels_per_client": 2})).await;
    let mut ann = shop.joined("a", json!({})).await;
    ann.join("b", json!({})).await;
    let reason = ann.refused_join("c", json!({})).await;
    assert_eq!(reason, "ChannelRateLimitReached: Too many channels");

    // Neither a replacement nor another socket's channel is one more.
    ann.join("b", json!({})).await;
    shop.joined("c", json!({})).await;
    ann.leave("a").await;
    ann.join("c", json!({})).await;
}

#[tokio::test]
async fn a_broadcast_may_be_500_bytes_over_its_limit_and_no_more() {
    let dev = Dev::start().await;
    let shop = dev.add_tenant("shop", json!({"max_payload_size_in_kb": 1})).await;
    let mut bob = shop.joined("room", json!({})).await;
    let mut ann = shop.joined("room", json!({"broadcast": {"ack": true}})).await;
    let too_large = json!({"status": "error", "response": {"error": "payload_size_exceeded"}});

    let reference = ann.push_binary("room", BYTES, &numbered(1, 1501)).await;
    assert_eq!(ann.reply_to("room", &reference).await, too_large);
    assert_eq!(ann.call("room", "broadcast", object_of(1501)).await, too_large);

    ann.call_ok("room", "broadcast", object_of(1500)).await;
    assert_eq!(bob.next().await.payload(), &object_of(1500));
    ann.push_binary("room", BYTES, &numbered(2, 1500)).await;
    bob.hear_numbered("room", 2, 1500).await;
}

/// A JSON object of exactly `bytes`.
fn object_of(bytes: usize) -> Value {
    json!({"a": "x".repeat(bytes - r#"{"a":""}"#.len())})
}

#[tokio::test]
async fn an_oversized_track_ends_its_channel() {
    let dev = Dev::start().await;
    let shop = dev.add_tenant("shop", json!({"max_payload_size_in_kb": 1})).await;
    let mut ann = shop.joined("room", json!({})).await;
    ann.track("room", object_of(1400)).await;
    ann.presence_diff("room").await;
    ann.push("room", "presence", json!({"event": "track", "payload": object_of(1501)})).await;
    assert_eq!(ann.ended("room").await, "Track message size exceeded");
}

async fn untrack(socket: &mut Socket, name: &str, times: usize) {
    for _ in 0..times {
        socket.call_ok(name, "presence", json!({"event": "untrack"})).await;
    }
}

#[tokio::test]
async fn one_presence_event_too_many_interrupts_the_channel_without_a_reply() {
    let dev = Dev::start().await;
    let plain = dev.add_tenant("plain", json!({})).await;
    let strict =
        dev.add_tenant("strict", json!({"max_client_presence_events_per_window": 2})).await;
    for (tenant, allowed, format) in [(plain, 5, Format::V1), (strict, 2, Format::V2)] {
        let mut ann = tenant.connect_as(format).await;
        for name in ["room", "other"] {
            ann.join(name, json!({})).await;
            untrack(&mut ann, name, allowed).await;
        }
        ann.push("room", "presence", json!({"event": "track"})).await;
        assert_eq!(ann.interrupted("room").await, "Client presence rate limit exceeded");
        ann.expect_quiet().await;
    }
}

#[tokio::test]
async fn presence_events_are_counted_anew_in_each_window() {
    let dev = Dev::with_timings("ping_after=200").await;
    let fields =
        json!({"max_client_presence_events_per_window": 2, "client_presence_window_ms": 100});
    let mut ann = dev.add_tenant("shop", fields).await.joined("room", json!({})).await;
    untrack(&mut ann, "room", 2).await;
    // The time between two pings shows that the window has passed on the server's clock.
    for _ in 0..2 {
        assert_eq!(ann.next_or_ping().await, Frame::Ping);
    }
    untrack(&mut ann, "room", 2).await;
}
