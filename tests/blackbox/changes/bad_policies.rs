//! A policy that fails costs only the subscribers concerned, who are told its SQLSTATE.

use belfry_test_support::cases;
use belfry_test_support::changes::{ANN, BOB, Stage, user};
use serde_json::json;

use super::versions::OWNER;

cases! {
    mod a_policy_that_raises_costs_only_its_subscribers on Stage::start();
    a_claim_that_cannot_be_cast,
    an_error_that_quotes_the_row,
    a_row_that_only_one_policy_chokes_on,
    a_policy_that_selects_from_its_own_table,
    a_policy_that_writes,
    a_policy_that_reads_a_closed_table,
}

#[track_caller]
fn assert_names(text: &str, sqlstate: &str) {
    assert!(text.contains(&format!("(SQLSTATE {sqlstate})")), "{text}");
}

/// Ann is told of a row in `table`, and her other channel gets the rows around it. Returns the text.
async fn expect_only_its_table_to_fail(stage: &Stage, table: &str) -> String {
    let other = format!("beside_{table}");
    stage.owned_table(&other, OWNER).await;
    let mut concerned = stage.watch(user(ANN), table).await;
    let mut bystander = stage.watch(user(ANN), &other).await;

    stage
        .run(&format!(
            "insert into {other} values (1, ann());
             insert into {table} values (1, ann(), 'the plans');
             insert into {other} values (2, ann())"
        ))
        .await;
    let text = concerned.told().await;
    bystander.expect_rows(&[1, 2]).await;
    text
}

async fn a_claim_that_cannot_be_cast(stage: &Stage) {
    for (table, policy) in [
        ("by_team", "owner = (auth.jwt() ->> 'team')::uuid"),
        ("by_teams", "array[owner] <@ array[(auth.jwt() ->> 'team')::uuid]"),
    ] {
        stage.owned_table(table, policy).await;
        let of_team = |team| json!({"role": "authenticated", "team": team});
        let mut broken = stage.watch(of_team("null"), table).await;
        let mut ann = stage.watch(of_team(ANN), table).await;

        stage.run(&format!("insert into {table} select generate_series(1, 3), ann()")).await;
        ann.expect_rows(&[1, 2, 3]).await;
        let text = broken.told().await;
        assert_names(&text, "22P02");
        assert!(!text.contains(ANN) && !text.contains("invalid input"), "{text}");
    }
}

async fn an_error_that_quotes_the_row(stage: &Stage) {
    stage
        .run(
            "create function blurt(body text) returns boolean language plpgsql stable
               as $$ begin raise 'not for you: %', body; end $$",
        )
        .await;
    stage.owned_table("blurted", "blurt(body)").await;
    let text = expect_only_its_table_to_fail(stage, "blurted").await;
    assert_names(&text, "P0001");
    assert!(!text.contains("the plans"), "{text}");
    assert!(!stage.project.dev.process.log().contains("the plans"));
}

async fn a_row_that_only_one_policy_chokes_on(stage: &Stage) {
    stage.owned_table("choked", "case when owner = auth.uid() then body::int > 0 end").await;
    let (mut ann, mut bob) = stage.ann_and_bob("choked").await;

    stage.run("insert into choked values (1, ann(), 'one'), (2, bob(), '2')").await;
    assert_names(&ann.told().await, "22P02");
    bob.expect_rows(&[2]).await;

    ann.join().await;
    stage.run("insert into choked values (3, ann(), '3')").await;
    ann.expect_rows(&[3]).await;
}

async fn a_policy_that_selects_from_its_own_table(stage: &Stage) {
    stage.owned_table("looped", "exists (select from looped as other where other.id = 1)").await;
    assert_names(&expect_only_its_table_to_fail(stage, "looped").await, "42P17");
}

async fn a_policy_that_writes(stage: &Stage) {
    stage
        .run(
            "create table audit (id int);
             create function audited(id int) returns boolean language sql security definer
               as $$ insert into public.audit values (id) returning true $$",
        )
        .await;
    stage.owned_table("written", "audited(id)").await;
    assert_names(&expect_only_its_table_to_fail(stage, "written").await, "25006");
    assert_eq!(stage.text("select count(*) from audit").await, "0");
}

async fn a_policy_that_reads_a_closed_table(stage: &Stage) {
    stage.run("create table sealed as select 1 as id").await;
    stage.owned_table("prying", "exists (select from sealed)").await;
    assert_names(&expect_only_its_table_to_fail(stage, "prying").await, "42501");
}

#[tokio::test]
async fn a_policy_that_sleeps_is_left_to_rest_while_others_flow() {
    let stage = Stage::with(json!({}), "policy_check=2000,policy_backoff=60000").await;
    stage
        .run(
            "create function doze() returns boolean language plpgsql
               as $$ begin raise log 'fell asleep'; perform pg_sleep(60); return true; end $$",
        )
        .await;
    stage.owned_table("drowsy", "case when auth.uid() = ann() then true else doze() end").await;
    let (mut ann, mut bob) = stage.ann_and_bob("drowsy").await;
    stage.run("insert into drowsy values (1)").await;
    assert_names(&bob.told().await, "57014");
    ann.expect_rows(&[1]).await;

    // Once it has slept for two identities, it is not taken for one's fault.
    stage.owned_table("sleepy", "doze()").await;
    let mut bob = stage.watch(user(BOB), "sleepy").await;
    assert_names(&expect_only_its_table_to_fail(&stage, "sleepy").await, "57014");
    assert_names(&bob.told().await, "57014");
    let naps = || stage.postgres.log().matches("LOG:  fell asleep").count();
    let naps_before = naps();
    assert_ne!(naps_before, 0);

    let mut newcomer = stage.watch(json!({"role": "authenticated"}), "sleepy").await;
    let mut bob = stage.watch(user(BOB), "beside_sleepy").await;
    stage.run("insert into sleepy values (2); insert into beside_sleepy values (3, bob())").await;
    newcomer.told().await;
    bob.expect_rows(&[3]).await;
    assert_eq!(naps(), naps_before);
}

#[tokio::test]
async fn a_policy_that_waits_on_a_lock_flows_again_once_the_lock_has_gone() {
    let stage = Stage::with(json!({}), "policy_check=2000,policy_backoff=100").await;
    stage.run("create table gate as select 1 as id; grant select on gate to public").await;
    stage.owned_table("gated", "exists (select from gate)").await;
    // Creating the slot would wait for the lock's transaction.
    let _starter = stage.subscribe(user(ANN), &[]).await;
    let mut locker = stage.connect().await.unwrap();
    sqlx::raw_sql("begin; lock gate").execute(&mut locker).await.unwrap();

    let text = expect_only_its_table_to_fail(&stage, "gated").await;
    assert!(text.contains("(SQLSTATE 55P03)") || text.contains("(SQLSTATE 57014)"), "{text}");

    sqlx::raw_sql("rollback; select pg_sleep(0.2)").execute(&mut locker).await.unwrap();
    let mut ann = stage.watch(user(ANN), "gated").await;
    stage.run("insert into gated values (2)").await;
    ann.expect_rows(&[2]).await;
}
