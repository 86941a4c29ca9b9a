//! What the records of a change hold, by the table's identity, keys, sizes and grants.

use belfry_test_support::cases;
use belfry_test_support::changes::{
    ANN, Change, Stage, all_of, anon, delete, filtered, insert, update, user,
};
use serde_json::{Value, json};

/// SQL for about 100 KB of text that does not compress.
pub(super) const LONG_TEXT: &str =
    "(select string_agg(md5(n::text), '') from generate_series(1, 3200) n)";

const TOO_LARGE: &str = "Error 413: Payload Too Large";

cases! {
    mod records_follow_their_table on Stage::start();
    the_replica_identity_decides_what_is_old,
    under_row_security_a_delete_has_only_key_columns,
    a_table_without_a_key_sends_error_400_once_and_its_deletes,
    a_role_that_cannot_select_the_key_gets_error_401_once,
    columns_that_the_role_cannot_select_are_left_out,
    an_unchanged_long_value_is_there_under_any_identity,
    an_oversized_change_keeps_its_short_values,
    a_stored_generated_column_is_sent_filtered_and_judged,
    a_generated_column_is_computed_from_an_unchanged_long_value,
    truncating_sends_nothing,
    a_rolled_back_write_sends_nothing,
}

#[tokio::test]
async fn a_tenant_sets_its_own_size_limit() {
    let stage = Stage::with(json!({"poll_max_record_bytes": 2000}), "").await;
    stage.table("posts", "id int primary key, body text").await;
    stage.run("alter table posts replica identity full").await;
    let mut subscriber = stage.watch(anon(), "posts").await;

    // The old row counts too.
    stage.run("insert into posts values (1, repeat('x', 1200)); update posts set id = 2").await;
    let mut cut = update(json!({"id": 1}), json!({"id": 2}));
    cut["errors"] = json!([TOO_LARGE]);
    subscriber.expect(&[insert(json!({"id": 1, "body": "x".repeat(1200)})), cut]).await;
}

async fn the_replica_identity_decides_what_is_old(stage: &Stage) {
    stage.table("parts", "id int primary key, code text not null unique, stock int").await;
    let mut subscriber = stage.watch(anon(), "parts").await;
    let row = |id, code, stock| json!({"id": id, "code": code, "stock": stock});
    let rows = [row(1, "a", None), row(1, "a", Some(5)), row(2, "b", Some(5))];

    for (identity, columns) in [
        ("default", &["id"][..]),
        ("using index parts_code_key", &["code"]),
        ("full", &["id", "code", "stock"]),
    ] {
        stage
            .run(&format!(
                "alter table parts replica identity {identity};
                 insert into parts values (1, 'a'); update parts set stock = 5;
                 update parts set id = 2, code = 'b'; delete from parts"
            ))
            .await;
        let old = |at: usize| -> Value {
            columns.iter().map(|&column| (column, rows[at][column].clone())).collect()
        };
        let [first, second, third] = rows.clone();
        subscriber
            .expect(&[insert(first), update(old(0), second), update(old(1), third), delete(old(2))])
            .await;
    }
}

async fn under_row_security_a_delete_has_only_key_columns(stage: &Stage) {
    stage.table("seats", "id int primary key, code text not null unique").await;
    stage.protect("seats", "true").await;
    stage.run("insert into seats values (1, 'a'), (2, 'b'), (3, 'c')").await;
    let mut subscriber = stage.watch(anon(), "seats").await;

    for (id, identity, old_record) in [
        (1, "default", json!({"id": 1})),
        (2, "using index seats_code_key", json!({})),
        (3, "full", json!({"id": 3})),
    ] {
        stage.run(&format!("alter table seats replica identity {identity}")).await;
        stage.run(&format!("delete from seats where id = {id}")).await;
        let change = subscriber.next_change().await;
        assert_eq!(
            (change.gist(), change.column_names()),
            (delete(old_record), vec!["id", "code"])
        );
    }
}

