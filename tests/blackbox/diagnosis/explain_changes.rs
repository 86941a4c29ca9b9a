//! Each step at which `explain` can find that a table's change stops.

use belfry_test_support::changes::{ANN, BOB, Stage, anon, user};
use belfry_test_support::connect::SHOP;
use belfry_test_support::{cases, claims, now, sign};
use serde_json::{Value, json};

use super::support::{
    Expected, FAULT, apply, configure, cure_step, explain, post_question, quoted, start,
};

fn row_1(table: &str) -> Value {
    json!({"table": table, "row": {"id": 1}})
}

fn with(mut question: Value, name: &str, value: Value) -> Value {
    question[name] = value;
    question
}

async fn bad_questions(stage: &Stage) {
    for (question, field, words) in [
        (json!({"table": "a"}), "body", "token"),
        (json!({"token": "t"}), "body", "either"),
        (json!({"token": "t", "table": "a", "topic": "b"}), "body", "either"),
        (json!({"token": "t", "table": "a", "fliter": "b"}), "body", "fliter"),
        (json!({"token": "t".repeat(300_000), "table": "a"}), "body", "256 KiB"),
        (json!({"token": "t", "table": "a."}), "table", "schema.table"),
        (json!({"token": "t", "table": "*", "row": {"id": 1}}), "row", "one table"),
        (json!({"token": "t", "table": "a", "event": "UPSERT"}), "event", "INSERT"),
        (json!({"token": "t", "topic": "a\0"}), "topic", "name"),
    ] {
        let answer = post_question(stage, &question).await.assert_status(422).json();
        assert!(answer["errors"][field].to_string().contains(words), "{answer}");
    }
}

async fn tokens_and_roles(stage: &Stage) {
    let marks = json!({"table": "harness.marks"});
    let tenant = &stage.project.tenant;
    for (token, words, fix) in [
        (tenant.token(json!({"exp": now() - 60})), "expired", "setAuth"),
        (tenant.token(json!({"role": null})), "required", "role"),
        (sign(&claims(), "another-secret"), "signature", "jwt_secret"),
        ("sb_publishable_1".into(), "not a valid JWT", "JWT"),
    ] {
        let told = explain(stage, &anon(), &with(marks.clone(), "token", json!(token))).await;
        assert!(told.stops("token", words).contains(fix));
        assert!(!told.0.to_string().contains(&token));
    }
    explain(stage, &json!({"role": "postgres"}), &marks).await.stops("role", "superuser");
    cure_step(stage, &json!({"role": "The Editor"}), &marks, "role", "no role").await;
    for role in ["public", "pg_editor"] {
        let told = explain(stage, &json!({"role": role}), &marks).await;
        assert!(told.stops("role", "no role").contains("another `role`"));
    }

    let admin = &stage.project.dev.admin;
    admin.update(SHOP, json!({"suspend": true, "private_only": true})).await;
    let told = explain(stage, &anon(), &marks).await;
    assert_eq!(quoted(told.stops("tenant", "suspended")), ["suspend", "false"]);
    admin.update(SHOP, json!({"suspend": false})).await;
    explain(stage, &anon(), &marks).await.passes().step("note", "channel", "private_only");
    admin.update(SHOP, json!({"private_only": false})).await;
}

