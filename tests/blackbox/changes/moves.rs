//! The node of the Changes worker goes away during writes, and a client is on another.

use std::cell::Cell;
use std::time::Duration;

use belfry_test_support::changes::{
    ANN, Event, Subscriber, TIMINGS, all_of, create_owned_table, furnish, user,
};
use belfry_test_support::cluster::Cluster;
use belfry_test_support::connect::{Database, Postgres, SHOP, start_cluster};
use belfry_test_support::{Format, eventually};
use rustix::process::Signal;
use serde_json::{Value, json};
use sqlx::Executor;
use tokio::time::{Instant, sleep};

/// The client is on `a`, and the worker on one of the others.
const NODES: &[&str] = &["a", "c", "d"];

/// A quicker heartbeat finds the dead node sooner.
const WATCHFUL: &str = "heartbeat=200,node_down=3000";

/// Leaves the machine time for the move.
const PACE: Duration = Duration::from_millis(10);

const LONGEST_PAUSE: Duration = Duration::from_secs(10);

struct Scene {
    cluster: Cluster,
    database: Database,
    _postgres: Postgres,
}

impl Scene {
    /// Ann subscribes to `todos`, where she may read the rows with positive ids.
    async fn start(settings: Value) -> (Self, Subscriber) {
        let postgres = Postgres::start().await;
        let database = furnish(&postgres).await;
        create_owned_table(&database, "todos").await;
        let cluster = start_cluster(NODES, &format!("{TIMINGS},{WATCHFUL}")).await;
        let tenant = cluster.add_tenant(SHOP, postgres.fields(settings)).await.at("a");
        let bindings = [all_of("todos")];
        let mut ann =
            Subscriber::connect(&tenant, &database, Format::V2, user(ANN), &bindings).await;
        ann.join().await;
        (Self { cluster, database, _postgres: postgres }, ann)
    }

    /// Returns the node and the epoch of a worker that is later than `epoch`, and reads its slot.
    async fn until_worker(&self, epoch: u64) -> (String, u64) {
        let (node, epoch) = eventually("a new worker", async || {
            let worker = self.cluster.placement(SHOP).await["changes"].take();
            let found = worker["node"].as_str().map(String::from).zip(worker["epoch"].as_u64());
            found.filter(|found| found.1 > epoch).ok_or(worker)
        })
        .await;
        let reader = format!(
            "exists (select from pg_stat_replication join pg_replication_slots on pid = active_pid
             where slot_name ~ '^belfry_changes_' and application_name = 'belfry epoch {epoch}')"
        );
        self.database.until(&reader).await;
        (node, epoch)
    }

    async fn until_more_rows(&self) {
        let count = self.database.text("select count(*) from todos").await;
        self.database.until(&format!("select count(*) > {count} + 300 from todos")).await;
    }

    /// Writes Ann's rows from 1 on before, during and after a move, and last her row 0.
    async fn write_during_move(&mut self, signal: Signal) {
        let (node, epoch) = self.until_worker(0).await;
        let (is_over, database) = (Cell::new(false), self.database.clone());
        let moving = async {
            self.until_more_rows().await;
            if signal == Signal::STOP {
                self.cluster.signal_node(&node, signal);
            } else {
                self.cluster.stop_node(&node, signal).await;
            }
            assert_ne!(self.until_worker(epoch).await.0, node);
            self.until_more_rows().await;
            if signal == Signal::STOP {
                self.cluster.signal_node(&node, Signal::CONT);
                self.cluster.until_column("nodes", "state", json!(["up", "up", "up"])).await;
                self.until_more_rows().await;
            }
            is_over.set(true);
        };
        let writing = async {
            let (mut connection, mut count) = (database.connect().await.unwrap(), 0_i64);
            while !is_over.get() {
                // Several to a transaction, and Bob's between them, since a position may lie there.
                let write =
                    "insert into todos select id, owner from generate_series($1 + 1, $1 + 3) n,
                             lateral (values (n, ann()), (-n, bob())) as pair (id, owner)";
                connection.execute(sqlx::query(write).bind(count)).await.unwrap();
                count += 3;
                sleep(PACE).await;
            }
            database.run("insert into todos values (0, ann())").await;
        };
        tokio::join!(moving, writing);
    }
}

/// Reads rows from 1 on. Returns their number, the longest wait for one, and what came instead.
async fn read_in_order(ann: &mut Subscriber) -> (u64, Duration, Event) {
    let (mut count, mut longest) = (0, Duration::ZERO);
    loop {
        let start = Instant::now();
        match ann.next().await {
            Event::Change(change) if change.data["record"]["id"] == count + 1 => count += 1,
            other => return (count, longest, other),
        }
        longest = longest.max(start.elapsed());
    }
}

async fn nothing_is_lost_or_doubled(signal: Signal) {
    let (mut scene, mut ann) = Scene::start(json!({})).await;
    let ((), (count, longest, last)) =
        tokio::join!(Box::pin(scene.write_during_move(signal)), read_in_order(&mut ann));

    let is_the_end = matches!(&last, Event::Change(change) if change.data["record"]["id"] == 0);
    assert!(is_the_end, "after row {count} came {last:?}");
    assert_eq!(scene.database.text("select max(id) from todos").await, count.to_string());
    ann.expect(&[]).await;
    println!("the longest pause was {longest:?}");
    assert!(longest < LONGEST_PAUSE);
    // Her own binding, and the one on the marks.
    scene.database.until("select count(*) = 2 from realtime.subscription").await;
}

#[tokio::test]
async fn a_kill_loses_and_doubles_nothing() {
    nothing_is_lost_or_doubled(Signal::KILL).await;
}

#[tokio::test]
async fn a_drain_loses_and_doubles_nothing() {
    nothing_is_lost_or_doubled(Signal::TERM).await;
}

#[tokio::test]
async fn a_freeze_and_a_wake_lose_and_double_nothing() {
    nothing_is_lost_or_doubled(Signal::STOP).await;
}

#[tokio::test]
async fn on_a_temporary_slot_a_kill_is_a_gap_that_no_change_follows() {
    let (mut scene, mut ann) = Scene::start(json!({"slot_mode": "temporary"})).await;
    let ((), (count, _, last)) =
        tokio::join!(Box::pin(scene.write_during_move(Signal::KILL)), read_in_order(&mut ann));
    assert!(matches!(last, Event::Interrupted(_)), "after row {count} came {last:?}");

    ann.recover().await;
    scene.database.run("update todos set owner = owner where id = 1").await;
    ann.expect_rows(&[1]).await;
}
