//! A partitioned table is judged, and named, as the table that was subscribed to.

use belfry_test_support::changes::{ANN, BOB, Stage, Subscriber, filtered, user};
use serde_json::{Value, json};

use super::versions::OWNER;

/// The partition `readings_1` has its columns in another order, and a policy that admits nobody.
async fn with_readings(via_root: bool) -> Stage {
    let stage = Stage::start().await;
    stage
        .run(&format!(
            "alter publication supabase_realtime set (publish_via_partition_root = {via_root});
             create table readings (id int, zone int, owner uuid, primary key (id, zone))
               partition by list (zone);
             create table readings_1 (owner uuid, zone int not null, id int not null);
             alter table readings attach partition readings_1 for values in (1);
             alter table readings_1 enable row level security;
             create table readings_2 partition of readings for values in (2);
             grant select on readings to authenticated;
             alter publication supabase_realtime add table readings"
        ))
        .await;
    stage.protect("readings", OWNER).await;
    stage
}

/// Of each change: the table, the type, and the row's id and zone.
async fn seen(subscriber: &mut Subscriber) -> Value {
    let changes = subscriber.changes().await;
    let summary = |data: &Value| {
        let row = data.get("record").unwrap_or(&data["old_record"]);
        json!([data["table"], data["type"], row["id"], row["zone"]])
    };
    changes.iter().map(|change| summary(&change.data)).collect()
}

async fn expect_rows_under_the_parents_name(stage: &Stage) {
    let (mut ann, mut bob) = stage.ann_and_bob("readings").await;
    let mut of_zone = stage.subscribe(user(ANN), &[filtered("readings", "zone=eq.1")]).await;

    stage.run("insert into readings values (1, 1, ann()), (2, 2, bob())").await;
    let change = of_zone.next_change().await;
    assert_eq!(change.data["record"], json!({"id": 1, "zone": 1, "owner": ANN}));
    assert_eq!(change.column_names(), ["id", "zone", "owner"]);
    assert_eq!(seen(&mut bob).await, json!([["readings", "INSERT", 2, 2]]));

    stage
        .run(
            "create table readings_3 partition of readings for values in (3);
             insert into readings values (3, 3, ann()), (4, 3, bob());
             update readings set zone = 2 where id = 1",
        )
        .await;
    let expected = json!([
        ["readings", "INSERT", 1, 1],
        ["readings", "INSERT", 3, 3],
        ["readings", "DELETE", 1, 1],
        ["readings", "INSERT", 1, 2]
    ]);
    assert_eq!(seen(&mut ann).await, expected);
}

#[tokio::test]
async fn a_parent_that_is_published_as_itself_delivers_from_every_partition() {
    expect_rows_under_the_parents_name(&with_readings(true).await).await;
}

#[tokio::test]
async fn a_parent_that_is_published_by_its_partitions_does_too_and_each_keeps_its_own_rules() {
    let stage = with_readings(false).await;
    expect_rows_under_the_parents_name(&stage).await;

    stage.run("grant select on readings_1, readings_2 to authenticated").await;
    let mut of_closed = stage.watch(user(ANN), "readings_1").await;
    let mut of_open = stage.watch(user(BOB), "readings_2").await;
    let mut of_parent = stage.watch(user(BOB), "readings").await;
    stage.run("insert into readings values (5, 1, ann()), (6, 2, ann())").await;
    of_closed.expect(&[]).await;
    assert_eq!(seen(&mut of_open).await, json!([["readings_2", "INSERT", 6, 2]]));
    of_parent.expect(&[]).await;
}
