//! A stream that looks alive is not trusted: it advances, or its subscribers and its operator hear.

use belfry_test_support::changes::{Event, Stage, all_of, anon};
use belfry_test_support::connect::{Listener, MISSED, Postgres, until_delivered};
use belfry_test_support::{Ask, eventually};
use serde_json::json;
use sqlx::Executor;

const READERS: &str =
    "select string_agg(active_pid::text, ' ' order by 1) from pg_replication_slots";

async fn doctor_codes(stage: &Stage) -> Vec<String> {
    let request = stage.project.dev.admin.request(reqwest::Method::GET, "/api/tenants/shop/doctor");
    let report = request.ask().await.assert_status(200).json();
    let findings = report["data"]["findings"].as_array().unwrap().iter();
    let faults = findings.filter(|it| it["severity"] == "fault" && it["fix"].is_string());
    faults.map(|finding| finding["code"].as_str().unwrap().into()).collect()
}

#[tokio::test]
async fn a_mute_walsender_is_reported_and_waited_for() {
    let stage = Stage::with(json!({}), "stream_silent=15000").await;
    stage.run("create type mood as enum ('ok')").await;
    stage.table("moods", "id int primary key, mood mood").await;
    let mut subscriber = stage.watch(anon(), "moods").await;
    // The other worker's slot could not be created while the lock is held.
    eventually("both streams", async || {
        let health = stage.project.read("health").await;
        if health["replication_connected"] == true { Ok(()) } else { Err(health) }
    })
    .await;
    let readers = stage.text(READERS).await;

    // It needs this catalog to write the value, and says nothing while it waits.
    let (mut writer, mut locker) = (stage.connect().await.unwrap(), stage.connect().await.unwrap());
    writer.execute("begin; insert into moods values (1, 'ok')").await.unwrap();
    locker.execute("begin; lock table pg_enum").await.unwrap();
    writer.execute("commit").await.unwrap();
    assert!(matches!(subscriber.next().await, Event::Interrupted(_)));
    let health = stage.project.read("health").await;
    assert_eq!(health["healthy"], false, "{health}");
    assert!(health["error"].as_str().unwrap().contains("large transaction"), "{health}");
    assert_eq!(doctor_codes(&stage).await, ["stream_stalled"]);

    locker.execute("commit").await.unwrap();
    subscriber.recover().await;
    assert_eq!(stage.text(READERS).await, readers);
    assert_eq!(stage.project.read("health").await["healthy"], true);
    assert_eq!(doctor_codes(&stage).await, [""; 0]);
}

#[tokio::test]
#[ignore = "takes minutes; tests/run --all has it"]
async fn the_streams_get_past_the_rewrite_of_a_large_table() {
    let stage = Stage::with(json!({}), "stream_silent=15000").await;
    stage.allow_all().await;
    stage.run("alter system set max_slot_wal_keep_size = '8GB'").await;
    let mut admin = stage.connect().await.unwrap();
    admin.execute("create table big as select generate_series(1, 6000000) as id").await.unwrap();
    stage.table("notes", "id int primary key").await;
    let _subscriber = stage.watch(anon(), "notes").await;
    let _listener = Listener::join(&stage.project.tenant).await;
    let readers = stage.text(READERS).await;

    admin.execute("alter table big alter id type bigint").await.unwrap();
    let end = stage.text("select pg_current_wal_lsn()::text").await;
    let behind = format!(
        "select count(*)::text from pg_replication_slots where confirmed_flush_lsn < '{end}'"
    );
    let passing = async {
        while stage.text(&behind).await != "0" {
            tokio::time::sleep(std::time::Duration::from_millis(250)).await;
        }
    };
    tokio::time::timeout(std::time::Duration::from_secs(400), passing).await.unwrap();
    assert_eq!(stage.text(READERS).await, readers);
    stage.client(anon(), &[]).await.recover().await;
    until_delivered(&stage.project.tenant, &stage).await;
}

