//! The publication decides what can be subscribed to, and may change at any time.

use belfry_test_support::changes::{Bystander, Event, Stage, Subscriber, all_of, anon, insert};
use belfry_test_support::{cases, eventually};
use serde_json::json;

use super::bindings::NOT_PUBLISHED;

cases! {
    mod channels_follow_the_publication on Stage::start();
    a_forgotten_table_starts_when_it_is_added,
    a_table_that_leaves_stops_at_once_and_may_come_back,
    a_wildcard_gains_a_new_table,
    a_row_filter_and_a_column_list_apply,
    a_table_that_is_made_anew_is_no_silent_gap,
    actions_that_are_not_published_send_nothing,
}

async fn expect_not_published(subscriber: &mut Subscriber, table: &str) {
    let event = subscriber.next().await;
    let fits = |error: &str| error.starts_with(NOT_PUBLISHED) && error.contains(table);
    assert!(matches!(&event, Event::Failed(error) if fits(error)), "{event:?}");
}

async fn a_forgotten_table_starts_when_it_is_added(stage: &Stage) {
    stage.table("published", "id int primary key").await;
    stage
        .run("create table forgotten (id int primary key); grant select on forgotten to anon")
        .await;
    let mut subscriber = stage.client(anon(), &[all_of("published"), all_of("forgotten")]).await;
    subscriber.try_join().await.unwrap();
    expect_not_published(&mut subscriber, "table: forgotten").await;
    assert_eq!(subscriber.next().await, Event::Subscribed);
    stage.run("insert into forgotten values (1); insert into published values (2)").await;
    subscriber.expect_rows(&[2]).await;

    stage.run("alter publication supabase_realtime add table forgotten").await;
    assert_eq!(subscriber.next().await, Event::Subscribed);
    stage.run("insert into forgotten values (3); insert into published values (4)").await;
    subscriber.expect_rows(&[3, 4]).await;
}

async fn a_table_that_leaves_stops_at_once_and_may_come_back(stage: &Stage) {
    stage.table("fickle", "id int primary key").await;
    let mut subscriber = stage.watch(anon(), "fickle").await;

    stage.run("alter publication supabase_realtime drop table fickle").await;
    stage.run("insert into fickle values (1)").await;
    expect_not_published(&mut subscriber, "table: fickle").await;
    subscriber.expect(&[]).await;

    stage.run("alter publication supabase_realtime add table fickle").await;
    assert_eq!(subscriber.next().await, Event::Subscribed);
    stage.run("insert into fickle values (2)").await;
    subscriber.expect_rows(&[2]).await;
}

async fn a_wildcard_gains_a_new_table(stage: &Stage) {
    stage.run("create schema garden; grant usage on schema garden to anon").await;
    stage.table("garden.roses", "id int primary key").await;
    let mut subscriber = stage.subscribe(anon(), &[json!({"schema": "garden"})]).await;

    stage.table("garden.weeds", "id int primary key").await;
    stage
        .until("exists (select from realtime.subscription where entity = 'garden.weeds'::regclass)")
        .await;
    stage.run("insert into garden.weeds values (1); insert into garden.roses values (2)").await;
    subscriber.expect_rows(&[1, 2]).await;
}

async fn a_row_filter_and_a_column_list_apply(stage: &Stage) {
    if !stage.can_publish_parts().await {
        return;
    }
    stage
        .run(
            "create table sifted (id int primary key, shown text, kept text);
             grant select on sifted to anon;
             alter publication supabase_realtime add table sifted (id, shown) where (id > 1)",
        )
        .await;
    let mut subscriber = stage.watch(anon(), "sifted").await;

    stage.run("insert into sifted values (1, 'a', 'b'), (2, 'c', 'd')").await;
    subscriber.expect(&[insert(json!({"id": 2, "shown": "c"}))]).await;
}

