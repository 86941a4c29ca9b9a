//! What the unit tests of the data plane's crates share.

#![allow(clippy::unwrap_used)]

use std::io::Cursor;

use proptest::test_runner::{Config, RngSeed};
use serde_json::Value;
use tungstenite::protocol::Role;
use tungstenite::{Message, WebSocket};

pub fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), ..Config::default() }
}

pub fn vectors() -> Value {
    serde_json::from_str(include_str!("../../../tests/vectors/websocket.json")).unwrap()
}

/// The cases of one section, each with its name.
pub fn cases(section: &str) -> Vec<(String, Value)> {
    let cases = vectors()[section].as_array().unwrap().clone();
    assert!(!cases.is_empty());
    cases.into_iter().map(|case| (case["name"].to_string(), case)).collect()
}

#[derive(Clone, Debug, PartialEq)]
pub enum Received {
    Text(Value),
    Binary(Vec<u8>),
}

impl From<Message> for Received {
    fn from(message: Message) -> Self {
        match message {
            Message::Text(text) => Self::Text(serde_json::from_str(&text).unwrap()),
            other => Self::Binary(other.into_data().into()),
        }
    }
}

/// The messages that a real WebSocket client reads from `frames`.
pub fn received(frames: &[u8]) -> Vec<Received> {
    let mut client = WebSocket::from_raw_socket(Cursor::new(frames.to_vec()), Role::Client, None);
    std::iter::from_fn(|| client.read().ok().map(Received::from)).collect()
}
