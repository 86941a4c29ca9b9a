//! What goes over a socket. Tests write messages as 2.0.0 does, whatever the socket's format.

use std::fmt;

use serde_json::{Value, json};

/// The encodings of a binary frame's payload.
pub const BYTES: u8 = 0;
pub const JSON: u8 = 1;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    V1,
    V2,
}

impl Format {
    pub const BOTH: [Self; 2] = [Self::V1, Self::V2];

    pub fn vsn(self) -> &'static str {
        match self {
            Self::V1 => "1.0.0",
            Self::V2 => "2.0.0",
        }
    }

    /// A message as the server writes it.
    pub(crate) fn inbound(self, message: &Value) -> Value {
        match self {
            Self::V1 => json!({"ref": message[1], "topic": message[2], "event": message[3],
                               "payload": message[4]}),
            Self::V2 => message.clone(),
        }
    }

    /// A message as a client writes it.
    pub(crate) fn outbound(self, message: &Value) -> Value {
        let mut written = self.inbound(message);
        if self == Self::V1 {
            written["join_ref"] = message[0].clone();
        }
        written
    }
}

#[derive(PartialEq)]
pub enum Frame {
    Text(Value),
    Binary(Vec<u8>),
    Ping,
    Pong(Vec<u8>),
    Close(u16, String),
    /// The connection ended without a close frame.
    Gone(String),
}

impl Frame {
    pub fn reference(&self) -> &Value {
        self.field(1, "ref")
    }

    pub fn payload(&self) -> &Value {
        self.field(4, "payload")
    }

    /// The number in a broadcast of `numbered` bytes.
    pub fn number(&self) -> Option<usize> {
        let Self::Binary(frame) = self else { return None };
        let fields: usize = frame[1..4].iter().copied().map(usize::from).sum();
        Some(usize::from_be_bytes(*frame[5 + fields..].first_chunk()?))
    }

    /// Null if the frame is no message.
    fn field(&self, index: usize, key: &str) -> &Value {
        match self {
            Self::Text(message) => message.get(index).unwrap_or_else(|| &message[key]),
            _ => &Value::Null,
        }
    }
}

/// Cut short, since some frames are megabytes.
impl fmt::Debug for Frame {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Text(message) => write!(out, "{:.1000}", message.to_string()),
            Self::Binary(bytes) => {
                let start = &bytes[..bytes.len().min(100)];
                write!(out, "{} bytes: {}", bytes.len(), start.escape_ascii())
            }
            Self::Ping => write!(out, "a ping"),
            Self::Pong(bytes) => write!(out, "a pong of {}", bytes.escape_ascii()),
            Self::Close(code, reason) => write!(out, "a close with {code} {reason:?}"),
            Self::Gone(how) => write!(out, "the connection's end: {how}"),
        }
    }
}

/// A client's broadcast. `fields` are the join ref, ref, topic, event and metadata.
pub fn kind_3(fields: [&str; 5], encoding: u8, payload: &[u8]) -> Vec<u8> {
    binary(3, &fields, encoding, payload)
}

/// The server's broadcast, without metadata.
pub fn kind_4(topic: &str, event: &str, encoding: u8, payload: &[u8]) -> Frame {
    Frame::Binary(binary(4, &[topic, event, ""], encoding, payload))
}

/// A payload of `size` bytes that starts with its number.
pub fn numbered(number: usize, size: usize) -> Vec<u8> {
    let mut payload = vec![number as u8; size];
    payload[..size_of::<usize>()].copy_from_slice(&number.to_be_bytes());
    payload
}

fn binary(kind: u8, fields: &[&str], encoding: u8, payload: &[u8]) -> Vec<u8> {
    let lengths: Vec<u8> = fields.iter().map(|field| field.len().try_into().unwrap()).collect();
    [&[kind], &lengths[..], &[encoding], fields.concat().as_bytes(), payload].concat()
}
