//! The slot of the Changes worker: the WAL that it holds, its end, and a reader or slot that is lost.

use std::time::Duration;

use belfry_shared::timings::Timings;
use belfry_test_support::changes::{Bystander, Event, Stage, Subscriber, all_of, anon};
use belfry_test_support::connect::{Gate, Postgres, Relay, SHOP};
use belfry_test_support::eventually;
use serde_json::json;
use tokio::time::{Instant, sleep};

const SLOT: &str = "pg_replication_slots where slot_name ~ '^belfry_changes_shop_'";

/// With a subscriber to `todos`, which has been sent row 1.
async fn flowing(stage: &Stage) -> Subscriber {
    stage.table("todos", "id int primary key").await;
    // A channel that joined before the broadcasts' stream would get its notice too, at a cut.
    let _bystander = Bystander::join(&stage.project.tenant).await;
    let mut subscriber = stage.watch(anon(), "todos").await;
    expect_delivery(stage, &mut subscriber, 1).await;
    subscriber
}

async fn expect_delivery(stage: &Stage, subscriber: &mut Subscriber, id: u64) {
    stage.run(&format!("insert into todos values ({id})")).await;
    subscriber.expect_rows(&[id]).await;
}

async fn behind_relay(settings: &[&str], timings: &str) -> (Stage, Relay) {
    let postgres = Postgres::with_settings(settings).await;
    let relay = Relay::start(postgres.address).await;
    (Stage::on(postgres, json!({"db_port": relay.port}), timings).await, relay)
}

async fn cut_off(stage: &Stage, relay: &Relay) {
    relay.set_cut(true);
    stage.until("select not bool_or(active) from pg_replication_slots").await;
}

