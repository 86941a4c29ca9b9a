//! Whatever is changed about a table, a role or a function holds from the next change on.

use belfry_test_support::cases;
use belfry_test_support::changes::{ANN, Event, Stage, anon, filtered, insert, user};
use serde_json::json;

use super::versions::OWNER;

cases! {
    mod the_catalog_holds_from_the_next_change on Stage::start();
    row_security_and_policies,
    a_function_that_a_policy_calls,
    a_function_that_only_another_function_calls,
    a_roles_memberships_and_attributes,
    a_column_privilege,
    usage_of_the_schema,
    a_revoked_filter_column_ends_only_its_subscribers,
    a_column_that_is_dropped_before_the_check_is_left_out,
    a_dropped_filter_column_ends_only_its_subscribers,
    a_new_column_and_a_renamed_one,
}

/// Runs each step's DDL, and then writes a row for Ann and one for Bob. The step names the owners
/// of the rows that a subscriber with Ann's id and this role then gets.
async fn expect_owners(stage: &Stage, role: &str, table: &str, steps: &[(&str, &[&str])]) {
    let mut subscriber = stage.watch(json!({"role": role, "sub": ANN}), table).await;
    for (at, (ddl, owners)) in steps.iter().enumerate() {
        stage.run(ddl).await;
        let rows = format!("({at} * 2, ann(), 'ann'), ({at} * 2 + 1, bob(), 'bob')");
        stage.run(&format!("insert into {table} values {rows}")).await;
        let changes = subscriber.changes().await;
        let found: Vec<_> = changes.iter().map(|change| &change.data["record"]["body"]).collect();
        assert_eq!(json!(found), json!(owners), "after {ddl}");
    }
}

async fn row_security_and_policies(stage: &Stage) {
    stage.table("ruled", "id int primary key, owner uuid, body text").await;
    let steps: &[(_, &[_])] = &[
        ("select", &["ann", "bob"]),
        ("alter table ruled enable row level security", &[]),
        ("create policy own on ruled using (owner = auth.uid())", &["ann"]),
        ("alter policy own on ruled using (owner <> auth.uid())", &["bob"]),
        ("create policy everyone on ruled using (true)", &["ann", "bob"]),
        ("alter policy everyone on ruled to anon", &["bob"]),
        ("create policy nobody on ruled as restrictive using (false)", &[]),
        ("drop policy nobody on ruled", &["bob"]),
        ("alter table ruled disable row level security", &["ann", "bob"]),
    ];
    expect_owners(stage, "authenticated", "ruled", steps).await;
}

fn define(function: &str, body: &str) -> String {
    format!(
        "create or replace function {function}() returns uuid language sql stable
           as $$ select {body} $$"
    )
}

async fn a_function_that_a_policy_calls(stage: &Stage) {
    let of_claims = define("me", "(current_setting('request.jwt.claims')::jsonb ->> 'sub')::uuid");
    stage.run(&of_claims).await;
    stage.owned_table("called", "owner = me()").await;
    let steps: &[(_, &[_])] =
        &[("select", &["ann"]), (&define("me", "bob()"), &["bob"]), (&of_claims, &["ann"])];
    expect_owners(stage, "authenticated", "called", steps).await;
}

async fn a_function_that_only_another_function_calls(stage: &Stage) {
    stage.run(&define("inner_me", "auth.uid()")).await;
    stage.run(&define("outer_me", "inner_me()")).await;
    stage.owned_table("relayed", "owner = outer_me()").await;
    let steps: &[(_, &[_])] = &[("select", &["ann"]), (&define("inner_me", "bob()"), &["bob"])];
    expect_owners(stage, "authenticated", "relayed", steps).await;
}

async fn a_roles_memberships_and_attributes(stage: &Stage) {
    stage.owned_table("ranked", OWNER).await;
    stage
        .run(
            "create role clerk in role authenticated; create role auditor;
             create policy audit on ranked to auditor using (true)",
        )
        .await;
    let steps: &[(_, &[_])] = &[
        ("select", &["ann"]),
        ("grant auditor to clerk", &["ann", "bob"]),
        ("revoke auditor from clerk", &["ann"]),
        ("alter role clerk bypassrls", &["ann", "bob"]),
        ("alter role clerk nobypassrls", &["ann"]),
        ("alter table ranked owner to clerk", &["ann", "bob"]),
        ("alter table ranked force row level security", &["ann"]),
    ];
    expect_owners(stage, "clerk", "ranked", steps).await;
}