#[tokio::test]
async fn a_row_that_postgres_cannot_decode_is_a_gap_and_the_rest_flows() {
    let stage = Stage::start().await;
    // Postgres 14 has no row filters. It cannot send a value that has left its enum either.
    let is_old = stage.major_version().await < 15;
    let filter = if is_old { "" } else { "where (10 / n > 0)" };
    stage
        .run(&format!(
            "create type sign as enum ('plus');
             create table sums (id int primary key, n int, sign sign);
             grant select on sums to anon;
             alter publication supabase_realtime add table sums {filter}"
        ))
        .await;
    let mut subscriber = stage.watch(anon(), "sums").await;
    let spoil = if is_old {
        "insert into sums values (1, 0, 'plus'); delete from pg_enum; insert into sums select 3, 0, sign from sums"
    } else {
        "insert into sums values (1, 0)"
    };
    stage.run(spoil).await;
    while !matches!(subscriber.next().await, Event::Interrupted(_)) {}
    subscriber.recover().await;
    stage.run("insert into sums values (2, 5)").await;
    subscriber.expect_rows(&[2]).await;
}

#[tokio::test]
async fn options_that_are_set_and_set_back_are_a_gap() {
    let stage = Stage::start().await;
    stage.allow_all().await;
    stage.table("notes", "id int primary key").await;
    let mut subscriber = stage.watch(anon(), "notes").await;
    let mut listener = Listener::join(&stage.project.tenant).await;
    for (publication, write) in [
        ("supabase_realtime", "insert into notes values (1)"),
        ("supabase_realtime_messages_publication", "select realtime.send('{}', 'e', 'room')"),
    ] {
        let set = |what| format!("alter publication {publication} set (publish = '{what}')");
        stage.unseen(&[&set("update"), write, &set("insert, update, delete, truncate")]).await;
    }
    assert!(matches!(subscriber.next().await, Event::Interrupted(_)));
    assert_eq!(listener.0.interrupted("room").await, MISSED);
    subscriber.recover().await;
    until_delivered(&stage.project.tenant, &stage).await;
}

#[tokio::test]
async fn a_partition_that_was_detached_for_a_moment_is_a_gap() {
    let stage = Stage::start().await;
    stage
        .run(
            "create table days (id int primary key) partition by range (id);
             create table early partition of days for values from (0) to (10);
             grant select on days, early to anon;
             alter publication supabase_realtime add table days",
        )
        .await;
    let mut subscriber = stage.watch(anon(), "early").await;
    stage
        .unseen(&[
            "alter table days detach partition early",
            "insert into early values (1)",
            "alter table days attach partition early for values from (0) to (10)",
        ])
        .await;
    assert!(matches!(subscriber.next().await, Event::Interrupted(_)));
}

#[tokio::test]
async fn a_subscription_is_admitted_while_some_commit_is_always_on_its_way() {
    let settings = ["synchronous_standby_names=nobody", "synchronous_commit=local"];
    let stage = Stage::on(Postgres::with_settings(&settings).await, json!({}), "").await;
    stage.table("busy", "id serial primary key").await;
    stage.table("quiet", "id int primary key").await;
    let _starter = stage.watch(anon(), "quiet").await;

    // Each commit waits for the standby until it is cancelled, which is when two later ones wait.
    let waiting = "from pg_stat_activity where wait_event = 'SyncRep'";
    let write = async || loop {
        stage.run("set synchronous_commit = on; insert into busy default values").await;
    };
    let release = async || loop {
        stage.until(&format!("(select count(*) = 3 {waiting})")).await;
        stage
            .run(&format!(
                "select pg_cancel_backend((select pid {waiting} order by query_start limit 1))"
            ))
            .await;
    };
    let subscribe = async {
        stage.until("(select count(*) > 3 from busy)").await;
        stage.watch(anon(), "quiet").await
    };
    let mut subscriber = tokio::select! {
        subscriber = subscribe => subscriber,
        _ = async { tokio::join!(write(), write(), write(), release()) } => unreachable!(),
    };
    stage.run("insert into quiet values (1)").await;
    subscriber.expect_rows(&[1]).await;
}

