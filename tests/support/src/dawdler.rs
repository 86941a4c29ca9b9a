//! A publisher that floods the topic `room`, and a reader that is slow but steady.

use std::cell::Cell;
use std::time::Duration;

use tokio::time::sleep;

use crate::{BYTES, Socket, numbered};

const OUTBOX: usize = 16 * 1024 * 1024;
const SIZE: usize = 64 * 1024;

/// Sizes are in outboxes.
pub struct Dawdler {
    pub total: usize,
    /// The publisher must never get this far ahead.
    pub max_lead: usize,
    /// It dawdles until it has read this many messages from behind a full outbox.
    pub slow_reads: usize,
}

impl Dawdler {
    pub async fn expect_all(mut self, mut publisher: Socket, mut reader: Socket) {
        let (count, sent) = (self.total * OUTBOX / SIZE, Cell::new(0));
        let publishing = async {
            for number in 0..count {
                publisher.push_binary("room", BYTES, &numbered(number, SIZE)).await;
                sent.set(number + 1);
            }
        };
        let reading = async {
            for number in 0..count {
                reader.hear_numbered("room", number, SIZE).await;
                let lead = sent.get().saturating_sub(number) * SIZE;
                assert!(lead < self.max_lead * OUTBOX, "the publisher is {lead} bytes ahead");
                if self.slow_reads > 0 {
                    self.slow_reads -= usize::from(lead > OUTBOX);
                    sleep(Duration::from_millis(20)).await;
                }
            }
            assert_eq!(self.slow_reads, 0, "the outbox was never full");
        };
        tokio::join!(publishing, reading);
        reader.expect_quiet().await;
    }
}
