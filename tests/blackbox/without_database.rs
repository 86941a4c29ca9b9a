//! What needs a database is refused with the reason, and never accepted and ignored.

use belfry_test_support::{Ask, Dev};
use serde_json::json;

const UNREACHABLE: &str =
    "UnableToConnectToProject: Realtime was unable to connect to the project database";

#[tokio::test]
async fn private_joins_and_bindings_are_refused() {
    let dev = Dev::start().await;
    let mut ann = dev.add_tenant("shop", json!({})).await.connect().await;
    let binding = json!({"event": "*", "schema": "public", "table": "todos"});
    for (payload, reason) in [
        (json!({"config": {"private": true}}), UNREACHABLE),
        (json!({"config": {"postgres_changes": [binding]}}), UNREACHABLE),
        (json!({"config": {"broadcast": {"replication_ready": true}}}), UNREACHABLE),
        // The first protocol, in which the name is the binding.
        (json!({}), UNREACHABLE),
    ] {
        assert_eq!(ann.try_join("public:todos", payload).await.unwrap_err(), reason);
    }
    ann.join("public:todos", json!({})).await;
}

#[tokio::test]
async fn private_http_broadcasts_are_refused_before_anything_is_sent() {
    let dev = Dev::start().await;
    let shop = dev.add_tenant("shop", json!({})).await;
    let mut ann = shop.joined("room", json!({})).await;
    let unavailable = json!({"message": "Tenant database unavailable"});

    let single = shop.post("/api/broadcast/room/events/e?private=true");
    single.json(&json!({"private": false})).ask().await.assert_json(422, unavailable.clone());

    let message =
        |private| json!({"topic": "room", "event": "e", "payload": {}, "private": private});
    let batch =
        shop.post("/api/broadcast").json(&json!({"messages": [message(false), message(true)]}));
    batch.ask().await.assert_json(422, unavailable);
    ann.expect_quiet().await;
}
