//! The worker's node goes away during a stream of `realtime.send`.

use std::cell::Cell;
use std::time::Duration;

use belfry_test_support::cluster::Cluster;
use belfry_test_support::connect::{
    Gate, Listener, MISSED, Postgres, ROOM, add_shop, private, start_cluster, until_delivered,
    until_worker,
};
use futures_util::future::join_all;
use rustix::process::Signal;
use serde_json::json;
use sqlx::Executor;
use tokio::time::{MissedTickBehavior, interval};

/// The client is on `a`, and the worker on one of the others.
const NODES: &[&str] = &["a", "c", "d"];

/// A quicker heartbeat finds the dead node sooner.
const TIMINGS: &str = "heartbeat=200,node_down=3000";

/// Leaves the machine time for the move.
const PACE: Duration = Duration::from_millis(5);

/// Sends the numbers from 0 on before, during and after the move. Returns how many there were.
async fn send_during_move(cluster: &mut Cluster, postgres: &Postgres, signal: Signal) -> u64 {
    let (node, epoch) = until_worker(cluster, postgres, 0).await;
    let (is_over, mut count) = (Cell::new(false), 0);
    let moving = async {
        postgres.until("select count(*) >= 50 from realtime.messages").await;
        cluster.stop_node(&node, signal).await;
        let (successor, _) = until_worker(cluster, postgres, epoch).await;
        assert_eq!(successor, if node == "c" { "d" } else { "c" });
        is_over.set(true);
    };
    let sending = async {
        let (mut connection, mut pace) = (postgres.connect().await.unwrap(), interval(PACE));
        pace.set_missed_tick_behavior(MissedTickBehavior::Delay);
        while !is_over.get() {
            // Three to a transaction, since a position may lie within one.
            let send = "select realtime.send(jsonb_build_object('n', n), 'count', $1)
                        from generate_series($2, $2 + 2) n";
            connection.execute(sqlx::query(send).bind(ROOM).bind(count)).await.unwrap();
            count += 3_i64;
            pace.tick().await;
        }
    };
    tokio::join!(moving, sending);
    count.unsigned_abs()
}

async fn nothing_is_lost_or_doubled(signal: Signal) {
    let postgres = Postgres::start().await;
    let mut cluster = start_cluster(NODES, TIMINGS).await;
    let tenant = add_shop(&cluster, &postgres, json!({})).await;
    let mut listener = Listener::join(&tenant.at("a")).await;

    let count = send_during_move(&mut cluster, &postgres, signal).await;
    postgres.send(count).await;
    for number in 0..=count {
        listener.hear(number).await;
    }
    listener.0.expect_quiet().await;
}

#[tokio::test]
async fn on_a_durable_slot_a_kill_loses_and_doubles_nothing() {
    nothing_is_lost_or_doubled(Signal::KILL).await;
}

#[tokio::test]
async fn on_a_durable_slot_a_drain_loses_and_doubles_nothing() {
    nothing_is_lost_or_doubled(Signal::TERM).await;
}

#[tokio::test]
async fn joins_whose_checks_meet_a_drain_are_checked_by_the_successor() {
    let postgres = Postgres::start().await;
    let mut cluster = start_cluster(NODES, TIMINGS).await;
    let tenant = add_shop(&cluster, &postgres, json!({"db_pool": 1})).await.at("a");
    let _listener = Listener::join(&tenant).await;
    let (node, _) = until_worker(&cluster, &postgres, 0).await;
    let mut gate = Gate::new(&postgres).await;
    postgres
        .run(
            "create policy held on realtime.messages as restrictive
               using (case when realtime.topic() like 'held%' then gate() else true end)",
        )
        .await;

    gate.shut().await;
    // All but one wait for the pool, which the drain closes.
    let joining = join_all((0..20).map(async |number| {
        tenant
            .connect()
            .await
            .try_join(&format!("held{number}"), json!({"config": private()}))
            .await
    }));
    let draining = async {
        gate.until_it_holds_a_query().await;
        cluster.stop_node(&node, Signal::TERM).await;
        gate.open().await;
    };
    assert_eq!(tokio::join!(joining, draining).0, vec![Ok(()); 20]);
}

#[tokio::test]
async fn on_a_temporary_slot_a_kill_is_a_gap_that_every_channel_is_told_of() {
    let postgres = Postgres::start().await;
    let mut cluster = start_cluster(NODES, TIMINGS).await;
    let tenant = add_shop(&cluster, &postgres, json!({"slot_mode": "temporary"})).await.at("a");
    let mut listener = Listener::join(&tenant).await;
    let mut public = tenant.joined("lobby", json!({})).await;

    let count = send_during_move(&mut cluster, &postgres, Signal::KILL).await;
    // Notices are spread out in time, so rows from after the gap may come first.
    let mut heard = Vec::new();
    let notice = loop {
        match listener.next().await {
            Ok(number) => heard.push(number),
            Err(frame) => break frame,
        }
    };
    assert_eq!(notice.payload()["message"], MISSED, "{notice:?}");
    assert!(heard.is_sorted_by(|earlier, later| earlier < later), "{heard:?}");
    assert!((heard.len() as u64) < count, "all {count} arrived");
    assert_eq!(public.interrupted("lobby").await, MISSED);
    until_delivered(&tenant, &postgres).await;
}
