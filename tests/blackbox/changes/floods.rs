//! Many changes at once arrive whole and in order, in bounded memory.

use std::time::Duration;

use belfry_test_support::changes::{
    ANN, CHANNEL, Event, Stage, Subscriber, all_of, anon, filtered, user,
};
use belfry_test_support::connect::SHOP;
use belfry_test_support::{Ask, eventually};
use serde_json::json;
use tokio::time::sleep;

use super::versions::OWNER;

/// The next frame is the change of this row, or else a reply. Parsing would slow the reader down.
async fn is_next_the_row(subscriber: &mut Subscriber, id: u64) -> bool {
    let text = subscriber.socket.next_text("a change").await;
    let is_row = text.contains(&format!("\"row {id}\""));
    assert!(is_row || text.contains("phx_reply"), "expected row {id}, but got {text}");
    is_row
}

/// A node judges all its tenants' rates at once, so a new tenant's refusal shows that it has.
async fn until_rates_are_judged(stage: &Stage) {
    let gauge = stage.project.dev.add_tenant("gauge", json!({"max_events_per_second": 1})).await;
    eventually("a rate to trip", async || {
        let answer = gauge.post("/api/broadcast/room/events/e").ask().await;
        if answer.status == 429 { Ok(()) } else { Err(answer) }
    })
    .await;
}

#[tokio::test]
async fn a_bulk_update_arrives_whole_and_in_order_whatever_the_tenants_rate() {
    const COUNT: u64 = 10_000;
    let stage = Stage::with(json!({}), "rate_tick=100").await;
    stage.project.dev.admin.update(SHOP, json!({"max_events_per_second": 100})).await;
    stage.owned_table("todos", OWNER).await;
    stage.run(&format!("insert into todos select generate_series(1, {COUNT}), ann()")).await;
    let mut ann = stage.watch(user(ANN), "todos").await;

    stage.run("update todos set body = 'row ' || id").await;
    for id in 1..=COUNT {
        assert!(is_next_the_row(&mut ann, id).await);
    }
    until_rates_are_judged(&stage).await;
    stage.run("insert into todos values (0, ann())").await;
    ann.expect_rows(&[0]).await;
}

#[tokio::test]
async fn heartbeat_replies_overtake_a_flood_for_a_slow_reader() {
    const COUNT: u64 = 100_000;
    /// While the server's queue builds up, the reader takes at most 2,500 a second.
    const SLOW: u64 = 10_000;
    /// About twice what the kernel holds between the two.
    const IN_FLIGHT: u64 = 3000;
    let stage = Stage::start().await;
    stage.table("events", "id int primary key, body text").await;
    let mut reader = stage.client(anon(), &[all_of("events")]).await;
    reader.socket = stage.project.tenant.connect_narrow().await;
    reader.join().await;

    let insert =
        format!("insert into events select n, 'row ' || n from generate_series(1, {COUNT}) n");
    stage.run(&insert).await;
    let mut asked_at = None;
    for id in 1..=COUNT {
        while !is_next_the_row(&mut reader, id).await {
            asked_at.take().expect("a reply came to no heartbeat");
        }
        match asked_at {
            Some(at) => assert!(id - at < IN_FLIGHT, "the heartbeat at {at} has no reply"),
            // At full speed a count of rows would only measure the scheduler.
            None if id < SLOW && id % 2500 == 1 => {
                reader.socket.send(json!([null, "beat", "phoenix", "heartbeat", {}])).await;
                asked_at = Some(id);
            }
            None => {}
        }
        if id < SLOW && id % 25 == 0 {
            sleep(Duration::from_millis(10)).await;
        }
    }
    reader.socket.drain().await;
    reader.socket.leave(CHANNEL).await;
}

#[tokio::test]
async fn renewing_the_token_under_load_loses_and_doubles_nothing() {
    const COUNT: u64 = 200;
    let stage = Stage::start().await;
    stage.owned_table("todos", OWNER).await;
    let mut ann = stage.watch(user(ANN), "todos").await;

    let writes = format!(
        "do $$ begin for n in 1..{COUNT} loop
           insert into todos values (n, ann()), (-n, bob()); commit; perform pg_sleep(0.01);
         end loop; end $$"
    );
    let reading = async {
        let (mut last, mut is_renewing) = (0, false);
        while last < COUNT || is_renewing {
            if !is_renewing && last % 10 == 1 {
                ann.renew(
                    json!({"role": "authenticated", "sub": ANN, "jti": rand::random::<u32>()}),
                )
                .await;
                is_renewing = true;
            }
            match ann.next().await {
                Event::Change(change) if change.data["record"]["id"] == last + 1 => last += 1,
                Event::Subscribed if is_renewing => is_renewing = false,
                other => panic!("after row {last} came {other:?}"),
            }
        }
    };
    tokio::join!(stage.run(&writes), reading);
    ann.expect(&[]).await;
}

#[tokio::test]
#[ignore = "takes minutes; tests/run --all has it"]
async fn a_transaction_of_a_million_rows_streams_through_in_bounded_memory() {
    const MB: usize = 1_000_000;
    const COUNT: u64 = 1_000_000;
    /// The reader is sent one row in this many.
    const STEP: usize = 50;
    let stage = Stage::start().await;
    stage.table("events", "id int primary key, part int, body text, padding text").await;
    stage.protect("events", "part >= 0").await;
    let mut reader = stage.subscribe(anon(), &[filtered("events", "part=eq.0")]).await;
    let belfry = &stage.project.dev.process;
    let before = belfry.memory("VmRSS");

    // The padding alone is more than the limit.
    stage
        .run(&format!(
            "insert into events
             select n, n % {STEP}, 'row ' || n, repeat('x', 220) from generate_series(1, {COUNT}) n"
        ))
        .await;
    for id in (0..=COUNT).step_by(STEP).skip(1) {
        assert!(is_next_the_row(&mut reader, id).await);
    }
    reader.expect(&[]).await;

    let growth = belfry.memory("VmHWM") - before;
    println!("the server grew by {} MB", growth / MB);
    assert!(growth < 200 * MB);
}
