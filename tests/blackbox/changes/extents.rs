//! A snapshot holds what the publication keeps up to date, found as a user's `SELECT` finds it.

use belfry_test_support::cases;
use belfry_test_support::changes::{ANN, Stage, all_of, anon, user};
use belfry_test_support::connect::Listener;
use serde_json::{Value, json};

fn listed(table: &str) -> Value {
    json!({"event": "*", "schema": "public", "table": table, "snapshot": true})
}

async fn records(stage: &Stage, table: &str) -> Value {
    let rows = stage.client(anon(), &[listed(table)]).await.try_snapshot().await.unwrap();
    rows.iter().map(|row| row.data["record"].clone()).collect()
}

cases! {
    mod a_snapshot_holds_nothing_that_would_never_be_updated on Stage::start();
    under_a_row_filter_and_a_column_list,
    of_partitions_that_are_published_apart,
    of_a_table_that_others_inherit_from,
    and_its_end_names_its_binding,
    and_fails_for_good_where_the_row_filter_raises,
}

async fn and_fails_for_good_where_the_row_filter_raises(stage: &Stage) {
    let filter = if stage.can_publish_parts().await { "where (10 / id > 0)" } else { "" };
    stage
        .run(&format!(
            "create table sums (id int primary key); insert into sums values (0);
             grant select on sums to anon;
             alter publication supabase_realtime add table sums {filter}"
        ))
        .await;
    let rows = stage.client(anon(), &[listed("sums")]).await.try_snapshot().await;
    match rows {
        Ok(rows) => assert_eq!((filter, rows.len()), ("", 1)),
        Err(error) => assert!(error.contains("row filter"), "{error}"),
    }
}

async fn under_a_row_filter_and_a_column_list(stage: &Stage) {
    let (limits, expected) = if stage.can_publish_parts().await {
        ("(id, name) where (id > 1)", json!([{"id": 2, "name": "b"}]))
    } else {
        ("", json!([{"id": 1, "name": "a", "note": 0}, {"id": 2, "name": "b", "note": 0}]))
    };
    stage
        .run(&format!(
            "create table goods (id int primary key, name text, note int default 0);
             insert into goods values (1, 'a'), (2, 'b');
             grant select on goods to anon;
             alter publication supabase_realtime add table goods {limits}"
        ))
        .await;
    assert_eq!(records(stage, "goods").await, expected);

    let mut filtered = all_of("goods");
    filtered["filter"] = "note=eq.0".into();
    if stage.can_publish_parts().await {
        let error = stage.error_of(anon(), filtered).await;
        assert!(error.ends_with("note: the publication's column list leaves it out"), "{error}");
    } else {
        stage.subscribe(anon(), &[filtered]).await;
    }
}

async fn of_partitions_that_are_published_apart(stage: &Stage) {
    let (filter, expected) = if stage.can_publish_parts().await {
        ("where (id > 1)", json!([{"id": 2}, {"id": 11}]))
    } else {
        ("", json!([{"id": 1}, {"id": 2}, {"id": 11}]))
    };
    stage
        .run(&format!(
            "create table days (id int primary key) partition by range (id);
             create table early partition of days for values from (0) to (10);
             create table late partition of days for values from (10) to (20);
             create table unpublished partition of days default;
             insert into days values (1), (2), (11), (21);
             grant select on days to anon;
             alter publication supabase_realtime add table early {filter}, late"
        ))
        .await;
    assert_eq!(records(stage, "days").await, expected);
}

async fn of_a_table_that_others_inherit_from(stage: &Stage) {
    stage.table("animals", "id int primary key").await;
    stage.run("create table cats () inherits (animals); insert into cats values (2); insert into animals values (1)").await;
    assert_eq!(records(stage, "animals").await, json!([{"id": 1}]));
}

async fn and_its_end_names_its_binding(stage: &Stage) {
    stage.table("empty", "id int primary key").await;
    let mut client = stage.client(anon(), &[all_of("empty"), listed("empty")]).await;
    client.join().await;
    let mut expected = listed("empty");
    expected["id"] = client.ids[1].into();
    assert_eq!(client.socket.next().await.payload()["binding"], expected);
}

#[tokio::test]
async fn a_policys_helper_finds_names_by_the_databases_search_path() {
    let stage = Stage::start().await;
    stage.owned_table("notes", "true").await;
    let mut ann = stage.watch(user(ANN), "notes").await;
    stage
        .run(
            "create schema app; grant usage on schema app to public;
             create function app.me() returns uuid language sql stable return auth.uid();
             create function is_me(who uuid) returns boolean language plpgsql stable
               as $$ begin return who = me(); end $$;
             alter database postgres set search_path = public, app;
             alter role postgres set search_path = public;
             alter policy readers on notes using (is_me(owner))",
        )
        .await;
    stage.run("insert into notes values (1, ann()), (2, bob())").await;
    ann.expect_rows(&[1]).await;
    let rows = stage.client(user(ANN), &[listed("notes")]).await.try_snapshot().await;
    assert_eq!(rows.unwrap().len(), 1);
}

#[tokio::test]
async fn a_private_channels_policy_finds_names_by_the_databases_search_path() {
    let stage = Stage::start().await;
    stage
        .run(
            "create schema app; grant usage on schema app to public;
             create function app.is_open() returns boolean language sql stable return true;
             create function may_read() returns boolean language plpgsql stable
               as $$ begin return is_open(); end $$;
             create policy readers on realtime.messages for select using (may_read())",
        )
        .await;
    let tenant = &stage.project.tenant;
    assert!(Listener::try_join(tenant).await.is_err());
    stage.run("alter database postgres set search_path = public, app").await;
    assert!(Listener::try_join(tenant).await.is_ok());
}
