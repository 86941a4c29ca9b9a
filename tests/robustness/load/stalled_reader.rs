//! A client that stops reading a channel of its own, while more is sent there than a node will hold.

use belfry_test_support::{Ask, Frame, Socket, Tenant, eventually};
use serde_json::json;

use crate::history::Event;

const MESSAGE_BYTES: usize = 2_000_000;
const MESSAGES: usize = 13;

pub(crate) struct StalledReader(Socket);

impl StalledReader {
    pub(crate) async fn flood(tenant: &Tenant) -> Self {
        let mut socket = tenant.connect_narrow().await;
        socket.join("flood", json!({})).await;
        for _ in 0..MESSAGES {
            eventually("room for a broadcast", async || {
                let request = tenant.post("/api/broadcast/flood/events/blob");
                let request = request.header("content-type", "application/octet-stream");
                let answer = request.body(vec![0; MESSAGE_BYTES]).ask().await;
                if answer.status == 202 { Ok(()) } else { Err(answer) }
            })
            .await;
        }
        Self(socket)
    }

    pub(crate) async fn resume(mut self) -> Event {
        let mut count = 0;
        while count < MESSAGES && matches!(self.0.next().await, Frame::Binary(_)) {
            count += 1;
        }
        Event::Resumed { kept_bytes: count * MESSAGE_BYTES }
    }
}
