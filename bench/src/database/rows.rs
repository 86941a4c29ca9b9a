//! Numbered rows: how they are written, and the check that each is read.

use std::ops::Range;

use anyhow::{Result, ensure};

use crate::wire::excerpt;
use crate::wire::phoenix::EVENT;

pub(super) const ROOM: &str = "rows";
pub(super) const PAYLOAD_LEN: usize = 100;
/// As Postgres prints `jsonb`. The key is `id`, or `realtime.send` would add one.
pub(super) const OPENING: &[u8] = br#"{"id": ""#;
const CLOSING: &[u8] = br#""}"#;
pub(super) const DIGITS: usize = PAYLOAD_LEN - OPENING.len() - CLOSING.len();
const SIGNIFICANT_DIGITS: usize = 10;
pub(super) const ZEROS: [u8; DIGITS - SIGNIFICANT_DIGITS] = [b'0'; _];

pub(super) fn insert(numbers: Range<usize>) -> String {
    format!(
        "insert into realtime.messages (topic, extension, event, private, payload)
         select '{ROOM}', 'broadcast', '{EVENT}', false, {} from generate_series({}, {} - 1) as n",
        payload("n"),
        numbers.start,
        numbers.end
    )
}

pub(super) fn send(number: usize) -> String {
    format!("select realtime.send({}, '{EVENT}', '{ROOM}', false)", payload(&number.to_string()))
}

/// The SQL for a row's payload, given the SQL for its number.
pub(super) fn payload(number: &str) -> String {
    format!("jsonb_build_object('id', lpad({number}::text, {DIGITS}, '0'))")
}

/// Accepts each row once and in order.
pub(super) struct Sequence {
    pub(super) next: usize,
}

impl Sequence {
    pub(super) fn accept(&mut self, payload: &[u8]) -> Result<()> {
        let number = self.next;
        let digits = payload.strip_prefix(OPENING).and_then(|rest| rest.strip_suffix(CLOSING));
        let is_due = digits.and_then(number_of) == Some(number);
        ensure!(is_due, "expected row {number}, got {}", excerpt(payload));
        self.next += 1;
        Ok(())
    }
}

/// The number that a payload's digits spell, if they are intact.
pub(super) fn number_of(digits: &[u8]) -> Option<usize> {
    let significant: [u8; SIGNIFICANT_DIGITS] = digits.strip_prefix(&ZEROS)?.try_into().ok()?;
    let push = |number, digit| Some(number * 10 + char::from(digit).to_digit(10)? as usize);
    significant.into_iter().try_fold(0, push)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_next_row_is_accepted() {
        let mut sequence = Sequence { next: 1 };
        let accepted = [11, 1, 1, 3, 2]
            .map(|n| sequence.accept(format!(r#"{{"id": "{n:090}"}}"#).as_bytes()).is_ok());
        assert_eq!(accepted, [false, true, false, false, true]);
    }
}
