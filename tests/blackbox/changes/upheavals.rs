//! Migrations and publication edits that change rows without a change to show for it.

use belfry_test_support::cases;
use belfry_test_support::changes::{ANN, BOB, Event, Stage, Subscriber, anon, user};
use serde_json::{Value, json};
use sqlx::{PgConnection, raw_sql};

const BELFRY_WAITS: &str = "exists (
    select from pg_stat_activity where application_name = 'belfry changes' and wait_event_type = 'Lock')";

fn listed(table: &str) -> Value {
    json!({"event": "*", "schema": "public", "table": table, "snapshot": true})
}

/// Its transaction stays open. The worker is started first, since making its slot would wait.
async fn begin(stage: &Stage, migration: &'static str) -> (PgConnection, Subscriber) {
    let starter = stage.subscribe(anon(), &[]).await;
    let mut connection = stage.connect().await.unwrap();
    raw_sql("begin").execute(&mut connection).await.unwrap();
    raw_sql(migration).execute(&mut connection).await.unwrap();
    (connection, starter)
}

async fn commit_once_awaited(stage: &Stage, connection: &mut PgConnection) {
    stage.until(BELFRY_WAITS).await;
    raw_sql("commit").execute(connection).await.unwrap();
}

async fn list_of(stage: &Stage, table: &str) -> Subscriber {
    let mut list = stage.client(anon(), &[listed(table)]).await;
    list.try_snapshot().await.unwrap();
    list
}

cases! {
    mod nothing_is_judged_or_listed_by_a_table_that_only_looks_empty on Stage::start();
    a_policy_that_waits_for_a_rewrite_sees_its_rows,
    a_snapshot_that_waits_for_a_rewrite_has_its_rows,
    a_detached_partition_ends_lists_alone,
    a_publication_without_deletes_keeps_no_list,
}

async fn a_policy_that_waits_for_a_rewrite_sees_its_rows(stage: &Stage) {
    stage
        .run("create table bans as select bob() as who, 1 as n; grant select on bans to public")
        .await;
    stage.owned_table("posts", "not exists (select from bans where who = auth.uid())").await;
    let (mut ann, mut bob) =
        (stage.watch(user(ANN), "posts").await, stage.watch(user(BOB), "posts").await);

    let (mut migration, _starter) = begin(stage, "alter table bans alter n type bigint").await;
    stage.run("insert into posts values (1)").await;
    commit_once_awaited(stage, &mut migration).await;
    ann.expect_rows(&[1]).await;
    bob.expect_rows(&[]).await;
}

async fn a_snapshot_that_waits_for_a_rewrite_has_its_rows(stage: &Stage) {
    stage.table("stock", "id int primary key, n int").await;
    stage.run("insert into stock values (1, 1), (2, 2)").await;
    let mut list = stage.client(anon(), &[listed("stock")]).await;

    let (mut migration, _starter) = begin(stage, "alter table stock alter n type bigint").await;
    let (rows, ()) = tokio::join!(list.try_snapshot(), commit_once_awaited(stage, &mut migration));
    assert_eq!(rows.unwrap().len(), 2);
}

async fn a_detached_partition_ends_lists_alone(stage: &Stage) {
    stage
        .run(
            "create table days (id int primary key) partition by range (id);
             create table early partition of days for values from (0) to (10);
             create table late partition of days for values from (10) to (20);
             grant select on days to anon;
             alter publication supabase_realtime add table days",
        )
        .await;
    let (mut list, mut plain) = (list_of(stage, "days").await, stage.watch(anon(), "days").await);

    stage.run("alter table days detach partition early").await;
    assert!(matches!(list.next().await, Event::Interrupted(_)));
    stage.run("insert into days values (11)").await;
    plain.expect_rows(&[11]).await;
}

async fn a_publication_without_deletes_keeps_no_list(stage: &Stage) {
    stage.table("notes", "id int primary key").await;
    let mut list = list_of(stage, "notes").await;

    stage.run("alter publication supabase_realtime set (publish = 'insert')").await;
    assert!(matches!(list.next().await, Event::Interrupted(_)));
    let error = stage.error_of(anon(), listed("notes")).await;
    assert!(error.ends_with("publishes insert, update and delete"), "{error}");
}
