//! `belfry listen`, `send` and `token`, and what all client commands share.

use std::process::Command;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use belfry_test_support::{Admin, BYTES, Dev, JSON, Process, belfry, kind_4, now, run};
use rustix::process::Signal;
use serde_json::{Value, json};

async fn listening(command: &mut Command) -> Process {
    let mut process = Process::spawn(command);
    process.until("the join", |it| it.log().contains("Listening").then_some(())).await;
    process
}

fn parsed(json: &str) -> Value {
    serde_json::from_str(json).expect(json)
}

#[tokio::test]
async fn listen_prints_a_line_for_each_arrival() {
    let dev = Dev::start().await;
    let mut for_scripts =
        listening(&mut dev.client(&["listen", "room", "--count", "4", "--json"])).await;
    let mut for_people = listening(&mut dev.client(&["listen", "room", "--count", "1"])).await;
    let mut ann = dev.tenant.joined("room", json!({"presence": {"key": "ann"}})).await;
    ann.say("room", "hello").await;
    ann.push_binary("room", JSON, b"{\n\"a\": 1}").await;
    ann.push_binary("room", BYTES, &[0, 255]).await;
    ann.track("room", json!({"mood": "ok"})).await;
    let diff = ann.presence_diff("room").await;

    let lines: Vec<_> = for_scripts.outcome().await.success().lines().map(parsed).collect();
    let expected = [
        json!({"type": "broadcast", "event": "note", "payload": {"text": "hello"}}),
        json!({"type": "broadcast", "event": "blob", "payload": {"a": 1}}),
        json!({"type": "broadcast", "event": "blob", "payload_hex": "00ff"}),
        json!({"type": "presence", "event": "diff", "payload": diff}),
    ];
    assert_eq!(lines, expected);
    let line = for_people.outcome().await.success();
    assert!(line.contains("note") && line.ends_with("{\"text\":\"hello\"}\n"), "{line}");
}

#[tokio::test]
async fn listen_fails_with_the_reason_when_it_is_refused_or_cut_off() {
    let dev = Dev::start().await;
    let bad_key = run(&mut dev.client(&["listen", "room", "--key", "junk"])).await;
    bad_key.assert_complains_of(&["not a valid JWT"]);
    let binding = run(&mut dev.client(&["listen", "room", "--table", "public.todos"])).await;
    binding.assert_complains_of(&["UnableToConnectToProject"]);

    let mut listener = listening(&mut dev.client(&["listen", "room"])).await;
    dev.stop(Signal::TERM).await;
    let outcome = listener.outcome().await;
    assert!(!outcome.status.success() && outcome.stderr.contains("closed"), "{outcome:?}");
}

#[tokio::test]
async fn send_broadcasts_by_the_directory_or_by_url_and_key() {
    let dev = Dev::start().await;
    let mut ann = dev.tenant.joined("a/b", json!({})).await;

    run(&mut dev.client(&["send", "a/b", "moved", r#"{"x": 1.50}"#])).await.success();
    ann.expect_frame(kind_4("realtime:a/b", "moved", JSON, br#"{"x": 1.50}"#)).await;

    let mut command = belfry(&["send", "a/b", "ping", "--json", "--url", &dev.url]);
    let report = run(command.env("BELFRY_KEY", &dev.tenant.key)).await.success();
    assert_eq!(parsed(&report)["sent"], true);
    ann.expect_frame(kind_4("realtime:a/b", "ping", JSON, b"{}")).await;
}

#[tokio::test]
async fn send_fails_with_the_reason() {
    let dev = Dev::start().await;
    for (args, word) in [
        (&["send", "room", "e", "{oops"][..], "JSON"),
        (&["send", "room", "e", "--key", "junk"], "Unauthorized"),
        (&["send", "room", "e", "--private"], "database"),
    ] {
        run(&mut dev.client(args)).await.assert_complains_of(&[word]);
    }
    run(&mut belfry(&["send", "room", "e"])).await.assert_complains_of(&["dev.json"]);
}

fn claims_of(token: &str) -> Value {
    let claims = URL_SAFE_NO_PAD.decode(token.split('.').nth(1).unwrap()).unwrap();
    serde_json::from_slice(&claims).unwrap()
}

#[tokio::test]
async fn token_mints_what_the_server_accepts() {
    let dev = Dev::start().await;
    let mint = async |command: &mut Command| run(command).await.success().trim_end().to_owned();
    for (args, role, sub) in [
        (&["token"][..], "anon", None),
        (&["token", "--sub", "ann"], "authenticated", Some("ann")),
        (&["token", "--role", "editor"], "editor", None),
    ] {
        let token = mint(&mut dev.client(args)).await;
        let claims = claims_of(&token);
        assert_eq!((claims["role"].as_str(), claims["sub"].as_str()), (Some(role), sub));
        dev.tenant.with_key(&token).joined("room", json!({})).await;
    }

    let token = mint(&mut dev.client(&["token", "--admin"])).await;
    dev.tenant.with_key(&token).expect_refusal(401, "Failed to validate JWT signature").await;
    Admin { url: dev.admin.url.clone(), token }.get("dev").await.assert_status(200);

    let shop = dev.add_tenant("shop", json!({})).await;
    let mut command = belfry(&["token", "--json", "--expires-in", "600"]);
    let minted = parsed(&mint(command.env("BELFRY_JWT_SECRET", &shop.secret)).await);
    let token = minted["token"].as_str().unwrap();
    assert!(claims_of(token)["exp"].as_u64().unwrap() <= now() + 600);
    shop.with_key(token).joined("room", json!({})).await;

    run(&mut belfry(&["token"])).await.assert_complains_of(&["BELFRY_JWT_SECRET"]);
}

#[tokio::test]
async fn a_command_gives_up_on_a_frozen_server() {
    let mut dev = Dev::start().await;
    dev.process.signal(Signal::STOP);
    run(&mut dev.client(&["cluster", "status"])).await.assert_complains_of(&["does not answer"]);
}
