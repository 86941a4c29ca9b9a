//! `doctor` on the connection, the server's settings and its slots.

use belfry_test_support::cases;
use belfry_test_support::changes::{Stage, anon};
use belfry_test_support::connect::Project;
use rcgen::generate_simple_self_signed;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;
use sqlx::Executor;

use super::support::{
    ADVICE, Expected, FAULT, apply, configure, explain, findings, quoted, start, with_timings,
};

/// Moves the WAL on by more than 64 MiB.
async fn write_wal(stage: &Stage) {
    for _ in 0..6 {
        stage.run("select pg_logical_emit_message(false, 'filler', ''), pg_switch_wal()").await;
    }
}

async fn wrong_settings(stage: &Stage) {
    stage
        .run(
            "create role crowded login password 'p' connection limit 0;
             create role outsider login password 'p';
             revoke connect on database template1 from public",
        )
        .await;
    for (changes, code, words, setting) in [
        (
            json!({"db_password": "a-wrong-password"}),
            "credentials",
            "authentication",
            "db_password",
        ),
        (json!({"db_name": "nowhere"}), "db_name", "nowhere", "db_name"),
        (json!({"db_user": "crowded", "db_password": "p"}), "connections", "crowded", "limit"),
        (
            json!({"db_user": "outsider", "db_password": "p", "db_name": "template1"}),
            "connect_privilege",
            "template1",
            "CONNECT",
        ),
    ] {
        configure(stage, changes).await;
        assert!(Expected(code, words).found(stage, FAULT).await.contains(setting));
        assert!(!json!(findings(stage).await).to_string().contains("a-wrong-password"));
    }
    stage.run("grant connect on database template1 to outsider").await;
    let found = findings(stage).await;
    assert!(found.iter().all(|finding| finding["code"] != "connect_privilege"), "{found:?}");
    configure(stage, json!({"ssl_enforced": true})).await;
    Expected("tls", "does not support TLS").cure(stage, FAULT).await;
}

async fn a_reader_that_would_be_the_standby(stage: &Stage) {
    stage.run("alter system set synchronous_standby_names = '*'").await;
    stage.run("select pg_reload_conf()").await;
    Expected("synchronous_standby", "standby").cure(stage, FAULT).await;
}

async fn temporary_slots_by_choice(stage: &Stage) {
    configure(stage, json!({"slot_mode": "temporary"})).await;
    Expected("temporary_slots", "gap").cure(stage, ADVICE).await;
}

async fn an_open_transaction(stage: &Stage) {
    let mut writer = stage.connect().await.unwrap();
    writer.execute("begin; insert into harness.marks values (0)").await.unwrap();
    Expected("open_transaction", "waits").cure(stage, ADVICE).await;
}

cases! {
    mod faults_that_need_no_restart on with_timings("subscribe_wait=200");
    wrong_settings,
    a_reader_that_would_be_the_standby,
    temporary_slots_by_choice,
    an_open_transaction,
}

#[tokio::test]
async fn settings_of_the_server() {
    let mut stage = start().await;
    for (setting, code, severity) in [
        ("wal_level=replica", "wal_level", FAULT),
        ("max_replication_slots=1", "max_replication_slots", FAULT),
        ("max_wal_senders=1", "max_wal_senders", FAULT),
        ("max_slot_wal_keep_size=-1", "temporary_slots", ADVICE),
    ] {
        stage.postgres.restart(&[setting]).await;
        let expected = Expected(code, setting.split_once('=').unwrap().0);
        let fix = expected.found(&stage, severity).await;
        if code == "wal_level" {
            let told = explain(&stage, &anon(), &json!({"table": "harness.marks"})).await;
            assert_eq!(told.stops("database", "wal_level"), fix);
        } else if code == "temporary_slots" {
            configure(&stage, json!({"slot_mode": "durable"})).await;
            assert_eq!(Expected("unbounded_wal", "disk").found(&stage, ADVICE).await, fix);
            configure(&stage, json!({})).await;
        }
        stage.postgres.restart(&[quoted(&fix)[0].strip_prefix("-c ").unwrap()]).await;
        expected.gone(&stage).await;
    }

    // One that does not come from the command line is set in SQL.
    stage.run("alter system set max_wal_senders = 0").await;
    stage.postgres.restart(&[]).await;
    let senders = Expected("max_wal_senders", "is 0");
    apply(&stage, &senders.found(&stage, FAULT).await).await;
    stage.postgres.restart(&[]).await;
    senders.gone(&stage).await;
}

