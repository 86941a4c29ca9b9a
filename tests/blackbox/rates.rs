//! A tenant's limits per second. Each test keeps up its traffic until the server has measured it.

use belfry_test_support::{Answer, Ask, Dev, Frame, Socket, Tenant, eventually, note};
use serde_json::{Value, json};

/// A rate then stays tripped for twelve ticks, which is time enough to look at it.
const QUICK_TICKS: &str = "rate_tick=400";

const TOO_MANY_MESSAGES: &str = "Too many messages per second";
const TOO_MUCH_PRESENCE: &str = "Too many presence messages per second";

/// Broadcasts until it is interrupted.
async fn flood(sender: &mut Socket) {
    eventually("an interruption", async || {
        sender.say("room", "more").await;
        let frames = sender.drain().await;
        let error = frames.iter().position(|frame| frame.payload()["status"] == "error");
        error.map(|at| assert_interruption(&frames[at..at + 2], TOO_MANY_MESSAGES)).ok_or(frames)
    })
    .await;
}

fn as_user(tenant: &Tenant, sub: &str) -> Tenant {
    tenant.with_key(&tenant.token(json!({"role": "authenticated", "sub": sub})))
}

/// `frames` are those of the socket's first join.
#[track_caller]
fn assert_interruption(frames: &[Frame], message: &str) {
    let error =
        json!({"extension": "system", "status": "error", "channel": "room", "message": message});
    let expected = [
        json!(["1", null, "realtime:room", "system", error]),
        json!(["1", "1", "realtime:room", "phx_error", {"reason": message}]),
    ];
    assert_eq!(frames, expected.map(Frame::Text));
}

fn with_acks() -> Value {
    json!({"broadcast": {"ack": true}})
}

#[tokio::test]
async fn a_short_burst_over_the_event_rate_passes() {
    let dev = Dev::start().await;
    let shop = dev.add_tenant("shop", json!({"max_events_per_second": 100})).await;
    let mut ann = shop.joined("room", json!({"broadcast": {"self": true}})).await;
    for number in 0..200 {
        ann.say("room", &number.to_string()).await;
    }
    for number in 0..200 {
        ann.hear("room", &number.to_string()).await;
    }
    ann.expect_quiet().await;
}

#[tokio::test]
async fn the_event_rate_falls_on_the_sender_that_uses_it_up_until_it_is_raised() {
    let dev = Dev::with_timings(QUICK_TICKS).await;
    // The limit on bytes is never enforced, as the end of the story shows.
    let fields = json!({"max_events_per_second": 50, "max_bytes_per_second": 1});
    let shop = dev.add_tenant("shop", fields).await;
    let mut reader = shop.joined("room", json!({})).await;
    let mut sender = shop.joined("room", json!({})).await;
    let (mut ann, mut bob) =
        (shop.joined("quiet", with_acks()).await, shop.joined("quiet", json!({})).await);
    let burst = vec![json!(["1", null, "realtime:room", "broadcast", note("more")]); 2000];
    sender.send_together(&burst).await;
    flood(&mut sender).await;

    assert_eq!(sender.refused_join("room", json!({})).await, TOO_MANY_MESSAGES);
    ann.call_ok("quiet", "broadcast", note("undisturbed")).await;
    bob.hear("quiet", "undisturbed").await;
    assert!(reader.drain().await.iter().all(|frame| *frame.payload() == note("more")));
    shop.post("/api/broadcast/elsewhere/events/e").ask().await.assert_empty(202);

    dev.admin.update("shop", json!({"max_events_per_second": 100_000})).await;
    sender.join("room", json!({})).await;
    sender.say("room", "again").await;
    reader.hear("room", "again").await;
    reader.expect_quiet().await;
}

#[tokio::test]
async fn a_sender_that_has_fallen_silent_is_told_too_and_its_user_has_one_share() {
    let dev = Dev::with_timings(QUICK_TICKS).await;
    let shop = dev.add_tenant("shop", json!({})).await;
    let (pest, ann) = (as_user(&shop, "pest"), as_user(&shop, "ann"));
    let mut sender = pest.joined("room", json!({})).await;
    sender
        .send_together(&vec![json!(["1", null, "realtime:room", "broadcast", note("more")]); 8000])
        .await;
    assert_eq!(sender.interrupted("room").await, TOO_MANY_MESSAGES);

    let exceeded = json!({"message": "You have exceeded your rate limit"});
    single(&pest).await.assert_json(429, exceeded.clone());
    batch(&pest, 1).await.assert_json(429, exceeded);
    single(&ann).await.assert_empty(202);
    batch(&ann, 5).await.assert_empty(202);
}

#[tokio::test]
async fn a_rejoin_succeeds_once_the_rate_has_fallen() {
    let dev = Dev::with_timings("rate_tick=50").await;
    let shop = dev
        .add_tenant("shop", json!({"max_events_per_second": 1, "max_joins_per_second": 9999}))
        .await;
    let mut sender = shop.joined("room", json!({})).await;
    flood(&mut sender).await;
    eventually("a rejoin", async || sender.try_join("room", json!({"config": {}})).await).await;
}

