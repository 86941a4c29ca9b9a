//! The cases of `tests/vectors/websocket.json`, and properties of the codecs.

use belfry_shared::jwt::{ClaimValidators, Keyring, unix_now};
use belfry_testing::{Received, cases, received, seeded, vectors};
use proptest::prelude::*;
use serde_json::value::to_raw_value;
use serde_json::{Value, json};

use crate::inbound::RawRef;
use crate::*;

fn hex_of(value: &Value) -> Vec<u8> {
    hex::decode(value.as_str().unwrap()).unwrap()
}

fn parsed(json: &str) -> Value {
    serde_json::from_str(json).unwrap()
}

fn reference(value: &Value) -> Ref {
    RawRef::Json(&to_raw_value(value).unwrap()).to_ref()
}

/// A decoded message, as the vectors write it.
fn describe(message: Option<Inbound>) -> (&'static str, Value) {
    let Some(Inbound { join_ref, reference, topic, push }) = message else {
        return ("error", json!("malformed"));
    };
    let [join_ref, reference] = [join_ref, reference].map(|raw| parsed(raw.to_ref().json()));
    match push {
        Push::Event { event, payload } => (
            "message",
            json!({"join_ref": join_ref, "ref": reference, "topic": topic, "event": event,
                   "payload": payload}),
        ),
        Push::Binary { event, metadata, encoding, payload } => {
            match Broadcast::framed(event, encoding, payload) {
                Err(fault) => ("error", json!(fault.code())),
                Ok(_) => (
                    "push",
                    json!({"join_ref": join_ref, "ref": reference, "topic": topic,
                           "user_event": event, "metadata": metadata,
                           "encoding": format!("{encoding:?}").to_lowercase(),
                           "payload_hex": hex::encode(payload)}),
                ),
            }
        }
    }
}

#[test]
fn decode_vectors() {
    for (name, case) in cases("decode") {
        let format = Format::from_vsn(case["vsn"].as_str().unwrap()).unwrap();
        let (key, found) = match case["text"].as_str() {
            Some(text) => describe(Inbound::from_text(format, text)),
            None => describe(Inbound::from_binary(format, &hex_of(&case["hex"]))),
        };
        assert_eq!(found, case[key], "{name}");
    }
}

#[test]
fn encode_vectors() {
    for (name, case) in cases("encode") {
        let message = &case["message"];
        for (format, key) in [(Format::V1, "v1"), (Format::V2, "v2")] {
            let envelope = Envelope {
                format,
                join_ref: &reference(&message["join_ref"]),
                reference: &reference(&message["ref"]),
                topic: message["topic"].as_str().unwrap(),
                event: message["event"].as_str().unwrap(),
            };
            let frame = envelope.frame(&message["payload"].to_string());
            assert_eq!(received(&frame), [Received::Text(case[key].clone())], "{name}");
        }
    }
}

#[test]
fn convert_vectors() {
    for (name, case) in cases("convert") {
        let topic = Topic { path: case["topic"].as_str().unwrap().into(), is_private: false };
        let framed = &case["framed"];
        let broadcast = match framed["user_event"].as_str() {
            None => Broadcast::text(&to_raw_value(&case["text_payload"]).unwrap()).unwrap(),
            Some(event) => Broadcast::Framed {
                event: event.into(),
                meta: framed["meta"]
                    .as_object()
                    .map_or("".into(), |_| framed["meta"].to_string().into()),
                encoding: if framed["encoding"] == "json" {
                    Encoding::Json
                } else {
                    Encoding::Bytes
                },
                payload: hex_of(&framed["payload_hex"]).into(),
            },
        };
        let sent = |format| {
            let mut out = Vec::new();
            let is_carried = broadcast.append(&mut out, format, &topic);
            // Otherwise it is word of that.
            if is_carried { received(&out) } else { Vec::new() }
        };
        let text =
            |json: &Value| Vec::from_iter((!json.is_null()).then(|| Received::Text(json.clone())));
        assert_eq!(sent(Format::V1), text(&case["v1"]), "{name}");
        match case.get("v2_hex") {
            Some(hex) => assert_eq!(sent(Format::V2), [Received::Binary(hex_of(hex))], "{name}"),
            None => assert_eq!(sent(Format::V2), text(&case["v2"]), "{name}"),
        }
    }
}

