//! The tenant that uses up a node's memory budget is the one that pays.

use belfry_test_support::{BYTES, Dev, Frame, Socket, Tenant, eventually, numbered};
use futures_util::future::select_all;
use serde_json::{Value, json};

const MB: usize = 1024 * 1024;
const BUDGET_MB: usize = 32;
const SIZE: usize = 64 * 1024;

/// More than the kernel holds for a reader, and a small part of the budget.
const MODEST_COUNT: usize = 3 * MB / 2 / SIZE;

/// A server, with a reader of another tenant that has paused behind a backlog.
struct Scene {
    dev: Dev,
    modest: Tenant,
    paused: Socket,
}

impl Scene {
    async fn start() -> Self {
        let budget = BUDGET_MB.to_string();
        let flags = ["--memory-budget-mb", &budget, "--timings", "stalled_reader=500"];
        let dev = Dev::with_flags(&flags).await;
        let modest = dev.add_tenant("modest", json!({})).await;
        let paused = behind(&modest, "room", MODEST_COUNT).await;
        Self { dev, modest, paused }
    }

    async fn expect_nothing_lost(mut self) {
        for number in 0..MODEST_COUNT {
            self.paused.hear_numbered("room", number, SIZE).await;
        }
        let mut publisher = self.modest.joined("room", json!({})).await;
        publisher.push_binary("room", BYTES, &numbered(0, MB / 4)).await;
        self.paused.hear_numbered("room", 0, MB / 4).await;
    }
}

/// A reader that has not read the `count` broadcasts that were accepted for it.
async fn behind(tenant: &Tenant, room: &str, count: usize) -> Socket {
    let mut reader = tenant.connect_narrow().await;
    reader.join(room, json!({})).await;
    let mut publisher = tenant.joined(room, json!({"broadcast": {"ack": true}})).await;
    for number in 0..count {
        let reference = publisher.push_binary(room, BYTES, &numbered(number, SIZE)).await;
        assert_eq!(publisher.reply_to(room, &reference).await["status"], "ok");
    }
    reader
}

#[tokio::test]
async fn stalled_sockets_are_closed() {
    let scene = Scene::start().await;
    // No outbox is full by its own limit of 16 MB, but together they are over the budget.
    let mut stalled = Vec::new();
    for room in ["a", "b", "c"] {
        stalled.push(behind(&scene.dev.tenant, room, 13 * MB / SIZE).await);
    }
    eventually("a socket to be closed", async || {
        let closed = scene.dev.metrics().await.value("belfry_slow_readers_closed_total", &[]);
        closed.filter(|&count| count > 0.0).ok_or("none")
    })
    .await;
    let ends = stalled.iter_mut().map(|socket| Box::pin(socket.skip_numbered()));
    let ((_, end), ..) = select_all(ends).await;
    assert_eq!(end, Frame::Close(1013, "Reader too slow".into()));
    scene.expect_nothing_lost().await;
}

#[tokio::test]
async fn sockets_with_half_a_large_message_are_closed() {
    let scene = Scene::start().await;
    let mut sockets = Vec::new();
    for _ in 0..BUDGET_MB / 2 + 2 {
        let mut socket = scene.dev.tenant.joined("room", json!({})).await;
        socket.send_half_of(4 * MB).await;
        sockets.push(socket);
    }
    let (end, ..) = select_all(sockets.iter_mut().map(|socket| Box::pin(socket.next()))).await;
    assert!(matches!(&end, Frame::Close(1013, why) if why.contains("no room")), "{end:?}");
    scene.expect_nothing_lost().await;
}

/// On a channel of its own. Returns the reply.
async fn track(socket: &mut Socket, room: &str, bytes: usize) -> Value {
    socket.join(room, json!({})).await;
    let track = json!({"event": "track", "payload": {"text": "x".repeat(bytes)}});
    let reply = socket.call(room, "presence", track).await;
    if reply["status"] == "ok" {
        // The entry comes back, and must not stay behind in the outbox.
        while socket.next().await.payload()["joins"].is_null() {}
    }
    reply
}

#[tokio::test]
async fn large_presence_entries_are_refused() {
    let scene = Scene::start().await;
    scene.dev.admin.update("dev", json!({"max_channels_per_client": 1000})).await;
    let mut hoarder = scene.dev.tenant.connect().await;
    let mut accepted = 0;
    let refusal = loop {
        assert!(accepted <= 11 * BUDGET_MB, "the server takes entries without end");
        // Small enough to be read whatever the budget says, and large for an entry.
        match track(&mut hoarder, &format!("room-{accepted}"), MB / 10).await {
            reply if reply["status"] == "ok" => accepted += 1,
            refusal => break refusal,
        }
    };
    assert!(refusal["response"]["reason"].as_str().unwrap().contains("no room"), "{refusal}");
    assert_eq!(track(&mut hoarder, "small", 100).await["status"], "ok");
    let mut neighbour = scene.modest.connect().await;
    assert_eq!(track(&mut neighbour, "large", MB / 10).await["status"], "ok");
    drop(neighbour);
    scene.expect_nothing_lost().await;
}
