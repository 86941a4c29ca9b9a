//! The cases of `tests/vectors/websocket.json`, as far as a client can observe them.

use belfry_test_support::{Ask, BYTES, Dev, Format, Frame, JSON, Socket, Tenant, kind_3, kind_4};
use reqwest::Url;
use serde_json::{Value, json};

fn vectors() -> Value {
    serde_json::from_str(include_str!("../vectors/websocket.json")).unwrap()
}

/// Prints each name, so that the last one in a failure's output is the case that failed.
fn cases(section: &str) -> impl Iterator<Item = Value> {
    let cases = vectors()[section].as_array().unwrap().clone();
    assert!(!cases.is_empty());
    cases.into_iter().inspect(|case| println!("case {}", case["name"]))
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

fn bytes(hex: &Value) -> Vec<u8> {
    hex::decode(text(hex)).unwrap()
}

fn encoding(of: &Value) -> u8 {
    if of["encoding"] == "json" { JSON } else { BYTES }
}

fn name(topic: &Value) -> &str {
    text(topic).strip_prefix("realtime:").unwrap()
}

#[tokio::test]
async fn decoded_frames_have_their_effect() {
    let dev = Dev::start().await;
    let ok = json!({"status": "ok", "response": {}});
    for case in cases("decode") {
        let format = Format::BOTH.into_iter().find(|format| case["vsn"] == format.vsn()).unwrap();
        let decoded = case.get("message").unwrap_or(&case["push"]);
        let reference = &decoded["ref"];
        let topic = decoded["topic"].as_str().filter(|&topic| topic != "phoenix");
        let topic = topic.unwrap_or("realtime:room");
        let join_ref = Some(&decoded["join_ref"]).filter(|it| !it.is_null() && *it != "");
        let join_ref = join_ref.cloned().unwrap_or(json!("1"));

        // With `self` and `ack`, a broadcast shows its sender all that was read of it.
        let mut socket = dev.tenant.connect_as(format).await;
        let config = json!({"config": {"broadcast": {"self": true, "ack": true}}});
        socket.send(json!([join_ref, "join", topic, "phx_join", config])).await;
        socket.payload_of(json!([join_ref, "join", topic, "phx_reply"])).await;
        match case["text"].as_str() {
            Some(text) => socket.send_raw(text).await,
            None => socket.send_raw(bytes(&case["hex"])).await,
        }

        let reply = json!([join_ref, reference, topic, "phx_reply", ok]);
        let close = json!([join_ref, join_ref, topic, "phx_close", {}]);
        match case["error"].as_str().or(decoded["event"].as_str()).unwrap_or("kind 3") {
            "malformed" => socket.expect_quiet().await,
            "invalid_payload" => {
                let error = json!({"status": "error", "response": {"error": "invalid_payload"}});
                socket.expect(json!([join_ref, "2", topic, "phx_reply", error])).await;
                socket.expect_quiet().await;
            }
            "heartbeat" => {
                socket.expect(json!([null, reference, "phoenix", "phx_reply", ok])).await
            }
            "phx_leave" => {
                socket.expect(reply).await;
                socket.expect(close).await;
            }
            "presence" => {
                socket.expect(reply).await;
                let diff = socket.presence_diff("room").await;
                let entry = diff["joins"].as_object().unwrap().values().next().unwrap();
                assert_eq!(entry["metas"][0]["mood"], decoded["payload"]["payload"]["mood"]);
                // Or the next case could see this entry go.
                socket.send(json!([join_ref, reference, topic, "phx_leave", {}])).await;
                socket.drain().await;
            }
            "access_token" => {
                let error = socket.payload_of(json!([join_ref, null, topic, "system"])).await;
                assert_eq!(error["message"], "The token provided is not a valid JWT");
                socket.expect(close).await;
            }
            "broadcast" => {
                socket.expect(json!([null, null, topic, "broadcast", decoded["payload"]])).await;
                socket.expect(reply).await;
            }
            "kind 3" => {
                let (event, payload) = (&decoded["user_event"], bytes(&decoded["payload_hex"]));
                socket.expect_frame(kind_4(topic, text(event), encoding(decoded), &payload)).await;
                socket.expect(reply).await;
            }
            other => panic!("no effect is known for {other}"),
        }
    }
}

#[tokio::test]
async fn broadcasts_are_converted_for_each_format() {
    let dev = Dev::start().await;
    // Only rows of a database carry metadata.
    for case in cases("convert").filter(|case| case["framed"]["meta"].is_null()) {
        let (room, framed) = (name(&case["topic"]), &case["framed"]);
        let mut readers =
            [open(&dev.tenant, Format::V1, room).await, open(&dev.tenant, Format::V2, room).await];
        if let Some(payload) = case.get("text_payload") {
            for format in Format::BOTH {
                let mut sender = open(&dev.tenant, format, room).await;
                sender.push(room, "broadcast", payload.clone()).await;
                expect_converted(&mut readers, &case).await;
            }
            continue;
        }

        let (event, payload) = (text(&framed["user_event"]), bytes(&framed["payload_hex"]));
        if event.len() <= 255 {
            let mut sender = open(&dev.tenant, Format::V2, room).await;
            let fields = ["1", "2", text(&case["topic"]), event, ""];
            sender.send_raw(kind_3(fields, encoding(framed), &payload)).await;
            expect_converted(&mut readers, &case).await;
        }

        let mut url = Url::parse("http://belfry.test/api/broadcast").unwrap();
        url.path_segments_mut().unwrap().extend([room, "events", event]);
        let subtype = if encoding(framed) == JSON { "json" } else { "octet-stream" };
        let post =
            dev.tenant.post(url.path()).header("content-type", format!("application/{subtype}"));
        post.body(payload).ask().await.assert_empty(202);
        expect_converted(&mut readers, &case).await;
    }
}

async fn open(tenant: &Tenant, format: Format, room: &str) -> Socket {
    let mut socket = tenant.connect_as(format).await;
    socket.join(room, json!({})).await;
    socket
}

async fn expect_converted([v1, v2]: &mut [Socket; 2], case: &Value) {
    match case.get("v2_hex") {
        Some(hex) => v2.expect_frame(Frame::Binary(bytes(hex))).await,
        None => v2.expect_frame(Frame::Text(case["v2"].clone())).await,
    }
    if case["v1"].is_null() {
        assert!(v1.next().await.payload()["message"].as_str().unwrap().contains("was skipped"));
    } else {
        v1.expect_frame(Frame::Text(case["v1"].clone())).await;
    }
    v1.expect_quiet().await;
}

#[tokio::test]
async fn joins_are_refused_or_configured() {
    let dev = Dev::start().await;
    let defaults = vectors()["join_defaults"].clone();
    for mut case in cases("join") {
        let mut config = defaults.clone();
        for (key, value) in case["config"].as_object().into_iter().flatten() {
            config[key] = value.clone();
        }
        // Only the token that should count is made a real one.
        for value in case["payload"].as_object_mut().into_iter().flat_map(|it| it.values_mut()) {
            if value.is_string() && *value == config["token"] {
                *value = json!(dev.tenant.key);
            }
        }
        let mut socket = dev.tenant.connect().await;
        if case["refused"] == "unmatched topic" {
            socket.send(json!(["1", "1", case["topic"], "phx_join", case["payload"]])).await;
            let reply = socket.payload_of(json!([null, "1", case["topic"], "phx_reply"])).await;
            assert_eq!(reply, json!({"status": "error", "response": {"reason": case["refused"]}}));
            continue;
        }

        let outcome = socket.try_join(name(&case["topic"]), case["payload"].clone()).await;
        let needs_database = config["postgres_changes"] != json!([]) || config["private"] == true;
        let unserved = needs_database.then_some("UnableToConnectToProject: ");
        match case["refused"].as_str().or(unserved) {
            Some(prefix) if prefix.ends_with(": ") => {
                assert!(outcome.as_ref().is_err_and(|it| it.starts_with(prefix)), "{outcome:?}");
            }
            // A private channel's database is asked before its replay is read.
            Some(_) if case["payload"]["config"]["private"] == true => assert!(outcome.is_err()),
            Some(reason) => assert_eq!(outcome, Err(reason.into())),
            None => {
                assert_eq!(outcome, Ok(()));
                expect_configured(&mut socket, name(&case["topic"]), &config).await;
            }
        }
    }
}

async fn expect_configured(socket: &mut Socket, room: &str, config: &Value) {
    if config["presence_enabled"] == true {
        assert_eq!(socket.presence_state(room).await, json!({}));
    }
    let reference = socket.say(room, "hello").await;
    if config["self"] == true {
        socket.hear(room, "hello").await;
    }
    if config["ack"] == true {
        assert_eq!(socket.reply_to(room, &reference).await["status"], "ok");
    }

    socket.track(room, json!({})).await;
    let diff = socket.presence_diff(room).await;
    let key = diff["joins"].as_object().unwrap().keys().next().unwrap();
    match config["presence_key"].as_str() {
        Some(expected) => assert_eq!(key, expected),
        None => assert_eq!(key.split('-').map(str::len).collect::<Vec<_>>(), [8, 4, 4, 4, 12]),
    }
    socket.leave(room).await;
}
