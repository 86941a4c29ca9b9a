//! A worker in trouble, on a database in which `doctor` and `explain` find nothing wrong.

use aws_lc_rs::digest::{SHA256, digest};
use belfry_test_support::changes::anon;
use belfry_test_support::connect::SHOP;
use serde_json::json;
use sqlx::Executor;

use super::support::{Expected, FAULT, explain, with_timings};

#[tokio::test]
async fn a_worker_that_fails_or_stalls_leaves_no_green_answer() {
    let stage = with_timings("subscribe_wait=200,stream_silent=1000").await;
    let hash = hex::encode(&digest(&SHA256, format!("{SHOP}/postgres").as_bytes()).as_ref()[..6]);
    let slot = format!("belfry_changes_{SHOP}_{hash}");
    // A temporary slot is its session's, so the worker can neither use nor drop it.
    let mut squatter = stage.connect().await.unwrap();
    let take =
        sqlx::query("select from pg_create_physical_replication_slot($1::name, false, true)");
    take.bind(slot).execute(&mut squatter).await.unwrap();
    let question = json!({"table": "harness.marks"});
    explain(&stage, &anon(), &question).await.is("arrives", true);

    let mut subscriber = stage.client(anon(), &[]).await;
    subscriber.try_join().await.unwrap();
    Expected("worker_failing", "Changes worker").found(&stage, FAULT).await;
    explain(&stage, &anon(), &question).await.is("unknown", false).stops("stream", "");

    let mut writer = stage.connect().await.unwrap();
    writer.execute("begin; insert into harness.marks values (0)").await.unwrap();
    drop(squatter);
    let stalled = Expected("stream_stalled", "cannot start");
    stalled.found(&stage, FAULT).await;
    explain(&stage, &anon(), &question).await.is("unknown", false).stops("stream", "");
    writer.execute("rollback").await.unwrap();
    stalled.gone(&stage).await;
}

#[tokio::test]
async fn a_connect_worker_that_fails_is_named() {
    let stage = with_timings("").await;
    let hash = hex::encode(&digest(&SHA256, format!("{SHOP}/postgres").as_bytes()).as_ref()[..6]);
    let mut squatter = stage.connect().await.unwrap();
    let take =
        sqlx::query("select from pg_create_physical_replication_slot($1::name, false, true)");
    take.bind(format!("belfry_connect_{SHOP}_{hash}")).execute(&mut squatter).await.unwrap();
    let question = json!({"topic": "room"});
    explain(&stage, &anon(), &question).await.is("does_not_arrive", false);
    stage.run("create policy everyone on realtime.messages using (true)").await;
    explain(&stage, &anon(), &question).await.is("arrives", true);

    let mut client = stage.project.tenant.connect().await;
    let _ = client.try_join("room", json!({"config": {"private": true}})).await;
    let failing = Expected("worker_failing", "Connect worker");
    failing.found(&stage, FAULT).await;
    explain(&stage, &anon(), &question).await.is("unknown", false).stops("stream", "Connect");
}
