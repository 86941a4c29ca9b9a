//! `snapshot: true`: the rows as they are, a marker, and then the changes.

use belfry_test_support::changes::{
    ANN, BOB, Change, Event, Stage, Subscriber, anon, insert, user,
};
use belfry_test_support::connect::{Gate, private};
use belfry_test_support::{cases, eventually, now};
use futures_util::future::join_all;
use serde_json::{Value, json};
use sqlx::Executor;

use super::with;

const MAX_ROWS: u64 = 50;

fn snapshot_of(table: &str) -> Value {
    with(table, json!({"snapshot": true}))
}

fn ids(rows: &[Change]) -> Vec<u64> {
    let mut ids: Vec<_> =
        rows.iter().map(|row| row.data["record"]["id"].as_u64().unwrap()).collect();
    ids.sort_unstable();
    ids
}

async fn take(stage: &Stage, claims: Value, binding: Value) -> (Subscriber, Vec<Change>) {
    let mut client = stage.client(claims, &[binding]).await;
    let rows = client.try_snapshot().await.unwrap();
    (client, rows)
}

async fn refusal(stage: &Stage, claims: Value, binding: Value) -> String {
    stage.client(claims, &[binding]).await.try_snapshot().await.unwrap_err()
}

cases! {
    mod snapshots on Stage::with(json!({"snapshot_max_rows": MAX_ROWS}), "");
    rows_come_before_the_marker_and_changes_after_it,
    a_row_looks_as_its_insert_did,
    an_empty_one_is_still_marked,
    it_holds_no_hidden_row_or_column,
    a_transaction_that_spans_it_comes_once,
    one_over_the_limit_is_refused_whole,
    hidden_rows_do_not_count_toward_the_limit,
    a_policy_that_raises_quotes_no_row,
    a_table_without_a_key_is_refused,
    every_join_takes_a_new_one,
    only_a_token_for_other_claims_makes_it_rejoin,
    an_option_that_cannot_work_is_named,
    one_of_too_many_bytes_is_refused,
    a_crowd_holds_up_neither_changes_nor_private_joins,
}

async fn rows_come_before_the_marker_and_changes_after_it(stage: &Stage) {
    stage.owned_table("lists", "owner = auth.uid()").await;
    stage.run("insert into lists values (1, ann(), 'a'), (2, ann(), 'b'), (3, bob(), 'a')").await;
    let binding =
        with("lists", json!({"snapshot": true, "filter": "body=eq.a", "select": ["body"]}));
    let (mut ann, rows) = take(stage, user(ANN), binding).await;
    assert_eq!(
        rows.iter().map(Change::gist).collect::<Vec<_>>(),
        [insert(json!({"id": 1, "body": "a"}))]
    );
    assert_eq!(rows[0].ids, ann.ids);

    stage.run("insert into lists values (4, ann(), 'a')").await;
    ann.expect_rows(&[4]).await;
}

async fn a_row_looks_as_its_insert_did(stage: &Stage) {
    let columns = "id int8 primary key, price numeric, ratio float8, bytes bytea, pad char(3), \
                   due timestamptz, done bool, tags text[], data jsonb, host inet, \
                   twice numeric generated always as (price * 2) stored";
    stage.table("typed", columns).await;
    let mut watcher = stage.watch(anon(), "typed").await;
    stage
        .run(
            r#"insert into typed values (9007199254740993, 1.50, 'NaN', '\x01ff', 'a',
                   '2024-02-29 13:14+02', true, '{a,NULL}', '{"n": 1}', '192.0.2.1')"#,
        )
        .await;
    let inserted = watcher.next_change().await;

    let (_, rows) = take(stage, anon(), snapshot_of("typed")).await;
    for field in ["schema", "table", "type", "columns", "record", "errors"] {
        assert_eq!(rows[0].data[field], inserted.data[field]);
    }
    // Some clients discard a change without one.
    assert!(rows[0].data["commit_timestamp"].is_string(), "{rows:?}");
}

