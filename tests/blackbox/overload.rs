//! Floods of bad input at a server whose memory and descriptors the kernel caps. Each is refused,
//! and another tenant is served throughout. The `overload` benchmarks time the same cases.

use std::process::Command;

use belfry_test_support::{Ask, Dev, Format, Socket, Tenant, eventually, get, topic, within};
use futures_util::stream::{self, FuturesUnordered, StreamExt};
use serde_json::json;
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

const MB: usize = 1_000_000;
/// An allocation beyond it ends the server.
const CAP_MB: usize = 300;
const OPEN_FILES: usize = 256;
/// Out of reach, so that no timeout can pass for a refusal.
const TIMINGS: &str = "first_request=600000,keep_alive=600000,request_body=600000";

struct Scene {
    dev: Dev,
    rowdy: Tenant,
    good: Tenant,
    bystander: Socket,
}

impl Scene {
    async fn start() -> Self {
        let dir = TempDir::new().unwrap();
        let dev = Dev::command(dir.path());
        let caps = format!("ulimit -d {} && ulimit -n {OPEN_FILES} && exec \"$@\"", CAP_MB * 1000);
        let mut capped = Command::new("/bin/sh");
        capped.env_clear().args(["-c", &caps, "sh"]).arg(dev.get_program()).args(dev.get_args());
        // Each thread's stack counts toward the cap.
        capped.env("TOKIO_WORKER_THREADS", "2");
        capped.args(["--memory-budget-mb", "32", "--timings", TIMINGS]);
        let dev = Dev::launch(&mut capped, dir).await;
        let limits = json!({"max_channels_per_client": 1, "max_joins_per_second": 1_000_000});
        let rowdy = dev.add_tenant("rowdy", limits).await;
        let good = dev.add_tenant("good", json!({})).await;
        let bystander = good.joined("room", json!({})).await;
        Self { dev, rowdy, good, bystander }
    }

    async fn expect_others_served(&mut self) {
        let connect = async || self.good.try_connect(Format::V2).await;
        let mut newcomer = eventually("a newcomer to be let in", connect).await;
        newcomer.join("room", json!({})).await;
        newcomer.say("room", "hello").await;
        self.bystander.hear("room", "hello").await;
    }

    /// A connection that has sent these bytes, or as many as the server took.
    async fn sent(&self, bytes: &[u8]) -> TcpStream {
        let mut stream = TcpStream::connect(self.rowdy.address).await.unwrap();
        let _ = within("the server to read", stream.write_all(bytes)).await;
        stream
    }
}

/// What was read from the first `count` connections that the server closes. The others stay open.
async fn last_words(streams: &mut [TcpStream], count: usize) -> Vec<String> {
    let endings = streams.iter_mut().map(async |stream| {
        let mut words = Vec::new();
        // A reset is an ending too.
        let _ = stream.read_to_end(&mut words).await;
        String::from_utf8(words).unwrap()
    });
    let endings = endings.collect::<FuturesUnordered<_>>().take(count);
    within("connections to be closed", endings.collect()).await
}

#[tokio::test]
async fn oversized_messages_are_refused_and_not_kept() {
    let (mut scene, mut refused) = (Scene::start().await, Vec::new());
    for _ in 0..CAP_MB / 4 {
        let mut socket = scene.rowdy.connect().await;
        socket.send_half_of(10 * MB).await;
        socket.expect_close(1009).await;
        refused.push(socket);
    }
    scene.expect_others_served().await;
}

