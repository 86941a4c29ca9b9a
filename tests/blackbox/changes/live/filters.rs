//! JSON paths, containment and alternatives, in PostgREST's spelling.

use belfry_test_support::cases;
use belfry_test_support::changes::{ANN, BOB, Stage, anon, delete, filtered, user};
use serde_json::json;

const COLUMNS: &str = "id int primary key, n int, word text, tags text[], data jsonb, plain json";

const MAX_DEPTH: usize = 8;

cases! {
    mod richer_filters on Stage::start();
    each_picks_its_rows,
    older_filters_keep_their_meaning,
    a_bad_one_is_refused,
    nesting_has_a_limit,
    none_reaches_a_column_that_is_not_granted,
    none_tests_a_hidden_row_that_is_deleted,
}

/// Subscribes with all filters at once, and runs `sql`.
async fn expect_matches(stage: &Stage, table: &str, sql: &str, cases: &[(&str, &[u64])]) {
    let bindings: Vec<_> = cases.iter().map(|case| filtered(table, case.0)).collect();
    let mut client = stage.subscribe(anon(), &bindings).await;
    stage.run(sql).await;
    let changes = client.changes().await;
    for ((filter, expected), id) in cases.iter().zip(&client.ids) {
        let own = changes.iter().filter(|change| change.ids.contains(id));
        let found: Vec<_> = own.map(|change| &change.data["record"]["id"]).collect();
        assert_eq!(json!(found), json!(expected), "{filter}");
    }
}

async fn each_picks_its_rows(stage: &Stage) {
    stage.table("rich", COLUMNS).await;
    let rows = r#"insert into rich values
        (1, 1, 'a', '{x}', '{"team": 7, "a": {"b": "c"}, "it''s": 1}', '{"k": "v"}'),
        (2, 2, 'b,c', '{x,y}', '{"team": "7", "list": [1, 2]}', '{"k": "\u0076"}'),
        (3, 3, 'c', '{}', '{"team": 70, "a": null}', '[]'),
        (4, null, null, null, null, null)"#;
    let cases: &[(&str, &[u64])] = &[
        ("data->>team=eq.7", &[1, 2]),
        ("data->>team=eq.07", &[]),
        ("data->>team=in.(70,8)", &[3]),
        ("data->>team=not.eq.7", &[3]),
        // As text, and then as JSON.
        ("data->>team=gt.8", &[]),
        ("data->team=gt.8", &[3]),
        ("data->team=eq.7.0", &[1]),
        ("data->a->>b=like.c%", &[1]),
        ("data->>a=is.null", &[2, 3, 4]),
        ("data->list->>1=eq.2", &[2]),
        ("data->>it's=eq.1", &[1]),
        ("plain->>k=eq.v", &[1, 2]),
        ("tags=cs.{x}", &[1, 2]),
        ("tags=cs.{y,x}", &[2]),
        ("tags=cd.{x,z},id=gt.1", &[3]),
        ("tags=ov.{y,z}", &[2]),
        ("tags=not.ov.{y,z}", &[1, 3]),
        (r#"data=cs.{"team":7,"a":{}}"#, &[1]),
        ("data->list=cd.[1,2,3]", &[2]),
        ("or=(n.eq.1,n.eq.3)", &[1, 3]),
        ("or=(n.eq.1,id.eq.1)", &[1]),
        (r#"or=(word.eq."b,c",word.is.null)"#, &[2, 4]),
        ("or=(n.eq.1,and(n.gt.1,word.not.in.(a,c)))", &[1, 2]),
        ("or=(data->>team.eq.70,tags.cs.{x,y})", &[2, 3]),
        ("or=(n.eq.1,n.eq.2),or=(n.eq.2,n.eq.3)", &[2]),
        ("not.or=(n.eq.1,n.eq.2)", &[3]),
    ];
    expect_matches(stage, "rich", rows, cases).await;
}

async fn older_filters_keep_their_meaning(stage: &Stage) {
    stage
        .table("older", r#"id int primary key, "or" text, "a->>b" text, a jsonb, word text"#)
        .await;
    let rows = r#"insert into older values (1, 'x', 'x', '{"b": "y"}', '{'), (2, 'y', 'y', '{"b": "x"}', 'cs.{')"#;
    let cases: &[(&str, &[u64])] = &[
        ("or=eq.x", &[1]),
        ("a->>b=eq.x", &[1]),
        ("word=eq.{,id=eq.1", &[1]),
        ("word=eq.cs.{,id=eq.2", &[2]),
    ];
    expect_matches(stage, "older", rows, cases).await;
}

async fn a_bad_one_is_refused(stage: &Stage) {
    stage.table("strict", COLUMNS).await;
    for (filter, words) in [
        ("or=()", "Error parsing `filter`"),
        ("or=(n.eq.1", "Error parsing `filter`"),
        ("or=(n.eq.1,)", "Error parsing `filter`"),
        ("or=(n.is)", "Error parsing `filter`"),
        ("or=(n.eq.1,and(absent.eq.1))", "invalid column for filter absent"),
        ("or=(n.eq.1,n.eq.one)", "22P02"),
        ("absent->>a=eq.1", "invalid column for filter absent"),
        ("word->>a=eq.1", "Unable to subscribe"),
        ("data->team=eq.red", "22P02"),
        ("n=cs.1", "Unable to subscribe"),
        ("data=ov.{}", "Unable to subscribe"),
        ("tags=cs.x", "22P02"),
    ] {
        let error = stage.error_of(anon(), filtered("strict", filter)).await;
        assert!(error.contains(words), "{filter} got {error}");
    }
}

async fn nesting_has_a_limit(stage: &Stage) {
    stage.table("nested", COLUMNS).await;
    let nested =
        |depth: usize| format!("or=({}n.eq.1{}", "and(".repeat(depth - 1), ")".repeat(depth));
    for depth in [MAX_DEPTH + 1, 500, 100_000] {
        let error = stage.error_of(anon(), filtered("nested", &nested(depth))).await;
        assert!(error.starts_with("Error parsing `filter`"), "{error:.200}");
    }
    let rows = "insert into nested values (1, 1), (2, 2)";
    expect_matches(stage, "nested", rows, &[(&nested(MAX_DEPTH), &[1])]).await;
}

async fn none_reaches_a_column_that_is_not_granted(stage: &Stage) {
    stage.table("narrow", COLUMNS).await;
    stage.run("revoke select on narrow from anon; grant select (id, n) on narrow to anon").await;
    for (filter, column) in [
        ("data->>team=eq.7", "data"),
        ("tags=ov.{x}", "tags"),
        ("or=(n.eq.1,and(id.gt.0,word.eq.a))", "word"),
    ] {
        let error = stage.error_of(anon(), filtered("narrow", filter)).await;
        assert!(error.contains(&format!("invalid column for filter {column}")), "{error}");
    }
}

async fn none_tests_a_hidden_row_that_is_deleted(stage: &Stage) {
    stage.table("veiled", "id int primary key, owner uuid, data jsonb").await;
    stage.protect("veiled", "owner = auth.uid()").await;
    stage.run("alter table veiled replica identity full").await;
    stage.run(r#"insert into veiled values (1, ann(), '{"pin": 1234}')"#).await;
    let guess = [filtered("veiled", "or=(id.eq.0,data->>pin.eq.1234)")];
    let mut ann = stage.subscribe(user(ANN), &guess).await;
    let mut bob = stage.subscribe(user(BOB), &guess).await;

    stage.run("delete from veiled").await;
    ann.expect(&[delete(json!({"id": 1}))]).await;
    bob.expect(&[]).await;
}
