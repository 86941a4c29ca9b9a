//! The trailing snapshot: what it costs the database, and what happens without it.

use std::cell::Cell;

use belfry_test_support::changes::{
    ANN, BOB, Event, Stage, Subscriber, TIMINGS, all_of, delete, furnish, user,
};
use belfry_test_support::cluster::Plan;
use belfry_test_support::connect::{Gate, Postgres, SHOP, start_cluster};
use belfry_test_support::{Format, eventually};
use rustix::process::Signal;
use serde_json::json;
use sqlx::Executor;

use super::versions::{OWNER, key};

const HOLDERS: &str = "from pg_stat_activity where application_name like 'belfry past%'";

#[tokio::test]
async fn it_holds_back_neither_vacuum_nor_an_index_nor_anything_when_unwatched() {
    let stage = Stage::with(json!({}), "heartbeat=250").await;
    stage.owned_table("notes", OWNER).await;
    let mut ann = stage.watch(user(ANN), "notes").await;
    stage.run("insert into notes values (1, ann()); delete from notes").await;
    assert_eq!(ann.changes().await.len(), 2);

    let now = stage.text("pg_snapshot_xmax(pg_current_snapshot())").await;
    stage
        .until(&format!(
            "select count(*) <= 2 and min(backend_xmin::text::int8) >= {now} {HOLDERS}"
        ))
        .await;
    stage.run("create index concurrently on notes (owner)").await;
    drop(ann);
    stage.until(&format!("not exists (select {HOLDERS})")).await;
}

#[tokio::test]
async fn a_stream_that_is_held_up_does_not_keep_it_beyond_its_age() {
    let stage = Stage::with(json!({}), "heartbeat=250,snapshot_age=1000").await;
    let mut gate = Gate::new(&stage).await;
    stage.owned_table("notes", "gate() and owner = auth.uid()").await;
    stage.owned_table("gone", OWNER).await;
    stage.run("insert into gone values (1, ann())").await;
    let mut ann = stage.subscribe(user(ANN), &[all_of("notes"), all_of("gone")]).await;
    gate.shut().await;
    stage.run("insert into notes values (1, ann())").await;
    gate.until_it_holds_a_query().await;

    stage.run("delete from gone").await;
    let now = stage.text("pg_snapshot_xmax(pg_current_snapshot())").await;
    stage.until(&format!("select min(backend_xmin::text::int8) >= {now} {HOLDERS}")).await;
    drop(gate);
    let events = ann.events().await;
    assert!(
        matches!(events[..], [Event::Change(_), Event::Interrupted(_)] | [Event::Interrupted(_)]),
        "{events:?}"
    );
}

#[tokio::test]
async fn without_it_those_who_might_have_had_the_row_are_told_and_nobody_gets_the_key() {
    let stage = Stage::start().await;
    for table in ["keyed", "whole"] {
        stage.owned_table(table, OWNER).await;
        stage.run(&format!("insert into {table} values (1, ann())")).await;
    }
    stage.run("alter table whole replica identity full").await;
    let (mut ann, mut bob) = stage.ann_and_bob("keyed").await;
    let (mut ann_on_whole, mut bob_on_whole) = stage.ann_and_bob("whole").await;
    let elsewhere =
        json!({"event": "*", "schema": "public", "table": "keyed", "filter": "id=eq.2"});
    let mut elsewhere = stage.subscribe(user(ANN), &[elsewhere]).await;

    let loss = format!("select pg_terminate_backend(pid, 5000) {HOLDERS}");
    stage.unseen(&[&loss, "delete from keyed; delete from whole"]).await;
    ann.told().await;
    bob.told().await;
    elsewhere.expect(&[]).await;
    ann_on_whole.expect(&[delete(key(1))]).await;
    bob_on_whole.expect(&[]).await;

    stage.run("insert into keyed values (2, ann())").await;
    let has_exported = "backend_xmin is not null and state = 'idle in transaction'";
    stage.until(&format!("exists (select {HOLDERS} and {has_exported})")).await;
    ann.recover().await;
    stage.run("delete from keyed").await;
    ann.expect(&[delete(key(2))]).await;
}