async fn a_column_privilege(stage: &Stage) {
    stage.table("granted", "id int primary key, pay int").await;
    stage
        .run(
            "create role payroll; grant select (pay) on granted to payroll;
             create role intern; grant select (id) on granted to intern",
        )
        .await;
    let mut intern = stage.watch(json!({"role": "intern"}), "granted").await;

    for (ddl, record) in [
        ("grant payroll to intern", json!({"id": 1, "pay": 9})),
        ("revoke payroll from intern", json!({"id": 2})),
        ("grant select (pay) on granted to intern", json!({"id": 3, "pay": 9})),
        ("revoke select (pay) on granted from intern", json!({"id": 4})),
    ] {
        stage.run(ddl).await;
        stage.run(&format!("insert into granted values ({}, 9)", record["id"])).await;
        intern.expect(&[insert(record)]).await;
    }
}

async fn usage_of_the_schema(stage: &Stage) {
    stage.run("create schema annex; grant usage on schema annex to anon").await;
    stage.table("annex.notes", "id int primary key").await;
    let mut visitor = stage.subscribe(anon(), &[json!({"schema": "annex"})]).await;
    stage.run("insert into annex.notes values (1)").await;
    visitor.expect_rows(&[1]).await;

    stage.run("revoke usage on schema annex from anon").await;
    stage.run("insert into annex.notes values (2); delete from annex.notes").await;
    let unauthorized =
        json!({"type": "INSERT", "record": {}, "errors": ["Error 401: Unauthorized"]});
    visitor.expect(&[unauthorized]).await;
}

/// After `ddl` a filter on `pay` is void for `anon`.
async fn expect_the_filter_to_end(stage: &Stage, table: &str, ddl: &str) {
    stage.table(table, "id int primary key, pay int default 9").await;
    let mut guesser = stage.subscribe(anon(), &[filtered(table, "pay=eq.9")]).await;
    let mut bystander = stage.watch(anon(), table).await;
    stage.run(&format!("insert into {table} values (1)")).await;
    guesser.expect_rows(&[1]).await;
    bystander.expect_rows(&[1]).await;

    stage.run(&format!("{ddl}; insert into {table} values (2)")).await;
    let events = guesser.events().await;
    assert!(matches!(&events[..], [Event::Interrupted(_)]), "{events:?}");
    bystander.expect(&[insert(json!({"id": 2}))]).await;
    let errors = guesser.join_with_errors().await;
    let cause = "invalid column for filter pay";
    assert!(matches!(&errors[..], [error] if error.ends_with(cause)), "{errors:?}");
}

async fn a_revoked_filter_column_ends_only_its_subscribers(stage: &Stage) {
    let ddl = "revoke select on revoked from anon; grant select (id) on revoked to anon";
    expect_the_filter_to_end(stage, "revoked", ddl).await;
}

async fn a_dropped_filter_column_ends_only_its_subscribers(stage: &Stage) {
    expect_the_filter_to_end(stage, "shrunk", "alter table shrunk drop column pay").await;
}

async fn a_column_that_is_dropped_before_the_check_is_left_out(stage: &Stage) {
    stage.table("trimmed", "id int primary key, body text, owner uuid").await;
    stage.protect("trimmed", OWNER).await;
    // Columns are known for certain only from a snapshot with no older writer.
    stage.until_writers_end().await;
    let mut ann = stage.watch(user(ANN), "trimmed").await;

    stage
        .unseen(&[
            "insert into trimmed values (1, 'hers', ann()), (2, 'his', bob())",
            "alter table trimmed drop column body",
            "insert into trimmed values (3, ann())",
        ])
        .await;
    for id in [1, 3] {
        let change = ann.next_change().await;
        assert_eq!(change.gist(), insert(json!({"id": id, "owner": ANN})));
        assert_eq!(change.column_names(), ["id", "owner"]);
    }
}

async fn a_new_column_and_a_renamed_one(stage: &Stage) {
    stage.table("grown", "id int primary key, owner uuid").await;
    stage.protect("grown", OWNER).await;
    let mut ann = stage.watch(user(ANN), "grown").await;
    stage.run("insert into grown values (1, ann())").await;
    ann.expect_rows(&[1]).await;

    stage.run("alter table grown rename owner to author; alter table grown add owner uuid").await;
    stage.run("insert into grown values (2, bob(), ann()), (3, ann(), null)").await;
    ann.expect(&[insert(json!({"id": 3, "author": ANN, "owner": null}))]).await;
}
