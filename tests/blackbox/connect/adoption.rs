//! A database that Supabase Realtime has migrated works as it is, and could go back.

use std::collections::BTreeSet;

use belfry_test_support::connect::{Listener, Postgres, Project, ROOM, UPSTREAM_SQL, private};
use belfry_test_support::{Ask, Format};
use serde_json::json;

use super::bad_days::{UNAVAILABLE, expect_refusal};

/// A line for each thing in the schema but partitions and Belfry's ledger: its name, then whatever
/// would differ if it were changed or made anew.
const CATALOG: &str = "
    with relations as (
      select * from pg_class
      where relnamespace = 'realtime'::regnamespace and not relispartition and relname !~ '^belfry_'
    ), things (name, version) as (
      select 'relation ' || relname, row(oid, relowner, relacl, relrowsecurity)::text from relations
      union all select 'column ' || relname || '.' || attname, row(attnum, atttypid, attnotnull)::text
        from pg_attribute join relations on oid = attrelid where attnum > 0
      union all select 'default ' || relname || '.' || attname, d.oid::text
        from pg_attrdef d join relations r on r.oid = adrelid
        join pg_attribute on (attrelid, attnum) = (adrelid, adnum) where attname <> 'skip_broadcast'
      union all select 'constraint ' || conname, c.oid::text
        from pg_constraint c join relations r on r.oid = conrelid where contype <> 'n'
      union all select 'function ' || proname, row(oid, xmin)::text
        from pg_proc where pronamespace = 'realtime'::regnamespace
      union all select 'policy ' || polname, row(oid, xmin)::text from pg_policy
      union all select 'publication ' || pubname, row(oid, xmin)::text from pg_publication
      union all select 'version ' || version, xmin::text from realtime.schema_migrations
    )
    select string_agg(name || ': ' || version, e'\\n') from things";

async fn catalog(postgres: &Postgres) -> BTreeSet<String> {
    postgres.text(CATALOG).await.lines().map(String::from).collect()
}

async fn expect_only_added(postgres: &Postgres, before: &BTreeSet<String>, names: &[&str]) {
    let after = catalog(postgres).await;
    assert_eq!(before.difference(&after).collect::<Vec<_>>(), [""; 0], "changed or gone");
    let added: Vec<_> =
        after.difference(before).map(|line| line.split_once(':').unwrap().0).collect();
    assert_eq!(added, names);
}

async fn migrated_by_upstream(ledger_rows: u32) -> Postgres {
    let postgres = Postgres::start().await;
    postgres.run(&format!("set test.ledger_rows = {ledger_rows}; {UPSTREAM_SQL}")).await;
    postgres
}

async fn is_adopted(ledger_rows: u32, additions: &[&str]) {
    let postgres = migrated_by_upstream(ledger_rows).await;
    postgres.avoid_midnight().await;
    postgres.add_partition(0).await;
    postgres.send(1).await;
    let before = catalog(&postgres).await;
    let Project { tenant, dev: _dev } = Project::start(postgres.fields(json!({})), "").await;

    let refusal = tenant.connect().await.refused_join("another", private()).await;
    assert!(refusal.starts_with("Unauthorized: "), "{refusal}");
    let mut listener = Listener::join(&tenant).await;
    listener.expect_delivery(&postgres, 2).await;
    let replays = async |numbers: &[u64]| {
        let mut socket = tenant.connect_as(Format::V1).await;
        socket.join(ROOM, json!({"private": true, "broadcast": {"replay": {"since": 0}}})).await;
        let frames = socket.drain().await;
        let found: Vec<_> = frames.iter().map(|frame| &frame.payload()["payload"]["n"]).collect();
        assert_eq!(json!(found), json!(numbers));
    };
    replays(&[1, 2]).await;
    expect_only_added(&postgres, &before, additions).await;

    let before = catalog(&postgres).await;
    let persist = tenant.post("/api/broadcast/room/events/count?private=true&persist=true");
    persist.json(&json!({"n": 3})).ask().await.assert_status(202);
    listener.hear(3).await;
    // The stored copy is not broadcast again.
    listener.expect_delivery(&postgres, 4).await;
    replays(&[1, 2, 3, 4]).await;
    expect_only_added(&postgres, &before, &["column messages.expires_at"]).await;

    // A lesser role must not be able to replace what the worker itself calls.
    for (is_belfrys, owner) in [(false, "supabase_realtime_admin"), (true, "postgres")] {
        let owners = format!(
            "select string_agg(distinct proowner::regrole::text, ',') from pg_proc
             where pronamespace = 'realtime'::regnamespace and (proname ~ '^belfry_') = {is_belfrys}"
        );
        assert_eq!(postgres.text(&owners).await, owner);
    }
}

#[tokio::test]
async fn an_old_database_gets_only_what_upstream_tolerates() {
    let additions = [
        "column messages.binary_payload",
        "column messages.skip_broadcast",
        "function belfry_check",
        "function belfry_judge",
        "function belfry_row_security",
        "function send_binary",
    ];
    is_adopted(65, &additions).await;
}

#[tokio::test]
async fn a_current_database_gets_only_what_upstream_tolerates() {
    is_adopted(
        81,
        &[
            "column messages.skip_broadcast",
            "function belfry_check",
            "function belfry_judge",
            "function belfry_row_security",
        ],
    )
    .await;
}

#[tokio::test]
async fn partitions_have_upstreams_names_bounds_and_owner_and_go_after_three_days() {
    let postgres = migrated_by_upstream(81).await;
    postgres.avoid_midnight().await;
    let (expired, kept) = (postgres.add_partition(-4).await, postgres.add_partition(-2).await);
    let project = Project::start(postgres.fields(json!({})), "").await;
    let _client = Listener::join(&project.tenant).await;

    assert_eq!(postgres.text(&format!("to_regclass('{expired}')")).await, "");
    assert_eq!(postgres.text(&format!("to_regclass('{kept}')")).await, kept);
    let fitting = "
        select string_agg(n::text, ' ' order by n)
        from generate_series(-9, 9) n, pg_class,
          lateral (select (now() at time zone 'utc')::date + n) as days (day)
        where oid = to_regclass('realtime.messages_' || to_char(day, 'YYYY_MM_DD'))
          and relowner = 'supabase_realtime_admin'::regrole
          and pg_get_expr(relpartbound, oid)
            = format('FOR VALUES FROM (%L) TO (%L)', day::timestamp, (day + 1)::timestamp)";
    assert_eq!(postgres.text(fitting).await, "-1 0 1 2 3");
    let count = "select count(*) from pg_partition_tree('realtime.messages') where isleaf";
    assert_eq!(postgres.text(count).await, "6");
}

#[tokio::test]
async fn a_fresh_database_gets_no_ledger_of_upstreams_and_one_from_a_newer_belfry_is_refused() {
    let postgres = Postgres::start().await;
    let mut project = Project::open(&postgres).await;
    assert_eq!(postgres.text("to_regclass('realtime.schema_migrations')").await, "");

    postgres.run("insert into realtime.belfry_migrations values (9999)").await;
    expect_refusal(&mut project, UNAVAILABLE, &["version 9999", "a newer Belfry"]).await;
}