#[tokio::test]
async fn both_slots_pass_writes_to_an_unpublished_table() {
    const MEGABYTE: f64 = 1e6;
    let stage = Stage::start().await;
    let mut subscriber = flowing(&stage).await;
    let retained = async || {
        let metrics = stage.project.dev.metrics().await;
        metrics.value("belfry_slot_retained_bytes", &[r#"tenant="shop""#, r#"kind="changes""#])
    };

    // A transaction that is still open keeps the slot from letting go of its WAL.
    let mut writer = stage.connect().await.unwrap();
    let write =
        "begin; create table ballast as select repeat('x', 1000) from generate_series(1, 50000)";
    sqlx::raw_sql(write).execute(&mut writer).await.unwrap();
    eventually("the metric to show the write", async || match retained().await {
        Some(bytes) if bytes > 40.0 * MEGABYTE => Ok(()),
        other => Err(other),
    })
    .await;
    sqlx::raw_sql("commit").execute(&mut writer).await.unwrap();

    let end = stage.text("pg_current_wal_lsn()").await;
    let passed = format!("pg_replication_slots where confirmed_flush_lsn >= '{end}'");
    stage.until(&format!("select count(*) = 2 from {passed}")).await;
    eventually("the slot to let go", async || {
        // It can only restart from a record that Postgres writes at checkpoints, and every 15 s.
        stage.run("checkpoint").await;
        retained().await.filter(|&bytes| bytes < MEGABYTE).ok_or("more, or no metric")
    })
    .await;
    expect_delivery(&stage, &mut subscriber, 2).await;
}

#[tokio::test]
async fn an_idle_subscriber_costs_the_database_under_a_statement_a_second() {
    /// Whole rounds of every periodic look.
    const SECONDS: usize = 20;
    let postgres = Postgres::with_settings(&["log_statement=all"]).await;
    postgres.avoid_midnight().await;
    let Timings { database_check, publication_check, .. } = Timings::default();
    let [database, publication] = [database_check, publication_check].map(|it| it.as_millis());
    let defaults = format!("database_check={database},publication_check={publication}");
    let stage = Stage::on(postgres, json!({}), &defaults).await;
    let mut subscriber = flowing(&stage).await;
    stage.until("select count(*) = 2 from pg_stat_replication where state = 'streaming'").await;
    stage.until("select count(*) = 2 from realtime.subscription").await;

    let holders = "pg_stat_activity where application_name like 'belfry past%'";
    let next = "pg_snapshot_xmax(pg_current_snapshot())::text";
    stage.until(&format!("select array_agg(backend_xmin::text) = array[{next}] from {holders} and backend_xmin is not null")).await;

    let start = stage.postgres.log().len();
    sleep(Duration::from_secs(SECONDS as u64)).await;
    let log = stage.postgres.log().split_off(start);
    let count = log.matches("LOG:  statement: ").count() + log.matches("LOG:  execute ").count();
    println!("{count} statements in {SECONDS} s");
    assert!((1..SECONDS).contains(&count), "{log}");
    expect_delivery(&stage, &mut subscriber, 2).await;
}

#[tokio::test]
async fn a_frozen_reader_is_replaced_and_nothing_is_lost() {
    let (stage, relay) = behind_relay(&[], "replication_silent=6000").await;
    let mut subscriber = flowing(&stage).await;
    let stale = stage.text(&format!("select active_pid from {SLOT}")).await;

    relay.freeze_readers();
    expect_delivery(&stage, &mut subscriber, 2).await;
    stage.until(&format!("not exists (select from pg_stat_activity where pid = {stale})")).await;
    expect_delivery(&stage, &mut subscriber, 3).await;
}

#[tokio::test]
async fn postgres_can_shut_down_under_its_readers_and_a_restart_costs_nothing() {
    let mut stage = Stage::start().await;
    let mut subscriber = flowing(&stage).await;
    // Its abort is WAL from after the last SQL connection, which the readers must confirm.
    let mut writer = stage.connect().await.unwrap();
    sqlx::raw_sql("begin; insert into todos values (9)").execute(&mut writer).await.unwrap();

    stage.postgres.restart(&[]).await;
    expect_delivery(&stage, &mut subscriber, 2).await;
}

#[tokio::test]
async fn broken_connections_cost_nothing_and_a_newcomer_gets_no_history() {
    let (stage, relay) = behind_relay(&[], "").await;
    let mut subscriber = flowing(&stage).await;

    let judges = "pg_stat_activity where application_name = 'belfry changes'";
    let ended = stage.text(&format!("select count(pg_terminate_backend(pid)) from {judges}")).await;
    assert_ne!(ended, "0");
    expect_delivery(&stage, &mut subscriber, 2).await;

    cut_off(&stage, &relay).await;
    stage.run("insert into todos values (3)").await;
    relay.set_cut(false);
    let mut newcomer = stage.client(anon(), &[all_of("todos")]).await;
    newcomer.payload["config"]["postgres_changes_options"] = json!({"wait": true});
    newcomer.join().await;
    stage.run("insert into todos values (4)").await;
    subscriber.expect_rows(&[3, 4]).await;
    newcomer.expect_rows(&[4]).await;
}

#[tokio::test]
async fn a_stream_that_stands_still_is_told_of() {
    let (stage, relay) = behind_relay(&[], "heartbeat=200,stream_silent=3000").await;
    let mut subscriber = flowing(&stage).await;

    cut_off(&stage, &relay).await;
    let text = subscriber.told().await;
    assert!(text.starts_with("Changes may have been missed: "), "{text}");
    relay.set_cut(false);
    subscriber.recover().await;
    expect_delivery(&stage, &mut subscriber, 2).await;
}

#[tokio::test]
async fn a_second_outage_does_not_put_off_the_notice_for_what_the_first_held_back() {
    const OUTAGE: Duration = Duration::from_secs(8);
    const STREAM_SILENT: Duration = Duration::from_secs(20);
    let timings = format!(
        "heartbeat=200,quick_check=60000,policy_check=60000,stream_silent={}",
        STREAM_SILENT.as_millis()
    );
    let (stage, relay) = behind_relay(&[], &timings).await;
    let mut gate = Gate::new(&stage).await;
    stage.table("todos", "id int primary key").await;
    let policy = "alter table todos enable row level security;
                  create policy held on todos using (id = 1 or gate())";
    stage.run(policy).await;
    let _bystander = Bystander::join(&stage.project.tenant).await;
    let mut subscriber = stage.watch(anon(), "todos").await;
    expect_delivery(&stage, &mut subscriber, 1).await;

    cut_off(&stage, &relay).await;
    gate.shut().await;
    stage.run("insert into todos values (2)").await;
    // The last page of the WAL may not count as held back.
    stage.run("select pg_logical_emit_message(true, 'filler', repeat('x', 20000))").await;
    sleep(OUTAGE).await;
    relay.set_cut(false);
    gate.until_it_holds_a_query().await;
    let resumed_at = Instant::now();
    // The worker's heartbeats now say that the stream flows.
    sleep(Duration::from_secs(1)).await;
    relay.set_cut(true);

    assert!(subscriber.told().await.contains("the database's stream has stopped"));
    assert!(resumed_at.elapsed() < STREAM_SILENT - OUTAGE / 4);
}

/// Either worker's notice may come first.
async fn recover_from_both(stage: &Stage, mut subscriber: Subscriber, bystander: Bystander) {
    let events = subscriber.events().await;
    let is_gap =
        matches!(&events[..], [Event::Interrupted(text)] if text.contains(" were missed: "));
    assert!(is_gap, "{events:?}");
    bystander.until_told().await;
    subscriber.recover().await;
    expect_delivery(stage, &mut subscriber, 3).await;
}

async fn a_lost_slot_is_replaced_and_told_of(lose: impl AsyncFnOnce(&Stage)) {
    let (stage, relay) = behind_relay(&[], "").await;
    let mut subscriber = flowing(&stage).await;

    cut_off(&stage, &relay).await;
    stage.run("insert into todos values (2)").await;
    lose(&stage).await;
    relay.set_cut(false);

    subscriber.told().await;
    subscriber.recover().await;
    expect_delivery(&stage, &mut subscriber, 3).await;
}

#[tokio::test]
async fn a_dropped_slot_is_replaced_and_told_of() {
    a_lost_slot_is_replaced_and_told_of(async |stage| {
        stage.run(&format!("select pg_drop_replication_slot(slot_name) from {SLOT}")).await;
    })
    .await;
}

#[tokio::test]
async fn a_slot_that_was_moved_on_is_told_of() {
    a_lost_slot_is_replaced_and_told_of(async |stage| {
        let advance = "pg_replication_slot_advance(slot_name, pg_current_wal_lsn())";
        stage.run(&format!("select {advance} from {SLOT}")).await;
    })
    .await;
}

#[tokio::test]
async fn an_invalidated_slot_is_replaced_and_told_of() {
    let (stage, relay) = behind_relay(&["max_slot_wal_keep_size=16MB"], "").await;
    let subscriber = flowing(&stage).await;
    let bystander = Bystander::join(&stage.project.tenant).await;

    cut_off(&stage, &relay).await;
    stage.run("insert into todos values (2)").await;
    eventually("Postgres to give the slots up", async || {
        stage.run("select pg_current_xact_id(), pg_switch_wal()").await;
        stage.run("checkpoint").await;
        let found = stage.text("select array_agg(wal_status) from pg_replication_slots").await;
        if found == "{lost,lost}" { Ok(()) } else { Err(found) }
    })
    .await;
    relay.set_cut(false);
    recover_from_both(&stage, subscriber, bystander).await;
}

#[tokio::test]
async fn a_new_timeline_is_told_of_unless_the_slot_is_a_failover_slot() {
    let (mut stage, relay) = behind_relay(&[], "").await;
    let mut subscriber = flowing(&stage).await;
    let bystander = Bystander::join(&stage.project.tenant).await;

    cut_off(&stage, &relay).await;
    stage.postgres.write("data/standby.signal", "");
    stage.postgres.restart(&[]).await;
    assert_eq!(stage.text("pg_promote()").await, "true");
    relay.set_cut(false);
    if stage.major_version().await >= 17 {
        return expect_delivery(&stage, &mut subscriber, 2).await;
    }
    recover_from_both(&stage, subscriber, bystander).await;
}

#[tokio::test]
async fn the_slot_goes_with_the_last_subscriber_and_with_its_tenant() {
    let stage = Stage::with(json!({}), "worker_idle=1000").await;
    let is_gone = format!("not exists (select from {SLOT})");
    let subscriber = flowing(&stage).await;
    assert_eq!(stage.text(&format!("select temporary from {SLOT}")).await, "false");
    // A client without bindings needs no Changes worker.
    let _chatter = stage.project.tenant.joined("lobby", json!({})).await;

    drop(subscriber);
    stage.until(&is_gone).await;
    stage.until("not exists (select from realtime.subscription)").await;

    let mut subscriber = stage.watch(anon(), "todos").await;
    expect_delivery(&stage, &mut subscriber, 2).await;
    stage.project.dev.admin.delete(SHOP).await;
    stage.until(&is_gone).await;
}
