//! A slow filter or policy costs only its own subscribers, who still get their changes.

use belfry_test_support::changes::{ANN, Stage, anon, filtered, user};
use belfry_test_support::connect::Gate;
use belfry_test_support::{Socket, eventually};
use serde_json::json;

/// A shut gate outlasts it, and a busy machine does not.
const QUICK: &str = "quick_check=1000";

async fn moved(stage: &Stage) -> f64 {
    stage.project.dev.metrics().await.value("belfry_slow_subscriptions_total", &[]).unwrap()
}

#[tokio::test]
async fn others_flow_past_a_slow_policy_whose_subscriber_misses_nothing() {
    let stage = Stage::with(json!({}), &format!("{QUICK},slow_lane=1500")).await;
    let mut gate = Gate::new(&stage).await;
    stage.owned_table("slow", "gate()").await;
    stage.table("quick", "id int primary key").await;
    let (mut slow, mut quick) =
        (stage.watch(user(ANN), "slow").await, stage.watch(anon(), "quick").await);

    // Each round finds it back in the fast lane.
    for round in 0..3 {
        let [first, second] = [1, 2].map(|id| 10 * round + id);
        eventually("a move to the slow lane", async || {
            let before = moved(&stage).await;
            gate.shut().await;
            stage
                .run(&format!(
                    "insert into slow values ({first}); insert into quick values ({first})"
                ))
                .await;
            stage
                .run(&format!(
                    "insert into slow values ({second}); insert into quick values ({second})"
                ))
                .await;
            quick.expect_rows(&[first, second]).await;
            gate.open().await;
            slow.expect_rows(&[first, second]).await;
            stage.run("truncate slow, quick").await;
            (moved(&stage).await > before).then_some(()).ok_or("it still there")
        })
        .await;
    }
}

#[tokio::test]
async fn a_sockets_costly_patterns_are_checked_apart_from_everyone_elses() {
    let stage = Stage::with(json!({}), "quick_check=300").await;
    stage.table("posts", "id int primary key, body text").await;
    let mut plain = stage.watch(anon(), "posts").await;
    let mut modest = stage.subscribe(anon(), &[filtered("posts", "body=like.a%")]).await;
    let mut pest: Socket = stage.project.tenant.connect().await;
    for number in 0..30 {
        let filter = format!(r#"body=match."^(a*)(a*)(a*)(a*)\\1\\2\\3\\4b{{{}}}$""#, 7 + number);
        let config = json!({"postgres_changes": [filtered("posts", &filter)]});
        pest.ask_to_join(&number.to_string(), json!({"config": config})).await.unwrap();
        pest.next().await;
    }

    stage.run("insert into posts select n, repeat('a', 301) || repeat('b', n) from generate_series(1, 30) n").await;
    let all = Vec::from_iter(1..=30);
    plain.expect_rows(&all).await;
    modest.expect_rows(&all).await;
    assert!(moved(&stage).await >= 30.0);
    assert!(pest.next().await.payload()["message"].as_str().unwrap().contains("57014"));
}

#[tokio::test]
async fn a_slow_lane_that_would_stop_the_stream_has_a_gap_instead() {
    let stage = Stage::with(json!({}), &format!("{QUICK},policy_check=60000")).await;
    let mut gate = Gate::new(&stage).await;
    stage.owned_table("slow", "gate()").await;
    stage.table("quick", "id int primary key").await;
    stage.table("bulk", "id int primary key, body text").await;
    let (mut slow, mut quick) =
        (stage.watch(user(ANN), "slow").await, stage.watch(anon(), "quick").await);
    gate.shut().await;
    stage.run("insert into slow values (1)").await;
    quick.expect_rows(&[]).await;

    stage.run("insert into bulk select generate_series(1, 80), repeat('x', 500000); insert into quick values (1)").await;
    quick.expect_rows(&[1]).await;
    assert!(slow.told().await.contains("57014"));
}

#[tokio::test]
async fn a_slow_snapshot_keeps_no_other_waiting() {
    let stage = Stage::with(json!({}), QUICK).await;
    let mut gate = Gate::new(&stage).await;
    stage.owned_table("slow", "gate()").await;
    stage.table("quick", "id int primary key").await;
    stage.run("insert into slow values (1); insert into quick values (1)").await;
    let live =
        |table| [json!({"event": "*", "schema": "public", "table": table, "snapshot": true})];
    let _starter = stage.subscribe(anon(), &[]).await;
    gate.shut().await;
    let mut slow = stage.client(user(ANN), &live("slow")).await;
    let others = async {
        gate.until_it_holds_a_query().await;
        assert_eq!(
            stage.client(anon(), &live("quick")).await.try_snapshot().await.unwrap().len(),
            1
        );
        gate.open().await;
    };
    let (rows, ()) = tokio::join!(slow.try_snapshot(), others);
    assert_eq!(rows.unwrap().len(), 1);
}
