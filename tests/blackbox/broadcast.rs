//! Broadcasts from sockets: who gets them, in what order, and what their sender is told.

use belfry_test_support::{BYTES, Dev, Format, JSON, kind_4, note, topic};
use serde_json::json;

#[tokio::test]
async fn a_broadcast_reaches_the_others_in_its_room_and_its_sender_only_with_self() {
    let dev = Dev::start().await;
    let mut ann = dev.tenant.joined("room", json!({})).await;
    let mut bob = dev.tenant.joined("room", json!({"broadcast": {"self": true}})).await;
    let mut neighbour = dev.tenant.joined("room:2", json!({})).await;

    ann.say("room", "from ann").await;
    bob.hear("room", "from ann").await;
    bob.say("room", "from bob").await;
    bob.hear("room", "from bob").await;
    ann.hear("room", "from bob").await;
    for socket in [&mut ann, &mut bob, &mut neighbour] {
        socket.expect_quiet().await;
    }
}

#[tokio::test]
async fn each_ack_follows_the_senders_own_copy() {
    let dev = Dev::start().await;
    for format in Format::BOTH {
        let mut ann = dev.tenant.connect_as(format).await;
        ann.join("room", json!({"broadcast": {"self": true, "ack": true}})).await;
        let mut references = Vec::new();
        for number in 0..50 {
            references.push(ann.say("room", &number.to_string()).await);
        }
        let (mut copies, mut acks) = (0, 0);
        while acks < references.len() {
            let frame = ann.next().await;
            if frame.payload() == &note(&copies.to_string()) {
                copies += 1;
            } else {
                assert_eq!(frame.payload(), &json!({"status": "ok", "response": {}}));
                assert_eq!(frame.reference(), &references[acks]);
                acks += 1;
                assert!(acks <= copies, "ack {acks} came after only {copies} copies");
            }
        }
    }
}

#[tokio::test]
async fn a_failed_broadcast_is_not_sent_and_is_answered_only_with_ack() {
    let dev = Dev::start().await;
    let mut bob = dev.tenant.joined("room", json!({})).await;
    let invalid = json!({"status": "error", "response": {"error": "invalid_payload"}});

    let mut ann = dev.tenant.joined("room", json!({"broadcast": {"ack": true}})).await;
    for no_object in [json!("text"), json!([1]), json!(null)] {
        assert_eq!(ann.call("room", "broadcast", no_object).await, invalid);
    }
    let reference = ann.push_binary("room", JSON, b"{} {}").await;
    assert_eq!(ann.reply_to("room", &reference).await, invalid);

    ann.join("room", json!({})).await;
    ann.push("room", "broadcast", json!("text")).await;
    ann.push_binary("room", JSON, b"{").await;
    ann.push_binary("room", BYTES, &vec![0; 3_000_501]).await;
    ann.say("room", "the first good one").await;
    bob.hear("room", "the first good one").await;
    ann.expect_quiet().await;
}

#[tokio::test]
async fn a_mixed_room_gets_each_broadcast_in_its_own_format() {
    let dev = Dev::start().await;
    let mut old = dev.tenant.connect_as(Format::V1).await;
    old.join("room", json!({})).await;
    let mut new = dev.tenant.joined("room", json!({})).await;
    let mut ann = dev.tenant.joined("room", json!({})).await;

    ann.push_binary("room", JSON, br#"{"x": 1}"#).await;
    ann.push_binary("room", BYTES, &[0, 255]).await;
    ann.say("room", "text").await;

    new.expect_frame(kind_4("realtime:room", "blob", JSON, br#"{"x": 1}"#)).await;
    new.expect_frame(kind_4("realtime:room", "blob", BYTES, &[0, 255])).await;
    new.hear("room", "text").await;
    let converted = json!({"type": "broadcast", "event": "blob", "payload": {"x": 1}});
    old.expect(json!([null, null, "realtime:room", "broadcast", converted])).await;
    let notice = old.payload_of(json!([null, null, "realtime:room", "system"])).await;
    assert_eq!((&notice["status"], &notice["event"]), (&json!("ok"), &json!("blob")));
    old.hear("room", "text").await;
}

#[tokio::test]
async fn one_sockets_broadcasts_keep_their_order_across_topics() {
    let dev = Dev::start().await;
    let (mut ann, mut bob) = (dev.tenant.connect().await, dev.tenant.connect().await);
    let names = ["a", "b", "c"];
    for name in names {
        ann.join(name, json!({})).await;
        bob.join(name, json!({})).await;
    }
    // Runs of uneven length, in one write, to tempt a server that groups by topic.
    let sent: Vec<_> = (0..600).map(|n: usize| (names[n * n / 7 % 3], n.to_string())).collect();
    let push =
        |(name, text): &(&str, String)| json!([null, null, topic(name), "broadcast", note(text)]);
    ann.send_together(&sent.iter().map(push).collect::<Vec<_>>()).await;
    for (name, text) in &sent {
        bob.hear(name, text).await;
    }
}

#[tokio::test]
async fn tenants_share_no_broadcast_and_no_presence() {
    let dev = Dev::start().await;
    let (shop, bank) =
        (dev.add_tenant("shop", json!({})).await, dev.add_tenant("bank", json!({})).await);
    let mut teller = bank.joined("room", json!({"broadcast": {"self": true}})).await;
    let mut clerk = shop.joined("room", json!({"broadcast": {"self": true}})).await;
    clerk.say("room", "for the shop").await;
    clerk.hear("room", "for the shop").await;
    clerk.track("room", json!({})).await;
    clerk.presence_diff("room").await;

    teller.say("room", "for the bank").await;
    teller.hear("room", "for the bank").await;
    teller.join("room", json!({"presence": {"enabled": true}})).await;
    assert_eq!(teller.presence_state("room").await, json!({}));
    clerk.expect_quiet().await;

    let borrowed = teller.try_join("other", json!({"config": {}, "access_token": shop.key})).await;
    assert_eq!(borrowed, Err("JwtSignatureError: Failed to validate JWT signature".into()));
}
