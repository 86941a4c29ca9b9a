//! What `explain` concludes without a row, and for a wildcard.

use belfry_test_support::cases;
use belfry_test_support::changes::{ANN, BOB, Stage, anon, user};
use serde_json::json;

use super::support::{Told, apply, explain, post_question, start};

async fn without_a_row(stage: &Stage) {
    stage.owned_table("notes", "owner = auth.uid()").await;
    let question = json!({"table": "notes"});
    explain(stage, &user(ANN), &question).await.is("depends_on_row", false).says("select 0 rows");

    stage.run("insert into notes values (1, ann(), 'a-secret'), (2, ann(), 'b')").await;
    let told = explain(stage, &user(ANN), &question).await;
    told.is("depends_on_row", true).says("It depends on the row. This user can select 2 rows.");
    assert_eq!(told.0["rows"], json!({"selectable": 2, "matching": 2, "has_more": false}));
    assert!(!told.0.to_string().contains("a-secret"), "{}", told.0);
    explain(stage, &user(BOB), &question).await.is("depends_on_row", false).says("select 0 rows");
    explain(stage, &anon(), &question).await.is("does_not_arrive", false);

    for (filter, arrives, words) in [("body=eq.b", true, "leave 1"), ("id=gt.2", false, "leave 0")]
    {
        let told = explain(stage, &user(ANN), &json!({"table": "notes", "filter": filter})).await;
        told.is("depends_on_row", arrives).says(words);
    }
}

async fn tables_without_policies(stage: &Stage) {
    stage.table("open", "id int primary key").await;
    let (question, filtered) =
        (json!({"table": "open"}), json!({"table": "open", "filter": "id=gt.0"}));
    explain(stage, &anon(), &question).await.is("arrives", true).says("whatever the row");
    explain(stage, &anon(), &filtered).await.is("depends_on_row", false);
    stage.run("insert into open select generate_series(1, 10001)").await;
    let told = explain(stage, &anon(), &filtered).await;
    told.is("depends_on_row", true).says("over 10000 rows");
    assert_eq!(told.0["rows"]["has_more"], true);

    if stage.can_publish_parts().await {
        stage.run("alter publication supabase_realtime set table harness.marks, notes, open where (id < 0)").await;
        explain(stage, &anon(), &question).await.is("depends_on_row", false).says("leave 0");
        stage.run("alter publication supabase_realtime set table harness.marks, notes, open").await;
    }
}

async fn a_wildcard(stage: &Stage) {
    stage.table("keyless", "body text").await;
    let told = explain(stage, &user(BOB), &json!({"table": "*"})).await;
    told.is("depends_on_table", true).says("Of 3 tables");
    told.table("public.open").is("arrives", true);
    told.table("public.notes").is("depends_on_row", false).says("select 0 rows");
    apply(stage, told.table("public.keyless").stops("key", "no primary key")).await;
    let told = explain(stage, &user(BOB), &json!({"table": "*.%e%", "event": "INSERT"})).await;
    told.table("public.keyless").is("arrives", true);
    explain(stage, &user(BOB), &json!({"table": "no%"})).await.is("depends_on_row", false);
    explain(stage, &anon(), &json!({"table": "no%"})).await.is("does_not_arrive", false);

    // One table that the filter does not suit has the worker refuse it for all.
    let told = explain(stage, &user(ANN), &json!({"table": "*", "filter": "body=eq.b"})).await;
    told.is("does_not_arrive", false).stops("binding", "does not suit public.open");
    told.table("public.notes").is("does_not_arrive", false);
    let binding = json!({"schema": "public", "table": "*", "filter": "body=eq.b"});
    assert!(stage.error_of(user(ANN), binding).await.contains("invalid column"));
}

async fn checks_that_run_out_of_time(stage: &Stage) {
    stage.owned_table("slow", "pg_sleep(0.01 + id * 0) is null").await;
    stage.run("insert into slow select generate_series(1, 1000)").await;
    let told = explain(stage, &user(ANN), &json!({"table": "slow"})).await;
    told.is("depends_on_row", false).says("could not be counted");
    assert!(told.0["rows"].is_null());

    stage.run("alter policy readers on slow using (pg_sleep(60 + id * 0) is null)").await;
    let question = json!({"table": "slow", "token": stage.project.tenant.token(user(ANN))});
    Told(post_question(stage, &question).await.json()["data"].take()).is("unknown", false);
}

cases! {
    mod verdicts on start();
    without_a_row,
    tables_without_policies,
    a_wildcard,
    checks_that_run_out_of_time,
}
