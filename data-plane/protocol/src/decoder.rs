//! Turns the bytes that a client sends into WebSocket messages, without I/O.
//!
//! tungstenite parses the headers. Its own reader is not used, because that keeps a buffer the size
//! of the largest message a socket ever sent. This one holds no memory between messages.

use std::io::Cursor;

use tungstenite::protocol::frame::FrameHeader;
use tungstenite::protocol::frame::coding::{CloseCode, Control, Data, OpCode};

use crate::Close;

const MAX_MESSAGE_BYTES: usize = 5_000_000;
const MAX_CONTROL_BYTES: u64 = 125;

/// A whole WebSocket message.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Message<'a> {
    Text(&'a str),
    Binary(&'a [u8]),
}

#[derive(Debug, PartialEq)]
pub enum Incoming<'a> {
    Message(Message<'a>),
    Ping(&'a [u8]),
    Pong,
}

#[derive(Default)]
pub struct Decoder {
    buffer: Vec<u8>,
    /// Where the next frame starts in `buffer`.
    start: usize,
    /// The kind of a fragmented message that is under way.
    fragmented: Option<Data>,
    fragments: Vec<u8>,
}

impl Decoder {
    pub fn feed(&mut self, bytes: &[u8]) {
        self.buffer.extend_from_slice(bytes);
    }

    pub fn held_bytes(&self) -> usize {
        self.buffer.len() + self.fragments.len()
    }

    /// `None` until more is fed. An error, and a close from the client, say how to close.
    pub fn next_incoming(&mut self) -> Result<Option<Incoming<'_>>, Close> {
        if self.fragmented.is_none() {
            self.fragments = Vec::new();
        }
        loop {
            let Some((header, payload)) = self.next_frame()? else {
                if self.start > 0 {
                    self.buffer = self.buffer[std::mem::take(&mut self.start)..].to_vec();
                }
                return Ok(None);
            };
            let kind = match (header.opcode, self.fragmented) {
                (OpCode::Control(control), _) => {
                    return control_frame(control, &self.buffer[payload]);
                }
                (OpCode::Data(kind @ (Data::Text | Data::Binary)), None) if header.is_final => {
                    return message(kind, &self.buffer[payload]);
                }
                (OpCode::Data(kind @ (Data::Text | Data::Binary)), None)
                | (OpCode::Data(Data::Continue), Some(kind)) => kind,
                _ => return Err(Close::Violation("Unexpected kind of frame")),
            };
            self.fragments.extend_from_slice(&self.buffer[payload]);
            self.fragmented = (!header.is_final).then_some(kind);
            if header.is_final {
                return message(kind, &self.fragments);
            }
        }
    }

    /// Takes one whole frame and unmasks its payload in place. Its header is judged at once, so an
    /// oversized one is refused before it is read.
    fn next_frame(&mut self) -> Result<Option<(FrameHeader, std::ops::Range<usize>)>, Close> {
        let mut cursor = Cursor::new(&self.buffer[self.start..]);
        let parsed =
            FrameHeader::parse(&mut cursor).map_err(|_| Close::Violation("Unknown opcode"))?;
        let Some((header, length)) = parsed else { return Ok(None) };
        let mask = header.mask.ok_or(Close::Violation("A client's frames must be masked"))?;
        if header.rsv1 || header.rsv2 || header.rsv3 {
            return Err(Close::Violation("No extension was negotiated"));
        }
        match header.opcode {
            OpCode::Control(_) if !header.is_final || length > MAX_CONTROL_BYTES => {
                return Err(Close::Violation("A control frame must be short and whole"));
            }
            OpCode::Data(_) if length > (MAX_MESSAGE_BYTES - self.fragments.len()) as u64 => {
                return Err(Close::TooLarge);
            }
            _ => {}
        }
        let from = self.start + cursor.position() as usize;
        let range = from..from + length as usize;
        let Some(payload) = self.buffer.get_mut(range.clone()) else { return Ok(None) };
        let (words, tail) = payload.as_chunks_mut::<4>();
        for word in words {
            *word = (u32::from_ne_bytes(*word) ^ u32::from_ne_bytes(mask)).to_ne_bytes();
        }
        tail.iter_mut().zip(mask).for_each(|(byte, mask)| *byte ^= mask);
        self.start = range.end;
        Ok(Some((header, range)))
    }
}

fn message(kind: Data, payload: &[u8]) -> Result<Option<Incoming<'_>>, Close> {
    Ok(Some(Incoming::Message(match kind {
        Data::Text => Message::Text(str::from_utf8(payload).map_err(|_| Close::NotUtf8)?),
        _ => Message::Binary(payload),
    })))
}