/// A join's config, as the vectors write it.
fn join_config(case: &Value) -> Result<Value, Refusal> {
    let payload = to_raw_value(&case["payload"]).unwrap();
    let join = JoinRequest::parse(case["topic"].as_str().unwrap(), &payload)?;
    // The other tokens are placeholders.
    if let Some(token @ "") = join.token.as_deref() {
        let keyring = Keyring::new(Some("secret"), None);
        keyring.verify(token, &ClaimValidators::default(), unix_now()).map_err(Refusal::Token)?;
    }
    Ok(json!({
        "private": join.is_private,
        "self": join.hears_self,
        "ack": join.wants_acks,
        "replay": join.replay?.map(|replay| json!({"since": replay.since_ms, "limit": replay.limit})),
        "replication_ready": join.wants_replication_ready,
        "presence_enabled": join.presence == PresenceOption::Enabled,
        "presence_key": join.presence_key,
        "postgres_changes": join.bindings.as_sent().map(|(_, entry)| entry).collect::<Vec<_>>(),
        "wait_ms": join.wait.map(|wait| wait.as_millis()),
        "legacy": join.bindings.is_legacy,
        "token": join.token,
    }))
}

#[test]
fn join_vectors() {
    for (name, case) in cases("join") {
        let found = join_config(&case).map_err(|refusal| refusal.to_string());
        match case["refused"].as_str() {
            Some(prefix) if prefix.ends_with(": ") => {
                assert!(found.expect_err(&name).starts_with(prefix), "{name}");
            }
            Some(reason) => assert_eq!(found, Err(reason.to_owned()), "{name}"),
            None => {
                let mut expected = vectors()["join_defaults"].as_object().unwrap().clone();
                expected.extend(case["config"].as_object().unwrap().clone());
                assert_eq!(found, Ok(expected.into()), "{name}");
            }
        }
    }
}

#[test]
fn only_two_releases_of_the_protocol_are_known() {
    assert_eq!(Format::from_vsn("1.0.7"), Some(Format::V1));
    assert_eq!(Format::from_vsn("2.0.0"), Some(Format::V2));
    for vsn in ["", "2", "2.0", "2.0.x", "1.1.0", "3.0.0"] {
        assert_eq!(Format::from_vsn(vsn), None, "{vsn}");
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_topic_event_and_payload_survive_the_trip_to_format_1(
        name in any::<String>(), event in any::<String>(), text in any::<String>(),
    ) {
        let (topic, payload) = (Topic::named(&name, false), json!({"text": text}));
        let broadcast = Broadcast::framed(&event, Encoding::Json, payload.to_string().as_bytes());
        let mut out = Vec::new();
        broadcast.unwrap().append(&mut out, Format::V1, &topic);
        let expected = json!({"topic": topic.path, "event": "broadcast", "ref": null,
                              "payload": {"type": "broadcast", "event": event, "payload": payload}});
        prop_assert_eq!(received(&out), [Received::Text(expected)]);
    }

    #[test]
    fn a_binary_frame_is_malformed_or_wholly_accounted_for(
        lengths in [0..4_u8, 0..4, 0..4, 0..4, 0..2], rest in prop::collection::vec(48..130_u8, 0..16),
    ) {
        let frame = [&[3], &lengths[..], &[0], &rest].concat();
        let fields = usize::from(lengths.iter().sum::<u8>());
        match Inbound::from_binary(Format::V2, &frame) {
            Some(Inbound { push: Push::Binary { payload, .. }, .. }) => {
                prop_assert_eq!(payload, &rest[fields..]);
            }
            _ => prop_assert!(fields > rest.len() || !rest[..fields].is_ascii() || lengths[4] > 0),
        }
    }
}
