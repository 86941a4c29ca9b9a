//! No plan or answer that is kept for one identity leaks to another, or outlives its truth.

use belfry_test_support::cases;
use belfry_test_support::changes::{ANN, Stage, anon, user};
use serde_json::json;

/// Postgres turns to a generic plan after five executions.
const ROUNDS: u64 = 7;

cases! {
    mod what_is_kept_between_checks_leaks_nothing on Stage::start();
    a_subquery_for_the_user_runs_for_each_identity,
    stable_and_definer_functions_see_each_identitys_claims,
    an_immutable_function_that_reads_claims_answers_for_each_identity,
    a_role_that_may_not_execute_a_function_gets_no_other_roles_plan,
    a_function_in_a_closed_schema_works_also_after_an_invalidation,
    an_answer_from_a_table_is_not_kept,
    an_answer_from_the_clock_is_not_kept,
    an_answer_from_the_claims_goes_with_its_token,
}

/// Under `policy` each of two users gets their own rows alone, time after time.
async fn expect_own_rows(stage: &Stage, table: &str, policy: &str) {
    stage.owned_table(table, policy).await;
    let (mut ann, mut bob) = stage.ann_and_bob(table).await;
    for id in 1..=ROUNDS {
        stage.run(&format!("insert into {table} values ({id}, ann()), (100 + {id}, bob())")).await;
        ann.expect_rows(&[id]).await;
    }
    bob.expect_rows(&Vec::from_iter(101..=100 + ROUNDS)).await;
}

async fn a_subquery_for_the_user_runs_for_each_identity(stage: &Stage) {
    expect_own_rows(stage, "indexed", "owner = (select auth.uid())").await;
    // No index can cut down who is asked about this one.
    expect_own_rows(stage, "unindexed", "owner::text like (select auth.uid())::text").await;
}

async fn stable_and_definer_functions_see_each_identitys_claims(stage: &Stage) {
    stage
        .run(
            "create function stable_uid() returns uuid language plpgsql stable
               as $$ begin return auth.uid(); end $$;
             create function definer_uid() returns uuid language sql stable security definer
               as $$ select auth.uid() $$",
        )
        .await;
    expect_own_rows(stage, "steady", "owner = stable_uid()").await;
    expect_own_rows(stage, "defined", "owner = definer_uid()").await;
}

async fn an_immutable_function_that_reads_claims_answers_for_each_identity(stage: &Stage) {
    stage
        .run(
            "create function frozen_uid() returns uuid language sql immutable
               as $$ select (current_setting('request.jwt.claims')::jsonb ->> 'sub')::uuid $$",
        )
        .await;
    expect_own_rows(stage, "frozen", "owner = frozen_uid()").await;
    expect_own_rows(stage, "folded", "owner::text like frozen_uid()::text").await;
}

async fn a_role_that_may_not_execute_a_function_gets_no_other_roles_plan(stage: &Stage) {
    stage
        .run(
            "create function is_positive(n int) returns boolean language sql stable return n > 0;
             revoke execute on function is_positive from public;
             grant execute on function is_positive to authenticated",
        )
        .await;
    stage.owned_table("inlined", "is_positive(id)").await;
    let mut ann = stage.watch(user(ANN), "inlined").await;
    stage.run("insert into inlined values (1)").await;
    ann.expect_rows(&[1]).await;

    let mut visitor = stage.watch(anon(), "inlined").await;
    stage.run("insert into inlined values (2)").await;
    ann.expect_rows(&[2]).await;
    let text = visitor.told().await;
    assert!(text.contains("(SQLSTATE 42501)"), "{text}");
}

async fn a_function_in_a_closed_schema_works_also_after_an_invalidation(stage: &Stage) {
    stage
        .run(
            "create schema private;
             create function private.is_mine(owner uuid) returns boolean language plpgsql stable
               as $$ begin return owner = auth.uid(); end $$",
        )
        .await;
    stage.owned_table("tucked", "private.is_mine(owner)").await;
    let mut ann =
        stage.subscribe(user(ANN), &[json!({"event": "INSERT", "table": "tucked"})]).await;

    // Any new schema makes Postgres parse prepared statements again.
    for ddl in ["select", "create schema unrelated", "alter function private.is_mine cost 7"] {
        stage.run(ddl).await;
        // The rows go at once, so no look at the table could stand in.
        stage.run("insert into tucked values (1, bob()), (2, ann()); delete from tucked").await;
        ann.expect_rows(&[2]).await;
    }
}

async fn an_answer_from_a_table_is_not_kept(stage: &Stage) {
    stage
        .run(
            "create table deputies (deputy uuid, chief uuid);
             insert into deputies values (ann(), ann());
             create function chief() returns uuid language sql stable security definer
               as $$ select chief from public.deputies where deputy = auth.uid() $$",
        )
        .await;
    for (table, policy) in [("by_chief", "owner = chief()"), ("by_rank", "chief() = ann()")] {
        stage.owned_table(table, policy).await;
    }
    let mut by_chief = stage.watch(user(ANN), "by_chief").await;
    let mut by_rank = stage.watch(user(ANN), "by_rank").await;

    stage.run("insert into by_chief values (1, ann()), (2, bob())").await;
    stage.run("insert into by_rank values (1)").await;
    by_chief.expect_rows(&[1]).await;
    by_rank.expect_rows(&[1]).await;

    stage.run("update deputies set chief = bob()").await;
    stage.run("insert into by_chief values (3, ann()), (4, bob())").await;
    stage.run("insert into by_rank values (2)").await;
    by_chief.expect_rows(&[4]).await;
    by_rank.expect(&[]).await;
}

async fn an_answer_from_the_clock_is_not_kept(stage: &Stage) {
    stage.owned_table("embargoed", "now() > (auth.jwt() ->> 'from')::timestamptz").await;
    let from = stage.text("now() + '1 s'").await;
    let mut reader = stage.watch(json!({"role": "anon", "from": from}), "embargoed").await;

    // On a slow machine the time may have come already.
    stage.run("insert into embargoed values (1)").await;
    reader.changes().await;
    stage.run(&format!("select pg_sleep_until('{from}'); insert into embargoed values (2)")).await;
    reader.expect_rows(&[2]).await;
}

async fn an_answer_from_the_claims_goes_with_its_token(stage: &Stage) {
    stage.owned_table("premium", "auth.jwt() ->> 'plan' = 'pro'").await;
    let on_plan = |plan| json!({"role": "authenticated", "sub": ANN, "plan": plan});
    let mut pro = stage.watch(on_plan("pro"), "premium").await;
    let mut free = stage.watch(on_plan("free"), "premium").await;
    stage.run("insert into premium values (1)").await;
    pro.expect_rows(&[1]).await;
    free.expect(&[]).await;

    pro.renew_and_wait(on_plan("free")).await;
    free.renew_and_wait(on_plan("pro")).await;
    stage.run("insert into premium values (2)").await;
    pro.expect(&[]).await;
    free.expect_rows(&[2]).await;
}
