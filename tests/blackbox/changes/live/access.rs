//! A live query follows what its user may select, also when none of its rows has changed.

use belfry_test_support::cases;
use belfry_test_support::changes::{ANN, BOB, Event, Stage, Subscriber, user};
use belfry_test_support::connect::Gate;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;
use sqlx::Executor;

use super::with;

const CHANGED: &str = "The rows that this user may select have changed, and need a new snapshot";

cases! {
    mod by_looking on Stage::with(json!({}), "access_check=200");
    a_membership_in_an_unpublished_table,
    an_altered_policy_or_function,
    a_deadline_that_passes,
    a_grant_that_is_revoked,
    an_update_that_was_missed_while_away,
    a_busy_table_disturbs_nobody_whose_rows_stay,
}

/// Returns it with the ids in its snapshot.
async fn follow(stage: &Stage, id: &str, table: &str) -> (Subscriber, Vec<u64>) {
    let mut list =
        stage.client(user(id), &[with(table, json!({"snapshot": true, "leave": true}))]).await;
    let ids = snapshot(&mut list).await;
    (list, ids)
}

async fn snapshot(list: &mut Subscriber) -> Vec<u64> {
    let rows = list.try_snapshot().await.unwrap();
    rows.iter().map(|row| row.data["record"]["id"].as_u64().unwrap()).collect()
}

async fn corrected(list: &mut Subscriber) -> Vec<u64> {
    assert_eq!(list.next().await, Event::Interrupted(CHANGED.into()));
    snapshot(list).await
}

async fn chat(stage: &Stage, name: &str, publishes_members: bool) -> (Subscriber, Subscriber) {
    stage.chat(name, publishes_members).await;
    stage
        .run(&format!("insert into {name}_messages values (1, 1, 'a'), (2, 2, 'b'), (3, 3, 'c')"))
        .await;
    let table = format!("{name}_messages");
    let ((ann, hers), (bob, his)) =
        (follow(stage, ANN, &table).await, follow(stage, BOB, &table).await);
    assert_eq!((hers, his), (vec![1], vec![2]));
    (ann, bob)
}

/// With no second round to find it, only the row's naming her can.
#[tokio::test]
async fn the_user_whom_a_published_row_names_or_named_goes_first() {
    let stage = Stage::with(json!({}), "access_check=600000").await;
    let (mut ann, mut bob) = chat(&stage, "named", true).await;
    stage.project.until_access_round("live_queries").await;

    stage.run("update named_members set room = 3 where member = ann()").await;
    assert_eq!(corrected(&mut ann).await, [3]);
    // The WAL has only this row's id.
    stage.run("delete from named_members where member = ann()").await;
    assert_eq!(corrected(&mut ann).await, [0; 0]);
    bob.expect(&[]).await;
}

#[tokio::test]
async fn a_user_who_is_named_during_her_snapshot_goes_first_too() {
    let stage = Stage::with(json!({}), "access_check=600000").await;
    stage.chat("early", true).await;
    let mut gate = Gate::new(&stage).await;
    stage
        .run(
            "insert into early_messages values (1, 1, 'a'), (2, 2, 'b'), (3, 3, 'c');
             create policy held on early_messages as restrictive
               using (case when auth.jwt() ? 'is_held' then gate() else true end)",
        )
        .await;
    let (mut bob, _) = follow(&stage, BOB, "early_messages").await;
    stage.project.until_access_round("live_queries").await;
    gate.shut().await;

    let binding = with("early_messages", json!({"snapshot": true, "leave": true}));
    let claims = json!({"role": "authenticated", "sub": ANN, "is_held": true});
    let mut ann = stage.client(claims, &[binding]).await;
    let meanwhile = async {
        gate.until_it_holds_a_query().await;
        stage.run("update early_members set room = 3 where member = ann()").await;
        bob.expect(&[]).await;
        gate.open().await;
    };
    assert_eq!(tokio::join!(snapshot(&mut ann), meanwhile).0, [1]);
    assert_eq!(corrected(&mut ann).await, [3]);
}

#[tokio::test]
async fn the_connection_that_watches_access_is_replaced_if_it_has_fallen_silent() {
    let stage = Stage::with(json!({}), "access_check=600000").await;
    let mut gate = Gate::new(&stage).await;
    let (mut ann, _bob) = chat(&stage, "muted", true).await;
    stage.run("create policy held on muted_messages as restrictive using (gate())").await;
    stage.project.until_access_round("live_queries").await;

    // Her verification shows which connection that is.
    gate.shut().await;
    stage.run("update muted_members set room = 3 where member = ann()").await;
    gate.until_it_holds_a_query().await;
    let backend = stage.text("select pid from pg_locks where not granted").await;
    gate.open().await;
    assert_eq!(corrected(&mut ann).await, [3]);

    stage
        .until(&format!("select state = 'idle' from pg_stat_activity where pid = {backend}"))
        .await;
    let backend = Pid::from_raw(backend.parse().unwrap()).unwrap();
    kill_process(backend, Signal::STOP).unwrap();
    stage.run("update muted_members set room = 1 where member = ann()").await;
    assert_eq!(corrected(&mut ann).await, [1]);
    kill_process(backend, Signal::CONT).unwrap();
    assert!(!stage.project.dev.process.log().contains("cannot watch for changes of access"));
}

