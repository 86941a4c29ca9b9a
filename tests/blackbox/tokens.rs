//! A channel's token: its faults, its expiry and its refresh.

use belfry_test_support::{Dev, Frame, Socket, claims, note, now, sign, sign_with, topic};
use serde_json::json;

const NOT_A_JWT: &str = "The token provided is not a valid JWT";

/// In seconds. A short token must still outlive a few joins on a loaded machine.
const SHORT_LIFE: u64 = 4;

async fn join_with(socket: &mut Socket, name: &str, token: &str) -> Result<(), String> {
    let config = json!({"broadcast": {"self": true}});
    socket.try_join(name, json!({"config": config, "access_token": token})).await
}

#[track_caller]
fn seconds_ago(message: &str) -> u64 {
    let seconds = message
        .strip_prefix("Token has expired ")
        .and_then(|rest| rest.strip_suffix(" seconds ago"));
    seconds.expect(message).parse().unwrap()
}

#[tokio::test]
async fn each_fault_has_its_words_at_the_handshake_the_join_and_the_refresh() {
    let dev = Dev::with_flags(&["--jwt-claim-validators", r#"{"iss": "us"}"#]).await;
    let tenant = &dev.tenant;
    let malformed = ("MalformedJWT", NOT_A_JWT);
    let incomplete = ("InvalidJWTToken", "Fields `role` and `exp` are required in JWT");
    let forged = ("JwtSignatureError", "Failed to validate JWT signature");
    let unsigned = (
        "JwtSignerError",
        "Failed to generate JWT signer, check your JWT secret or JWKS configuration",
    );
    let mut socket = tenant.connect().await;
    for (token, (code, text)) in [
        ("junk".into(), malformed),
        (format!("Bearer%20{}", tenant.key), malformed),
        (tenant.token(json!({"exp": "soon"})), malformed),
        (tenant.token(json!({"iat": "today"})), malformed),
        (tenant.token(json!({"nbf": now() + 600})), malformed),
        (tenant.token(json!({"iss": "them"})), malformed),
        (sign(&claims(), "another secret"), forged),
        (sign_with(&json!({"alg": "none"}), &claims(), |_| vec![0]), unsigned),
        (sign(&json!({"role": "anon"}), &tenant.secret), incomplete),
        (sign(&json!({"exp": now() + 600}), &tenant.secret), incomplete),
        (tenant.token(json!({"role": null})), incomplete),
    ] {
        println!("token {token}");
        tenant.with_key(&token).expect_refusal(401, text).await;
        assert_eq!(join_with(&mut socket, "room", &token).await, Err(format!("{code}: {text}")));

        socket.join("room", json!({})).await;
        socket.push("room", "access_token", json!({"access_token": token})).await;
        assert_eq!(socket.ended("room").await, text);
    }
}

#[tokio::test]
async fn a_token_may_be_padded_encoded_or_a_little_early() {
    let dev = Dev::with_flags(&["--jwt-claim-validators", r#"{"iss": "us"}"#]).await;
    let mut socket = dev.tenant.connect().await;
    for token in [
        format!(" {}\n", dev.tenant.key),
        dev.tenant.key.replace('.', "%2E"),
        dev.tenant.token(json!({"exp": now() as f64 + 600.5})),
        dev.tenant.token(json!({"nbf": now() + 20})),
        dev.tenant.token(json!({"iss": "us", "aud": "anyone"})),
    ] {
        assert_eq!(join_with(&mut socket, "room", &token).await, Ok(()), "{token}");
    }
}

#[tokio::test]
async fn a_token_that_has_expired_is_refused_and_interrupts_a_refresh() {
    let dev = Dev::start().await;
    let expired = dev.tenant.token(json!({"exp": now() - 100}));
    dev.tenant.with_key(&expired).expect_refusal(401, "Token has expired").await;
    let this_second = dev.tenant.token(json!({"exp": now()}));
    dev.tenant.with_key(&this_second).expect_refusal(401, "Token has expired").await;

    let mut socket = dev.tenant.joined("room", json!({})).await;
    socket.push("room", "access_token", json!({"access_token": expired})).await;
    assert!(seconds_ago(&socket.interrupted("room").await) >= 100);

    let reason = join_with(&mut socket, "room", &expired).await.unwrap_err();
    assert!(seconds_ago(reason.strip_prefix("InvalidJWTToken: ").expect(&reason)) >= 100);
}

#[tokio::test]
async fn expiry_interrupts_a_channel_unless_its_token_was_refreshed() {
    let dev = Dev::start().await;
    let expires = now() + SHORT_LIFE;
    let short = dev.tenant.token(json!({"exp": expires}));
    let mut socket = dev.tenant.with_key(&short).connect().await;

    socket.join("refreshed", json!({"broadcast": {"self": true}})).await;
    let fresh = dev.tenant.token(json!({"role": "authenticated", "sub": "ann"}));
    socket.push("refreshed", "access_token", json!({"access_token": fresh})).await;

    // None of these is a refresh, so this channel keeps the socket's token.
    join_with(&mut socket, "stale", "sb_publishable_abc").await.unwrap();
    for ignored in [json!("sb_secret_abc"), json!(null), json!(5), json!(short)] {
        socket.push("stale", "access_token", json!({"access_token": ignored})).await;
    }

    assert!(seconds_ago(&socket.interrupted("stale").await) <= now() - expires);
    socket.say("refreshed", "alive").await;
    socket.hear("refreshed", "alive").await;

    // The socket outlives its own token, which no longer serves a join.
    let reason = socket.refused_join("stale", json!({})).await;
    assert!(reason.starts_with("InvalidJWTToken: Token has expired"), "{reason}");
    join_with(&mut socket, "stale", &fresh).await.unwrap();
}

#[tokio::test]
async fn an_opaque_key_cannot_open_a_socket() {
    let dev = Dev::start().await;
    for key in ["sb_publishable_abc", "sb_secret_abc"] {
        dev.tenant.with_key(key).expect_refusal(401, NOT_A_JWT).await;
    }
}

#[tokio::test]
async fn a_socket_is_closed_if_its_interrupted_channel_neither_rejoins_nor_leaves() {
    let dev = Dev::with_timings("rejoin=1500").await;
    let expired = json!({"access_token": dev.tenant.token(json!({"exp": 1}))});
    let interrupted = async || {
        let mut socket = dev.tenant.joined("room", json!({})).await;
        socket.push("room", "access_token", expired.clone()).await;
        socket.interrupted("room").await;
        socket
    };
    let mut rejoiner = interrupted().await;
    rejoiner.join("room", json!({})).await;
    let mut leaver = interrupted().await;
    leaver.push("room", "phx_leave", json!({})).await;
    assert_eq!(leaver.next().await.payload()["status"], "ok");

    // The last to be interrupted, so the others' time has run out too.
    assert_ne!(interrupted().await.expect_close(1012).await, "");
    rejoiner.expect_quiet().await;
    leaver.expect_quiet().await;
}

#[tokio::test]
async fn kotlin_gets_no_error_for_a_push_that_crosses_its_channels_interruption() {
    let dev = Dev::start().await;
    let mut socket = dev.tenant.connect_named("supabase-kt/3.7.0").await;
    socket.join("room", json!({})).await;
    let expired = json!({"access_token": dev.tenant.token(json!({"exp": now() - 1}))});
    let push = |event, payload| json!([null, "9", topic("room"), event, payload]);
    let pushes = [push("access_token", expired), push("broadcast", note("late"))];
    socket.send_together(&pushes).await;
    loop {
        match socket.next().await {
            Frame::Close(..) => break,
            frame => assert_eq!(frame.payload()["status"], "ok", "{frame:?}"),
        }
    }
}