#[tokio::test]
async fn it_outlasts_a_short_cut_between_the_worker_and_its_only_subscriber() {
    let postgres = Postgres::start().await;
    let database = furnish(&postgres).await;
    database
        .run(
            "create table notes (id, owner) as values (1, ann()), (2, bob());
             alter table notes add primary key (id), enable row level security;
             create policy own on notes using (owner = auth.uid());
             grant select on notes to authenticated;
             alter publication supabase_realtime add table notes",
        )
        .await;
    let timings = "heartbeat=200,peer_silent=60000,stream_silent=60000,peer_forgotten=60000";
    let cluster = Plan::of(1, &["a", "c"]).timings(timings).with_proxies().start().await;
    let tenant = cluster.add_tenant(SHOP, postgres.fields(json!({}))).await.at("a");
    let notes = [all_of("notes")];
    let mut ann = Subscriber::connect(&tenant, &database, Format::V2, user(ANN), &notes).await;
    ann.join().await;
    assert_eq!(cluster.placement(SHOP).await["changes"]["node"], "c");

    cluster.partition();
    // Twice as long as a worker without subscribers keeps it.
    database.run("select pg_sleep(2); delete from notes").await;
    cluster.heal();
    ann.expect(&[delete(key(1))]).await;
}

#[tokio::test]
async fn a_planned_move_of_the_worker_keeps_it() {
    let postgres = Postgres::start().await;
    let database = furnish(&postgres).await;
    database
        .run(
            "create table notes as select id, case when id % 2 = 0 then ann() else bob() end as owner
               from generate_series(1, 20000) id;
             alter table notes add primary key (id), enable row level security;
             create policy own on notes using (owner = auth.uid());
             grant select on notes to authenticated;
             alter publication supabase_realtime add table notes",
        )
        .await;
    let mut cluster = start_cluster(&["a", "c", "d"], TIMINGS).await;
    let tenant = cluster.add_tenant(SHOP, postgres.fields(json!({}))).await.at("a");
    let deletes = [json!({"event": "DELETE", "schema": "public", "table": "notes"})];
    let mut bob = Subscriber::connect(&tenant, &database, Format::V2, user(BOB), &deletes).await;
    bob.join().await;

    let (deleted, is_over) = (Cell::new(0), Cell::new(false));
    let writing = async {
        let mut connection = database.connect().await.unwrap();
        while !is_over.get() {
            // The next two rows change hands, so their last owners are known only from the stream.
            let write = "with gone as (delete from notes where id in ($1 + 1, $1 + 2)), pause as (select pg_sleep(0.01))
                         update notes set owner = case owner when ann() then bob() else ann() end
                         from pause where id in ($1 + 3, $1 + 4)";
            connection.execute(sqlx::query(write).bind(deleted.get())).await.unwrap();
            deleted.set(deleted.get() + 2);
        }
    };
    let moving = async {
        let node = cluster.placement(SHOP).await["changes"]["node"].take();
        database.until("select count(*) < 19950 from notes").await;
        cluster.stop_node(node.as_str().unwrap(), Signal::TERM).await;
        eventually(
            "another worker",
            async || match cluster.placement(SHOP).await["changes"]["node"].take() {
                next if next.is_string() && next != node => Ok(()),
                same => Err(same),
            },
        )
        .await;
        database.until(&format!("select count(*) < {} from notes", 19950 - deleted.get())).await;
        is_over.set(true);
    };
    tokio::join!(writing, moving);

    let ids = [1].into_iter().chain((4..=deleted.get()).step_by(2));
    bob.expect(&Vec::from_iter(ids.map(|id: i32| delete(json!({"id": id}))))).await;
    database.until(&format!("select count(*) <= 2 {HOLDERS}")).await;
}
