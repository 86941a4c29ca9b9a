//! `realtime.subscription` has one row for each binding and table, for people and tools to read.

use belfry_test_support::changes::{ANN, BOB, CHANNEL, Stage, all_of, anon, filtered, user};
use belfry_test_support::connect::{Postgres, UPSTREAM_SQL};
use belfry_test_support::{cases, eventually};
use rustix::process::Signal;
use serde_json::{Value, json};

cases! {
    mod the_table_of_subscriptions_stays_true on Stage::start();
    a_row_describes_its_binding,
    a_wildcard_has_a_row_for_each_table_as_they_come_and_go,
    a_new_token_replaces_the_claims,
    rows_go_when_their_channel_or_socket_does,
    a_bad_binding_has_no_row,
    api_roles_cannot_read_it,
    changes_flow_although_it_refuses_every_row,
}

/// Waits until these `columns` of the rows for tables named like `tables` are as `expected`.
async fn expect_report(stage: &Stage, tables: &str, columns: &str, expected: Value) {
    let query = format!(
        "select coalesce(jsonb_agg(cells order by cells::text), '[]')
         from realtime.subscription, jsonb_build_array({columns}) as cells
         where entity::text like '{tables}'"
    );
    eventually(&format!("the report to be {expected}"), async || {
        let found: Value = serde_json::from_str(&stage.text(&query).await).unwrap();
        if found == expected { Ok(()) } else { Err(found.to_string()) }
    })
    .await;
}

async fn a_row_describes_its_binding(stage: &Stage) {
    stage.table("todos", "id int primary key, task text, done boolean").await;
    let narrow = json!({"event": "update", "schema": "public", "table": "todos",
                        "filter": "task=not.like.a%,id=in.(1,2)", "select": ["task", "done"]});
    let _ann = stage.subscribe(user(ANN), &[all_of("todos"), narrow]).await;

    let columns = "action_filter, claims_role, claims -> 'sub', claims ? 'exp', filters,
                   selected_columns";
    let filters = json!([{"column_name": "id", "op": "in", "value": "{1,2}", "negate": false},
                         {"column_name": "task", "op": "like", "value": "a%", "negate": true}]);
    let expected = json!([
        ["*", "authenticated", ANN, true, [], null],
        ["UPDATE", "authenticated", ANN, true, filters, ["done", "task"]]
    ]);
    expect_report(stage, "todos", columns, expected).await;
    let ids = "select count(distinct subscription_id) from realtime.subscription
               where entity = 'todos'::regclass";
    assert_eq!(stage.text(ids).await, "2");
}

async fn a_wildcard_has_a_row_for_each_table_as_they_come_and_go(stage: &Stage) {
    stage.run("create schema shop; grant usage on schema shop to anon").await;
    stage.table("shop.carts", "id int primary key").await;
    stage.table("shop.items", "id int primary key").await;
    let _visitor = stage.subscribe(anon(), &[json!({"schema": "shop"})]).await;
    expect_report(stage, "shop.%", "entity", json!([["shop.carts"], ["shop.items"]])).await;

    stage.table("shop.sales", "id int primary key").await;
    stage.run("alter publication supabase_realtime drop table shop.carts").await;
    expect_report(stage, "shop.%", "entity", json!([["shop.items"], ["shop.sales"]])).await;
    let ids = "select count(distinct subscription_id) from realtime.subscription
               where entity::text like 'shop.%'";
    assert_eq!(stage.text(ids).await, "1");
}

async fn a_new_token_replaces_the_claims(stage: &Stage) {
    stage.table("renewed", "id int primary key").await;
    let mut subscriber = stage.watch(anon(), "renewed").await;
    expect_report(stage, "renewed", "claims_role", json!([["anon"]])).await;
    let before = stage.text("now() at time zone 'utc'").await;

    subscriber.renew_and_wait(user(BOB)).await;
    let columns = format!("claims_role, claims -> 'sub', created_at > '{before}'");
    expect_report(stage, "renewed", &columns, json!([["authenticated", BOB, true]])).await;
}

async fn rows_go_when_their_channel_or_socket_does(stage: &Stage) {
    stage.table("passing", "id int primary key").await;
    let (mut ann, bob) = stage.ann_and_bob("passing").await;
    let expect_users =
        async |users| expect_report(stage, "passing", "claims -> 'sub'", users).await;
    expect_users(json!([[ANN], [BOB]])).await;

    drop(bob);
    expect_users(json!([[ANN]])).await;
    ann.socket.leave(CHANNEL).await;
    expect_users(json!([])).await;
}

