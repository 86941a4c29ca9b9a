//! What an OpenTelemetry collector is sent.

use std::net::TcpListener;

use belfry_test_support::cluster::{Cluster, Plan};
use belfry_test_support::connect::{Collector, Postgres, ROOM, SHOP, add_shop, attribute, private};
use belfry_test_support::{Ask, Dev, Tenant, run};
use rustix::process::Signal;
use serde_json::json;
use tempfile::TempDir;

const CALLERS_TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";
const SECRET_WORDS: &str = "not for the collector";

/// The worker goes to `c`.
async fn traced_cluster(collector: &Collector, ratio: &str) -> Cluster {
    let plan = Plan::of(1, &["a", "b", "c"])
        .timings("database_job=20000,database_call=20000,join=25000")
        .variable("BELFRY_OTLP_ENDPOINT", &collector.url)
        .variable("BELFRY_TRACE_SAMPLE_RATIO", ratio);
    plan.variable("OTEL_BSP_SCHEDULE_DELAY", 50).start().await
}

/// The paths of a first call to the database, below the span `root` on `a`.
fn first_call(root: &str) -> [String; 2] {
    let call = format!("a: {root} > a: call the worker");
    let claim = format!("{call} > a: claim the worker");
    [
        format!("{claim} > member-1: belfry.v1.Control/ClaimWorker > member-1: commit to Raft"),
        format!("{call} > c: belfry.v1.Connect/Call > c: check policies"),
    ]
}

async fn post(tenant: &Tenant, traceparent: &str, is_private: bool) {
    let message = json!({"topic": ROOM, "event": "said", "private": is_private,
                         "payload": {"text": SECRET_WORDS}});
    let request = tenant.post("/api/broadcast").header("traceparent", traceparent);
    request.json(&json!({"messages": [message, message]})).ask().await.assert_status(202);
}

#[tokio::test]
async fn a_private_join_is_one_trace_through_the_leader_another_node_and_the_database() {
    let (collector, postgres) = (Collector::start(), Postgres::start().await);
    let cluster = traced_cluster(&collector, "1").await;
    let tenant = add_shop(&cluster, &postgres, json!({})).await.at("a");

    let _ann = tenant.joined(ROOM, private()).await;

    let join = collector.until_trace(&first_call("join")).await;
    assert!(join.parent_span_id.is_empty());
    assert_eq!(attribute(&join.attributes, "tenant"), Some(SHOP));
    let spans = collector.spans();
    let check = spans.iter().find(|span| span.name == "check policies").unwrap();
    assert_eq!(attribute(&check.attributes, "db.system.name"), Some("postgresql"));
    // Heartbeats, Raft and streams start no traces.
    assert!(spans.iter().all(|span| span.trace_id == join.trace_id), "{spans:#?}");
}

#[tokio::test]
async fn an_http_broadcast_continues_its_callers_trace_as_far_as_the_receiving_node() {
    let (collector, postgres) = (Collector::start(), Postgres::start().await);
    let cluster = traced_cluster(&collector, "0").await;
    let tenant = add_shop(&cluster, &postgres, json!({})).await;
    let traceparent = |span: u8| format!("00-{CALLERS_TRACE}-{span:016x}-01");

    post(&tenant.at("a"), &traceparent(1), true).await;
    collector.until_trace(&first_call("broadcast")).await;

    let mut bob = tenant.at("b").joined(ROOM, private()).await;
    post(&tenant.at("a"), &traceparent(2), true).await;
    bob.next().await;
    let [_, check] = first_call("broadcast");
    let paths = [check, "a: broadcast > a: publish > b: receive".into()];
    assert_eq!(collector.until_trace(&paths).await.parent_span_id, 2_u64.to_be_bytes());

    // Bob's join was not sampled, and a batch has one span on each node however large it is.
    let spans = collector.spans();
    assert!(spans.iter().all(|span| hex::encode(&span.trace_id) == CALLERS_TRACE), "{spans:#?}");
    assert_eq!(spans.iter().filter(|span| span.name == "receive").count(), 1);
    let sent = format!("{spans:?}");
    assert!(![SECRET_WORDS, ROOM, "eyJ"].iter().any(|words| sent.contains(words)), "{sent}");
}

#[tokio::test]
async fn a_stopping_server_sends_its_last_spans_which_name_errors_but_no_delivery() {
    let (collector, dir) = (Collector::start(), TempDir::new().unwrap());
    let mut command = Dev::command(dir.path());
    command.args(["--otlp-endpoint", &collector.url, "--trace-sample-ratio", "1"]);
    let dev = Dev::launch(command.env("OTEL_BSP_SCHEDULE_DELAY", "600000"), dir).await;
    let mut ann = dev.tenant.joined("lobby", json!({"broadcast": {"self": true}})).await;
    ann.say("lobby", "hello").await;
    ann.hear("lobby", "hello").await;
    ann.refused_join("vault", private()).await;
    post(&dev.tenant, "no traceparent at all", false).await;
    let stranger = dev.tenant.with_key("no token");
    stranger.post("/api/broadcast").ask().await.assert_status(401);
    drop(ann);

    dev.stop(Signal::TERM).await;

    let mut spans = collector.spans();
    spans.sort_by_key(|span| span.start_time_unix_nano);
    let roots = spans.into_iter().filter(|span| span.parent_span_id.is_empty());
    let roots: Vec<_> =
        roots.map(|span| format!("{} {}", span.name, span.status.unwrap().message)).collect();
    assert_eq!(roots, ["join ", "join UnableToConnectToProject", "broadcast ", "broadcast "]);
}

#[tokio::test]
async fn a_collector_that_never_answers_is_logged_and_holds_nothing_up() {
    let (deaf, dir) = (TcpListener::bind("127.0.0.1:0").unwrap(), TempDir::new().unwrap());
    let mut command = Dev::command(dir.path());
    command.args(["--otlp-endpoint", &format!("http://{}", deaf.local_addr().unwrap())]);
    command.args(["--trace-sample-ratio", "1"]);
    command.envs([("OTEL_BSP_SCHEDULE_DELAY", "50"), ("OTEL_EXPORTER_OTLP_TIMEOUT", "200")]);
    let mut dev = Dev::launch(&mut command, dir).await;

    drop(dev.tenant.joined(ROOM, json!({})).await);
    dev.process.until("the failure", |it| it.log().contains("ExportError").then_some(())).await;
    drop(dev.tenant.joined(ROOM, json!({})).await);

    dev.process.signal(Signal::TERM);
    dev.process.outcome().await.success();
}

#[tokio::test]
async fn bad_settings_are_refused_by_name() {
    let dir = TempDir::new().unwrap();
    for (flag, value, advice) in [
        ("--otlp-endpoint", "localhost:4317", "http://"),
        ("--otlp-endpoint", "http://localhost:4318/v1/traces", "gRPC"),
        ("--trace-sample-ratio", "10%", "0 to 1"),
        ("--trace-sample-ratio", "NaN", "0 to 1"),
        ("--log-format", "xml", "json"),
    ] {
        let outcome = run(Dev::command(dir.path()).args([flag, value])).await;
        outcome.assert_complains_of(&[flag, advice]);
    }
}
