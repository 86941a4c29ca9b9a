//! Two clients who follow a [`super::Writer`]: one by its rows, and one by its broadcasts.

use serde_json::json;

use super::{ANN, Event, Subscriber, all_of, user};
use crate::connect::{Database, Listener, ROOM};
use crate::{Format, Tenant};

/// The numbers that a client has had, and the notice that has ended its join.
#[derive(Debug, Default, PartialEq)]
pub struct Received {
    pub numbers: Vec<u64>,
    pub notice: Option<String>,
}

pub struct Readers {
    subscriber: Subscriber,
    listener: Listener,
    pub rows: Received,
    pub broadcasts: Received,
}

impl Received {
    fn awaits(&self, number: u64) -> bool {
        self.notice.is_none() && self.numbers.last() < Some(&number)
    }
}

impl Readers {
    pub async fn join(tenant: &Tenant, database: &Database) -> Self {
        let bindings = [all_of("notes")];
        let mut subscriber =
            Subscriber::connect(tenant, database, Format::V2, user(ANN), &bindings).await;
        subscriber.join().await;
        let mut listener = Listener(tenant.connect_as(Format::V1).await);
        listener
            .0
            .join(ROOM, json!({"private": true, "broadcast": {"replication_ready": true}}))
            .await;
        let (rows, mut broadcasts) = (Received::default(), Received::default());
        let ready = loop {
            match listener.next().await {
                Ok(number) => broadcasts.numbers.push(number),
                Err(frame) => break frame,
            }
        };
        assert_eq!(ready.payload()["message"], "Replication connection established");
        Self { subscriber, listener, rows, broadcasts }
    }

    /// Until each has had this number or a later one, or a notice.
    pub async fn read_to(&mut self, number: u64) {
        while self.rows.awaits(number) {
            match self.subscriber.next().await {
                Event::Change(it) => {
                    self.rows.numbers.push(it.data["record"]["id"].as_u64().unwrap())
                }
                Event::Interrupted(text) => self.rows.notice = Some(text),
                other => panic!("{other:?} came after {:?}", self.rows),
            }
        }
        while self.broadcasts.awaits(number) {
            match self.listener.next().await {
                Ok(number) => self.broadcasts.numbers.push(number),
                Err(frame) => {
                    let text = frame.payload()["message"].as_str();
                    self.broadcasts.notice =
                        Some(text.unwrap_or_else(|| panic!("{frame:?}")).into());
                }
            }
        }
    }
}
