//! However its bytes are cut into reads, a client's messages are those that tungstenite finds.

use std::io::{self, Read, Write};

use belfry_protocol::decoder::{Decoder, Incoming, Message};
use tungstenite::protocol::Role;
use tungstenite::{Message as Theirs, WebSocket};

use crate::Target;

/// The first byte is the size of a read, less one.
pub(crate) const FRAMES: Target = Target {
    name: "frames",
    check,
    seeds: &[
        b"\x02\x81\x82\x01\x02\x03\x04ik\x88\x82\0\0\0\0\x03\xe8",
        b"\x00\x01\x81\0\0\0\0\xc3\x89\x80\0\0\0\0\x80\x81\0\0\0\0\xa9",
        b"\xff\x82\xfe\0\x01\0\0\0\0a\x8a\x80\0\0\0\0\x82\xff\0\0\0\0\0\0\0\x01\0\0\0\0b",
    ],
};

fn check(input: &[u8]) {
    let Some((&size, bytes)) = input.split_first() else { return };
    let mut reference = WebSocket::from_raw_socket(Replayed(bytes), Role::Server, None);
    let expected = std::iter::from_fn(|| reference.read().ok().filter(|it| !it.is_close()));
    let expected: Vec<_> = expected.filter(|it| it.is_text() || it.is_binary()).collect();
    assert_eq!(decode(bytes.chunks(usize::from(size) + 1)), expected);
}

fn decode<'a>(reads: impl Iterator<Item = &'a [u8]>) -> Vec<Theirs> {
    let (mut decoder, mut messages) = (Decoder::default(), Vec::new());
    for read in reads {
        decoder.feed(read);
        while let Some(incoming) = decoder.next_incoming().transpose() {
            match incoming {
                Ok(Incoming::Message(Message::Text(text))) => messages.push(text.into()),
                Ok(Incoming::Message(Message::Binary(bytes))) => messages.push(bytes.into()),
                Ok(Incoming::Ping(_) | Incoming::Pong) => {}
                Err(_) => return messages,
            }
        }
    }
    messages
}

/// A connection on which these bytes arrive, and whose pongs go nowhere.
struct Replayed<'a>(&'a [u8]);

impl Read for Replayed<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl Write for Replayed<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
