//! What becomes of other clients' messages while a tenant's broadcasts wait for a slow reader.

use belfry_test_support::{Answer, Ask, Dev, Frame, Socket, Tenant, numbered};
use serde_json::json;

const SIZE: usize = 512 * 1024;
const OUTBOX: usize = 16 * 1024 * 1024;
const PATIENT: &str = "stalled_reader=600000,reader_waiting=600000,tenant_waiting=600000";

async fn publish(tenant: &Tenant, room: &str, number: usize) -> Answer {
    let post = tenant.post(&format!("/api/broadcast/{room}/events/blob"));
    post.header("content-type", "application/octet-stream").body(numbered(number, SIZE)).ask().await
}

/// A reader that does not read, once it has cost HTTP publishers all their credit.
async fn stall(tenant: &Tenant) -> Socket {
    let mut reader = tenant.connect_narrow().await;
    reader.join("slow", json!({})).await;
    let mut accepted = 0;
    for _ in 0..3 * OUTBOX / SIZE {
        match publish(tenant, "slow", accepted).await.status {
            202 => accepted += 1,
            // An earlier refusal is only a busy machine.
            429 if accepted * SIZE < OUTBOX => {}
            429 => return reader,
            status => panic!("a broadcast got {status}"),
        }
    }
    panic!("the credit did not run out, after {accepted} broadcasts");
}

#[tokio::test]
async fn an_http_broadcast_to_a_healthy_room_gets_through_and_the_slow_reader_is_closed() {
    let dev = Dev::with_timings(&format!("{PATIENT},reader_waiting=200,http_credit=2000")).await;
    let mut ann = dev.tenant.joined("healthy", json!({})).await;
    let mut slow = stall(&dev.tenant).await;

    publish(&dev.tenant, "healthy", 0).await.assert_empty(202);
    ann.hear_numbered("healthy", 0, SIZE).await;
    assert_eq!(slow.skip_numbered().await.1, Frame::Close(1013, "Reader too slow".into()));
}

#[tokio::test]
async fn an_ack_is_not_lost_when_its_leave_overtakes_the_backlog() {
    let dev = Dev::with_timings(&format!("{PATIENT},http_credit=200")).await;
    let mut ann = dev.tenant.joined("room", json!({"broadcast": {"ack": true}})).await;
    let mut bob = dev.tenant.joined("room", json!({})).await;
    let slow = stall(&dev.tenant).await;

    let broadcast = ann.say("room", "goodbye").await;
    let leave = ann.push("room", "phx_leave", json!({})).await;
    let mut frames = Vec::new();
    while !frames.iter().any(|frame: &Frame| *frame.reference() == leave) {
        frames.push(ann.next().await);
    }
    bob.expect_quiet().await;

    drop(slow);
    bob.hear("room", "goodbye").await;
    while !frames.iter().any(|frame| *frame.reference() == broadcast) {
        frames.push(ann.next().await);
    }
    frames.extend(ann.drain().await);
    let acks = frames.iter().filter(|frame| *frame.reference() == broadcast).map(Frame::payload);
    assert_eq!(acks.collect::<Vec<_>>(), [&json!({"status": "ok", "response": {}})]);
}
