//! A client on a private channel, which hears numbered broadcasts from the database.

use serde_json::{Value, json};

use super::{Database, ROOM};
use crate::{Format, Frame, Socket, Tenant, eventually};

pub const MISSED: &str =
    "Messages were missed: the database's stream could not go on from where it stopped";

pub fn private() -> Value {
    json!({"private": true})
}

pub struct Listener(pub Socket);

impl Listener {
    /// Returns once it has been told that the stream flows.
    pub async fn join(tenant: &Tenant) -> Self {
        Self::try_join(tenant).await.unwrap()
    }

    /// The error is the refusal, or what the channel was told instead.
    pub async fn try_join(tenant: &Tenant) -> Result<Self, String> {
        // In this format every broadcast is text.
        let mut socket = tenant.connect_as(Format::V1).await;
        let config = json!({"private": true, "broadcast": {"replication_ready": true}});
        socket.try_join(ROOM, json!({"config": config})).await?;
        let frame = socket.next().await;
        match frame.payload()["message"].as_str() {
            Some("Replication connection established") => Ok(Self(socket)),
            Some(other) => Err(other.into()),
            None => Err(format!("{frame:?}")),
        }
    }

    /// The error is whatever else came next.
    pub async fn next(&mut self) -> Result<u64, Frame> {
        let frame = self.0.next().await;
        frame.payload()["payload"]["n"].as_u64().ok_or(frame)
    }

    pub async fn hear(&mut self, number: u64) {
        assert_eq!(self.next().await, Ok(number));
    }

    pub async fn expect_delivery(&mut self, database: &Database, number: u64) {
        database.send(number).await;
        self.hear(number).await;
    }
}

/// Joins again and again, as a client would, until a broadcast from the database arrives.
pub async fn until_delivered(tenant: &Tenant, database: &Database) {
    eventually("a broadcast from the database", async || {
        let (mut listener, number) = (Listener::try_join(tenant).await?, rand::random::<u32>());
        database.send(number.into()).await;
        // Rows from before the join may still be on their way.
        while listener.next().await.map_err(|frame| format!("{frame:?}"))? != u64::from(number) {}
        Ok::<_, String>(())
    })
    .await;
}
