//! A slow reader slows publishers down instead of losing messages, and holds up little else.

use belfry_test_support::{Answer, Ask, Dawdler, Dev, Frame, Socket, Tenant, eventually, numbered};
use serde_json::json;

const MB: usize = 1024 * 1024;
const OUTBOX: usize = 16 * MB;
const SIZE: usize = MB / 2;

/// The server then waits for a reader for as long as a test likes.
const PATIENT: &str =
    "stalled_reader=600000,reader_waiting=600000,tenant_waiting=600000,http_credit=200";

async fn publish(tenant: &Tenant, number: usize) -> Answer {
    let post = tenant.post("/api/broadcast/room/events/blob");
    post.header("content-type", "application/octet-stream").body(numbered(number, SIZE)).ask().await
}

/// A reader that has not read, and for which the publishers to its room now wait.
struct Jam {
    reader: Socket,
    accepted: usize,
    refusal: Answer,
}

async fn jam(tenant: &Tenant) -> Jam {
    let mut reader = tenant.connect_narrow().await;
    reader.join("room", json!({})).await;
    let (mut accepted, mut refused) = (0, None);
    let refusal = eventually("the outbox to fill", async || {
        loop {
            assert!(accepted * SIZE < 3 * OUTBOX, "the server takes broadcasts without end");
            let answer = publish(tenant, accepted).await;
            match answer.status {
                202 => accepted += 1,
                // An earlier refusal is only a busy machine.
                _ if accepted * SIZE < OUTBOX => return Err(answer),
                _ if refused == Some(accepted) => return Ok(answer),
                // So may this one be. A join shows that the hub has caught up.
                _ => {
                    refused = Some(accepted);
                    tenant.joined("elsewhere", json!({})).await;
                }
            }
        }
    })
    .await;
    Jam { reader, accepted, refusal }
}

#[tokio::test]
async fn a_slow_but_steady_lone_reader_slows_its_publisher_and_loses_nothing() {
    // If it counted as keeping others waiting, the reader would be closed almost at once.
    let dev = Dev::with_timings("reader_waiting=50,tenant_waiting=50,stalled_reader=10000").await;
    let mut reader = dev.tenant.connect_narrow().await;
    reader.join("room", json!({})).await;
    let publisher = dev.tenant.joined("room", json!({})).await;
    Dawdler { total: 5, max_lead: 4, slow_reads: 60 }.expect_all(publisher, reader).await;
}

#[tokio::test]
async fn an_http_publisher_without_credit_gets_429_and_all_that_got_202_arrives() {
    let dev = Dev::with_timings(PATIENT).await;
    let Jam { mut reader, accepted, refusal } = jam(&dev.tenant).await;
    assert!(refusal.assert_status(429).json()["message"].is_string());

    for number in 0..accepted {
        reader.hear_numbered("room", number, SIZE).await;
    }
    publish(&dev.tenant, 999).await.assert_empty(202);
    reader.hear_numbered("room", 999, SIZE).await;
}

#[tokio::test]
async fn a_heartbeats_reply_overtakes_the_backlog() {
    let dev = Dev::with_timings(PATIENT).await;
    let Jam { mut reader, accepted, .. } = jam(&dev.tenant).await;
    reader.send(json!([null, "beat", "phoenix", "heartbeat", {}])).await;

    let (ahead, reply) = reader.skip_numbered().await;
    assert_eq!(reply.reference(), "beat");
    assert!(ahead < accepted / 2, "{ahead} of {accepted} broadcasts came first");
    for number in ahead..accepted {
        reader.hear_numbered("room", number, SIZE).await;
    }
}

#[tokio::test]
async fn joins_leaves_and_other_tenants_do_not_wait_for_a_slow_reader() {
    let dev = Dev::with_timings(PATIENT).await;
    let _jam = jam(&dev.tenant).await;

    let mut ann = dev.tenant.joined("room", json!({})).await;
    ann.leave("room").await;
    let shop = dev.add_tenant("shop", json!({})).await;
    let mut bob = shop.joined("room", json!({"broadcast": {"self": true}})).await;
    bob.say("room", "unhindered").await;
    bob.hear("room", "unhindered").await;

    // The jam has lasted throughout.
    publish(&dev.tenant, 999).await.assert_status(429);
}

#[tokio::test]
async fn a_reader_is_closed_once_it_keeps_another_waiting() {
    let dev = Dev::with_timings(&format!("{PATIENT},reader_waiting=200")).await;
    let Jam { mut reader, .. } = jam(&dev.tenant).await;
    let mut ann = dev.tenant.joined("room", json!({})).await;
    let mut bob = dev.tenant.joined("room", json!({})).await;
    bob.say("room", "held up").await;
    ann.hear("room", "held up").await;

    let (_, end) = reader.skip_numbered().await;
    assert!(matches!(&end, Frame::Close(1013, reason) if !reason.is_empty()), "{end:?}");
}
