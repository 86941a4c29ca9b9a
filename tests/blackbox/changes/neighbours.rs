//! What one subscriber asks for must cost the others nothing, and tell it nothing of their rows.

use belfry_test_support::cases;
use belfry_test_support::changes::{ANN, BOB, Stage, anon, filtered, user};
use belfry_test_support::connect::Gate;
use serde_json::json;

/// On `HARD`, it takes far longer than a pattern may.
const SLOW: &str = r#"body=match."^(a*)(a*)(a*)(a*)(a*)\\1\\2\\3\\4\\5b$""#;
const HARD: &str = "repeat('a', 2001) || 'b'";

cases! {
    mod a_costly_binding_harms_only_itself on Stage::with(json!({}), "policy_check=10000");
    a_pattern_never_runs_on_a_hidden_row,
    slow_patterns_do_not_stop_others,
    the_rarest_forms_of_a_large_change_are_left_out,
    a_snapshot_that_waits_does_not_hold_the_stream,
}

async fn a_pattern_never_runs_on_a_hidden_row(stage: &Stage) {
    stage.owned_table("diary", "owner = auth.uid() or id < 0").await;
    let mut ann = stage.subscribe(user(ANN), &[filtered("diary", SLOW)]).await;
    stage.run(&format!("insert into diary values (1, bob(), {HARD})")).await;
    ann.expect_rows(&[]).await;

    stage.run(&format!("insert into diary values (2, ann(), {HARD})")).await;
    assert!(ann.told().await.ends_with("(SQLSTATE 57014)"));
}

async fn slow_patterns_do_not_stop_others(stage: &Stage) {
    stage.owned_table("wall", "true").await;
    let slow = [filtered("wall", SLOW), filtered("wall", &SLOW.replace("b$", "b+$"))];
    let mut hogs = Vec::new();
    for binding in slow {
        hogs.push(stage.subscribe(user(ANN), &[binding]).await);
    }
    let mut bob = stage.subscribe(user(BOB), &[filtered("wall", "body=match.^a")]).await;
    stage.run(&format!("insert into wall values (1, null, {HARD})")).await;
    for hog in &mut hogs {
        hog.told().await;
    }
    stage.run("insert into wall values (2, null, 'a')").await;
    bob.expect_rows(&[1, 2]).await;
}

async fn the_rarest_forms_of_a_large_change_are_left_out(stage: &Stage) {
    let others: Vec<_> = (0..30).map(|number| format!("c{number}")).collect();
    stage
        .table("wide", &format!("id int primary key, body text, {} int", others.join(" int, ")))
        .await;
    let selecting = |other| json!({"schema": "public", "table": "wide", "select": ["body", other]});
    let mut hog = stage.subscribe(anon(), &others.iter().map(selecting).collect::<Vec<_>>()).await;
    let (mut ann, mut bob) = stage.ann_and_bob("wide").await;
    let mut plain = [stage.watch(anon(), "wide").await, stage.watch(anon(), "wide").await];

    stage.run("insert into wide values (1, repeat('x', 900000))").await;
    assert!(hog.told().await.ends_with("(SQLSTATE 54000)"));
    for subscriber in plain.iter_mut().chain([&mut ann, &mut bob]) {
        subscriber.expect_rows(&[1]).await;
    }
}

async fn a_snapshot_that_waits_does_not_hold_the_stream(stage: &Stage) {
    let mut gate = Gate::new(stage).await;
    stage.owned_table("gated", "gate()").await;
    stage.run("insert into gated values (1)").await;
    stage.table("busy", "id int primary key, body text").await;
    let mut last = stage.subscribe(anon(), &[filtered("busy", "id=eq.12")]).await;
    gate.shut().await;

    let binding = json!({"schema": "public", "table": "gated", "snapshot": true});
    let mut list = stage.client(anon(), &[binding]).await;
    let meanwhile = async {
        gate.until_it_holds_a_query().await;
        stage
            .run("insert into busy select n, repeat('x', 500000) from generate_series(1, 12) n")
            .await;
        last.expect_rows(&[12]).await;
        assert!(gate.holds_a_query().await);
        drop(gate);
    };
    let (rows, ()) = tokio::join!(list.try_snapshot(), meanwhile);
    assert_eq!(rows.unwrap().len(), 1);
}
