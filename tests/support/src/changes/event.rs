//! What a channel with bindings can be sent.

use std::fmt;

use serde_json::{Value, json};

#[derive(Debug, PartialEq)]
pub enum Event {
    Change(Change),
    /// "Subscribed to PostgreSQL".
    Subscribed,
    /// "Snapshot complete".
    SnapshotComplete,
    /// An error of the extension `postgres_changes`, after which the channel stays.
    Failed(String),
    /// The channel is dropped in the way that makes clients rejoin.
    Interrupted(String),
}

#[derive(PartialEq)]
pub struct Change {
    pub ids: Vec<u64>,
    pub data: Value,
    /// The whole frame, with every digit.
    pub text: String,
}

impl Change {
    /// The type, the records, and the errors if there are any.
    pub fn gist(&self) -> Value {
        let mut gist = self.data.as_object().unwrap().clone();
        gist.retain(|key, value| match key.as_str() {
            "errors" => !value.is_null(),
            key => ["type", "record", "old_record"].contains(&key),
        });
        gist.into()
    }

    pub fn column_names(&self) -> Vec<&str> {
        let columns = self.data["columns"].as_array().unwrap();
        columns.iter().map(|column| column["name"].as_str().unwrap()).collect()
    }
}

/// Cut short, since some changes are large.
impl fmt::Debug for Change {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{:.1000}", self.text)
    }
}

pub fn insert(record: Value) -> Value {
    json!({"type": "INSERT", "record": record})
}

pub fn update(old_record: Value, record: Value) -> Value {
    json!({"type": "UPDATE", "old_record": old_record, "record": record})
}

pub fn delete(old_record: Value) -> Value {
    json!({"type": "DELETE", "old_record": old_record})
}