#[track_caller]
fn assert_is_only_an_error(change: &Change, table: &str, error: &str) {
    let expected = json!({"schema": "public", "table": table, "type": "INSERT", "columns": [],
                          "commit_timestamp": null, "errors": [error], "record": {}});
    assert_eq!(change.data, expected);
}

async fn a_table_without_a_key_sends_error_400_once_and_its_deletes(stage: &Stage) {
    stage.table("heap", "n int").await;
    stage.run("alter table heap replica identity full").await;
    let mut subscriber = stage.subscribe(anon(), &[filtered("heap", "n=eq.3")]).await;

    stage.run("insert into heap values (1), (2)").await;
    let change = subscriber.next_change().await;
    assert_is_only_an_error(&change, "heap", "Error 400: Bad Request, no primary key");
    stage.run("insert into heap values (3); delete from heap").await;
    subscriber.expect(&[delete(json!({"n": 3}))]).await;
}

async fn a_role_that_cannot_select_the_key_gets_error_401_once(stage: &Stage) {
    stage.table("vault", "id int, shelf int, label text, primary key (id, shelf)").await;
    stage.run("revoke select on vault from anon; grant select (id, label) on vault to anon").await;
    let mut visitor = stage.watch(anon(), "vault").await;
    let mut ann = stage.watch(user(ANN), "vault").await;

    stage.run("insert into vault values (1, 1, 'gold'), (2, 1, 'silver')").await;
    assert_is_only_an_error(&visitor.next_change().await, "vault", "Error 401: Unauthorized");
    ann.expect_rows(&[1, 2]).await;
    stage.run("insert into vault values (3, 1, 'lead'); delete from vault").await;
    visitor.expect(&[]).await;
}

async fn columns_that_the_role_cannot_select_are_left_out(stage: &Stage) {
    stage.table("people", "id int primary key, pay int, name text").await;
    stage
        .run(
            "alter table people replica identity full;
             revoke select on people from anon; grant select (id, name) on people to anon",
        )
        .await;
    let mut visitor = stage.watch(anon(), "people").await;
    let mut ann = stage.watch(user(ANN), "people").await;

    stage.run("insert into people values (1, 9, 'a'); update people set pay = 8").await;
    stage.run("delete from people").await;
    let shown = || json!({"id": 1, "name": "a"});
    for gist in [insert(shown()), update(shown(), shown()), delete(shown())] {
        let change = visitor.next_change().await;
        assert_eq!((change.gist(), change.column_names()), (gist, vec!["id", "name"]));
    }
    assert_eq!(ann.next_change().await.gist(), insert(json!({"id": 1, "pay": 9, "name": "a"})));
}

async fn an_unchanged_long_value_is_there_under_any_identity(stage: &Stage) {
    stage.table("essays", "id int primary key, title text, body text").await;
    stage.run(&format!("insert into essays values (1, 'a', {LONG_TEXT})")).await;
    let body = stage.text(LONG_TEXT).await;
    let mut all = stage.watch(anon(), "essays").await;
    let mut of_null = stage.subscribe(anon(), &[filtered("essays", "body=is.null")]).await;
    let start = format!("body=like.{}%", &body[..8]);
    let mut of_start = stage.subscribe(anon(), &[filtered("essays", &start)]).await;

    stage.run("update essays set title = 'b'").await;
    let change = all.next_change().await;
    assert_eq!(
        change.gist(),
        update(json!({"id": 1}), json!({"id": 1, "title": "b", "body": body}))
    );
    of_start.expect_rows(&[1]).await;

    stage.run("alter table essays replica identity full; update essays set title = 'c'").await;
    let row = |title| json!({"id": 1, "title": title, "body": body});
    all.expect(&[update(row("b"), row("c"))]).await;
    of_start.expect_rows(&[1]).await;
    of_null.expect(&[]).await;
}

