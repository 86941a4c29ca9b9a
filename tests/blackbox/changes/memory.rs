//! What one socket can make a node hold for its channels is a share of the memory budget.

use belfry_test_support::changes::{Subscriber, all_of, anon, filtered, furnish};
use belfry_test_support::connect::{Database, Postgres};
use belfry_test_support::{Ask, BYTES, Dev, Format, Frame, Tenant, numbered};
use serde_json::{Value, json};

const MB: usize = 1024 * 1024;

async fn start(postgres: &Postgres, timings: &str) -> (Dev, Tenant, Database) {
    let database = furnish(postgres).await;
    database
        .run(
            "create table items (id int primary key, body text); grant select on items to anon;
             alter publication supabase_realtime add table items",
        )
        .await;
    let timings = format!("subscribe_wait=20000,join=25000,policy_check=20000,{timings}");
    let dev = Dev::with_flags(&["--memory-budget-mb", "64", "--timings", &timings]).await;
    let tenant = dev.add_tenant("shop", postgres.fields(json!({}))).await;
    (dev, tenant, database)
}

#[tokio::test]
async fn a_socket_with_too_many_filters_is_refused_and_others_are_not() {
    let postgres = Postgres::start().await;
    let (dev, shop, database) = start(&postgres, "").await;
    let mut modest =
        Subscriber::connect(&shop, &database, Format::V2, anon(), &[all_of("items")]).await;
    modest.join().await;
    let before = dev.process.memory("VmRSS");

    let (mut pest, mut refusal) = (shop.connect().await, Value::Null);
    for join in 0..100 {
        let filter = |number: usize| {
            let values: Vec<_> = (0..100).map(|value| (number * 100 + value).to_string()).collect();
            filtered("items", &format!("id=in.({})", values.join(",")))
        };
        let config = json!({"postgres_changes": Vec::from_iter((0..1000).map(filter))});
        pest.send(json!(["1", "1", format!("realtime:{join}"), "phx_join", {"config": config}]))
            .await;
        refusal = loop {
            let payload = pest.next().await.payload().clone();
            if let Some(response) = payload.get("response") {
                break response["reason"].clone();
            }
        };
        if !refusal.is_null() {
            break;
        }
    }
    assert!(refusal.as_str().unwrap().contains("too much of the server's memory"), "{refusal}");
    assert!(dev.process.memory("VmRSS") < before + 64 * MB);
    database.run("insert into items values (1)").await;
    modest.expect_rows(&[1]).await;
}

#[tokio::test]
async fn joins_that_wait_hold_no_more_than_their_sockets_share() {
    let postgres = Postgres::start().await;
    let (dev, shop, database) = start(&postgres, "").await;
    let mut blocker = database.connect().await.unwrap();
    sqlx::raw_sql("begin; insert into items values (1)").execute(&mut blocker).await.unwrap();
    let (mut waiting, mut sender) = (shop.connect().await, shop.connect().await);
    for room in (0..20).map(|number| number.to_string()) {
        let config = json!({"postgres_changes": [all_of("items")]});
        waiting
            .send(json!(["1", "1", format!("realtime:{room}"), "phx_join", {"config": config}]))
            .await;
        sender.join(&room, json!({"broadcast": {"ack": true}})).await;
    }
    let before = dev.process.memory("VmRSS");
    for room in (0..120).map(|number| (number % 20).to_string()) {
        let reference = sender.push_binary(&room, BYTES, &numbered(0, MB)).await;
        sender.reply_to(&room, &reference).await;
    }
    assert!(dev.process.memory("VmRSS") < before + 64 * MB);

    sqlx::raw_sql("rollback").execute(&mut blocker).await.unwrap();
    let missed = "Messages were missed: too many came while the channel was joining";
    loop {
        if let Frame::Text(message) = waiting.next().await
            && message[4]["message"] == missed
        {
            break;
        }
    }
}

#[tokio::test]
async fn a_snapshot_must_fit_in_its_sockets_share() {
    let postgres = Postgres::start().await;
    let (_dev, shop, database) = start(&postgres, "").await;
    database.run("insert into items select generate_series(1, 10), repeat('x', 500000)").await;
    let live = json!({"event": "*", "schema": "public", "table": "items", "snapshot": true});
    let mut reader = Subscriber::connect(&shop, &database, Format::V2, anon(), &[live]).await;
    assert!(reader.try_snapshot().await.unwrap_err().contains("the snapshot is over 4 MiB"));
}

#[tokio::test]
async fn a_batch_has_a_bounded_number_of_private_topics_and_of_faults() {
    let dev = Dev::start().await;
    let send = async |messages: Vec<Value>| {
        dev.tenant.post("/api/broadcast").json(&json!({"messages": messages})).ask().await
    };
    let private = |topic: usize| json!({"topic": topic.to_string(), "event": "e", "payload": {}, "private": true});
    let answer = send((0..50_000).map(private).collect()).await;
    assert!(answer.assert_status(429).body.contains("1000 private topics"));

    let errors = send(vec![json!({}); 100_000]).await.assert_status(422).json();
    assert_eq!(errors["errors"]["messages"].as_array().unwrap().len(), 100);
}
