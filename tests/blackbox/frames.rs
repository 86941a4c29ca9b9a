//! The life of a channel on the wire: joins, leaves, refs, and frames that make no sense.

use belfry_test_support::{Dev, Format, Frame, note};
use serde_json::{Value, json};
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::protocol::CloseFrame;
use tokio_tungstenite::tungstenite::protocol::frame::Frame as Fragment;
use tokio_tungstenite::tungstenite::protocol::frame::coding::{Data, OpCode};

const ROOM: &str = "realtime:room";

fn ok() -> Value {
    json!({"status": "ok", "response": {}})
}

fn joined() -> Value {
    json!({"status": "ok", "response": {"postgres_changes": []}})
}

fn unmatched() -> Value {
    json!({"status": "error", "response": {"reason": "unmatched topic"}})
}

fn with_acks() -> Value {
    json!({"config": {"broadcast": {"ack": true}}})
}

#[tokio::test]
async fn heartbeats_pings_and_closes_are_echoed() {
    let dev = Dev::start().await;
    for format in Format::BOTH {
        let mut socket = dev.tenant.connect_as(format).await;
        for reference in [json!("7"), json!(7), json!(null)] {
            socket.send(json!([null, reference, "phoenix", "heartbeat", {}])).await;
            socket.expect(json!([null, reference, "phoenix", "phx_reply", ok()])).await;
        }
        socket.send_raw(Message::Ping("hello".into())).await;
        socket.expect_frame(Frame::Pong("hello".into())).await;
        let bye = CloseFrame { code: 1000.into(), reason: "bye".into() };
        socket.send_raw(Message::Close(Some(bye))).await;
        socket.expect_close(1000).await;
    }
}

#[tokio::test]
async fn a_channel_that_has_left_hears_nothing_and_is_unmatched() {
    let dev = Dev::start().await;
    let mut bob = dev.tenant.joined("room", json!({"broadcast": {"ack": true}})).await;
    for format in Format::BOTH {
        let mut ann = dev.tenant.connect_as(format).await;
        ann.join("room", json!({})).await;
        ann.push("room", "an event that nobody knows", json!({})).await;
        ann.leave("room").await;

        bob.call_ok("room", "broadcast", note("too late")).await;
        let reference = ann.say("room", "still here?").await;
        ann.expect(json!([null, reference, ROOM, "phx_reply", unmatched()])).await;

        let reference = ann.push("room", "phx_leave", json!({})).await;
        let reply = ann.next().await;
        assert_eq!((reply.reference(), reply.payload()), (&json!(reference), &ok()));
        ann.expect_quiet().await;
    }
}

#[tokio::test]
async fn a_stale_join_ref_may_push_but_not_leave() {
    let dev = Dev::start().await;
    for format in Format::BOTH {
        let mut socket = dev.tenant.connect_as(format).await;
        socket.send(json!(["J", "a", ROOM, "phx_join", with_acks()])).await;
        socket.expect(json!(["J", "a", ROOM, "phx_reply", joined()])).await;

        socket.send(json!(["stale", "b", ROOM, "phx_leave", {}])).await;
        for join_ref in [json!("stale"), json!(null)] {
            socket.send(json!([join_ref, "c", ROOM, "broadcast", note("hi")])).await;
            socket.expect(json!(["J", "c", ROOM, "phx_reply", ok()])).await;
        }

        socket.send(json!([null, "d", ROOM, "phx_leave", {}])).await;
        socket.expect(json!(["J", "d", ROOM, "phx_reply", ok()])).await;
        socket.expect(json!(["J", "J", ROOM, "phx_close", {}])).await;
    }
}

#[tokio::test]
async fn the_ref_of_a_join_stands_in_for_its_missing_join_ref() {
    let dev = Dev::start().await;
    let mut socket = dev.tenant.connect().await;
    let config = json!({"config": {"presence": {"enabled": true}}});
    socket.send(json!([null, "a", ROOM, "phx_join", config])).await;
    socket.expect(json!([null, "a", ROOM, "phx_reply", joined()])).await;
    socket.expect(json!(["a", null, ROOM, "presence_state", {}])).await;

    socket.send(json!([null, "b", ROOM, "phx_leave", {}])).await;
    socket.expect(json!(["a", "b", ROOM, "phx_reply", ok()])).await;
    socket.expect(json!([null, null, ROOM, "phx_close", {}])).await;
}

