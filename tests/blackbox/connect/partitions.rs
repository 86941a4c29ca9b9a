//! The partitions of `realtime.messages` do not depend on a client.

use belfry_test_support::connect::{Listener, Postgres, Project, add_shop, start_cluster};
use rustix::process::Signal;
use serde_json::{Value, json};

#[tokio::test]
async fn a_send_before_any_join_is_stored() {
    let postgres = Postgres::start().await;
    let project = Project::start(postgres.fields(json!({})), "").await;
    postgres.send(7).await;
    assert_eq!(postgres.text("select payload -> 'n' from realtime.messages").await, "7");
    assert_eq!(project.read("placement").await["connect"], Value::Null);
}

#[tokio::test]
async fn the_janitor_keeps_the_partitions_of_a_tenant_without_clients() {
    let postgres = Postgres::start().await;
    let project = Project::start(postgres.fields(json!({})), "janitor=100").await;
    // As a week without clients would leave them.
    let expired = postgres.add_partition(-7).await;
    postgres.run(&drop_partitions_but(&expired)).await;

    postgres.until(&format!("to_regclass('{expired}') is null")).await;
    postgres
        .until("select count(*) >= 5 from pg_partition_tree('realtime.messages') where isleaf")
        .await;
    postgres.send(7).await;
    assert_eq!(postgres.text("select payload -> 'n' from realtime.messages").await, "7");
    assert_eq!(project.read("placement").await["connect"], Value::Null);
}

#[tokio::test]
async fn the_janitor_leaves_the_slot_of_a_tenant_whose_clients_have_just_lost_their_node() {
    let postgres = Postgres::start().await;
    let mut cluster = start_cluster(&["a"], "").await;
    let shop = add_shop(&cluster, &postgres, json!({})).await;
    let _listener = Listener::join(&shop.at("a")).await;
    cluster.stop_node("a", Signal::KILL).await;
    cluster.stop_member(1, Signal::KILL).await;
    postgres.run(&drop_partitions_but("")).await;

    cluster.start_members(&[1]).await;
    cluster.start_nodes(&["a"]).await;
    postgres
        .until("exists (select from pg_partition_tree('realtime.messages') where isleaf)")
        .await;
    postgres
        .until("not exists (select from pg_stat_activity where application_name ~ '^belfry')")
        .await;
    assert_eq!(postgres.text("select count(*) from pg_replication_slots").await, "1");
}

#[tokio::test]
async fn the_janitor_drops_a_slot_that_is_left_behind() {
    let postgres = Postgres::start().await;
    let mut cluster = start_cluster(&["a"], "janitor=100,node_down=3000").await;
    let shop = add_shop(&cluster, &postgres, json!({})).await;
    let _listener = Listener::join(&shop.at("a")).await;
    cluster.stop_node("a", Signal::KILL).await;
    assert_eq!(postgres.text("select count(*) from pg_replication_slots").await, "1");
    cluster.start_nodes(&["a"]).await;
    postgres.until("not exists (select from pg_replication_slots)").await;
}

#[tokio::test]
async fn a_worker_makes_partitions_again_that_are_dropped_under_it() {
    let postgres = Postgres::start().await;
    let project = Project::open(&postgres).await;
    let mut listener = Listener::join(&project.tenant).await;
    postgres.run(&drop_partitions_but("")).await;

    postgres
        .until("select count(*) >= 5 from pg_partition_tree('realtime.messages') where isleaf")
        .await;
    listener.expect_delivery(&postgres, 1).await;
}

fn drop_partitions_but(kept: &str) -> String {
    format!(
        "do $$ declare part regclass; begin
           for part in select relid from pg_partition_tree('realtime.messages')
                       where isleaf and relid::text <> '{kept}' loop
             execute format('drop table %s', part);
           end loop;
         end $$"
    )
}