fn control_frame(control: Control, payload: &[u8]) -> Result<Option<Incoming<'_>>, Close> {
    match (control, payload.first_chunk().map(|&code| u16::from_be_bytes(code))) {
        (Control::Ping, _) => Ok(Some(Incoming::Ping(payload))),
        (Control::Pong, _) => Ok(Some(Incoming::Pong)),
        (Control::Close, None) if payload.is_empty() => Err(Close::Echo(None)),
        (Control::Close, Some(code)) if CloseCode::from(code).is_allowed() => {
            Err(Close::Echo(Some(code)))
        }
        _ => Err(Close::Violation("Unknown close code")),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use tungstenite::protocol::frame::Frame;

    use super::*;
    use belfry_testing::seeded;

    /// As tungstenite writes it for a client.
    fn wire(mut frame: Frame) -> Vec<u8> {
        frame.header_mut().mask = Some([1, 22, 133, 244]);
        let mut bytes = Vec::new();
        frame.format(&mut bytes).unwrap();
        bytes
    }

    fn data(kind: Data, payload: &[u8], is_final: bool) -> Vec<u8> {
        wire(Frame::message(payload.to_vec(), OpCode::Data(kind), is_final))
    }

    fn refusal(bytes: &[u8]) -> Option<Close> {
        let mut decoder = Decoder::default();
        decoder.feed(bytes);
        decoder.next_incoming().err()
    }

    #[test]
    fn the_size_limit_counts_all_fragments_and_needs_only_a_header() {
        let half = vec![0; MAX_MESSAGE_BYTES / 2];
        let first = data(Data::Binary, &half, false);
        assert_eq!(refusal(&[first.clone(), data(Data::Continue, &half, true)].concat()), None);
        let one_more = data(Data::Continue, &[&half[..], &[0]].concat(), true);
        assert_eq!(refusal(&[&first, &one_more[..14]].concat()), Some(Close::TooLarge));
        assert_eq!(
            refusal(&[[0x82, 0xff].as_slice(), &[0xff; 12]].concat()),
            Some(Close::TooLarge)
        );
    }

    #[test]
    fn violations_of_the_protocol_close_the_socket() {
        for bytes in [
            vec![0x81, 0x00],
            vec![0xc1, 0x80, 0, 0, 0, 0],
            vec![0x83, 0x80, 0, 0, 0, 0],
            vec![0x09, 0x80, 0, 0, 0, 0],
            vec![0x88, 0x81, 0, 0, 0, 0, 3],
            vec![0x88, 0x82, 0, 0, 0, 0, 0x03, 0xed],
            wire(Frame::ping(vec![0; 126])),
            data(Data::Continue, b"a", true),
            [data(Data::Text, b"a", false), data(Data::Text, b"b", true)].concat(),
        ] {
            assert!(matches!(refusal(&bytes), Some(Close::Violation(_))), "{bytes:?}");
        }
        assert_eq!(refusal(&data(Data::Text, &[0xff], true)), Some(Close::NotUtf8));
        assert_eq!(refusal(&wire(Frame::close(None))), Some(Close::Echo(None)));
        assert_eq!(refusal(&[0x88, 0x82, 0, 0, 0, 0, 0x03, 0xe8]), Some(Close::Echo(Some(1000))));
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn messages_survive_any_fragments_and_reads(
            texts in prop::collection::vec("\\PC{1,200}", 1..5),
            fragment_bytes in 1..400_usize,
            read_bytes in 1..400_usize,
        ) {
            let (mut bytes, mut pings) = (Vec::new(), 0);
            for text in &texts {
                let fragments: Vec<_> = text.as_bytes().chunks(fragment_bytes).collect();
                for (index, fragment) in fragments.iter().enumerate() {
                    let kind = if index == 0 { Data::Text } else { Data::Continue };
                    bytes.extend(data(kind, fragment, index + 1 == fragments.len()));
                    bytes.extend(wire(Frame::ping(&b"hi"[..])));
                    pings += 1;
                }
            }
            let (mut decoder, mut decoded) = (Decoder::default(), Vec::new());
            for read in bytes.chunks(read_bytes) {
                decoder.feed(read);
                while let Some(incoming) = decoder.next_incoming().unwrap() {
                    match incoming {
                        Incoming::Message(Message::Text(text)) => decoded.push(text.to_owned()),
                        other => {
                            prop_assert_eq!(other, Incoming::Ping(b"hi"));
                            pings -= 1;
                        }
                    }
                }
            }
            prop_assert_eq!((decoded, pings), (texts, 0));
            prop_assert_eq!(decoder.buffer.capacity() + decoder.fragments.capacity(), 0);
        }
    }
}
