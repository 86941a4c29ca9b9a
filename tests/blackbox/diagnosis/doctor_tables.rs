//! `doctor` on the publication, its tables and their policies.

use belfry_test_support::cases;
use belfry_test_support::changes::Stage;
use belfry_test_support::connect::SHOP;
use serde_json::json;
use sqlx::Executor;

use super::support::{ADVICE, Expected, FAULT, configure, findings, quoted, start, verdict};

async fn the_publication(stage: &Stage) {
    stage.run("drop publication supabase_realtime").await;
    Expected("publication_missing", "supabase_realtime").cure(stage, FAULT).await;
    let empty = Expected("publication_empty", "no table");
    assert!(empty.found(stage, ADVICE).await.contains("add table"));
    assert_eq!(verdict(stage).await, "no_tables");
    stage.run("alter publication supabase_realtime add table harness.marks").await;
    empty.gone(stage).await;
    assert_eq!(verdict(stage).await, "ready");
    stage.project.dev.admin.update(SHOP, json!({"suspend": true})).await;
    assert_eq!(verdict(stage).await, "suspended");
    let fix = Expected("suspended", "no socket").found(stage, ADVICE).await;
    assert_eq!(quoted(&fix), ["suspend", "false"]);
    stage.project.dev.admin.update(SHOP, json!({"suspend": false})).await;
    stage.run("alter publication supabase_realtime set (publish = 'truncate')").await;
    Expected("publication_events", "INSERT, UPDATE and DELETE").cure(stage, FAULT).await;
    stage.run("alter publication supabase_realtime set (publish = 'insert')").await;
    Expected("publication_events", "UPDATE, DELETE").cure(stage, ADVICE).await;

    if !stage.can_publish_parts().await {
        return;
    }
    stage.table("partial", "id int primary key, a int, b int").await;
    // A fix that names its parent must leave this one alone.
    stage.run("create table heir (primary key (id)) inherits (partial)").await;
    for (part, code, words) in
        [("where (id > 5)", "row_filter", "id > 5"), ("(id, a)", "column_list", "id and a")]
    {
        stage
            .run(&format!(
                "alter publication supabase_realtime drop table only partial;
                 alter publication supabase_realtime add table only partial {part}"
            ))
            .await;
        Expected(code, words).cure(stage, ADVICE).await;
    }
}

async fn keys(stage: &Stage) {
    for (name, columns, key) in [
        ("with_id", "id int, body text", "PRIMARY KEY (id)"),
        ("\"Odd; Name\"", "\"The Code\" text not null unique", "PRIMARY KEY (\"The Code\")"),
        ("bare", "body text", "PRIMARY KEY (id)"),
    ] {
        stage.table(name, columns).await;
        Expected("primary_key", name).cure(stage, FAULT).await;
        let made = format!(
            "select pg_get_constraintdef(oid) from pg_constraint where conrelid = '{name}'::regclass and contype = 'p'"
        );
        assert_eq!(stage.text(&made).await, key);
    }
    stage.run("alter table bare replica identity nothing").await;
    Expected("replica_identity", "public.bare").cure(stage, FAULT).await;
}

async fn publications_that_block_writes(stage: &Stage) {
    stage.table("deferred", "id int primary key deferrable").await;
    stage.connect().await.unwrap().execute("update deferred set id = 2").await.unwrap_err();
    Expected("replica_identity", "deferrable").cure(stage, FAULT).await;
    stage.run("update deferred set id = 2; drop table deferred").await;

    if !stage.can_publish_parts().await {
        return;
    }
    let columns = "id int primary key, a int, twice int generated always as (a * 2) stored";
    for (identity, part) in [("default", "where (a > 0)"), ("default", "(a)"), ("full", "(id, a)")]
    {
        stage
            .run(&format!(
                "create table blocked ({columns}); insert into blocked values (1, 1);
                 grant select on blocked to anon; alter table blocked replica identity {identity};
                 alter publication supabase_realtime add table blocked {part}"
            ))
            .await;
        stage.connect().await.unwrap().execute("update blocked set a = 2").await.unwrap_err();
        Expected("replica_identity", "public.blocked").cure(stage, FAULT).await;
        stage.run("update blocked set a = 2; drop table blocked").await;
    }

    // Virtual generated columns came with Postgres 18.
    if stage.major_version().await >= 18 {
        stage
            .table("derived", "id int primary key, a int, b int generated always as (a * 2)")
            .await;
        stage
            .run("insert into derived values (1, 1); alter table derived replica identity full")
            .await;
        stage.connect().await.unwrap().execute("update derived set a = 2").await.unwrap_err();
        Expected("replica_identity", "virtual generated column").cure(stage, FAULT).await;
        stage.run("update derived set a = 2").await;
        stage.run("alter publication supabase_realtime set table derived where (a > 0)").await;
        let filtered = Expected("replica_identity", "row filter");
        assert!(filtered.found(stage, FAULT).await.starts_with("Replace each virtual"));
        stage.run("alter table derived drop b, add b int generated always as (a * 2) stored").await;
        filtered.cure(stage, FAULT).await;
        stage.run("update derived set a = 3; drop table derived").await;
    }
}

