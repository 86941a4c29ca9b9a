//! A policy judges the version of a row that is in the change, whatever has become of the row.

use belfry_test_support::cases;
use belfry_test_support::changes::{ANN, BOB, Stage, anon, delete, filtered, insert, update, user};
use serde_json::{Value, json};

pub(super) const OWNER: &str = "owner = auth.uid()";

/// Of an `owned_table`.
pub(super) fn row(id: u32, owner: &str, body: &str) -> Value {
    json!({"id": id, "owner": owner, "body": body})
}

pub(super) fn key(id: u32) -> Value {
    json!({"id": id})
}

cases! {
    mod each_version_is_judged_on_its_own_values on Stage::start();
    a_row_that_is_scrubbed_and_given_away,
    a_key_that_is_used_again,
    a_row_that_is_deleted_at_once,
    versions_in_one_transaction_and_under_savepoints,
    an_old_version_that_fails_the_policy_is_its_key_alone,
    a_filter_on_a_delete_cannot_guess_hidden_values,
    a_delete_needs_select_on_the_key,
    a_client_that_the_policy_denies_gets_nothing,
    an_old_key_that_fails_the_policy_is_not_shown,
    a_policy_judges_by_a_column_that_is_never_sent,
    a_policy_on_the_whole_row_sees_every_column,
    permissive_policies_add_and_restrictive_ones_take_away,
    a_policy_compares_by_the_columns_type_and_collation,
    a_policy_sees_no_setting_but_role_and_claims,
}

async fn a_row_that_is_scrubbed_and_given_away(stage: &Stage) {
    stage.owned_table("given", OWNER).await;
    let (mut ann, mut bob) = stage.ann_and_bob("given").await;

    stage
        .unseen(&[
            "insert into given values (1, ann(), 'secret')",
            "update given set owner = bob(), body = 'scrubbed'",
        ])
        .await;
    ann.expect(&[insert(row(1, ANN, "secret"))]).await;
    bob.expect(&[update(key(1), row(1, BOB, "scrubbed"))]).await;
}

async fn a_key_that_is_used_again(stage: &Stage) {
    stage.owned_table("reused", OWNER).await;
    let (mut ann, mut bob) = stage.ann_and_bob("reused").await;

    stage
        .unseen(&[
            "insert into reused values (1, ann(), 'hers')",
            "delete from reused",
            "insert into reused values (1, bob(), 'his')",
        ])
        .await;
    ann.expect(&[insert(row(1, ANN, "hers")), delete(key(1))]).await;
    bob.expect(&[insert(row(1, BOB, "his"))]).await;
}

async fn a_row_that_is_deleted_at_once(stage: &Stage) {
    stage.owned_table("fleeting", OWNER).await;
    let mut ann = stage.watch(user(ANN), "fleeting").await;

    stage.run("insert into fleeting values (1, ann(), 'brief'); delete from fleeting").await;
    ann.expect(&[insert(row(1, ANN, "brief")), delete(key(1))]).await;
}

async fn versions_in_one_transaction_and_under_savepoints(stage: &Stage) {
    stage.owned_table("nested", OWNER).await;
    let (mut ann, mut bob) = stage.ann_and_bob("nested").await;

    stage
        .run(
            "begin; insert into nested values (1, ann(), 'a');
             update nested set owner = bob(), body = 'b';
             savepoint inner_one; update nested set owner = ann(), body = 'c'; commit",
        )
        .await;
    ann.expect(&[insert(row(1, ANN, "a")), update(key(1), row(1, ANN, "c"))]).await;
    bob.expect(&[update(key(1), row(1, BOB, "b"))]).await;
}

async fn an_old_version_that_fails_the_policy_is_its_key_alone(stage: &Stage) {
    stage.owned_table("handed", OWNER).await;
    stage.run("alter table handed replica identity full").await;
    stage.run("insert into handed values (1, ann(), 'secret')").await;
    let (mut ann, mut bob) = stage.ann_and_bob("handed").await;

    stage.run("update handed set owner = bob(), body = 'a'; update handed set body = 'b'").await;
    let (first, second) = (row(1, BOB, "a"), row(1, BOB, "b"));
    bob.expect(&[update(key(1), first.clone()), update(first, second)]).await;
    ann.expect(&[]).await;
}

async fn a_filter_on_a_delete_cannot_guess_hidden_values(stage: &Stage) {
    stage.owned_table("guessed", OWNER).await;
    stage.run("alter table guessed replica identity full").await;
    stage.run("insert into guessed values (1, ann(), 'secret'), (2, ann(), 'other')").await;
    let guess = [filtered("guessed", "body=eq.secret")];
    let mut ann = stage.subscribe(user(ANN), &guess).await;
    let mut bob = stage.subscribe(user(BOB), &guess).await;
    let mut by_key = stage.subscribe(user(BOB), &[filtered("guessed", "id=eq.2")]).await;

    stage.run("delete from guessed").await;
    ann.expect(&[delete(key(1))]).await;
    bob.expect(&[]).await;
    by_key.expect(&[]).await;
}