/// Row 1 of `table` was just committed. It arrives or the channel is told something, and with no
/// more help than a stock client gives, later rows arrive.
async fn expect_no_silent_gap(stage: &Stage, subscriber: &mut Subscriber, table: &str) {
    if let Event::Interrupted(_) = subscriber.next().await {
        subscriber.recover().await;
    }
    eventually("a later row", async || {
        stage.run(&format!("insert into {table} select max(id) + 1 from {table}")).await;
        match subscriber.events().await.pop() {
            Some(Event::Change(_)) => return Ok(()),
            Some(Event::Interrupted(_)) => subscriber.recover().await,
            _ => {}
        }
        Err("none")
    })
    .await;
}

/// In one transaction, so that no look at the publication sees the table missing.
const REBORN: &str = "create table reborn (id int primary key); grant select on reborn to anon;
                      alter publication supabase_realtime add table reborn;
                      insert into reborn values (1)";

async fn a_table_that_is_made_anew_is_no_silent_gap(stage: &Stage) {
    stage.run(REBORN).await;
    let mut subscriber = stage.watch(anon(), "reborn").await;

    stage.run(&format!("drop table reborn; {REBORN}")).await;
    expect_no_silent_gap(stage, &mut subscriber, "reborn").await;
}

/// The last case, since it changes the publication for all.
async fn actions_that_are_not_published_send_nothing(stage: &Stage) {
    stage.table("appended", "id int primary key").await;
    stage.run("alter publication supabase_realtime set (publish = 'insert')").await;
    let mut subscriber = stage.watch(anon(), "appended").await;

    stage.run("insert into appended values (1); update appended set id = 2").await;
    stage.run("delete from appended").await;
    subscriber.expect_rows(&[1]).await;
}

#[tokio::test]
async fn a_tenant_names_its_publication_which_may_come_later_and_hold_all_tables() {
    let stage = Stage::with(json!({"publication": "App's \"feed\", v2"}), "").await;
    stage.table("todos", "id int primary key").await;
    let mut subscriber = stage.client(anon(), &[all_of("todos")]).await;
    subscriber.try_join().await.unwrap();
    expect_not_published(&mut subscriber, "table: todos").await;
    expect_not_published(&mut subscriber, "table: marks").await;
    stage.run("insert into todos values (1)").await;

    stage.run(r#"create publication "App's ""feed"", v2" for all tables"#).await;
    if subscriber.next().await != Event::Subscribed {
        subscriber.recover().await;
    }
    stage.run("insert into todos values (2)").await;
    subscriber.expect_rows(&[2]).await;
}

#[tokio::test]
async fn a_publication_made_anew_is_a_gap_and_later_rows_arrive() {
    let stage = Stage::start().await;
    stage.table("todos", "id int primary key").await;
    let mut subscriber = stage.watch(anon(), "todos").await;
    stage.run("insert into todos values (1)").await;
    subscriber.expect_rows(&[1]).await;

    stage
        .unseen(&[
            "drop publication supabase_realtime",
            "insert into todos values (2)",
            "create publication supabase_realtime for table todos, harness.marks",
            "insert into todos values (3)",
        ])
        .await;
    subscriber.told().await;
    subscriber.recover().await;
    stage.run("insert into todos values (4)").await;
    subscriber.expect_rows(&[4]).await;
}

#[tokio::test]
async fn after_a_reset_of_the_database_channels_recover() {
    let stage = Stage::start().await;
    stage.run(REBORN).await;
    stage.protect("reborn", "id > 0").await;
    let mut subscriber = stage.watch(anon(), "reborn").await;
    let bystander = Bystander::join(&stage.project.tenant).await;

    stage.run_until_no_deadlock("drop schema realtime cascade; drop table reborn").await;
    stage
        .run(&format!(
            "{REBORN}; alter table reborn enable row level security;
                        create policy positive on reborn using (id > 0)"
        ))
        .await;
    expect_no_silent_gap(&stage, &mut subscriber, "reborn").await;

    // The stream of realtime.messages has a gap too, which may end the channel after that row.
    bystander.until_told().await;
    let listed = "select count(*) from realtime.subscription where entity = 'reborn'::regclass";
    eventually("the binding to be listed", async || {
        if let Some(Event::Interrupted(_)) = subscriber.events().await.pop() {
            subscriber.recover().await;
        }
        let count = stage.text(listed).await;
        if count == "1" { Ok(()) } else { Err(count) }
    })
    .await;
}
