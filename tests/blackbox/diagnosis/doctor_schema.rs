//! `doctor` on the role's privileges, and on the schema `realtime`.

use belfry_test_support::cases;
use belfry_test_support::changes::{Stage, anon, insert};
use serde_json::json;
use sqlx::Executor;

use super::support::{ADVICE, Expected, FAULT, apply, configure, explain, findings, start};

#[tokio::test]
async fn the_printed_grants_make_a_bare_role_enough() {
    let stage = start().await;
    Expected("superuser", "policy").found(&stage, ADVICE).await;
    stage
        .run(
            "create role \"The Keeper\" login password 'keeper';
             create role builder; alter table realtime.subscription owner to builder",
        )
        .await;
    // From Postgres 16 on, a membership can lack what Belfry needs of it.
    if stage.major_version().await >= 16 {
        stage.run("grant anon, builder to \"The Keeper\" with set false, inherit false").await;
    }
    configure(&stage, json!({"db_user": "The Keeper", "db_password": "keeper"})).await;
    for expected in [
        Expected("replication_privilege", "The Keeper"),
        Expected("role_membership", "anon"),
        Expected("role_membership", "authenticated"),
        Expected("create_privilege", "The Keeper"),
        Expected("schema_owner", "realtime.messages"),
    ] {
        apply(&stage, &expected.found(&stage, FAULT).await).await;
    }
    Expected("superuser", "").gone(&stage).await;

    stage.table("notes", "id int primary key").await;
    let mut subscriber = stage.watch(anon(), "notes").await;
    stage.run("insert into notes values (1)").await;
    subscriber.expect(&[insert(json!({"id": 1}))]).await;
    // The role cannot select the row itself.
    stage.protect("notes", "current_user = 'anon'").await;
    explain(&stage, &anon(), &json!({"table": "notes", "row": {"id": 1}})).await.passes();
}

async fn functions_that_have_drifted(stage: &Stage) {
    // Without an entry in this table, the schema is still Belfry's.
    stage.run("create table realtime.schema_migrations (version int8)").await;
    for function in ["send", "send_binary"] {
        stage.run(&format!("drop function realtime.{function}")).await;
        Expected("schema_drift", function).cure(stage, FAULT).await;
    }
    stage
        .run(
            "create or replace function realtime.belfry_row_security(role_name text, entity oid)
             returns boolean language sql as 'select false'",
        )
        .await;
    Expected("schema_drift", "belfry_row_security").cure(stage, FAULT).await;
}

async fn tables_that_refuse_rows(stage: &Stage) {
    stage
        .run(
            "create function refuse() returns trigger language plpgsql as $$ begin raise 'a-secret'; end $$;
             create trigger refuse before insert on realtime.subscription for each row execute function refuse()",
        )
        .await;
    assert!(!json!(findings(stage).await).to_string().contains("a-secret"));
    Expected("subscription_table", "refuse").cure(stage, FAULT).await;
    for (drift, code, words) in [
        (
            "alter table realtime.subscription add constraint never check (false)",
            "subscription_table",
            "never",
        ),
        ("alter table realtime.subscription add extra int not null", "subscription_table", "extra"),
        ("drop table realtime.subscription", "subscription_table", "does not exist"),
        (
            "alter table realtime.messages add constraint never check (false)",
            "messages_table",
            "never",
        ),
        ("alter table realtime.messages drop skip_broadcast", "messages_table", "skip_broadcast"),
    ] {
        stage.run(drift).await;
        Expected(code, words).cure(stage, FAULT).await;
    }
    let rows =
        "(select count(*) from realtime.messages) + (select count(*) from realtime.subscription)";
    assert_eq!(stage.text(rows).await, "0");
}

async fn access_to_private_channels(stage: &Stage) {
    Expected("messages_policy", "no policy").cure(stage, ADVICE).await;
    stage
        .run(
            "create table rooms (name text);
             create policy members on realtime.messages to anon using (topic in (select name from rooms))",
        )
        .await;
    let broken = Expected("messages_policy_fails", "select policies of realtime.messages for anon");
    assert!(broken.found(stage, FAULT).await.starts_with("Grant the role select"));
    stage.run("grant select on rooms to anon").await;
    broken.gone(stage).await;
    // The topic that is tried is not the app's, so a cast that refuses it is no fault.
    stage.run("alter policy members on realtime.messages using (realtime.topic()::int > 0)").await;
    broken.gone(stage).await;
    stage
        .run(
            "create function chk(uuid) returns bool language plpgsql as 'begin return exists (select from dropped); end';
             alter policy members on realtime.messages using (chk(split_part(realtime.topic(), ':', 1)::uuid))",
        )
        .await;
    Expected("messages_policy_fails", "42P01").found(stage, FAULT).await;
    stage
        .run("alter policy members on realtime.messages using (realtime.topic()::date < now())")
        .await;
    Expected("unchecked", "realtime.messages for anon").found(stage, ADVICE).await;
    stage
        .run(
            "alter policy members on realtime.messages using (false);
             create function staff() returns bool language plpgsql as 'begin return true; end';
             revoke execute on function staff from public; grant execute on function staff to authenticated;
             create policy staff on realtime.messages using (staff())",
        )
        .await;
    Expected("policy_denies_anon", "realtime.messages for anon").cure(stage, ADVICE).await;
    assert_eq!(
        stage.text("select has_function_privilege('anon', 'staff()', 'execute')::text").await,
        "false"
    );
    stage.run("alter table realtime.messages disable row level security").await;
    Expected("messages_row_security", "open to all").cure(stage, FAULT).await;
    stage.run("revoke insert on realtime.messages from anon").await;
    Expected("messages_grants", "anon").cure(stage, ADVICE).await;
    stage.run("drop policy members on realtime.messages; drop owned by anon; drop role anon").await;
    Expected("missing_role", "anon").cure(stage, ADVICE).await;
    stage.run("drop owned by authenticated; drop role authenticated").await;
    let no_policy = Expected("messages_policy", "no policy");
    assert!(no_policy.found(stage, ADVICE).await.starts_with("-- First make the role"));
    Expected("missing_role", "authenticated").cure(stage, ADVICE).await;
    no_policy.cure(stage, ADVICE).await;
}

async fn a_schema_that_cannot_be_migrated(stage: &Stage) {
    stage.run("insert into realtime.belfry_migrations values (1000)").await;
    assert!(Expected("migration", "newer").found(stage, FAULT).await.contains("Upgrade"));
    stage.run_until_no_deadlock("drop schema realtime cascade; create schema realtime; create table realtime.messages ()").await;
    let expected = Expected("migration", "not partitioned");
    assert!(expected.found(stage, FAULT).await.contains("Dropping the schema"));
    stage.run_until_no_deadlock("drop schema realtime cascade").await;
    expected.gone(stage).await;
}

cases! {
    mod a_schema_that_has_drifted on start();
    functions_that_have_drifted,
    tables_that_refuse_rows,
    access_to_private_channels,
    a_schema_that_cannot_be_migrated,
}

#[tokio::test]
async fn a_lock_is_no_reason_to_drop_the_schema() {
    let stage = start().await;
    stage.until("to_regclass('realtime.belfry_migrations') is not null").await;
    let mut holder = stage.connect().await.unwrap();
    holder.execute("begin; lock table realtime.belfry_migrations").await.unwrap();
    let found = findings(&stage).await;
    let faults = found.iter().filter(|finding| finding["severity"] == FAULT);
    assert_eq!(Vec::from_iter(faults.map(|fault| &fault["code"])), ["unfinished"], "{found:?}");
}
