//! The tenant's address comes to name another server, or the same one with another past.

mod synced;

use belfry_test_support::Format;
use belfry_test_support::changes::{Event, Stage, Subscriber, all_of, anon};
use belfry_test_support::connect::{Listener, MISSED, until_delivered};
use rustix::process::Signal;
use serde_json::json;

#[tokio::test]
async fn the_streams_follow_the_address_to_a_promoted_standby_while_the_old_primary_runs() {
    let (stage, relay) = Stage::relayed("").await;
    stage.table("notes", "id int primary key").await;
    let tenant = &stage.project.tenant;
    let (mut subscriber, mut listener) =
        (stage.watch(anon(), "notes").await, Listener::join(tenant).await);
    let standby = stage.postgres.standby().await;

    standby.promote(&stage.postgres).await;
    relay.lead_to(standby.address);
    standby.run("insert into notes values (1)").await;
    assert!(matches!(subscriber.next().await, Event::Interrupted(_)));
    assert_eq!(listener.0.interrupted("room").await, MISSED);

    let bindings = [all_of("notes")];
    let mut subscriber = Subscriber::connect(tenant, &standby, Format::V2, anon(), &bindings).await;
    subscriber.recover().await;
    standby.run("insert into notes values (2)").await;
    subscriber.expect_rows(&[2]).await;
    until_delivered(tenant, &standby).await;

    // The pool has moved too: only the new primary has this policy.
    standby.run("create policy shut on realtime.messages as restrictive using (false)").await;
    assert!(Listener::try_join(tenant).await.is_err_and(|why| why.starts_with("Unauthorized")));
}

#[tokio::test]
async fn the_pool_follows_the_address_although_no_stream_ran_on_the_old_primary() {
    let (mut stage, relay) = Stage::relayed("database_check=60000,private_stream_wait=100").await;
    let standby = stage.postgres.standby().await;
    standby.promote(&stage.postgres).await;
    stage.postgres.restart(&["max_wal_senders=0"]).await;
    let tenant = &stage.project.tenant;
    let _checked = tenant.joined("early", json!({"private": true})).await;

    relay.lead_to(standby.address);
    until_delivered(tenant, &standby).await;
    standby.run("create policy shut on realtime.messages as restrictive using (false)").await;
    assert!(Listener::try_join(tenant).await.is_err_and(|why| why.starts_with("Unauthorized")));
}

#[tokio::test]
async fn an_earlier_copy_whose_wal_has_grown_past_the_old_end_is_a_gap_and_a_restart_is_not() {
    let (mut stage, relay) = Stage::relayed("").await;
    stage.table("notes", "id int primary key").await;
    let tenant = stage.project.tenant.clone();
    let mut listener = Listener::join(&tenant).await;
    let mut subscriber = stage.watch(anon(), "notes").await;
    stage.postgres.stop().await;
    let copy = stage.postgres.archive();
    stage.postgres.resume(&[]).await;
    for round in 1..=2 {
        stage.run(&format!("insert into notes values ({round})")).await;
        subscriber.expect_rows(&[round]).await;
        listener.expect_delivery(&stage, round).await;
        // The slots go back to where they were last saved, and repeat these.
        stage.postgres.end(Signal::QUIT).await;
        stage.postgres.resume(&[]).await;
    }

    relay.set_cut(true);
    stage.postgres.stop().await;
    stage.postgres.restore(&copy);
    stage.postgres.resume(&[]).await;
    stage.run("insert into notes values (10)").await;
    stage.send(10).await;
    stage.run("create table filler as select generate_series(1, 100000)").await;
    relay.set_cut(false);
    assert!(matches!(subscriber.next().await, Event::Interrupted(_)));
    assert_eq!(listener.0.interrupted("room").await, MISSED);
    subscriber.recover().await;
    until_delivered(&tenant, &stage).await;
}

#[tokio::test]
async fn a_stream_is_not_trusted_while_the_address_refuses_new_connections() {
    let (stage, relay) = Stage::relayed("stream_silent=15000").await;
    stage.table("notes", "id int primary key").await;
    let mut subscriber = stage.watch(anon(), "notes").await;
    let mut gone = stage.postgres.standby().await;
    gone.stop().await;

    relay.lead_to(gone.address);
    assert!(matches!(subscriber.next().await, Event::Interrupted(_)));
    let health = stage.project.read("health").await;
    assert_eq!(health["healthy"], false, "{health}");

    relay.lead_to(stage.postgres.address);
    subscriber.recover().await;
    stage.run("insert into notes values (1)").await;
    subscriber.expect_rows(&[1]).await;
}
