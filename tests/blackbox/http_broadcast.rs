//! The two broadcast routes: what they deliver, and what they refuse.

use belfry_test_support::{Answer, Ask, BYTES, Dev, JSON, Tenant, kind_4, note};
use serde_json::{Value, json};

const TOO_LARGE: &str = "Payload size exceeds tenant limit";

async fn batch(tenant: &Tenant, messages: Value) -> Answer {
    tenant.post("/api/broadcast").json(&json!({"messages": messages})).ask().await
}

fn message(topic: &str, text: &str) -> Value {
    json!({"topic": topic, "event": "note", "payload": {"text": text}})
}

#[tokio::test]
async fn a_batch_arrives_in_order_as_text_with_its_ids() {
    let dev = Dev::start().await;
    let mut ann = dev.tenant.joined("a", json!({})).await;
    ann.join("b", json!({})).await;
    let with_id =
        json!({"topic": "a", "event": "note", "payload": {"text": "4"}, "id": "x", "other": 1});
    let messages = json!([message("a", "1"), message("b", "2"), message("nobody", "3"), with_id]);
    batch(&dev.tenant, messages).await.assert_empty(202);

    ann.hear("a", "1").await;
    ann.hear("b", "2").await;
    let mut last = note("4");
    last["meta"] = json!({"id": "x"});
    ann.expect(json!([null, null, "realtime:a", "broadcast", last])).await;
}

#[tokio::test]
async fn a_batch_with_any_fault_is_refused_whole() {
    let dev = Dev::start().await;
    let shop = dev.add_tenant("shop", json!({"max_payload_size_in_kb": 1})).await;
    let mut ann = shop.joined("room", json!({})).await;
    let errors = |messages| json!({"errors": {"messages": messages}});
    let (blank, invalid) = (json!(["can't be blank"]), json!(["is invalid"]));

    let listless = shop.post("/api/broadcast").json(&json!({})).ask().await;
    listless.assert_json(422, errors(blank.clone()));
    for (messages, error) in [(json!([]), &blank), (json!("x"), &invalid), (json!([1]), &invalid)] {
        batch(&shop, messages).await.assert_json(422, errors(error.clone()));
    }
    for (field, value, error) in [
        ("topic", json!(" "), &blank),
        ("topic", json!(5), &invalid),
        ("event", json!(null), &blank),
        ("payload", json!(null), &blank),
        ("payload", json!([1]), &invalid),
        ("payload", json!({"a": "x".repeat(1500)}), &json!([TOO_LARGE])),
        ("private", json!("maybe"), &invalid),
    ] {
        let mut bad = message("room", "bad");
        bad[field] = value;
        let answer = batch(&shop, json!([message("room", "good"), bad])).await;
        answer.assert_json(422, errors(json!([{}, {field: error}])));
    }

    batch(&shop, json!([message("room", "first")])).await.assert_empty(202);
    ann.hear("room", "first").await;
}

#[tokio::test]
async fn a_single_broadcast_passes_its_body_through_untouched() {
    let dev = Dev::start().await;
    let mut ann = dev.tenant.joined("a/b c", json!({})).await;
    let (json, bytes) = (Some("application/json"), Some("application/octet-stream"));
    for (content_type, body, encoding, delivered) in [
        (json, r#"{ "n": 1.50 }"#, JSON, None),
        (json, "[1]", JSON, None),
        (json, r#"{"private": true, "_binary": "x"}"#, JSON, None),
        (json, "", JSON, Some("{}")),
        (Some("application/json; charset=utf-8"), "7", JSON, None),
        (None, r#"{"a": 1}"#, JSON, None),
        (bytes, "{not json", BYTES, None),
        (bytes, "", BYTES, None),
    ] {
        let mut post = dev.tenant.post("/api/broadcast/a%2Fb%20c/events/x%2Fy?private=yes");
        if let Some(content_type) = content_type {
            post = post.header("content-type", content_type);
        }
        post.body(body).ask().await.assert_empty(202);
        let payload = delivered.unwrap_or(body).as_bytes();
        ann.expect_frame(kind_4("realtime:a/b c", "x/y", encoding, payload)).await;
    }
}

#[tokio::test]
async fn a_single_broadcast_is_refused_for_its_type_its_size_or_persisting_in_public() {
    let dev = Dev::start().await;
    dev.admin.delete("dev").await;
    let shop = dev.add_tenant("shop", json!({"max_payload_size_in_kb": 1})).await;
    let mut ann = shop.joined("room", json!({})).await;
    let route = "/api/broadcast/room/events/blob";

    // Even before the tenant is looked for.
    let plain = dev.tenant.post(route).header("content-type", "text/plain").body("hi").ask().await;
    let advice = "Unsupported Media Type. Use application/json or application/octet-stream";
    plain.assert_json(415, json!({"error": advice}));

    let persisted = shop.post(&format!("{route}?persist=true")).ask().await;
    let error = json!({"persist": ["can only be used on private channels"]});
    persisted.assert_json(422, json!({"errors": error}));

    let bytes = |size| {
        shop.post(route).header("content-type", "application/octet-stream").body(vec![0; size])
    };
    bytes(1501).ask().await.assert_json(422, json!({"errors": {"payload": [TOO_LARGE]}}));
    bytes(1500).ask().await.assert_empty(202);
    ann.hear_numbered("room", 0, 1500).await;
}