async fn a_membership_in_an_unpublished_table(stage: &Stage) {
    let (mut ann, mut bob) = chat(stage, "shy", false).await;

    stage.run("update shy_members set room = 3 where member = ann()").await;
    assert_eq!(corrected(&mut ann).await, [3]);
    bob.expect(&[]).await;
}

async fn an_altered_policy_or_function(stage: &Stage) {
    stage.owned_table("notes", "owner = auth.uid()").await;
    stage
        .run("insert into notes values (1, ann(), 'a'), (2, ann(), 'draft'), (3, bob(), 'b')")
        .await;
    let ((mut ann, _), (mut bob, _)) =
        (follow(stage, ANN, "notes").await, follow(stage, BOB, "notes").await);

    let hiding = |body| {
        format!(
            "create or replace function is_hidden(text) returns boolean language plpgsql as $$ begin return $1 = '{body}'; end $$"
        )
    };
    let policy = "alter policy readers on notes using (owner = auth.uid() and not is_hidden(body))";
    stage.run(&format!("{}; {policy}", hiding("draft"))).await;
    assert_eq!(corrected(&mut ann).await, [1]);
    stage.run(&hiding("a")).await;
    assert_eq!(corrected(&mut ann).await, [2]);
    bob.expect(&[]).await;
}

async fn a_deadline_that_passes(stage: &Stage) {
    stage.table("offers", "id int primary key, ends_at timestamptz").await;
    stage.protect("offers", "ends_at > now()").await;
    let (mut ann, _) = follow(stage, ANN, "offers").await;

    stage.run("insert into offers values (1, now() + '1 day'), (2, now() + '4 s')").await;
    ann.expect_rows(&[1, 2]).await;
    assert_eq!(corrected(&mut ann).await, [1]);
}

async fn a_grant_that_is_revoked(stage: &Stage) {
    stage.table("plain", "id int primary key").await;
    stage.run("insert into plain values (1)").await;
    let (mut ann, _) = follow(stage, ANN, "plain").await;

    stage.run("revoke select on plain from authenticated").await;
    assert!(matches!(ann.next().await, Event::Interrupted(_)));
    assert!(ann.try_snapshot().await.unwrap_err().contains("select on the primary key"));
}

/// Its list has the same keys as before, and a stale value.
async fn an_update_that_was_missed_while_away(stage: &Stage) {
    let (mut ann, _) = chat(stage, "away", true).await;

    stage.run("update away_members set room = 3 where member = ann()").await;
    assert_eq!(corrected(&mut ann).await, [3]);
    let (skip, unskip) = (
        "alter policy readers on away_messages to anon",
        "alter policy readers on away_messages to public",
    );
    stage.run(&format!("{skip}; update away_messages set body = 'new'")).await;
    stage.watch(user(BOB), "away_messages").await.expect(&[]).await;
    stage.run(unskip).await;
    match ann.next().await {
        Event::Change(change) => assert_eq!(change.data["record"]["body"], "new"),
        told => assert_eq!(told, Event::Interrupted(CHANGED.into())),
    }
}

async fn a_busy_table_disturbs_nobody_whose_rows_stay(stage: &Stage) {
    let (mut ann, mut bob) = chat(stage, "busy", true).await;
    stage.run("alter table busy_messages add doc jsonb, add at timestamptz, add size real, add raw bytea").await;

    let write = async |first: i32| {
        let mut connection = stage.connect().await.unwrap();
        for id in first..first + 150 {
            let write = "with seat as (update busy_members set member = member where member = ann()),
                              gone as (delete from busy_messages where id = $1 - 3),
                              edit as (update busy_messages set size = random() where id = $1 - 1)
                         insert into busy_messages select $1, 1, 'é', '{\"a\": 1.50}', now(), 0.1, 'x' from pg_sleep(0.01)";
            connection.execute(sqlx::query(write).bind(id)).await.unwrap();
        }
    };
    tokio::join!(write(1000), write(2000), write(3000));
    assert!(ann.changes().await.len() > 1300);

    // By the time that Bob's is found, hers has been verified too.
    stage.run("update busy_members set room = case member when bob() then 3 else room end").await;
    assert_eq!(corrected(&mut bob).await, [3]);
    ann.expect(&[]).await;
}