async fn tables_that_are_not_published(stage: &Stage) {
    stage
        .run(
            "create unlogged table \"Drafts\" (id int primary key); grant select on \"Drafts\" to anon;
             create view recent as select 1 as id",
        )
        .await;
    let ask = async |table: &str| explain(stage, &anon(), &json!({"table": table})).await;
    ask("public.nothing").await.stops("publication", "no table public.nothing");
    ask("public.*").await.stops("publication", "no table that fits public.*");
    ask("recent").await.stops("publication", "is a view");
    assert_eq!(quoted(ask("drafts").await.stops("publication", "no table")), ["public.Drafts"]);
    apply(stage, ask("Drafts").await.stops("publication", "unlogged")).await;
    let drafts = json!({"table": "Drafts"});
    cure_step(stage, &anon(), &drafts, "publication", "not in the publication").await;

    stage.run("alter publication supabase_realtime set (publish = 'insert')").await;
    let inserts = with(drafts.clone(), "event", json!("insert"));
    explain(stage, &anon(), &inserts).await.passes();
    let told = explain(stage, &anon(), &drafts).await;
    told.passes().step("note", "publication", "every UPDATE and every DELETE");
    let updates = with(drafts.clone(), "event", json!("update"));
    cure_step(stage, &anon(), &updates, "publication", "every UPDATE").await;
    for (events, step, words) in [
        ("update, delete", "publication", "every INSERT"),
        ("insert, update", "delete", "every DELETE"),
    ] {
        let narrow = format!("alter publication supabase_realtime set (publish = '{events}')");
        stage.run(&narrow).await;
        apply(stage, explain(stage, &anon(), &drafts).await.step("note", step, words)).await;
        assert!(!explain(stage, &anon(), &drafts).await.0.to_string().contains(words));
        stage.run(&narrow).await;
        let live = with(drafts.clone(), "leave", json!(true));
        cure_step(stage, &anon(), &live, "publication", "is refused").await;
    }
    stage.run("drop publication supabase_realtime").await;
    apply(stage, ask("*").await.stops("publication", "no publication")).await;
    ask("*").await.stops("publication", "no table that fits");
    stage.run("drop publication supabase_realtime").await;
    cure_step(stage, &anon(), &drafts, "publication", "no publication").await;
}

async fn parts_of_tables(stage: &Stage) {
    if !stage.can_publish_parts().await {
        return;
    }
    stage
        .run(
            "create table partial (id int primary key, list int); insert into partial values (1, 5);
             grant select on partial to anon;
             alter publication supabase_realtime add table partial where (id > 1)",
        )
        .await;
    cure_step(stage, &anon(), &row_1("partial"), "publication", "id > 1").await;
    let narrow = "alter publication supabase_realtime set table partial (id)";
    // The worker refuses the second too, although the row passes it by its key.
    for filter in ["list=eq.5", "or=(id.eq.1,list.eq.5)"] {
        stage.run(narrow).await;
        let filtered = with(row_1("partial"), "filter", json!(filter));
        cure_step(stage, &anon(), &filtered, "columns", "list").await;
    }
    stage.run(narrow).await;
    let told = explain(stage, &anon(), &row_1("partial")).await;
    apply(stage, told.step("note", "columns", "column list")).await;
    explain(stage, &anon(), &row_1("partial")).await.step("ok", "columns", "id and list");
}

async fn partitions(stage: &Stage) {
    stage
        .run(
            "create table readings (id int primary key) partition by range (id);
             create table low partition of readings for values from (0) to (10);
             create table high partition of readings for values from (10) to (20);
             insert into readings values (1); grant select on readings to anon;
             alter publication supabase_realtime add table high",
        )
        .await;
    let any_row = json!({"table": "readings"});
    let told = explain(stage, &anon(), &any_row).await;
    told.is("depends_on_row", false).step("note", "delivery", "partition is not published");
    cure_step(stage, &anon(), &row_1("readings"), "publication", "partition").await;
    explain(stage, &anon(), &any_row).await.is("arrives", true);
    stage.run("alter publication supabase_realtime set (publish_via_partition_root = true)").await;
    let told = explain(stage, &anon(), &row_1("low")).await;
    explain(stage, &anon(), &row_1(quoted(told.stops("publication", "is a partition"))[0]))
        .await
        .passes();
}

