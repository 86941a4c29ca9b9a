//! What `explain` says of a change is what then happens to it.

use belfry_test_support::changes::{ANN, BOB, Event, Stage, user};
use serde_json::{Value, json};

use super::support::{explain, start};

const COLUMNS: &str = "id int primary key, owner uuid, data jsonb, at timestamptz, twice int generated always as (id * 2) stored";

/// For each table: its policy, and what else is done to it.
const TABLES: [(&str, &str); 7] = [
    ("true", "alter table $ disable row level security"),
    ("owner = auth.uid()", "alter table $ replica identity full"),
    (
        "owner = auth.uid()",
        "revoke select on $ from authenticated; grant select (id, data, at) on $ to authenticated",
    ),
    ("id in (select id from members where member = auth.uid())", "select"),
    ("tableoid <> 0 and owner = auth.uid()", "alter table $ replica identity full"),
    ("true", "create policy even on $ as restrictive using (twice = 2 and owner = auth.uid())"),
    ("1 / (owner = auth.uid())::int = 1", "select"),
];

const FILTERS: [Option<&str>; 5] = [
    None,
    Some("id=eq.2"),
    Some("or=(data->>team.eq.7,id.eq.9)"),
    Some("at=lt.2030-01-01 12:00"),
    Some("twice=in.(2,4)"),
];

/// Returns how many changes arrived, and how many did not.
async fn compare(stage: &Stage, table: &str, filters: &[Option<&str>]) -> [usize; 2] {
    let row =
        format!(r#"insert into {table} values (1, '{ANN}', '{{"team": 7}}', '2030-01-01 11:00Z')"#);
    let (mut counts, mut cases) = ([0, 0], Vec::new());
    cases.extend(
        [ANN, BOB].into_iter().flat_map(|id| filters.iter().map(move |filter| (user(id), filter))),
    );
    for (event, change) in [
        ("INSERT", row.clone()),
        ("UPDATE", format!("update {table} set at = at")),
        ("DELETE", format!("delete from {table}")),
    ] {
        if event == "INSERT" {
            stage.run(&row).await;
        }
        let mut foretold = Vec::new();
        for (claims, filter) in &cases {
            let question =
                json!({"table": table, "event": event, "filter": filter, "row": {"id": 1}});
            let binding =
                json!({"schema": "public", "table": table, "event": event, "filter": filter});
            let told = explain(stage, claims, &question).await;
            foretold.push((question, told, stage.client(claims.clone(), &[binding]).await));
        }
        if event == "INSERT" {
            stage.run(&format!("delete from {table}")).await;
        }
        for (_, _, subscriber) in &mut foretold {
            subscriber.join_with_errors().await;
        }
        stage.run(&change).await;
        for (question, told, mut subscriber) in foretold {
            let events = subscriber.events().await;
            let arrived = matches!(events[..], [Event::Change(_)]);
            assert_eq!(told.arrives(), arrived, "{question} got {events:?} after {:#}", told.0);
            let is_told = matches!(events[..], [Event::Interrupted(_)]);
            let steps = told.0["steps"].as_array().unwrap();
            let says_so = |step: &Value| {
                step["step"] == "delivery" && step.to_string().contains("interrupts")
            };
            assert_eq!(
                steps.iter().any(says_so),
                is_told,
                "{question} got {events:?} after {:#}",
                told.0
            );
            counts[usize::from(!arrived)] += 1;
        }
    }
    counts
}

#[tokio::test]
#[ignore = "takes minutes; tests/run --all has it"]
async fn explain_and_delivery_agree() {
    let stage = start().await;
    // The stream reads a filter's time in the server's zone, where this row fails it.
    stage.run("alter system set timezone = 'Asia/Tokyo'").await;
    stage
        .run(&format!(
            "select pg_reload_conf();
             create table members as select 1 as id, '{ANN}'::uuid as member; grant select on members to public"
        ))
        .await;
    if stage.major_version().await >= 18 {
        stage
            .run("alter publication supabase_realtime set (publish_generated_columns = stored)")
            .await;
    }
    for (number, (policy, more)) in TABLES.into_iter().enumerate() {
        let table = format!("t{number}");
        stage.table(&table, COLUMNS).await;
        stage.protect(&table, policy).await;
        stage.run(&more.replace('$', &table)).await;
    }
    let mut totals = [0, 0];
    for number in 0..TABLES.len() {
        let counts = Box::pin(compare(&stage, &format!("t{number}"), &FILTERS)).await;
        totals = [totals[0] + counts[0], totals[1] + counts[1]];
    }
    assert!(totals.iter().all(|&total| total > 50), "too one-sided to show anything: {totals:?}");
}
