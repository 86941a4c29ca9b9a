//! What an orchestrator sees: probes, metrics and a clean exit.

use belfry_test_support::{Ask, Dev, Metrics, eventually, get};
use rustix::process::Signal;
use serde_json::json;

#[tokio::test]
async fn both_listeners_answer_probes_without_a_token_and_metrics_only_with_one() {
    let dev = Dev::start().await;
    for url in [&dev.url, &dev.admin.url] {
        let health = get(&format!("{url}/healthcheck")).ask().await;
        assert_eq!((health.status, health.body.as_str()), (200, "ok"));
        get(&format!("{url}/readyz")).ask().await.assert_status(200);

        let metrics = || get(&format!("{url}/metrics"));
        metrics().ask().await.assert_empty(403);
        metrics().bearer_auth(&dev.tenant.key).ask().await.assert_empty(403);
        assert!(Metrics::scrape(url, &dev.admin.token).await.0.contains("# TYPE "));
    }
    let document = get(&format!("{}/api/openapi", dev.admin.url)).ask().await;
    assert!(document.assert_status(200).json()["paths"]["/api/tenants"].is_object());
}

async fn expect_metric(dev: &Dev, name: &str, labels: &[&str], value: f64) {
    eventually(&format!("{name} {labels:?} to be {value}"), async || {
        let found = dev.metrics().await.value(name, labels);
        if found == Some(value) { Ok(()) } else { Err(found) }
    })
    .await;
}

#[tokio::test]
async fn metrics_count_what_a_tenants_clients_do() {
    let dev = Dev::start().await;
    let shop = dev.add_tenant("shop", json!({})).await;
    let _neighbour = dev.tenant.joined("room", json!({})).await;
    let _lurker = shop.connect().await;
    let mut ann = shop.joined("room", json!({"broadcast": {"self": true}})).await;
    let mut bob = shop.joined("room", json!({})).await;
    bob.refused_join("other", json!({"private": true})).await;
    ann.say("room", "hello").await;
    bob.hear("room", "hello").await;

    let shop = r#"tenant="shop""#;
    for (name, labels, value) in [
        ("realtime_connections_connected", &[shop][..], 2.0),
        ("realtime_connections_global_connected", &[], 3.0),
        ("realtime_channel_joins", &[shop], 3.0),
        // One sent, and two delivered.
        ("realtime_channel_events", &[shop], 3.0),
        ("realtime_channel_error", &[shop, r#"code="UnableToConnectToProject""#], 1.0),
        ("realtime_tenants_payload_size_count", &[shop, r#"message_type="broadcast""#], 1.0),
    ] {
        expect_metric(&dev, name, labels, value).await;
    }
    drop(bob);
    expect_metric(&dev, "realtime_connections_connected", &[shop], 1.0).await;
}

#[tokio::test]
async fn a_signal_to_stop_closes_sockets_with_1012_and_exits_0() {
    for signal in [Signal::TERM, Signal::INT] {
        let mut dev = Dev::start().await;
        let mut ann = dev.tenant.joined("room", json!({})).await;
        let mut lurker = dev.add_tenant("shop", json!({})).await.connect().await;
        lurker.expect_quiet().await;

        dev.process.signal(signal);
        ann.expect_close(1012).await;
        lurker.expect_close(1012).await;
        // Neither client hangs up, which must not keep the server from exiting.
        assert_eq!(dev.process.outcome().await.status.code(), Some(0));
    }
}
