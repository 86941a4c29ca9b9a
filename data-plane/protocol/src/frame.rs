//! Writes WebSocket frames, header included, so that one encoding serves every subscriber.

use tungstenite::protocol::frame::FrameHeader;
use tungstenite::protocol::frame::coding::{Control, Data, OpCode};

pub const TEXT: OpCode = OpCode::Data(Data::Text);
pub(crate) const BINARY: OpCode = OpCode::Data(Data::Binary);
pub const PING: OpCode = OpCode::Control(Control::Ping);
pub const PONG: OpCode = OpCode::Control(Control::Pong);
pub(crate) const CLOSE: OpCode = OpCode::Control(Control::Close);

/// Of a frame that the server sends, which has no mask.
const MAX_HEADER_BYTES: usize = 10;

/// Appends one frame whose payload is `parts`, joined.
pub fn append(out: &mut Vec<u8>, opcode: OpCode, parts: &[&[u8]]) {
    append_start(out, opcode, parts, 0);
}

/// Appends the start of a frame whose payload goes on for `rest` more bytes.
pub fn append_start(out: &mut Vec<u8>, opcode: OpCode, parts: &[&[u8]], rest: usize) {
    let length: usize = parts.iter().map(|part| part.len()).sum();
    out.reserve(MAX_HEADER_BYTES + length);
    FrameHeader { opcode, ..FrameHeader::default() }
        .format((length + rest) as u64, out)
        .expect("a Vec takes any write");
    for part in parts {
        out.extend_from_slice(part);
    }
}

pub fn single(opcode: OpCode, parts: &[&[u8]]) -> Vec<u8> {
    let mut frame = Vec::new();
    append(&mut frame, opcode, parts);
    frame
}