#[tokio::test]
async fn columns_that_come_and_go_never_fail_the_worker() {
    let stage = Stage::start().await;
    stage.table("restless", "id serial primary key").await;
    stage.table("calm", "id int primary key").await;
    let (mut restless, mut calm) =
        (stage.watch(anon(), "restless").await, stage.watch(anon(), "calm").await);
    let mut migrator = stage.connect().await.unwrap();
    let steps = "do $$ begin for i in 1..300 loop
        alter table restless add extra text; insert into restless default values; commit;
        alter table restless drop extra; insert into restless default values; commit;
      end loop; end $$";
    let follow = async {
        loop {
            if let Event::Interrupted(_) = restless.next().await {
                restless.join().await;
            }
        }
    };
    tokio::select! {
        done = migrator.execute(steps) => drop(done.unwrap()),
        () = follow => {}
    }
    stage.run("insert into calm values (1)").await;
    calm.expect_rows(&[1]).await;
    assert!(!stage.project.dev.process.log().contains("cannot check"));
}

#[tokio::test]
async fn a_public_channel_hears_of_a_late_stream_only_if_the_database_sends_to_it() {
    let stage = Stage::start().await;
    stage.allow_all().await;
    let mut writer = stage.connect().await.unwrap();
    writer.execute("begin; select pg_current_xact_id()").await.unwrap();
    let tenant = &stage.project.tenant;
    let (mut fed, mut other) =
        (tenant.joined("fed", json!({})).await, tenant.joined("other", json!({})).await);

    stage.run("select realtime.send('{}', 'e', 'fed', false)").await;
    writer.execute("commit").await.unwrap();
    assert_eq!(fed.interrupted("fed").await, MISSED);
    other.expect_quiet().await;
}

#[tokio::test]
async fn a_password_that_needs_saslprep_opens_replication_too() {
    let postgres = Postgres::start().await;
    postgres.run("create role squared superuser login password 'x²y'").await;
    let stage = Stage::on(postgres, json!({"db_user": "squared", "db_password": "x²y"}), "").await;
    stage.table("notes", "id int primary key").await;
    let mut subscriber = stage.watch(anon(), "notes").await;
    stage.run("insert into notes values (1)").await;
    subscriber.expect_rows(&[1]).await;
    eventually("a clean report", async || {
        let codes = doctor_codes(&stage).await;
        if codes.is_empty() { Ok(()) } else { Err(codes) }
    })
    .await;
}

#[tokio::test]
async fn md5_takes_such_a_password_as_it_is() {
    let postgres = Postgres::start().await;
    postgres.write("data/pg_hba.conf", "host all,replication all 127.0.0.0/8 md5\n");
    postgres
        .run(
            "select pg_reload_conf(); set password_encryption = md5;
             create role squared superuser login password 'x²y'",
        )
        .await;
    let stage = Stage::on(postgres, json!({"db_user": "squared", "db_password": "x²y"}), "").await;
    stage.table("notes", "id int primary key").await;
    let mut subscriber = stage.watch(anon(), "notes").await;
    stage.run("insert into notes values (1)").await;
    subscriber.expect_rows(&[1]).await;
}

#[tokio::test]
async fn a_table_that_was_unlogged_for_a_moment_is_a_gap() {
    let stage = Stage::start().await;
    stage
        .run(
            "drop publication supabase_realtime; create publication supabase_realtime for all tables;
             create table drafts (id int primary key); grant select on drafts to anon",
        )
        .await;
    let mut subscriber = stage.client(anon(), &[all_of("drafts")]).await;
    subscriber.recover().await;
    stage
        .unseen(&[
            "alter table drafts set unlogged",
            "insert into drafts values (1)",
            "alter table drafts set logged",
        ])
        .await;
    assert!(matches!(subscriber.next().await, Event::Interrupted(_)));
}