async fn an_oversized_change_keeps_its_short_values(stage: &Stage) {
    let columns = "id int primary key, fits text, spills text, unset text, file text";
    stage.table("files", columns).await;
    let mut all = stage.watch(anon(), "files").await;
    let mut narrow = all_of("files");
    narrow["select"] = json!(["spills"]);
    let mut narrow = stage.subscribe(anon(), &[narrow]).await;

    // With its quotes the first is 64 bytes of JSON.
    let (fits, spills) = ("x".repeat(62), "x".repeat(63));
    stage
        .run(&format!(
            "insert into files values (1, '{fits}', '{spills}', null, repeat('x', 2000000));
             insert into files values (2)"
        ))
        .await;
    let change = all.next_change().await;
    assert_eq!(change.data["errors"], json!([TOO_LARGE]));
    assert_eq!(change.data["record"], json!({"id": 1, "fits": fits}));
    assert_eq!(change.column_names(), ["id", "fits", "spills", "unset", "file"]);
    let next = json!({"id": 2, "fits": null, "spills": null, "unset": null, "file": null});
    all.expect(&[insert(next)]).await;
    let narrowed = [json!({"id": 1, "spills": spills}), json!({"id": 2, "spills": null})];
    narrow.expect(&narrowed.map(insert)).await;
}

async fn a_stored_generated_column_is_sent_filtered_and_judged(stage: &Stage) {
    let columns = "id int primary key, total int generated always as (price * 2) stored, price int";
    stage.table("orders", columns).await;
    stage.protect("orders", "total < 100").await;
    // From 18 on, Postgres refuses to update such a table if it is `full`, unless it publishes the column.
    let logs_whole_rows = stage.major_version().await < 18;
    let mut all = stage.watch(anon(), "orders").await;
    let mut some = stage.subscribe(anon(), &[filtered("orders", "total=eq.42")]).await;

    stage.run("insert into orders (id, price) values (1, 21), (2, 50), (3, 1)").await;
    assert_eq!(some.next_change().await.column_names(), ["id", "total", "price"]);
    some.expect(&[]).await;

    if logs_whole_rows {
        stage.run("alter table orders replica identity full").await;
    }
    stage.run("update orders set price = 2 where id = 3").await;
    let row = |id, price| json!({"id": id, "price": price, "total": price * 2});
    let old = if logs_whole_rows { row(3, 1) } else { json!({"id": 3}) };
    all.expect(&[insert(row(1, 21)), insert(row(3, 1)), update(old, row(3, 2))]).await;
}

async fn a_generated_column_is_computed_from_an_unchanged_long_value(stage: &Stage) {
    let columns = "id int primary key, title text, body text,
                   size int generated always as (length(body)) stored,
                   loud text generated always as (upper(title)) stored";
    stage.table("sized", columns).await;
    stage.run(&format!("insert into sized values (1, 'a', {LONG_TEXT})")).await;
    let mut subscriber = stage.watch(anon(), "sized").await;

    stage.run("update sized set title = 'b'").await;
    let body = stage.text(LONG_TEXT).await;
    let record = json!({"id": 1, "title": "b", "body": body, "size": body.len(), "loud": "B"});
    subscriber.expect(&[update(json!({"id": 1}), record)]).await;
}

async fn truncating_sends_nothing(stage: &Stage) {
    stage.table("scratch", "id int primary key").await;
    let mut subscriber = stage.watch(anon(), "scratch").await;

    stage.run("insert into scratch values (1); truncate scratch").await;
    stage.run("insert into scratch values (2)").await;
    subscriber.expect_rows(&[1, 2]).await;
}

async fn a_rolled_back_write_sends_nothing(stage: &Stage) {
    stage.table("drafts", "id int primary key").await;
    let mut subscriber = stage.watch(anon(), "drafts").await;

    stage.run("begin; insert into drafts values (1); rollback").await;
    stage
        .run(
            "begin; savepoint draft; insert into drafts values (2); rollback to draft;
             insert into drafts values (3); commit",
        )
        .await;
    subscriber.expect_rows(&[3]).await;
}