async fn a_bad_binding_has_no_row(stage: &Stage) {
    stage.table("halved", "id int primary key").await;
    let bindings = [filtered("halved", "id=eq.x"), filtered("halved", "id=eq.1")];
    let mut subscriber = stage.client(anon(), &bindings).await;
    assert_eq!(subscriber.join_with_errors().await.len(), 1);
    expect_report(stage, "halved", "(filters[1]).value", json!([["1"]])).await;
}

async fn api_roles_cannot_read_it(stage: &Stage) {
    let readers = "select count(*) from unnest(array['anon', 'authenticated']) as role
                   where has_any_column_privilege(role, 'realtime.subscription', 'select')";
    assert_eq!(stage.text(readers).await, "0");
}

async fn changes_flow_although_it_refuses_every_row(stage: &Stage) {
    stage.table("drifted", "id int primary key").await;
    stage
        .run("alter table realtime.subscription add constraint never check (false) not valid")
        .await;
    let mut subscriber = stage.watch(anon(), "drifted").await;

    stage.run("insert into drifted values (1)").await;
    subscriber.expect_rows(&[1]).await;
}

#[tokio::test]
async fn the_rows_of_a_killed_server_go_when_the_next_one_subscribes() {
    let mut stage = Stage::start().await;
    stage.table("todos", "id int primary key").await;
    let _ann = stage.watch(user(ANN), "todos").await;
    expect_report(&stage, "todos", "claims -> 'sub'", json!([[ANN]])).await;

    stage.project.dev = stage.project.dev.restart(Signal::KILL).await;
    stage.project.tenant.address = stage.project.dev.tenant.address;
    let mut bob = stage.client(user(BOB), &[all_of("todos")]).await;
    bob.recover().await;
    expect_report(&stage, "todos", "claims -> 'sub'", json!([[BOB]])).await;
}

/// As far as `ledger_rows` says. Its enum of operators ends at `in`.
async fn adopted(ledger_rows: u32) -> Stage {
    let postgres = Postgres::start().await;
    postgres.run(&format!("set test.ledger_rows = {ledger_rows}; {UPSTREAM_SQL}")).await;
    let stage = Stage::on(postgres, json!({}), "").await;
    stage.table("todos", "id int primary key, task text").await;
    stage.protect("todos", "id < 9").await;
    stage
}

#[tokio::test]
async fn an_old_table_of_upstreams_gets_the_columns_that_it_has() {
    let stage = adopted(65).await;
    let mut subscriber = stage.subscribe(user(ANN), &[filtered("todos", "id=gt.1")]).await;
    let filters = json!([{"column_name": "id", "op": "gt", "value": "1"}]);
    expect_report(&stage, "todos", "claims -> 'sub', filters", json!([[ANN, filters]])).await;

    // The table has no words for this filter.
    let mut newer = stage.subscribe(anon(), &[filtered("todos", "task=not.like.b%")]).await;
    stage.run("insert into todos values (1, 'a'), (2, 'b'), (9, 'c')").await;
    subscriber.expect_rows(&[2]).await;
    newer.expect_rows(&[1]).await;

    drop((subscriber, newer));
    expect_report(&stage, "todos", "id", json!([])).await;
}

#[tokio::test]
async fn a_row_that_upstreams_trigger_refuses_costs_no_other_row_and_no_change() {
    let stage = adopted(81).await;
    stage
        .run(
            "create function realtime.subscription_check_filters() returns trigger language plpgsql
               as $$ begin if new.action_filter = 'INSERT' then raise 'refused'; end if; return new; end $$;
             create trigger tr_check_filters before insert or update on realtime.subscription
               for each row execute function realtime.subscription_check_filters()",
        )
        .await;
    let refused = json!({"event": "INSERT", "table": "todos"});
    let accepted =
        json!({"event": "UPDATE", "table": "todos", "filter": "id=not.eq.2", "select": ["task"]});
    let mut subscriber = stage.subscribe(user(ANN), &[refused, accepted]).await;

    stage.run("insert into todos values (1, 'a'); update todos set task = 'b'").await;
    subscriber.expect_rows(&[1, 1]).await;
    let columns = "action_filter, (filters[1]).negate, selected_columns";
    expect_report(&stage, "todos", columns, json!([["UPDATE", true, ["task"]]])).await;
}
