//! What a client sent before it left still counts, though it had to wait for the database.

use belfry_test_support::connect::{Listener, Postgres, ROOM, add_shop, private, start_cluster};
use serde_json::json;
use tokio_tungstenite::tungstenite::Message;

#[tokio::test]
async fn a_broadcast_that_waits_for_its_policy_outlives_its_senders_close() {
    let postgres = Postgres::start().await;
    let cluster = start_cluster(&["a"], "").await;
    let tenant = add_shop(&cluster, &postgres, json!({})).await.at("a");
    let mut listener = Listener::join(&tenant).await;
    let mut sender = tenant.with_key(&tenant.token(json!({"sub": "sender"}))).connect().await;
    sender.join(ROOM, private()).await;
    postgres
        .run(
            "create policy slow on realtime.messages as restrictive for insert
             with check (pg_sleep(0.2) is not null)",
        )
        .await;

    let broadcast = json!({"type": "broadcast", "event": "said", "payload": {"n": 1}});
    sender.push(ROOM, "broadcast", broadcast).await;
    sender.send_raw(Message::Close(None)).await;

    listener.hear(1).await;
}
