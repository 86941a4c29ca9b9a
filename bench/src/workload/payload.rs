//! The payload of a broadcast: 100 bytes of JSON that say which message they are.

pub(super) const LEN: usize = 100;
const OPENING: &[u8] = br#"{"data":""#;
const CLOSING: &[u8] = br#""}"#;
const PUBLISHER_AT: usize = OPENING.len();
const NUMBER_AT: usize = PUBLISHER_AT + 8;
const FILLER_AT: usize = NUMBER_AT + 8;

pub(super) type Payload = [u8; LEN];

#[derive(Clone, Copy)]
pub(super) struct MessageId {
    pub(super) publisher: usize,
    /// Counts that publisher's messages from zero.
    pub(super) number: u32,
}

impl MessageId {
    pub(super) fn payload(self) -> Payload {
        // The filler differs between messages, so that a splice of two cannot pass for one.
        let shift = self.publisher * 7 + self.number as usize;
        let mut payload: Payload = std::array::from_fn(|at| b'a' + ((at + shift) % 26) as u8);
        payload[..PUBLISHER_AT].copy_from_slice(OPENING);
        payload[PUBLISHER_AT..NUMBER_AT].copy_from_slice(&to_digits(self.publisher as u32));
        payload[NUMBER_AT..FILLER_AT].copy_from_slice(&to_digits(self.number));
        payload[LEN - CLOSING.len()..].copy_from_slice(CLOSING);
        payload
    }

    /// The message that a payload claims to be. Nothing is validated.
    pub(super) fn claimed_by(payload: &Payload) -> Self {
        Self {
            publisher: from_digits(&payload[PUBLISHER_AT..NUMBER_AT]) as usize,
            number: from_digits(&payload[NUMBER_AT..FILLER_AT]),
        }
    }
}

/// Four bits a character, from `0` to `?`: unlike hexadecimal, it is read without a branch.
fn to_digits(value: u32) -> [u8; 8] {
    std::array::from_fn(|at| b'0' | (value >> (28 - 4 * at)) as u8 & 0xf)
}

fn from_digits(digits: &[u8]) -> u32 {
    digits.iter().fold(0, |value, digit| value << 4 | u32::from(digit & 0xf))
}