#[tokio::test]
async fn deep_nesting_is_refused_wherever_json_is_taken() {
    let mut scene = Scene::start().await;
    let nested = format!(r#"{{"a":{}{}}}"#, "[".repeat(400_000), "]".repeat(400_000));
    let mut socket = scene.rowdy.joined("room", json!({"broadcast": {"ack": true}})).await;
    for (event, payload, refusal) in [
        ("broadcast", nested.clone(), "invalid_payload"),
        ("presence", format!(r#"{{"event":"track","payload":{nested}}}"#), "nested too deeply"),
        ("phx_join", nested.clone(), "at most 127 deep"),
    ] {
        socket.send_raw(format!(r#"["1","2","realtime:room","{event}",{payload}]"#)).await;
        let reply = socket.next().await.payload().to_string();
        assert!(reply.contains(refusal), "{reply}");
    }
    let batch = format!(r#"{{"messages":[{{"topic":"room","event":"e","payload":{nested}}}]}}"#);
    scene.rowdy.post("/api/broadcast").body(batch).ask().await.assert_status(422);
    scene.rowdy.post("/api/broadcast/room/events/e").body(nested).ask().await.assert_status(400);
    scene.expect_others_served().await;
}

#[tokio::test]
async fn unfinished_bodies_are_refused_once_they_have_used_up_the_memory_budget() {
    let mut scene = Scene::start().await;
    let Tenant { host, key, .. } = &scene.rowdy;
    let request = format!(
        "POST /api/broadcast HTTP/1.1\r\nHost: {host}\r\napikey: {key}\r\nContent-Length: {}\r\n\r\n{}",
        8 * MB,
        " ".repeat(7 * MB)
    );
    let mut streams = Vec::new();
    for _ in 0..CAP_MB / 6 {
        streams.push(scene.sent(request.as_bytes()).await);
    }
    let answers = last_words(&mut streams, CAP_MB / 8).await;
    let is_refusal = |it: &String| it.starts_with("HTTP/1.1 429") && it.contains("no room");
    assert!(answers.iter().any(is_refusal), "{answers:?}");

    let large = json!({"text": "a".repeat(MB)});
    let post = async |tenant: &Tenant| {
        tenant.post("/api/broadcast/empty/events/e").json(&large).ask().await
    };
    post(&scene.good).await.assert_status(202);
    scene.expect_others_served().await;

    drop(streams);
    eventually("the budget to be given back", async || {
        let used = scene.dev.metrics().await.value("belfry_buffered_bytes", &[]);
        // What is left is for the channels that are joined.
        if used.is_some_and(|used| used < 1000.0) { Ok(()) } else { Err(used) }
    })
    .await;
    post(&scene.rowdy).await.assert_status(202);
}

#[tokio::test]
async fn each_of_a_flood_of_joins_is_answered() {
    let mut scene = Scene::start().await;
    let mut socket = scene.rowdy.joined("room", json!({})).await;
    let join = |n| json!([n, n, topic(&format!("room-{n}")), "phx_join", {"config": {}}]);
    socket.send_together(&(0..5000).map(join).collect::<Vec<_>>()).await;
    scene.expect_others_served().await;
    for _ in 0..5000 {
        let reply = socket.next().await.payload().to_string();
        assert!(reply.contains("ChannelRateLimitReached"), "{reply}");
    }
}

#[tokio::test]
async fn more_unknown_hosts_than_a_node_remembers_keep_no_tenant_from_being_found() {
    let mut scene = Scene::start().await;
    // Or it would stand in for them.
    scene.dev.admin.delete("dev").await;
    let ask = async |number| {
        let stranger = scene.rowdy.with_host(&format!("nobody-{number}.belfry.test"));
        stranger.expect_refusal(404, "Tenant not found").await;
    };
    stream::iter(0..10_500).for_each_concurrent(32, ask).await;
    scene.dev.add_tenant("nobody-10499", json!({})).await.joined("room", json!({})).await;
    scene.expect_others_served().await;
}

#[tokio::test]
async fn a_flood_of_forged_tokens_uses_up_none_of_a_tenants_limits() {
    let mut scene = Scene::start().await;
    let forger = scene.good.with_key(&scene.rowdy.key);
    let ask = async |_| {
        forger.try_connect(Format::V2).await.unwrap_err().assert_status(401);
    };
    stream::iter(0..2000).for_each_concurrent(32, ask).await;
    scene.expect_others_served().await;
    let joins = scene.dev.metrics().await.value("realtime_channel_joins", &["tenant=\"good\""]);
    assert_eq!(joins, Some(2.0));
}

#[tokio::test]
async fn half_open_handshakes_make_way_for_newcomers() {
    let half = "GET /socket/websocket HTTP/1.1\r\nHost: ";
    for before in ["", "GET /healthcheck HTTP/1.1\r\nHost: a\r\n\r\n"] {
        let (mut scene, mut streams) = (Scene::start().await, Vec::new());
        for _ in 0..OPEN_FILES {
            streams.push(scene.sent([before, half].concat().as_bytes()).await);
        }
        last_words(&mut streams, OPEN_FILES / 2).await;
        scene.expect_others_served().await;
    }
}

#[tokio::test]
async fn a_server_out_of_descriptors_refuses_sockets_and_does_all_else() {
    let (mut scene, mut sockets) = (Scene::start().await, Vec::new());
    let refusal = loop {
        match scene.rowdy.try_connect(Format::V2).await {
            Ok(socket) => sockets.push(socket),
            Err(refusal) => break refusal,
        }
    };
    refusal.assert_json(503, json!({"error": "The server has reached its open-file limit"}));
    assert!(sockets.len() > OPEN_FILES / 2, "only {} were let in", sockets.len());

    let mut stalled = Vec::new();
    for _ in 0..OPEN_FILES / 2 {
        stalled.push(scene.sent(b"GET").await);
    }
    last_words(&mut stalled, OPEN_FILES / 4).await;
    get(&format!("{}/healthcheck", scene.dev.url)).ask().await.assert_status(200);
    scene.dev.add_tenant("new", json!({})).await;
    scene.bystander.expect_quiet().await;

    sockets.pop();
    scene.expect_others_served().await;
}