#[tokio::test]
async fn a_server_that_is_down_a_standby_or_strict_about_tls() {
    let mut stage = start().await;
    stage.postgres.stop().await;
    Expected("unreachable", &stage.postgres.address.to_string()).found(&stage, FAULT).await;
    assert_eq!(stage.project.read("doctor").await["slots_known"], false);

    stage.postgres.write("data/standby.signal", "");
    stage.postgres.resume(&[]).await;
    let standby = Expected("standby", "read-only");
    assert!(standby.found(&stage, FAULT).await.contains("promote"));
    stage.run("select pg_promote()").await;
    standby.gone(&stage).await;

    let own = generate_simple_self_signed([stage.postgres.address.ip().to_string()]).unwrap();
    stage.postgres.write("data/server.crt", &own.cert.pem());
    stage.postgres.write("data/server.key", &own.signing_key.serialize_pem());
    stage.postgres.restart(&["ssl=on"]).await;
    let rules = "host all tester 127.0.0.0/8 password\nhostssl all all 127.0.0.0/8 password\n";
    stage.postgres.write("data/pg_hba.conf", rules);
    stage.run("select pg_reload_conf()").await;
    Expected("pg_hba", "no encryption").cure(&stage, FAULT).await;

    configure(&stage, json!({"ssl_enforced": true, "ssl_verify": true})).await;
    let certificate = Expected("tls", "certificate");
    assert!(certificate.found(&stage, FAULT).await.contains("ssl_ca_cert"));
    configure(&stage, json!({"ssl_enforced": true, "ssl_ca_cert": own.cert.pem()})).await;
    certificate.gone(&stage).await;
}

#[tokio::test]
async fn slots_that_lag_are_unread_or_are_lost() {
    let mut stage = with_timings("replication_silent=60000").await;
    stage.run("select pg_create_logical_replication_slot('forgotten', 'pgoutput')").await;
    let mut subscriber = stage.subscribe(anon(), &[]).await;
    subscriber.expect(&[]).await;
    let of_changes = "from pg_replication_slots where starts_with(slot_name, 'belfry_changes')";
    let name = stage.text(&format!("select slot_name {of_changes}")).await;
    let sender = stage.text(&format!("select active_pid {of_changes}")).await;
    let sender = Pid::from_raw(sender.parse().unwrap()).unwrap();

    kill_process(sender, Signal::STOP).unwrap();
    write_wal(&stage).await;
    let report = stage.project.read("doctor").await;
    kill_process(sender, Signal::CONT).unwrap();
    assert_eq!(report["slots_known"], true);
    let slots = report["slots"].as_array().unwrap();
    let slot = slots.iter().find(|slot| slot["name"] == name).unwrap();
    assert!(slot["active"] == true && slot["lag_bytes"].as_u64() > Some(64 << 20), "{slot}");
    assert!(slot["retained_bytes"].as_u64() >= slot["lag_bytes"].as_u64(), "{slot}");
    assert!(slots.iter().all(|slot| slot["name"] != "forgotten"));
    assert!(report["findings"].as_array().unwrap().iter().any(|found| found["code"] == "slot_lag"));
    Expected("slot_lag", &name).gone(&stage).await;
    Expected("slot_unread", "forgotten").cure(&stage, ADVICE).await;

    // The first Belfry is killed, and leaves its slot to a second that has no subscriber.
    drop(subscriber);
    stage.project = Project::start(stage.postgres.fields(json!({})), "node_down=60000").await;
    stage.postgres.restart(&["max_slot_wal_keep_size=0"]).await;
    write_wal(&stage).await;
    stage.run("checkpoint").await;
    Expected("slot_lost", &name).cure(&stage, ADVICE).await;
}

#[tokio::test]
async fn an_api_role_that_is_a_superuser() {
    let stage = super::support::start().await;
    stage.run("alter role anon superuser").await;
    let expected = Expected("privileged_role", "anon is a superuser");
    assert!(expected.found(&stage, ADVICE).await.contains("another `role`"));
    stage.run("alter role anon nosuperuser").await;
    expected.gone(&stage).await;
}
