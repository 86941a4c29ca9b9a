//! More than the links between nodes hold at once.

use std::cell::Cell;
use std::time::Duration;

use futures_util::future::join_all;
use serde_json::json;
use tokio::time::sleep;

use super::support::Plan;
use crate::support::{BYTES, Socket, numbered};

const MB: usize = 1024 * 1024;

#[tokio::test]
async fn a_flood_arrives_whole_and_in_order_on_every_node() {
    const COUNT: usize = 20_000;
    // Mostly small, to fill batches, and now and then larger than one.
    let size = |number: usize| if number % 2000 == 1999 { 2 * MB } else { 200 };
    let cluster = Plan::of(1, &["a", "b", "c", "d"]).start().await;
    let shop = cluster.add_tenant("shop", json!({})).await;
    let mut readers = Vec::new();
    for node in ["b", "c", "d"] {
        readers.push(shop.at(node).joined("room", json!({})).await);
    }
    let mut publisher = shop.at("a").joined("room", json!({})).await;

    let publishing = async {
        for number in 0..COUNT {
            publisher.push_binary("room", BYTES, &numbered(number, size(number))).await;
            // The readers share this thread, and must not be starved into slowness.
            tokio::task::yield_now().await;
        }
    };
    let reading = async |mut reader: Socket| {
        for number in 0..COUNT {
            reader.hear_numbered("room", number, size(number)).await;
        }
        reader.expect_quiet().await;
    };
    tokio::join!(publishing, join_all(readers.into_iter().map(reading)));
}

#[tokio::test]
async fn a_slow_reader_on_another_node_slows_its_publisher_and_loses_nothing() {
    const SIZE: usize = 64 * 1024;
    const COUNT: usize = 160 * MB / SIZE;
    const OUTBOX: usize = 16 * MB;
    let cluster = Plan::of(1, &["a", "c"]).timings("stalled_reader=10000").start().await;
    let shop = cluster.add_tenant("shop", json!({})).await;
    let mut reader = shop.at("c").connect_narrow().await;
    reader.join("room", json!({})).await;
    let mut publisher = shop.at("a").joined("room", json!({})).await;

    let sent = Cell::new(0);
    let publishing = async {
        for number in 0..COUNT {
            publisher.push_binary("room", BYTES, &numbered(number, SIZE)).await;
            sent.set(number + 1);
        }
    };
    let reading = async {
        // It dawdles until it has read this many messages from behind a full outbox.
        let mut slow_reads = 150;
        for number in 0..COUNT {
            reader.hear_numbered("room", number, SIZE).await;
            let lead = sent.get().saturating_sub(number) * SIZE;
            assert!(lead < 5 * OUTBOX, "the publisher is {lead} bytes ahead");
            if slow_reads > 0 {
                slow_reads -= usize::from(lead > OUTBOX);
                sleep(Duration::from_millis(20)).await;
            }
        }
        assert_eq!(slow_reads, 0, "the outbox was never full");
    };
    tokio::join!(publishing, reading);
    reader.expect_quiet().await;
}