async fn an_empty_one_is_still_marked(stage: &Stage) {
    stage.table("bare", "id int primary key").await;
    assert_eq!(take(stage, anon(), snapshot_of("bare")).await.1, []);
}

async fn it_holds_no_hidden_row_or_column(stage: &Stage) {
    stage.owned_table("partly", "body = 'open'").await;
    stage
        .run(
            "revoke select on partly from anon; grant select (id, owner) on partly to anon;
             insert into partly values (1, null, 'open'), (2, null, 'shut')",
        )
        .await;
    let (_, rows) = take(stage, anon(), snapshot_of("partly")).await;
    assert_eq!(ids(&rows), [1]);
    assert_eq!(rows[0].data["record"], json!({"id": 1, "owner": null}));
    assert_eq!(rows[0].column_names(), ["id", "owner"]);

    let guess = with("partly", json!({"snapshot": true, "filter": "body=eq.open"}));
    assert!(refusal(stage, anon(), guess).await.contains("invalid column for filter body"));
    stage.run("revoke select (id) on partly from anon").await;
    refusal(stage, anon(), snapshot_of("partly")).await;
}

async fn a_transaction_that_spans_it_comes_once(stage: &Stage) {
    stage.table("spanned", "id int primary key").await;
    // The slot is made first, since that would wait for the transaction.
    let _first = stage.watch(anon(), "spanned").await;
    let mut writer = stage.connect().await.unwrap();
    writer.execute("begin; insert into spanned values (1)").await.unwrap();
    stage.run("insert into spanned values (2)").await;

    let (mut client, rows) = take(stage, anon(), snapshot_of("spanned")).await;
    writer.execute("commit").await.unwrap();
    assert_eq!(ids(&rows), [2]);
    client.expect_rows(&[1]).await;
}

async fn one_over_the_limit_is_refused_whole(stage: &Stage) {
    stage.table("long", "id int primary key").await;
    stage.run(&format!("insert into long select generate_series(1, {MAX_ROWS})")).await;
    let (_, rows) = take(stage, anon(), snapshot_of("long")).await;
    assert_eq!(ids(&rows), Vec::from_iter(1..=MAX_ROWS));

    stage.run("insert into long values (0)").await;
    let mut client = stage.client(anon(), &[snapshot_of("long")]).await;
    let error = client.try_snapshot().await.unwrap_err();
    assert!(
        error.contains("snapshot_max_rows") && error.contains(&MAX_ROWS.to_string()),
        "{error}"
    );
    // Changes without the rows before them would make a list that looks whole.
    stage.run("insert into long values (-1)").await;
    assert!(client.events().await.iter().all(|event| *event == Event::Subscribed));
}

async fn one_of_too_many_bytes_is_refused(stage: &Stage) {
    // Postgres writes a composite's JSON, which takes a debug build too long on a loaded machine.
    stage
        .run(
            "create type parcel as (words text);
             create table heavy (id int primary key, body parcel); grant select on heavy to anon;
             insert into heavy select generate_series(1, 34), row(repeat('x', 1000000))::parcel",
        )
        .await;
    // Published last, so that the stream need not carry the rows meanwhile.
    stage.run("alter publication supabase_realtime add table heavy").await;
    // It may still run out of time first. A client would then rejoin.
    let refused = async || match refusal(stage, anon(), snapshot_of("heavy")).await {
        late if late.contains("57014") => Err(late),
        error => Ok(error),
    };
    let error = eventually("a snapshot in time", refused).await;
    assert!(error.contains("over 32 MiB"), "{error}");
    let light = with("heavy", json!({"snapshot": true, "select": []}));
    assert_eq!(take(stage, anon(), light).await.1.len(), 34);
}

async fn hidden_rows_do_not_count_toward_the_limit(stage: &Stage) {
    stage.owned_table("crowded", "owner = auth.uid()").await;
    stage
        .run("insert into crowded select generate_series(2, 500), bob() union select 1, ann()")
        .await;
    assert_eq!(ids(&take(stage, user(ANN), snapshot_of("crowded")).await.1), [1]);
}

