//! The series that need a database or a cluster.

use belfry_test_support::connect::{
    Listener, Postgres, Project, ROOM, SHOP, add_shop, private, start_cluster, until_worker,
};
use belfry_test_support::{Metrics, eventually, run};
use rustix::process::Signal;
use serde_json::json;

const OF_SHOP: &str = r#"tenant="shop""#;

async fn until_metrics(project: &Project, what: &str, holds: impl Fn(&Metrics) -> bool) {
    eventually(what, async || {
        let metrics = project.dev.metrics().await;
        if holds(&metrics) { Ok(()) } else { Err(metrics.0) }
    })
    .await;
}

#[tokio::test]
async fn a_worker_times_its_calls_and_all_series_leave_with_the_tenant() {
    let postgres = Postgres::start().await;
    let project = Project::open(&postgres).await;
    postgres
        .run("alter policy everyone on realtime.messages using (pg_sleep(0.03) is not null)")
        .await;
    let mut listener = Listener::join(&project.tenant).await.0;
    let config = json!({"private": true, "broadcast": {"ack": true, "replay": {"since": 0}}});
    let mut ann = project.tenant.joined(ROOM, config).await;
    ann.say(ROOM, "hello").await;
    listener.next().await;
    postgres.send(1).await;
    listener.next().await;

    let metrics = project.dev.metrics().await;
    for (name, bucket, count) in [
        ("read_authorization_check", r#"le="25""#, 0.0),
        ("read_authorization_check", r#"le="+Inf""#, 2.0),
        ("write_authorization_check", r#"le="+Inf""#, 1.0),
        ("replay", r#"le="+Inf""#, 1.0),
        ("broadcast_from_database_latency_committed_at", r#"le="10000""#, 1.0),
    ] {
        let found = metrics.value(&format!("realtime_tenants_{name}_bucket"), &[OF_SHOP, bucket]);
        assert_eq!(found, Some(count), "{name} {bucket} in {}", metrics.0);
    }

    drop((ann, listener));
    project.dev.admin.delete(SHOP).await;
    until_metrics(&project, "its series to go", |metrics| !metrics.0.contains(OF_SHOP)).await;
}

#[tokio::test]
async fn an_open_transaction_shows_as_retained_wal_and_not_as_lag() {
    const MB: f64 = 1e6;
    let postgres = Postgres::start().await;
    let project = Project::open(&postgres).await;
    let _listener = Listener::join(&project.tenant).await;
    let mut open = postgres.connect().await.unwrap();
    sqlx::Executor::execute(&mut open, "begin; create table held ()").await.unwrap();

    postgres
        .run("create table bulk as select repeat('x', 1000) from generate_series(1, 4000)")
        .await;

    until_metrics(&project, "4 MB held, and confirmed", |metrics| {
        let bytes = |name| metrics.value(name, &[OF_SHOP, r#"kind="connect""#]).unwrap();
        bytes("belfry_slot_retained_bytes") > 4.0 * MB && bytes("belfry_slot_lag_bytes") < MB
    })
    .await;
}

#[tokio::test]
async fn a_failed_migration_is_counted_by_its_code() {
    let postgres = Postgres::start().await;
    postgres
        .run(
            "create function refuse() returns event_trigger language plpgsql
               as $$ begin raise 'frozen' using errcode = 'P0042'; end $$;
             create event trigger frozen on ddl_command_start execute function refuse()",
        )
        .await;
    let project = Project::start(postgres.fields(json!({})), "").await;
    project.tenant.connect().await.refused_join(ROOM, private()).await;

    until_metrics(&project, "the failure", |metrics| {
        let name = "realtime_tenants_migrations_exceptions_total";
        metrics.value(name, &[r#"error_code="P0042""#]) >= Some(1.0)
            && metrics.value("belfry_worker_failing", &[OF_SHOP]) == Some(1.0)
    })
    .await;
}

#[tokio::test]
async fn a_workers_moves_and_the_gaps_that_they_leave_are_counted_by_cause() {
    let postgres = Postgres::start().await;
    let mut cluster = start_cluster(&["a", "c", "d"], "heartbeat=200,node_down=3000").await;
    let tenant = add_shop(&cluster, &postgres, json!({"slot_mode": "temporary"})).await.at("a");
    let (mut epoch, mut listeners) = (0, Vec::new());

    for (is_killed, moves) in [(false, [1.0, 0.0]), (true, [1.0, 1.0])] {
        listeners.push(Listener::join(&tenant).await);
        cluster.until_routes(SHOP, &["a"]).await;
        let node;
        (node, epoch) = until_worker(&cluster, &postgres, epoch).await;
        if is_killed {
            cluster.stop_node(&node, Signal::KILL).await;
        } else {
            run(&mut cluster.client(&["cluster", "drain", &node])).await.success();
        }
        until_worker(&cluster, &postgres, epoch).await;
        listeners.last_mut().unwrap().0.interrupted(ROOM).await;

        let admin = cluster.admin();
        let metrics = Metrics::scrape(&admin.url, &admin.token).await;
        let moved = |cause| metrics.value("belfry_worker_moves_total", &[cause]).unwrap();
        assert_eq!(["handover", "node_down"].map(moved), moves);
    }

    let gaps = async |cause| cluster.metric("a", "belfry_gap_notices_total", &[cause]).await;
    eventually("two notices", async || {
        let found = gaps("MissedFromDatabase").await + gaps("DatabaseStreamSilent").await;
        if found == 2 { Ok(()) } else { Err(found) }
    })
    .await;
}
