//! The worker's slot: its kind, the WAL that it holds, and a reader or a slot that is lost.

use belfry_test_support::connect::{
    Listener, MISSED, Postgres, Project, ROOM, Relay, SHOP, until_delivered,
};
use belfry_test_support::eventually;
use serde_json::json;

const IS_UNREAD: &str = "select not active from pg_replication_slots";

async fn behind_relay(postgres: &Postgres, timings: &str) -> (Project, Relay) {
    let relay = Relay::start(postgres.address).await;
    let project = Project::start(postgres.fields(json!({"db_port": relay.port})), timings).await;
    postgres.allow_all().await;
    (project, relay)
}

#[tokio::test]
async fn without_a_cap_on_wal_a_slot_is_durable_only_if_its_tenant_says_so() {
    let postgres = Postgres::with_settings(&["max_slot_wal_keep_size=-1"]).await;
    let project = Project::open(&postgres).await;
    let is_temporary = "select temporary from pg_replication_slots
                        where slot_name like 'belfry\\_connect\\_shop\\_%'";
    Listener::join(&project.tenant).await;
    assert_eq!(postgres.text(is_temporary).await, "true");

    project.dev.admin.update(SHOP, postgres.fields(json!({"slot_mode": "durable"}))).await;
    until_delivered(&project.tenant, &postgres).await;
    postgres.until(&format!("not ({is_temporary})")).await;
}

#[tokio::test]
async fn the_slot_passes_writes_that_hold_nothing_for_it() {
    const MEGABYTE: f64 = 1e6;
    let postgres = Postgres::start().await;
    let project = Project::open(&postgres).await;
    let mut listener = Listener::join(&project.tenant).await;
    let retained = async || {
        project.dev.metrics().await.value("belfry_slot_retained_bytes", &[]).unwrap_or_default()
    };

    // A transaction that is still open keeps the slot from letting go of its WAL.
    let mut writer = postgres.connect().await.unwrap();
    let write =
        "begin; create table ballast as select repeat('x', 1000) from generate_series(1, 20000)";
    sqlx::raw_sql(write).execute(&mut writer).await.unwrap();
    eventually("the metric to show the write", async || {
        let bytes = retained().await;
        if bytes > 15.0 * MEGABYTE { Ok(()) } else { Err(bytes) }
    })
    .await;
    sqlx::raw_sql("commit").execute(&mut writer).await.unwrap();

    let end = postgres.text("pg_current_wal_lsn()").await;
    postgres
        .until(&format!("select confirmed_flush_lsn >= '{end}' from pg_replication_slots"))
        .await;
    eventually("the slot to let go", async || {
        // It can only restart from a record that Postgres writes at checkpoints, and every 15 s.
        postgres.run("checkpoint").await;
        let bytes = retained().await;
        if bytes < MEGABYTE { Ok(()) } else { Err(bytes) }
    })
    .await;
    listener.expect_delivery(&postgres, 1).await;
}

#[tokio::test]
async fn a_frozen_reader_is_replaced_and_nothing_is_lost() {
    let postgres = Postgres::start().await;
    let (mut project, relay) =
        behind_relay(&postgres, "replication_silent=6000,stream_silent=60000").await;
    let mut listener = Listener::join(&project.tenant).await;
    listener.expect_delivery(&postgres, 1).await;
    let stale = postgres.text("select active_pid from pg_replication_slots").await;

    relay.freeze_readers();
    listener.expect_delivery(&postgres, 2).await;
    project.until_logged(&["fallen silent"]).await;
    postgres.until(&format!("not exists (select from pg_stat_activity where pid = {stale})")).await;
    listener.expect_delivery(&postgres, 3).await;
}

#[tokio::test]
async fn a_stream_that_stands_still_interrupts_only_channels_that_count_on_it() {
    let postgres = Postgres::start().await;
    let (project, relay) = behind_relay(&postgres, "heartbeat=200,stream_silent=3000").await;
    let mut listener = Listener::join(&project.tenant).await;
    let mut public = project.tenant.joined("lobby", json!({})).await;

    relay.set_cut(true);
    postgres.until(IS_UNREAD).await;
    postgres.run(r#"select realtime.send('{"n": 1}', 'count', 'lobby', false)"#).await;
    let message = listener.0.interrupted(ROOM).await;
    assert_eq!(message, "Messages may have been missed: the database's stream has stopped");

    relay.set_cut(false);
    let frame = public.next().await;
    assert!(format!("{frame:?}").contains("count"), "{frame:?}");
    public.expect_quiet().await;
}

async fn a_lost_slot_is_replaced_and_told_of(postgres: &Postgres, lose: impl Future<Output = ()>) {
    let (project, relay) = behind_relay(postgres, "stream_silent=60000").await;
    let mut listener = Listener::join(&project.tenant).await;
    let mut public = project.tenant.joined("lobby", json!({})).await;

    relay.set_cut(true);
    postgres.until(IS_UNREAD).await;
    postgres.send(1).await;
    lose.await;
    relay.set_cut(false);

    assert_eq!(listener.0.interrupted(ROOM).await, MISSED);
    assert_eq!(public.interrupted("lobby").await, MISSED);
    Listener::join(&project.tenant).await.expect_delivery(postgres, 2).await;
}

#[tokio::test]
async fn a_dropped_slot_is_replaced_and_told_of() {
    let postgres = Postgres::start().await;
    let dropping =
        postgres.run("select pg_drop_replication_slot(slot_name) from pg_replication_slots");
    a_lost_slot_is_replaced_and_told_of(&postgres, dropping).await;
}

#[tokio::test]
async fn an_invalidated_slot_is_replaced_and_told_of() {
    let postgres = Postgres::with_settings(&["max_slot_wal_keep_size=16MB"]).await;
    let outrunning = eventually("Postgres to give the slot up", async || {
        postgres.run("select pg_current_xact_id(), pg_switch_wal()").await;
        postgres.run("checkpoint").await;
        let status = postgres.text("select wal_status from pg_replication_slots").await;
        if status == "lost" { Ok(()) } else { Err(status) }
    });
    a_lost_slot_is_replaced_and_told_of(&postgres, outrunning).await;
}