async fn partitions(stage: &Stage) {
    stage
        .run(
            "create table readings (id int, day int) partition by range (day);
             create table readings_1 partition of readings for values from (0) to (10);
             grant select on readings to anon;
             alter publication supabase_realtime add table readings",
        )
        .await;
    Expected("primary_key", "public.readings ").cure(stage, FAULT).await;
    Expected("partitions", "public.readings").cure(stage, ADVICE).await;
}

async fn grants_and_missing_policies(stage: &Stage) {
    stage.table("closed", "id int primary key, owner uuid").await;
    stage.run("revoke select on closed from anon, authenticated").await;
    Expected("grants", "public.closed").cure(stage, FAULT).await;

    stage.run("alter table closed enable row level security").await;
    let no_policy = Expected("no_policy", "public.closed");
    no_policy.found(stage, FAULT).await;
    // It is no longer stopped for everyone.
    stage.run("create role service_role bypassrls; grant select on closed to service_role").await;
    no_policy.cure(stage, ADVICE).await;

    stage.run("grant select on closed to anon").await;
    Expected("role_not_admitted", "admits anon").cure(stage, ADVICE).await;
}

async fn policies_that_cost(stage: &Stage) {
    stage
        .run("create table members (id int, member uuid); grant select on members to public")
        .await;
    stage.owned_table("quick", "owner = auth.uid()").await;
    stage.owned_table("slow", "id + 1 in (select id from members where member = auth.uid())").await;
    stage.owned_table("teamed", "id in (select id from members where member = auth.uid())").await;
    Expected("members_index", "public.teamed").cure(stage, ADVICE).await;
    stage.owned_table("probed", "tableoid <> 0").await;
    let (slow, probed) = (
        Expected("policy_without_shortcut", "public.slow"),
        Expected("policy_needs_live_row", "public.probed"),
    );
    assert!(slow.found(stage, ADVICE).await.contains("owner = auth.uid()"));
    assert!(probed.found(stage, ADVICE).await.contains("system columns"));
    let others = findings(stage).await;
    assert!(!json!(others).to_string().contains("public.quick"), "{others:?}");
    assert!(!json!(others).to_string().contains("public.teamed"), "{others:?}");
    Expected("policy_without_shortcut", r#"if "public"."members" were published"#)
        .found(stage, ADVICE)
        .await;

    stage
        .run(
            "alter policy readers on slow using (id in (select id from members where member = auth.uid()));
             alter policy readers on probed using (id > 0)",
        )
        .await;
    slow.gone(stage).await;
    probed.gone(stage).await;

    stage.run("create function me(int) returns uuid immutable language plpgsql as 'begin return auth.uid(); end'").await;
    Expected("immutable_function", "public.me(integer)").cure(stage, ADVICE).await;
}

async fn the_options_of_live_queries(stage: &Stage) {
    stage.run("drop table if exists quick, slow").await;
    stage.owned_table("lists", "owner = auth.uid()").await;
    stage.run("insert into lists select generate_series(1, 20); analyze lists").await;
    configure(stage, json!({"snapshot_max_rows": 10})).await;
    let large = Expected("snapshot_rows", "public.lists");
    assert!(large.found(stage, ADVICE).await.contains("snapshot_max_rows"));
    configure(stage, json!({"snapshot_max_rows": 20})).await;
    large.gone(stage).await;
}

#[tokio::test]
async fn a_connection_that_cannot_read_old_rows() {
    let stage = Stage::unprivileged().await;
    stage.until("to_regclass('realtime.subscription') is not null").await;
    stage.owned_table("notes", "owner = auth.uid()").await;
    Expected("old_rows_hidden", "public.notes").cure(&stage, ADVICE).await;
}

async fn more_findings_than_are_shown(stage: &Stage) {
    stage
        .run(
            "create schema many;
             do $$ begin for n in 1..300 loop
               execute format('create table many.t%1$s (); alter publication supabase_realtime add table many.t%1$s', n);
             end loop; end $$",
        )
        .await;
    let found = findings(stage).await;
    assert_eq!(
        (found.len(), &found[0]["severity"], &found[500]["code"]),
        (501, &json!(FAULT), &json!("more"))
    );
}

cases! {
    mod published_tables on start();
    the_publication,
    keys,
    publications_that_block_writes,
    partitions,
    grants_and_missing_policies,
    policies_that_cost,
    the_options_of_live_queries,
    more_findings_than_are_shown,
}

#[tokio::test]
async fn a_connection_that_cannot_read_the_members() {
    let stage = Stage::unprivileged().await;
    stage.until("to_regclass('realtime.subscription') is not null").await;
    stage.chat("chat", false).await;
    stage.run("grant select on chat_members to anon").await;
    stage.protect("chat_members", "member = auth.uid()").await;
    Expected("policy_without_shortcut", "chat_members").cure(&stage, ADVICE).await;
}
