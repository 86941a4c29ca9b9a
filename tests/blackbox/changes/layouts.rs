//! A change's values belong to the columns that they were written to, whatever those are called now.

use belfry_test_support::changes::{ANN, BOB, Stage, user};
use serde_json::json;

const OWNER: &str = "owner = auth.uid()";

fn swap(table: &str) -> String {
    format!(
        "alter table {table} rename owner to swapped; alter table {table} rename other to owner;
         alter table {table} rename swapped to other"
    )
}

#[tokio::test]
async fn swapped_names_leave_each_row_with_its_owner() {
    let stage = Stage::start().await;
    stage.table("plain", "id int primary key, owner uuid, other uuid").await;
    stage.table("holed", "id int primary key, gone int, owner uuid, other uuid").await;
    stage
        .run(
            "alter table holed drop gone;
             create table parted (id int primary key, owner uuid, other uuid) partition by range (id);
             create table part (other uuid, id int not null, owner uuid);
             alter table parted attach partition part default;
             grant select on parted to authenticated;
             alter publication supabase_realtime add table parted",
        )
        .await;
    for table in ["plain", "holed", "parted"] {
        stage.protect(table, OWNER).await;
        let (mut ann, mut bob) = stage.ann_and_bob(table).await;
        let insert = format!("insert into {table} values (1, ann(), bob()), (2, bob(), ann())");
        stage.run(&format!("{insert}; {}", swap(table))).await;
        // The policy has followed its column, which is now called `other`.
        assert_eq!(
            ann.next_change().await.data["record"],
            json!({"id": 1, "other": ANN, "owner": BOB})
        );
        ann.expect_rows(&[]).await;
        bob.expect_rows(&[2]).await;
    }
}

#[tokio::test]
async fn a_column_that_took_anothers_name_gets_none_of_its_values() {
    let stage = Stage::start().await;
    stage.table("renamed", "id int primary key, secret text").await;
    stage.run("revoke select on renamed from authenticated; grant select (id) on renamed to authenticated").await;
    let mut ann = stage.watch(user(ANN), "renamed").await;
    stage
        .run(
            "insert into renamed values (1, 'the plans');
             alter table renamed rename secret to old; alter table renamed add secret text;
             grant select (secret) on renamed to authenticated",
        )
        .await;
    assert_eq!(ann.next_change().await.data["record"], json!({"id": 1}));

    stage
        .run(
            "insert into renamed values (2, 'the plans', 'the plans');
             alter table renamed drop secret; alter table renamed add secret text;
             grant select (secret) on renamed to authenticated",
        )
        .await;
    assert!(ann.told().await.contains("a column"));
    ann.join().await;
    stage.run("insert into renamed values (3, 'the plans', 'open')").await;
    assert_eq!(ann.next_change().await.data["record"], json!({"id": 3, "secret": "open"}));
}

#[tokio::test]
async fn labels_that_have_changed_places_are_a_gap_and_a_new_one_is_not() {
    let stage = Stage::start().await;
    stage.run("create type sight as enum ('open', 'secret')").await;
    stage.table("posts", "id int primary key, sight sight").await;
    stage.protect("posts", "sight = 'open'").await;
    let mut reader = stage.watch(user(ANN), "posts").await;
    stage.run("insert into posts values (1, 'open'); alter type sight add value 'draft'").await;
    reader.expect_rows(&[1]).await;

    let rename = |from, to| format!("alter type sight rename value '{from}' to '{to}';");
    let swap = [rename("open", "x"), rename("secret", "open"), rename("x", "secret")].concat();
    stage.run(&format!("insert into posts values (2, 'open'), (3, 'secret'); {swap}")).await;
    reader.told().await;
    stage.until_writers_end().await;
    reader.recover().await;
    stage.run("insert into posts values (4, 'open'), (5, 'secret')").await;
    reader.expect_rows(&[5]).await;
}