async fn keys_and_grants(stage: &Stage) {
    stage.table("notes", "id int, body text, secret text").await;
    stage.run("insert into notes values (1, 'the-body', 'the-secret')").await;
    let question = row_1("notes");
    cure_step(stage, &anon(), &question, "key", "no primary key").await;
    stage.run("alter table notes replica identity nothing").await;
    cure_step(stage, &anon(), &question, "key", "replica identity").await;
    stage.run("revoke select on notes from anon").await;
    cure_step(stage, &anon(), &question, "grants", "anon").await;

    let narrow = "revoke select on notes from anon; grant select (id, body) on notes to anon";
    stage.run(narrow).await;
    let told = explain(stage, &anon(), &question).await;
    told.passes().step("ok", "columns", ": id and body.");
    assert!(!told.0.to_string().contains("the-"), "a value shows in {}", told.0);
    apply(stage, told.step("note", "columns", "secret")).await;
    explain(stage, &anon(), &question).await.step("ok", "columns", "id, body and secret");
    for (name, value) in [("filter", json!("secret=neq.a")), ("select", json!(["secret"]))] {
        stage.run(narrow).await;
        cure_step(stage, &anon(), &with(question.clone(), name, value), name, "invalid column")
            .await;
    }
}

async fn filters_and_rows(stage: &Stage) {
    stage.table("items", "id int primary key, list int, data jsonb").await;
    stage.run(r#"insert into items values (1, 5, '{"team": 7}'), (2, 6, null)"#).await;
    let filtered = async |filter: &str| {
        explain(stage, &anon(), &with(row_1("items"), "filter", json!(filter))).await
    };
    filtered("list=5").await.stops("binding", "Error parsing");
    assert!(filtered("lsit=eq.5").await.stops("filter", "lsit").contains("id, list and data"));
    filtered("list=eq.five").await.stops("filter", "five");
    assert!(filtered("data->>team=eq.8").await.stops("filter", "does not pass").contains("data"));
    filtered("or=(list.eq.6,data->>team.eq.7)").await.passes().step("ok", "filter", "passes");

    let looked_up =
        async |row: Value| explain(stage, &anon(), &json!({"table": "items", "row": row})).await;
    looked_up(json!({"id": 3})).await.stops("row", "such a row");
    looked_up(json!({"di": 1})).await.stops("row", "no column di");
    looked_up(json!({"id": "1; drop table items"})).await.stops("row", "22P02");
    looked_up(json!({"list": "6", "data": null})).await.passes().step("ok", "row", "first");

    for question in [row_1("items"), json!({"table": "items"})] {
        let told = explain(stage, &anon(), &with(question, "filter", json!("list=eq.5"))).await;
        told.passes().step("ok", "delete", "A delete arrives with id.");
    }
}

async fn policies(stage: &Stage) {
    stage.table("docs", "id int primary key, owner uuid, is_hidden bool").await;
    stage
        .run(&format!(
            "insert into docs values (1, '{ANN}', false), (2, '{ANN}', true);
             alter table docs enable row level security;
             create policy \"Own docs\" on docs to authenticated using (owner = auth.uid());
             create policy visible on docs as restrictive to authenticated using (not is_hidden)"
        ))
        .await;
    let (question, any_row) = (row_1("docs"), json!({"table": "docs"}));
    let told = explain(stage, &user(ANN), &question).await;
    told.passes().step("ok", "policy", "\"Own docs\" admits");
    told.step("ok", "delete", "with id.");
    let told = explain(stage, &user(BOB), &question).await;
    told.stops("policies", "No policy admits this user of authenticated");
    told.step("note", "policy", "\"Own docs\" does not admit");
    let told = explain(stage, &user(ANN), &with(any_row.clone(), "row", json!({"id": 2}))).await;
    told.stops("policies", "restrictive");
    told.step("note", "policy", "visible does not admit");
    explain(stage, &user(BOB), &any_row)
        .await
        .is("depends_on_row", false)
        .step("note", "policy", "applies");
    explain(stage, &json!({"role": "authenticated"}), &any_row).await.stops("policies", "any row");
    let told = explain(stage, &user("not-a-uuid"), &question).await;
    told.stops("policy", "\"Own docs\" raises SQLSTATE 22P02");
    assert!(!told.0.to_string().contains("invalid input"), "{}", told.0);

    let told = explain(stage, &anon(), &question).await;
    told.step("note", "policy", "is for authenticated, not for anon");
    told.step("note", "delete", "does not arrive");
    let deletes = with(question.clone(), "event", json!("DELETE"));
    explain(stage, &anon(), &deletes).await.stops("policies", "anon");
    explain(stage, &user(ANN), &deletes).await.passes();
    cure_step(stage, &anon(), &any_row, "policies", "No policy admits the role anon").await;
}

async fn policies_that_fail_whatever_the_row(stage: &Stage) {
    stage.run("create table sealed (who uuid)").await;
    stage.owned_table("shared", "auth.uid() in (select who from sealed)").await;
    let (question, fault) = (json!({"table": "shared"}), Expected("policy_fails", "public.shared"));
    assert!(
        explain(stage, &user(ANN), &question).await.stops("policies", "42501").contains("Grant")
    );
    assert!(fault.found(stage, FAULT).await.contains("Grant"));
    stage.run("grant select on sealed to public").await;
    explain(stage, &user(ANN), &question).await.is("depends_on_row", false);
    fault.gone(stage).await;

    stage.run("alter policy readers on shared using (id in (select id from shared))").await;
    let told = explain(stage, &user(ANN), &question).await;
    assert!(told.stops("policies", "42P17").contains("security definer"));
    stage.run("alter policy readers on shared using (owner = auth.uid())").await;
    explain(stage, &user("not-a-uuid"), &question).await.stops("policies", "this token's claims");
}

async fn inherited_rows(stage: &Stage) {
    stage.table("elder", "id int primary key").await;
    stage.run("create table heir () inherits (elder); insert into heir values (1)").await;
    explain(stage, &anon(), &row_1("elder")).await.stops("row", "such a row");

    stage.run("alter publication supabase_realtime set table heir; alter table elder drop constraint elder_pkey").await;
    let told = explain(stage, &anon(), &json!({"table": "elder"})).await;
    let fix = told.stops("publication", "not in the publication");
    assert!(fix.contains("updates and deletes fail"), "{fix}");
    apply(stage, fix).await;
    cure_step(stage, &anon(), &json!({"table": "elder"}), "key", "no primary key").await;
}

async fn options(stage: &Stage) {
    stage.table("ledger", "id int primary key, sum numeric, memo text").await;
    stage
        .run("insert into ledger values (1, 9007199254740993, repeat('x', 3000)), (2, 0, '')")
        .await;
    let question = row_1("ledger");
    configure(stage, json!({"snapshot_max_rows": 1, "poll_max_record_bytes": 2000})).await;
    let told = explain(stage, &anon(), &question).await;
    assert!(told.passes().step("note", "columns", "digits").contains("numbers"));
    assert!(told.step("note", "columns", "413").contains("poll_max_record_bytes"));
    let told = explain(stage, &anon(), &with(question.clone(), "leave", json!(true))).await;
    told.passes().step("ok", "leave", "DELETE");

    let question = with(with(question, "snapshot", json!(true)), "numbers", json!("text"));
    let told = explain(stage, &anon(), &question).await;
    assert!(told.stops("snapshot", "over 1 rows").contains("snapshot_max_rows"));
    configure(stage, json!({"snapshot_max_rows": 2})).await;
    let told = explain(stage, &anon(), &question).await;
    told.passes().step("ok", "snapshot", "has 2 of");
    assert!(!told.0.to_string().contains("\"note\""), "{:#}", told.0);
}

cases! {
    mod each_step_that_can_stop_a_change on start();
    bad_questions,
    tokens_and_roles,
    tables_that_are_not_published,
    parts_of_tables,
    partitions,
    keys_and_grants,
    filters_and_rows,
    policies,
    policies_that_fail_whatever_the_row,
    inherited_rows,
    options,
}