async fn a_delete_needs_select_on_the_key(stage: &Stage) {
    stage.table("closed", "id int primary key, body text").await;
    stage.run("alter table closed replica identity full; revoke select on closed from anon").await;
    stage.run("insert into closed values (1, 'secret')").await;
    let mut visitor = stage.watch(anon(), "closed").await;

    stage.run("delete from closed").await;
    visitor.expect(&[]).await;
}

async fn an_old_key_that_fails_the_policy_is_not_shown(stage: &Stage) {
    stage.owned_table("rekeyed", OWNER).await;
    stage.run("insert into rekeyed values (1, ann(), 'a')").await;
    let mut bob = stage.watch(user(BOB), "rekeyed").await;

    stage.run("update rekeyed set id = 2, owner = bob(); update rekeyed set id = 3").await;
    bob.expect(&[update(key(2), row(2, BOB, "a")), update(key(2), row(3, BOB, "a"))]).await;
}

async fn a_client_that_the_policy_denies_gets_nothing(stage: &Stage) {
    stage.table("denied", "id int primary key, body text").await;
    stage.run("alter table denied enable row level security").await;
    let mut ann = stage.watch(user(ANN), "denied").await;

    stage.run("insert into denied values (1, 'a'); update denied set body = 'b'").await;
    stage.run("delete from denied").await;
    ann.expect(&[]).await;
}

async fn a_policy_judges_by_a_column_that_is_never_sent(stage: &Stage) {
    stage.owned_table("veiled", OWNER).await;
    stage
        .run(
            "revoke select on veiled from authenticated;
             grant select (id, body) on veiled to authenticated",
        )
        .await;
    let mut ann = stage.watch(user(ANN), "veiled").await;

    stage.run("insert into veiled values (1, bob(), 'his'), (2, ann(), 'hers')").await;
    let change = ann.next_change().await;
    assert_eq!(change.gist(), insert(json!({"id": 2, "body": "hers"})));
    assert_eq!(change.column_names(), ["id", "body"]);
    ann.expect(&[]).await;
}

async fn a_policy_on_the_whole_row_sees_every_column(stage: &Stage) {
    stage.owned_table("whole", "to_jsonb(whole) ->> 'body' is distinct from 'secret'").await;
    stage.owned_table("passed", "true").await;
    stage
        .run(
            "create function is_open(passed) returns boolean language plpgsql stable
               as $$ begin return $1.body is distinct from 'secret'; end $$;
             alter policy readers on passed using (is_open(passed))",
        )
        .await;
    for table in ["whole", "passed"] {
        let mut ann = stage.watch(user(ANN), table).await;
        stage.run(&format!("insert into {table} values (1, null, 'secret'), (2, null, 'a')")).await;
        ann.expect_rows(&[2]).await;
    }
}

async fn permissive_policies_add_and_restrictive_ones_take_away(stage: &Stage) {
    stage.owned_table("layered", OWNER).await;
    stage
        .run(
            "create policy notices on layered for all using (body like 'notice%');
             create policy tidy on layered as restrictive for select using (body not like '%draft');
             create policy guests on layered for select to anon using (body = 'guests');
             create policy editors on layered for update using (true);
             create policy writers on layered for all with check (true)",
        )
        .await;
    let mut ann = stage.watch(user(ANN), "layered").await;
    let mut visitor = stage.watch(anon(), "layered").await;

    stage
        .run(
            "insert into layered values (1, ann(), 'a'), (2, ann(), 'draft'), (3, bob(), 'notice'),
               (4, bob(), 'notice draft'), (5, bob(), 'guests'), (6, bob(), 'b'), (7, ann(), null)",
        )
        .await;
    ann.expect_rows(&[1, 3]).await;
    visitor.expect_rows(&[3, 5]).await;
}

async fn a_policy_compares_by_the_columns_type_and_collation(stage: &Stage) {
    stage.table("teams", "id int primary key, team text collate caseless, level numeric").await;
    let policy = "team = auth.jwt() ->> 'team' and level = (auth.jwt() ->> 'level')::numeric";
    stage.protect("teams", policy).await;
    let claims = json!({"role": "authenticated", "team": "red", "level": 1});
    let mut member = stage.watch(claims, "teams").await;

    let rows = "(1, 'red', 1.00), (2, 'blue', 1), (3, 'red', 2), (4, 'RED', 1)";
    stage.run(&format!("insert into teams values {rows}")).await;
    let has_icu = stage.text("'RED' = 'red' collate caseless").await == "true";
    member.expect_rows(if has_icu { &[1, 4] } else { &[1] }).await;
}

async fn a_policy_sees_no_setting_but_role_and_claims(stage: &Stage) {
    let policy = "current_user = 'authenticated' and auth.jwt() #>> '{app,plan}' = body
                  and nullif(current_setting('request.jwt.claim.sub', true), '') is null";
    stage.owned_table("plans", policy).await;
    let claims = |role| json!({"role": role, "sub": ANN, "app": {"plan": "it's \"pro\" \\"}});
    let mut ann = stage.watch(claims("authenticated"), "plans").await;
    let mut visitor = stage.watch(claims("anon"), "plans").await;

    stage.run(r#"insert into plans values (1, null, 'free'), (2, null, 'it''s "pro" \')"#).await;
    ann.expect_rows(&[2]).await;
    visitor.expect(&[]).await;
}
