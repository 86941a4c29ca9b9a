//! A panic fails its own work loudly, and the work starts again. Only a debug build has failpoints.

use belfry_test_support::changes::{Event, Stage, all_of, anon};
use belfry_test_support::connect::{Listener, MISSED, private, until_delivered};
use belfry_test_support::note;
use serde_json::json;

async fn start() -> Stage {
    let stage = Stage::start().await;
    stage.allow_all().await;
    stage.table("notes", "id int primary key").await;
    stage
}

async fn expect_panics(stage: &Stage, count: f64) {
    let metrics = stage.project.dev.metrics().await;
    assert_eq!(metrics.value("belfry_task_panics_total", &[]), Some(count));
    assert!(stage.project.dev.process.log().contains("a task has panicked"));
}

#[tokio::test]
async fn a_hub_that_panics_closes_its_sockets_and_serves_the_next() {
    let stage = start().await;
    let (tenant, echo) = (&stage.project.tenant, json!({"broadcast": {"self": true}}));
    let (mut sender, mut other) =
        (tenant.joined("a", echo.clone()).await, tenant.joined("b", json!({})).await);
    stage.project.arm("hub");
    sender.push("a", "broadcast", note("lost")).await;
    for socket in [&mut sender, &mut other] {
        assert!(socket.expect_close(1011).await.contains("missed"));
    }
    let mut sender = tenant.joined("a", echo).await;
    sender.push("a", "broadcast", note("kept")).await;
    assert_eq!(sender.next().await.payload(), &note("kept"));
    expect_panics(&stage, 1.0).await;
}

#[tokio::test]
async fn a_changes_worker_that_panics_keeps_its_slot_unless_it_does_so_again() {
    let stage = start().await;
    let mut subscriber = stage.watch(anon(), "notes").await;
    stage.project.arm("engine");
    stage.run("insert into notes values (1)").await;
    subscriber.expect_rows(&[1]).await;

    stage.project.arm("stream");
    stage.run("insert into notes values (2)").await;
    assert!(matches!(subscriber.next().await, Event::Interrupted(_)));
    subscriber.recover().await;
    expect_panics(&stage, 2.0).await;
}

#[tokio::test]
async fn a_connect_worker_that_panics_is_replaced_and_a_call_fails_alone() {
    let stage = start().await;
    let tenant = &stage.project.tenant;
    let mut listener = Listener::join(tenant).await;
    stage.project.arm("stream");
    listener.expect_delivery(&stage, 1).await;

    stage.project.arm("probe");
    let mut socket = tenant.connect().await;
    assert!(socket.try_join("other", json!({"config": private()})).await.is_err());
    socket.join("other", private()).await;
    expect_panics(&stage, 2.0).await;
}

#[tokio::test]
async fn a_follower_or_a_snapshot_that_panics_is_a_gap() {
    let stage = start().await;
    let tenant = &stage.project.tenant;
    let mut subscriber = stage.watch(anon(), "notes").await;
    stage.project.arm("changes_consumer");
    stage.run("insert into notes values (1)").await;
    assert!(matches!(subscriber.next().await, Event::Interrupted(_)));

    let mut listed = all_of("notes");
    listed["snapshot"] = true.into();
    let mut list = stage.client(anon(), &[listed]).await;
    stage.project.arm("snapshot");
    assert!(list.try_snapshot().await.unwrap_err().contains("XX000"));
    assert_eq!(list.try_snapshot().await.unwrap().len(), 1);

    let mut listener = Listener::join(tenant).await;
    stage.project.arm("connect_consumer");
    stage.send(1).await;
    assert_eq!(listener.0.interrupted("room").await, MISSED);
    until_delivered(tenant, &stage).await;
    expect_panics(&stage, 3.0).await;
}