async fn a_policy_that_raises_quotes_no_row(stage: &Stage) {
    stage.owned_table("touchy", "body::int > 0").await;
    stage.run("insert into touchy values (1, null, '1'), (2, null, 'a secret')").await;
    let error = refusal(stage, anon(), snapshot_of("touchy")).await;
    assert!(error.contains("22P02") && !error.contains("secret"), "{error}");
}

async fn a_table_without_a_key_is_refused(stage: &Stage) {
    stage.table("keyless", "id int").await;
    stage.run("insert into keyless values (1)").await;
    let error = refusal(stage, anon(), snapshot_of("keyless")).await;
    assert!(error.contains("primary key"), "{error}");
}

async fn every_join_takes_a_new_one(stage: &Stage) {
    stage.table("again", "id int primary key").await;
    stage.run("insert into again values (1)").await;
    let (mut client, _) = take(stage, anon(), snapshot_of("again")).await;
    stage.run("insert into again values (2)").await;
    client.expect_rows(&[2]).await;

    assert_eq!(ids(&client.try_snapshot().await.unwrap()), [1, 2]);
    client.expect(&[]).await;
}

async fn only_a_token_for_other_claims_makes_it_rejoin(stage: &Stage) {
    stage.owned_table("renewed", "owner = auth.uid()").await;
    stage.run("insert into renewed values (1, ann()), (2, bob())").await;
    let (mut client, _) = take(stage, user(ANN), snapshot_of("renewed")).await;

    let later = json!({"role": "authenticated", "sub": ANN, "iat": now(), "nbf": now(),
                       "exp": now() + 7200, "jti": "another", "session_id": "another"});
    client.renew(later).await;
    assert_eq!(client.next().await, Event::Subscribed);
    stage.run("insert into renewed values (3, ann())").await;
    client.expect_rows(&[3]).await;

    client.renew(user(BOB)).await;
    let event = client.next().await;
    assert!(matches!(event, Event::Interrupted(_)), "{event:?}");
    assert_eq!(ids(&client.try_snapshot().await.unwrap()), [2]);
}

async fn an_option_that_cannot_work_is_named(stage: &Stage) {
    stage.table("typos", "id int primary key").await;
    for (option, value) in
        [("snapshot", json!("yes")), ("leave", json!(1)), ("numbers", json!("big"))]
    {
        let error = stage.error_of(anon(), with("typos", json!({option: value}))).await;
        assert!(error.contains(option), "{error}");
    }
    for (changes, words) in [
        (
            json!({"snapshot": true, "table": "*"}),
            "a snapshot needs an explicit schema and table name",
        ),
        (json!({"snapshot": true, "event": "UPDATE"}), "`event` must be * or INSERT"),
        (json!({"leave": true, "event": "UPDATE"}), "`event` must be * or DELETE"),
    ] {
        let error = stage.error_of(anon(), with("typos", changes)).await;
        assert!(error.contains(words), "{error}");
    }
    let unset = with("typos", json!({"snapshot": false, "leave": null, "numbers": null}));
    stage.subscribe(anon(), &[unset]).await.expect(&[]).await;
}

async fn a_crowd_holds_up_neither_changes_nor_private_joins(stage: &Stage) {
    let mut gate = Gate::new(stage).await;
    stage.owned_table("gated", "gate()").await;
    stage.table("flowing", "id int primary key").await;
    stage.run("insert into gated values (1)").await;
    stage.allow_all().await;
    let mut bystander = stage.watch(anon(), "flowing").await;
    gate.shut().await;

    let crowd = join_all((0..30).map(|_| take(stage, anon(), snapshot_of("gated"))));
    let meanwhile = async {
        gate.until_it_holds_a_query().await;
        stage.run("insert into flowing values (1)").await;
        bystander.expect_rows(&[1]).await;
        stage.project.tenant.joined("room", private()).await;
        gate.open().await;
    };
    let (crowd, ()) = tokio::join!(crowd, meanwhile);
    assert!(crowd.iter().all(|(_, rows)| ids(rows) == [1]));
}
