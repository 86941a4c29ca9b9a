//! A channel is resumed on another node, while every source keeps sending.

use std::cell::Cell;
use std::time::Duration;

use belfry_test_support::changes::{ANN, TIMINGS, all_of, anon, create_owned_table, furnish, user};
use belfry_test_support::cluster::Plan;
use belfry_test_support::connect::{Database, Postgres, SHOP, start_cluster};
use belfry_test_support::{Tenant, eventually};
use rustix::process::Signal;
use serde_json::{Value, json};
use sqlx::{AssertSqlSafe, Executor};
use tokio::time::sleep;

use super::client::Resumer;
use super::post;

const NODES: &[&str] = &["a", "b", "c"];

/// Patient with a loaded machine.
const PATIENCE: &str = "resume_step=10000,hand_over=20000,join=25000,drain=200";

/// Leaves the machine time for the moves.
const PACE: Duration = Duration::from_millis(10);

/// Each source counts up from a multiple of this.
const SOURCE: u64 = 1_000_000;

/// By source, the next number. The first two are changes and the database's broadcasts.
struct Tally([u64; 5]);

impl Tally {
    async fn read(&mut self, client: &mut Resumer) {
        let gist = client.next().await;
        let number = gist.as_u64().or(gist[1].as_u64()).unwrap_or_else(|| panic!("{gist}"));
        let next = &mut self.0[(number / SOURCE) as usize];
        assert_eq!(number % SOURCE, *next, "from source {}", number / SOURCE);
        *next += 1;
    }
}

/// Each round is a change that Ann may see, one that she may not, and a broadcast.
async fn write(database: &Database, count: &Cell<u64>, is_over: &Cell<bool>) {
    let mut connection = database.connect().await.unwrap();
    while !is_over.get() {
        let (id, number) = (count.get(), SOURCE + count.get());
        let sql = format!(
            "insert into todos values ({id}, ann()), (-1 - {id}, bob());
             select realtime.send(jsonb_build_object('n', {number}), 'count', 'room', false)"
        );
        connection.execute(AssertSqlSafe(sql)).await.unwrap();
        count.set(id + 1);
        sleep(PACE).await;
    }
}

async fn post_next(tenant: &Tenant, node: usize, counts: &[Cell<u64>; 3]) {
    post(tenant, "room", (2 + node as u64) * SOURCE + counts[node].get(), "").await;
    counts[node].set(counts[node].get() + 1);
}

#[tokio::test]
async fn through_hops_between_nodes_and_a_rolling_restart_nothing_is_lost_or_repeated() {
    let postgres = Postgres::start().await;
    let database = furnish(&postgres).await;
    create_owned_table(&database, "todos").await;
    let mut cluster = start_cluster(NODES, &format!("{TIMINGS},{PATIENCE}")).await;
    let mut fields = postgres.fields(json!({}));
    fields["max_events_per_second"] = 1_000_000.into();
    let shop = cluster.add_tenant(SHOP, fields).await;
    let mut first =
        shop.at("a").joined("room", json!({"broadcast": {"replication_ready": true}})).await;
    assert_eq!(first.next().await.payload()["message"], "Replication connection established");

    let mut binding = all_of("todos");
    (binding["snapshot"], binding["leave"]) = (json!(true), json!(true));
    let config = json!({"postgres_changes": [binding]});
    let mut ann = Resumer::start(&shop.at("a"), "room", user(ANN), config).await;
    ann.expect(json!(["Snapshot complete"])).await;
    drop(first);

    let (written, posted, mut tally) = (Cell::new(0), Default::default(), Tally([0; 5]));
    let (is_over, has_hopped) = (Cell::new(false), Cell::new(false));
    let posting = |node: usize| {
        let (tenant, posted, has_hopped) = (shop.at(NODES[node]), &posted, &has_hopped);
        async move {
            while !has_hopped.get() {
                post_next(&tenant, node, posted).await;
                sleep(PACE / 4).await;
            }
        }
    };
    let acting = async {
        let hopping = async {
            for node in ["b", "c", "a", "c", "c", "b", "a", "b"] {
                for _ in 0..20 {
                    tally.read(&mut ann).await;
                }
                assert_eq!(ann.rejoin(&shop.at(node)).await, "resumed", "on {node}");
            }
            has_hopped.set(true);
        };
        tokio::join!(hopping, posting(0), posting(1), posting(2));

        ann.cut();
        for (index, node) in NODES.iter().enumerate() {
            post_next(&shop.at(node), index, &posted).await;
            cluster.stop_node(node, Signal::TERM).await;
            cluster.start_nodes(&[node]).await;
            post_next(&shop.at(node), index, &posted).await;
        }
        assert_eq!(ann.rejoin(&shop.at("c")).await, "resumed");
        is_over.set(true);
    };
    tokio::join!(write(&database, &written, &is_over), acting);

    let [a, b, c] = posted.map(Cell::into_inner);
    while tally.0 != [written.get(), written.get(), a, b, c] {
        tally.read(&mut ann).await;
    }
    ann.expect_quiet().await;
}

#[tokio::test]
async fn a_join_that_was_given_up_costs_the_next_one_no_reset() {
    let cluster = Plan::of(1, NODES).timings(PATIENCE).start().await;
    let shop = cluster.add_tenant(SHOP, json!({})).await;
    let mut client = Resumer::start(&shop.at("a"), "room", anon(), json!({})).await;
    for round in 0..60 {
        let [given_up, next] = [round % 3, round / 3 % 3].map(|node| shop.at(NODES[node]));
        client.cut();
        client.abandon_join(&given_up).await;
        assert_eq!(client.rejoin(&next).await, "resumed", "in round {round}");
    }
}

#[tokio::test]
async fn after_a_crash_it_resumes_or_resets() {
    let mut cluster =
        Plan::of(1, NODES).timings("heartbeat=200,node_down=1500,peer_silent=4000").start().await;
    let shop = cluster.add_tenant(SHOP, json!({})).await;
    let mut on_the_dead = Resumer::start(&shop.at("a"), "quiet", anon(), json!({})).await;
    let mut in_doubt = Resumer::start(&shop.at("b"), "room", anon(), json!({})).await;
    let mut untouched = Resumer::start(&shop.at("b"), "other", anon(), json!({})).await;
    let mut witness = shop.at("b").joined("room", json!({})).await;
    post(&shop.at("a"), "room", 1, "").await;
    witness.next().await;
    [&mut in_doubt, &mut untouched].into_iter().for_each(Resumer::cut);
    cluster.stop_node("a", Signal::KILL).await;

    assert_eq!(on_the_dead.rejoin(&shop.at("b")).await, "No server keeps this channel");
    witness.interrupted("room").await;
    assert_eq!(in_doubt.rejoin(&shop.at("c")).await, "The server has missed messages itself");
    post(&shop.at("c"), "other", 2, "").await;
    eventually("the node to be down", async || {
        let states: Value = cluster.column("nodes", "state").await;
        (states[0] == "down").then_some(()).ok_or(states)
    })
    .await;
    assert_eq!(untouched.rejoin(&shop.at("c")).await, "resumed");
    untouched.expect(json!([2])).await;
}
