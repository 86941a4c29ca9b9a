//! A join's reply waits for its subscription, and one that could not is made up for.

use std::time::Duration;

use belfry_test_support::changes::{Bystander, CHANNEL, Event, Stage, all_of, anon};
use serde_json::json;
use tokio::time::Instant;

#[tokio::test]
async fn a_row_written_right_after_the_reply_arrives_although_no_worker_ran() {
    let stage = Stage::start().await;
    stage.table("todos", "id int primary key").await;
    stage.run("insert into todos values (1)").await;
    let mut writer = stage.connect().await.unwrap();
    let mut subscriber = stage.client(anon(), &[all_of("todos")]).await;
    assert_eq!(stage.project.read("placement").await["changes"], json!(null));

    subscriber.try_join().await.unwrap();
    sqlx::raw_sql("insert into todos values (2)").execute(&mut writer).await.unwrap();
    assert_eq!(subscriber.next().await, Event::Subscribed);
    subscriber.expect_rows(&[2]).await;
    assert!(stage.project.read("placement").await["changes"]["epoch"].is_u64());
}

#[tokio::test]
async fn a_slow_policy_check_does_not_use_up_the_wait_for_changes() {
    let stage = Stage::with(json!({}), "subscribe_wait=2500,join=20000,database_call=20000").await;
    stage.table("todos", "id int primary key").await;
    let _bystander = Bystander::join(&stage.project.tenant).await;
    let mut starter = stage.client(anon(), &[all_of("todos")]).await;
    starter.payload["config"]["postgres_changes_options"] = json!({"wait": true});
    starter.join().await;
    stage.run("create policy slow on realtime.messages using (pg_sleep(2.6) is not null)").await;

    let mut subscriber = stage.client(anon(), &[all_of("todos")]).await;
    subscriber.payload["config"]["private"] = json!(true);
    subscriber.join().await;
    stage.run("insert into todos values (1)").await;
    subscriber.expect_rows(&[1]).await;
}

#[tokio::test]
async fn while_a_transaction_stalls_the_slot_a_join_is_answered_early_or_waits_as_asked() {
    const WAIT: Duration = Duration::from_secs(1);
    let stage = Stage::with(json!({}), "subscribe_wait=1000").await;
    stage.table("todos", "id int primary key").await;
    let mut writer = stage.connect().await.unwrap();
    sqlx::raw_sql("begin; insert into todos values (1)").execute(&mut writer).await.unwrap();
    let client = async |options| {
        let mut client = stage.client(anon(), &[all_of("todos")]).await;
        client.payload["config"]["postgres_changes_options"] = options;
        client.payload["config"]["broadcast"] = json!({"self": true});
        client
    };
    let mut patient = client(json!({"wait": true, "timeout": 20_000})).await;
    let mut hasty = client(json!({"wait": true, "timeout": 1500})).await;
    let mut plain = client(json!(null)).await;

    let start = Instant::now();
    plain.try_join().await.unwrap();
    assert!(start.elapsed() >= WAIT, "the reply did not wait");
    plain.socket.say(CHANNEL, "meanwhile").await;
    plain.socket.hear(CHANNEL, "meanwhile").await;

    let meanwhile = async {
        assert_eq!(
            hasty.try_join().await.unwrap_err(),
            "PostgresChangesSubscribeTimeout: Timed out after 1500ms waiting for the \
             postgres_changes subscription"
        );
        plain.socket.expect_quiet().await;
        sqlx::raw_sql("commit").execute(&mut writer).await.unwrap();
    };
    tokio::join!(patient.join(), meanwhile);

    // Its app has fetched too early, and must do so again.
    assert!(matches!(plain.next().await, Event::Interrupted(_)));
    plain.recover().await;
    stage.run("insert into todos values (2)").await;
    plain.expect_rows(&[2]).await;
    patient.expect_rows(&[2]).await;
}

#[tokio::test]
async fn a_channel_that_joins_while_postgres_is_down_is_told_and_later_delivers() {
    let mut stage = Stage::with(json!({}), "subscribe_wait=1000").await;
    stage.table("todos", "id int primary key").await;
    stage.postgres.stop().await;
    let mut subscriber = stage.client(anon(), &[all_of("todos")]).await;
    subscriber.try_join().await.unwrap();
    let mut event = subscriber.next().await;
    assert!(matches!(event, Event::Failed(_)), "{event:?}");

    stage.postgres.resume(&[]).await;
    while let Event::Failed(_) = event {
        event = subscriber.next().await;
    }
    assert!(matches!(event, Event::Interrupted(_)), "{event:?}");
    subscriber.recover().await;
    stage.run("insert into todos values (1)").await;
    subscriber.expect_rows(&[1]).await;
}