#[tokio::test]
async fn one_socket_may_have_a_limit_of_its_own() {
    let dev = Dev::start().await;
    let shop = dev.add_tenant("shop", json!({"max_client_events_per_second": 3})).await;
    let (mut ann, mut bob) =
        (shop.joined("room", json!({})).await, shop.joined("room", json!({})).await);
    ann.send_together(&vec![json!(["1", null, "realtime:room", "broadcast", note("more")]); 4])
        .await;
    assert_eq!(ann.interrupted("room").await, "Too many messages per second from this client");
    for _ in 0..3 {
        bob.hear("room", "more").await;
    }
    bob.say("room", "its own count").await;
    bob.expect_quiet().await;
}

#[tokio::test]
async fn the_join_rate_counts_refused_joins_and_closes_the_socket() {
    let dev = Dev::with_timings(QUICK_TICKS).await;
    let shop = dev.add_tenant("shop", json!({"max_joins_per_second": 5})).await;
    let mut member = shop.joined("room", json!({})).await;
    let mut pest = shop.connect().await;
    let reason = eventually("the rate to trip", async || {
        let join = json!({"config": {}, "access_token": "junk"});
        let reason = pest.try_join("room", join).await.unwrap_err();
        if reason.starts_with("MalformedJWT") { Err(reason) } else { Ok(reason) }
    })
    .await;
    assert_eq!(reason, "ClientJoinRateLimitReached: Too many joins per second");
    pest.expect_close(1013).await;
    as_user(&shop, "ann").joined("room", json!({})).await;
    member.expect_quiet().await;

    let closed = dev.add_tenant("closed", json!({"max_joins_per_second": 0})).await;
    closed.expect_refusal(429, "Too many joins per second").await;
}

#[tokio::test]
async fn the_presence_rate_falls_on_the_client_that_uses_it_up() {
    let dev = Dev::with_timings(QUICK_TICKS).await;
    let fields = json!({"max_presence_events_per_second": 20,
                        "max_client_presence_events_per_window": 100_000});
    let shop = dev.add_tenant("shop", fields).await;
    let mut ann = shop.joined("room", json!({})).await;
    let mut count = 0;
    let frames = eventually("an interruption", async || {
        count += 1;
        ann.push("room", "presence", json!({"event": "track", "payload": {"n": count}})).await;
        let mut frames = ann.drain().await;
        let error = frames.iter().position(|frame| frame.payload()["status"] == "error");
        error.map(|at| frames.split_off(at)).ok_or(frames)
    })
    .await;
    assert_interruption(&frames, TOO_MUCH_PRESENCE);
    assert_eq!(ann.refused_join("room", json!({})).await, TOO_MUCH_PRESENCE);

    let mut bob = shop.joined("room", json!({"presence": {"enabled": true}})).await;
    assert_eq!(bob.presence_state("room").await, json!({}));
    bob.track("room", json!({"name": "Bob"})).await;
    ann.join("without presence", json!({})).await;
}

async fn single(tenant: &Tenant) -> Answer {
    tenant.post("/api/broadcast/room/events/e").ask().await
}

async fn batch(tenant: &Tenant, size: usize) -> Answer {
    let messages = vec![json!({"topic": "room", "event": "e", "payload": {}}); size];
    tenant.post("/api/broadcast").json(&json!({"messages": messages})).ask().await
}

#[tokio::test]
async fn a_batch_may_not_be_larger_than_what_is_left_of_the_event_rate() {
    let dev = Dev::start().await;
    let shop = dev.add_tenant("shop", json!({"max_events_per_second": 10})).await;
    let advice = "Too many messages to broadcast, please reduce the batch size";
    batch(&shop, 11).await.assert_json(429, json!({"message": advice}));
    batch(&shop, 10).await.assert_empty(202);
}

#[tokio::test]
async fn only_requests_with_a_good_token_use_up_the_request_rate() {
    let dev = Dev::with_timings(QUICK_TICKS).await;
    let besieged = dev.add_tenant("besieged", json!({"max_events_per_second": 2})).await;
    let busy = dev.add_tenant("busy", json!({"max_events_per_second": 8})).await;

    // An empty batch is a request but no event.
    let refusal = eventually("the rate to trip", async || {
        batch(&besieged.with_key("junk"), 0).await.assert_status(401);
        let answer = batch(&busy, 0).await;
        if answer.status == 422 { Err(answer) } else { Ok(answer) }
    })
    .await;
    let too_many = json!({"message": "Too many requests"});
    refusal.assert_json(429, too_many.clone());
    let number = |name| refusal.header(name).unwrap().parse::<i64>().unwrap();
    assert!(number("x-rate-rolling") >= 8 && number("x-rate-limit-remaining") <= 0, "{refusal:?}");

    single(&as_user(&busy, "ann")).await.assert_empty(202);
    // A request without a good token has no share.
    single(&busy.with_key("junk")).await.assert_json(429, too_many);
    single(&besieged).await.assert_empty(202);
}
