//! The server's memory stays bounded, whatever a reader does. It is read from `/proc`.

use belfry_test_support::{BYTES, Dev, Frame, Socket, numbered};
use serde_json::json;

const MB: usize = 1_000_000;
const SIZE: usize = 100_000;
const COUNT: usize = 300 * MB / SIZE;

#[tokio::test]
async fn a_reader_that_stalls_through_300_mb_is_closed_and_costs_the_others_nothing() {
    let dev = Dev::start().await;
    let mut stalled = dev.tenant.joined("room", json!({})).await;
    let ann = dev.tenant.joined("room", json!({})).await;
    let bob = dev.tenant.joined("room", json!({})).await;
    let mut publisher = dev.tenant.joined("room", json!({})).await;
    let before = dev.process.memory("VmRSS");

    let publishing = async {
        for number in 0..COUNT {
            publisher.push_binary("room", BYTES, &numbered(number, SIZE)).await;
            // The readers share this thread, and must not be starved into slowness.
            tokio::task::yield_now().await;
        }
    };
    let reading = async |mut reader: Socket| {
        for number in 0..COUNT {
            reader.hear_numbered("room", number, SIZE).await;
        }
        reader.expect_quiet().await;
    };
    tokio::join!(publishing, reading(ann), reading(bob));

    let growth = dev.process.memory("VmHWM") - before;
    println!("the server grew by {} MB", growth / MB);
    assert!(growth < 100 * MB);

    let (_, end) = stalled.skip_numbered().await;
    assert!(matches!(&end, Frame::Close(1013, reason) if !reason.is_empty()), "{end:?}");
}
