//! Where a policy cannot be trusted with the change alone, the row is looked up in its table. A
//! version that is still there is delivered or hidden, and of one that is gone subscribers are told.

use belfry_test_support::cases;
use belfry_test_support::changes::{ANN, Event, Stage, insert, user};
use serde_json::json;

const MEMBER: &str = "exists (select from members
                      where members.room = messages.room and member = auth.uid())";

cases! {
    mod what_the_change_cannot_decide_the_table_does on Stage::start();
    a_policy_on_a_column_that_the_publication_leaves_out,
    a_policy_on_a_system_column,
    a_policy_on_a_column_that_was_added_since,
    a_policy_on_a_column_that_was_retyped_since,
    a_function_in_a_closed_schema_beside_a_protected_table,
    an_operator_off_the_search_path,
    a_version_under_a_savepoint_and_a_bytea_key_are_found,
}

/// Under a policy that amounts to `owner = auth.uid()`, each user gets their row while it is there, and Ann is
/// told of one that has gone.
async fn expect_a_probe(stage: &Stage, table: &str) {
    let (mut ann, mut bob) = stage.ann_and_bob(table).await;
    stage.run(&format!("insert into {table} values (1, ann(), 'a'), (2, bob(), 'b')")).await;
    ann.expect_rows(&[1]).await;
    bob.expect_rows(&[2]).await;

    let overwritten = format!("update {table} set body = 'later' where id = 3");
    stage.run(&format!("insert into {table} values (3, ann(), 'gone'); {overwritten}")).await;
    let text = ann.told().await;
    assert!(!text.contains("SQLSTATE"), "{text}");
}

async fn a_policy_on_a_column_that_the_publication_leaves_out(stage: &Stage) {
    if !stage.can_publish_parts().await {
        return;
    }
    stage.owned_table("abridged", "owner is null or owner = auth.uid()").await;
    stage
        .run(
            "alter publication supabase_realtime drop table abridged;
             alter publication supabase_realtime add table abridged (id, body)",
        )
        .await;
    expect_a_probe(stage, "abridged").await;
}

async fn a_policy_on_a_system_column(stage: &Stage) {
    stage.owned_table("systemic", "ctid is not null and owner = auth.uid()").await;
    expect_a_probe(stage, "systemic").await;
}

async fn a_policy_on_a_column_that_was_added_since(stage: &Stage) {
    stage.table("widened", "id int primary key, body text").await;
    let (mut ann, mut bob) = stage.ann_and_bob("widened").await;

    stage
        .run(
            "insert into widened values (1, 'a');
             alter table widened add owner uuid default ann(), enable row level security;
             create policy own on widened using (owner is null or owner = auth.uid())",
        )
        .await;
    ann.expect(&[insert(json!({"id": 1, "body": "a"}))]).await;
    bob.expect(&[]).await;
}

async fn a_policy_on_a_column_that_was_retyped_since(stage: &Stage) {
    stage.table("retyped", "id int primary key, level text").await;
    let mut ann = stage.watch(user(ANN), "retyped").await;

    // Read as the new type, the old text would pass for the other row.
    stage
        .run(
            "insert into retyped values (1, '1'), (2, '-1');
             alter table retyped alter level type int using -level::int, enable row level security;
             create policy high on retyped using (level > 0)",
        )
        .await;
    let events = ann.events().await;
    let is_sound = match &events[..] {
        [Event::Change(change)] => change.data["record"]["id"] == 2,
        other => matches!(other, [Event::Interrupted(_)]),
    };
    assert!(is_sound, "{events:?}");
}

async fn a_function_in_a_closed_schema_beside_a_protected_table(stage: &Stage) {
    stage
        .run(
            "create schema private;
             create function private.is_mine(owner uuid) returns boolean language plpgsql stable
               as $$ begin return owner = auth.uid(); end $$;
             create table accounts as select unnest(array[ann(), bob()]) as id;
             grant select on accounts to authenticated",
        )
        .await;
    stage.protect("accounts", "id = auth.uid()").await;
    stage.owned_table("walled", "private.is_mine(owner) and exists (select from accounts)").await;
    let (mut ann, mut bob) = stage.ann_and_bob("walled").await;

    for id in [1, 3] {
        stage.run(&format!("insert into walled values ({id}, ann()), ({id} + 1, bob())")).await;
        ann.expect_rows(&[id]).await;
        bob.expect_rows(&[id + 1]).await;
    }
}

async fn an_operator_off_the_search_path(stage: &Stage) {
    stage.run("create schema aside; create extension citext schema aside").await;
    stage.table("words", "id int primary key, word aside.citext").await;
    stage
        .run(
            "set local search_path = public, aside;
             alter table words enable row level security;
             create policy discreet on words using (word is distinct from 'secret')",
        )
        .await;
    let mut ann = stage.watch(user(ANN), "words").await;

    stage.run("insert into words values (1, 'SECRET'), (2, 'plain')").await;
    ann.expect_rows(&[2]).await;
}

async fn a_version_under_a_savepoint_and_a_bytea_key_are_found(stage: &Stage) {
    let columns = "id bytea primary key, owner uuid, doc json, ratio float8, code char(4)";
    stage.table("blobs", columns).await;
    stage.protect("blobs", "ctid is not null and owner = auth.uid()").await;
    let (mut ann, mut bob) = stage.ann_and_bob("blobs").await;

    stage
        .run(
            r#"begin; savepoint inner_one;
               insert into blobs values ('\x01ff', ann(), '{"a":  1}', 0.5, 'ab'); commit"#,
        )
        .await;
    let record = json!({"id": "01ff", "owner": ANN, "doc": {"a": 1}, "ratio": 0.5, "code": "ab  "});
    ann.expect(&[insert(record)]).await;
    bob.expect(&[]).await;
}

/// With `messages`, which the `members` of their room may read. Ann is in room 1.
pub(super) async fn add_rooms(stage: &Stage) {
    stage
        .run(
            "create table members (room int, member uuid, primary key (room, member));
             grant select on members to authenticated;
             insert into members values (1, ann())",
        )
        .await;
    stage.table("messages", "id int primary key, room int, body text").await;
    stage.protect("messages", MEMBER).await;
}
