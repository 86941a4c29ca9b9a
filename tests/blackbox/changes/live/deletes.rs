//! The setting `deletes_respect_policies`.

use belfry_test_support::cases;
use belfry_test_support::changes::{BOB, Stage, anon, delete, filtered, user};
use serde_json::json;

cases! {
    mod deletes_that_respect_policies on Stage::with(json!({"deletes_respect_policies": true}), "");
    only_those_who_could_select_the_row_get_its_key,
    without_the_old_row_nobody_can_be_judged,
    a_table_without_policies_is_as_before,
}

async fn only_those_who_could_select_the_row_get_its_key(stage: &Stage) {
    stage.owned_table("whole", "owner = auth.uid()").await;
    stage.run("alter table whole replica identity full").await;
    stage.run("insert into whole values (1, ann(), 'a'), (2, bob(), 'b')").await;
    let (mut ann, mut bob) = stage.ann_and_bob("whole").await;
    let mut by_key = stage.subscribe(user(BOB), &[filtered("whole", "id=eq.1")]).await;

    stage.run("delete from whole").await;
    ann.expect(&[delete(json!({"id": 1}))]).await;
    bob.expect(&[delete(json!({"id": 2}))]).await;
    by_key.expect(&[]).await;
}

async fn without_the_old_row_nobody_can_be_judged(stage: &Stage) {
    stage.owned_table("keyed", "owner = auth.uid()").await;
    stage.run("insert into keyed values (1, ann(), 'a')").await;
    let (mut ann, mut bob) = stage.ann_and_bob("keyed").await;

    stage.run("delete from keyed").await;
    ann.told().await;
    bob.told().await;
}

async fn a_table_without_policies_is_as_before(stage: &Stage) {
    stage.table("open", "id int primary key").await;
    stage.run("insert into open values (1)").await;
    let mut client = stage.watch(anon(), "open").await;

    stage.run("delete from open").await;
    client.expect(&[delete(json!({"id": 1}))]).await;
}
