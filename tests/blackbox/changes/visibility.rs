//! Postgres streams a commit before others can see it, and for as long as a standby makes it wait.

use belfry_test_support::changes::{ANN, BOB, Event, Stage, all_of, anon, user};
use belfry_test_support::connect::Postgres;
use serde_json::json;

use super::probe::add_rooms;

const READER: &str = "pg_stat_replication join pg_replication_slots on pid = active_pid
                      where slot_name ~ '^belfry_changes_'";

/// Bob may read the message only by the membership that comes with it.
const WELCOME: &str =
    "insert into members values (2, bob()); insert into messages values (1, 2, 'welcome')";

/// A commit that asks for it waits for a standby that never comes.
async fn with_absent_standby(timings: &str) -> Stage {
    let settings = ["synchronous_standby_names=absent", "synchronous_commit=local"];
    let stage = Stage::on(Postgres::with_settings(&settings).await, json!({}), timings).await;
    add_rooms(&stage).await;
    stage
}

/// Commits `sql`, which is streamed but stays invisible until `meanwhile` is over.
async fn invisibly<T>(stage: &Stage, sql: &str, meanwhile: impl Future<Output = T>) -> T {
    let waiter = "pg_stat_activity where wait_event = 'SyncRep'";
    let sql = format!("set synchronous_commit = on; {sql}");
    let releasing = async {
        stage.until(&format!("exists (select from {waiter})")).await;
        let outcome = meanwhile.await;
        stage.run(&format!("select pg_cancel_backend(pid) from {waiter}")).await;
        outcome
    };
    tokio::join!(stage.run(&sql), releasing).1
}

#[tokio::test]
async fn a_commit_is_judged_once_it_is_visible() {
    let stage = with_absent_standby("commit_visible=25000").await;
    let mut bob = stage.watch(user(BOB), "messages").await;
    let mut newcomer = stage.client(user(BOB), &[all_of("messages")]).await;
    newcomer.payload["config"]["postgres_changes_options"] = json!({"wait": true, "timeout": 1000});

    let joined = invisibly(&stage, WELCOME, async {
        let end = stage.text("pg_current_wal_flush_lsn()").await;
        stage.until(&format!("select sent_lsn >= '{end}' from {READER}")).await;
        let joined = newcomer.try_join().await;
        assert_eq!(bob.socket.drain().await, []);
        joined
    })
    .await;
    bob.expect_rows(&[1]).await;

    // A fetch after its reply would have missed the row, so it has no reply or else the row.
    match joined {
        Err(reason) => assert!(reason.starts_with("PostgresChangesSubscribeTimeout"), "{reason}"),
        Ok(()) => {
            assert_eq!(newcomer.next().await, Event::Subscribed);
            newcomer.expect_rows(&[1]).await;
        }
    }
}

#[tokio::test]
async fn a_commit_that_stays_invisible_is_a_gap_for_those_it_concerns() {
    let stage = with_absent_standby("commit_visible=1000").await;
    stage.table("todos", "id int primary key").await;
    let mut bob = stage.watch(user(BOB), "messages").await;
    let mut bystander = stage.watch(anon(), "todos").await;

    invisibly(&stage, WELCOME, async {
        stage.run("insert into todos values (1)").await;
        bob.told().await;
        bystander.expect_rows(&[1]).await;
    })
    .await;
    bob.recover().await;
    stage.run("insert into messages values (2, 2, 'again')").await;
    bob.expect_rows(&[2]).await;
}

#[tokio::test]
async fn quick_commits_are_each_judged_with_what_they_brought() {
    const COUNT: u64 = 1500;
    let stage = Stage::start().await;
    add_rooms(&stage).await;
    let mut ann = stage.watch(user(ANN), "messages").await;

    let writes = format!(
        "do $$ begin for n in 2..{COUNT} loop
           insert into members values (n, ann()); insert into messages values (n, n);
           commit; perform pg_sleep(n % 10 / 9 * 0.002);
         end loop; end $$"
    );
    stage.run(&writes).await;
    ann.expect_rows(&Vec::from_iter(2..=COUNT)).await;
}

#[tokio::test]
async fn the_reader_does_not_stay_a_synchronous_standby() {
    name_the_reader_a_standby("in role postgres, pg_read_all_stats").await;
}

#[tokio::test]
async fn nor_does_a_reader_that_may_not_see_its_state() {
    name_the_reader_a_standby("in role postgres").await;
}

async fn name_the_reader_a_standby(rights: &str) {
    let postgres = Postgres::with_settings(&["synchronous_commit=local"]).await;
    postgres.run(&format!("create role keeper login replication password 'keeper' {rights}")).await;
    let keeper = json!({"db_user": "keeper", "db_password": "keeper"});
    let stage = Stage::on(postgres, keeper, "heartbeat=200,stream_silent=3000").await;
    stage.run("grant anon to keeper").await;
    stage.table("todos", "id int primary key").await;
    let mut subscriber = stage.watch(anon(), "todos").await;
    let name_standbys = async |names| {
        stage.run(&format!("alter system set synchronous_standby_names = '{names}'")).await;
        stage.run("select pg_reload_conf()").await;
    };

    // Enough for both of Belfry's readers.
    name_standbys("any 2 (*)").await;
    let event = subscriber.next().await;
    assert!(matches!(event, Event::Interrupted(_) | Event::Failed(_)), "{event:?}");
    stage.until(&format!("not exists (select from {READER})")).await;

    name_standbys("").await;
    let mut subscriber = stage.client(anon(), &[all_of("todos")]).await;
    subscriber.recover().await;
    stage.run("insert into todos values (1)").await;
    subscriber.expect_rows(&[1]).await;
}
