//! The network fails between a client's node and that of the Changes worker.

use belfry_test_support::Format;
use belfry_test_support::changes::{
    ANN, BOB, Subscriber, TIMINGS, all_of, create_owned_table, furnish, user,
};
use belfry_test_support::cluster::{Cut, Manner, Party, Plan};
use belfry_test_support::connect::{Postgres, SHOP};
use serde_json::json;

/// So that only a connection's keepalive ends it.
const PATIENCE: &str = "peer_unheard=120000,peer_silent=120000,node_down=120000,feed_drop=120000";

#[tokio::test]
async fn a_new_token_that_cannot_reach_the_worker_is_a_gap_before_the_connection_ends() {
    let postgres = Postgres::start().await;
    let database = furnish(&postgres).await;
    create_owned_table(&database, "todos").await;
    let timings = format!("{TIMINGS},{PATIENCE},heartbeat=200,stream_silent=2000");
    let cluster =
        Plan::of(1, &["a", "c"]).variable("BELFRY_TIMINGS", timings).with_proxies().start().await;
    let tenant = cluster.add_tenant(SHOP, postgres.fields(json!({}))).await.at("a");
    let bindings = [all_of("todos")];
    let mut client =
        Subscriber::connect(&tenant, &database, Format::V2, user(ANN), &bindings).await;
    client.join().await;
    assert_eq!(cluster.placement(SHOP).await["changes"]["node"], "c");

    let broken_links = || {
        let logs = cluster.logs();
        logs.iter().map(|(_, log)| log.matches("no link to a peer").count()).sum::<usize>()
    };
    let before = broken_links();
    let (from, to) = (vec![Party::Node("a")], vec![Party::Node("c")]);
    cluster.network.cut(Cut { from, to, is_one_way: true, manner: Manner::Hold });
    client.renew(user(BOB)).await;
    database.run("insert into todos values (1, bob())").await;
    assert!(client.told().await.contains("the database's stream has stopped"));
    assert_eq!(broken_links(), before);
}