#[tokio::test]
async fn a_second_join_replaces_the_first_without_a_close() {
    let dev = Dev::start().await;
    let mut ann = dev.tenant.joined("room", json!({"broadcast": {"ack": true}})).await;
    ann.join("room", json!({"broadcast": {"self": true}})).await;

    // One copy and no ack: only the second channel is left.
    ann.say("room", "once").await;
    ann.hear("room", "once").await;
    ann.expect_quiet().await;

    ann.refused_join("room", json!("no object")).await;
    let reference = ann.say("room", "never").await;
    ann.expect(json!([null, reference, ROOM, "phx_reply", unmatched()])).await;
}

#[tokio::test]
async fn messages_right_behind_a_join_wait_for_it() {
    let dev = Dev::start().await;
    let mut bob = dev.tenant.joined("room", json!({})).await;
    for format in Format::BOTH {
        let mut ann = dev.tenant.connect_as(format).await;
        ann.send_together(&[
            json!(["J", "a", ROOM, "phx_join", with_acks()]),
            json!(["J", "b", ROOM, "broadcast", note("eager")]),
            json!(["J", "c", ROOM, "phx_leave", {}]),
        ])
        .await;
        ann.expect(json!(["J", "a", ROOM, "phx_reply", joined()])).await;
        ann.expect(json!(["J", "b", ROOM, "phx_reply", ok()])).await;
        ann.expect(json!(["J", "c", ROOM, "phx_reply", ok()])).await;
        ann.expect(json!(["J", "J", ROOM, "phx_close", {}])).await;
        bob.hear("room", "eager").await;
    }
}

#[tokio::test]
async fn messages_right_behind_a_refused_join_go_nowhere() {
    let dev = Dev::start().await;
    let mut bob = dev.tenant.joined("room", json!({})).await;
    let mut ann = dev.tenant.connect().await;
    ann.send_together(&[
        json!(["J", "a", ROOM, "phx_join", {"config": {}, "access_token": "junk"}]),
        json!(["J", "b", ROOM, "broadcast", note("sneaked in")]),
    ])
    .await;
    assert_eq!(ann.payload_of(json!(["J", "a", ROOM, "phx_reply"])).await["status"], "error");
    ann.expect(json!([null, "b", ROOM, "phx_reply", unmatched()])).await;
    bob.expect_quiet().await;
}

#[tokio::test]
async fn malformed_frames_are_dropped_and_the_channel_lives_on() {
    let dev = Dev::start().await;
    for format in Format::BOTH {
        let mut socket = dev.tenant.connect_as(format).await;
        socket.join("room", json!({"broadcast": {"self": true}})).await;
        for text in ["null", "7", "[]", "{}", r#"["1","2",3,4,{}]"#, &"[".repeat(100_000)] {
            socket.send_raw(text).await;
        }
        socket.send_raw(vec![3, 255, 255, 255, 255, 255, 1]).await;
        socket.say("room", "alive").await;
        socket.hear("room", "alive").await;
    }
}

#[tokio::test]
async fn a_message_may_come_in_fragments() {
    let dev = Dev::start().await;
    let mut socket = dev.tenant.connect().await;
    let fragment = |text: &'static str, data, is_last| {
        Message::Frame(Fragment::message(text, OpCode::Data(data), is_last))
    };
    socket.send_raw(fragment(r#"[null,"1","phoe"#, Data::Text, false)).await;
    socket.send_raw(Message::Ping("between".into())).await;
    socket.expect_frame(Frame::Pong("between".into())).await;
    socket.send_raw(fragment(r#"nix","heartbeat",{}]"#, Data::Continue, true)).await;
    socket.expect(json!([null, "1", "phoenix", "phx_reply", ok()])).await;
}

#[tokio::test]
async fn a_message_over_five_million_bytes_closes_its_socket_alone() {
    let dev = Dev::start().await;
    let (mut whole, mut in_parts) = (dev.tenant.connect().await, dev.tenant.connect().await);
    whole.send_raw(vec![0; 5_000_000]).await;
    whole.expect_quiet().await;
    whole.send_raw(vec![0; 5_000_001]).await;
    whole.expect_close(1009).await;

    in_parts.expect_quiet().await;
    for data in [Data::Binary, Data::Continue] {
        let half = Fragment::message(vec![0; 2_500_001], OpCode::Data(data), false);
        in_parts.send_raw(Message::Frame(half)).await;
    }
    in_parts.expect_close(1009).await;
}
