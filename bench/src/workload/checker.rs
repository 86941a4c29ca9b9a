//! Holds one room to the promise: every member but the sender gets each message once, intact and
//! in its publisher's order. Members are numbered from zero, publishers first.

use std::collections::VecDeque;
use std::time::Instant;

use anyhow::{Result, bail, ensure};

use super::payload::{MessageId, Payload};
use crate::wire::excerpt;

pub(super) struct Checker {
    members: usize,
    publishers: Vec<Publisher>,
    /// The number that each member is owed next by each publisher, member by member.
    owed: Vec<u32>,
}

#[derive(Default)]
struct Publisher {
    /// How many of its messages have reached everyone. `in_flight` holds the rest.
    completed: u32,
    in_flight: VecDeque<InFlight>,
}

struct InFlight {
    payload: Payload,
    sent_at: Instant,
    receivers_left: usize,
}

pub(super) struct Delivery {
    pub(super) publisher: usize,
    pub(super) sent_at: Instant,
    /// Whether everyone now has the message.
    pub(super) is_last: bool,
}

impl Checker {
    pub(super) fn new(publishers: usize, members: usize) -> Self {
        Self {
            members,
            publishers: (0..publishers).map(|_| Publisher::default()).collect(),
            owed: vec![0; members * publishers],
        }
    }

    /// Records a publisher's next message and returns its payload.
    pub(super) fn publish(&mut self, publisher: usize, sent_at: Instant) -> Payload {
        let source = &mut self.publishers[publisher];
        let number = source.completed + source.in_flight.len() as u32;
        let payload = MessageId { publisher, number }.payload();
        source.in_flight.push_back(InFlight { payload, sent_at, receivers_left: self.members - 1 });
        payload
    }

    #[inline]
    pub(super) fn receive(&mut self, member: usize, bytes: &[u8]) -> Result<Delivery> {
        let Ok(payload) = <&Payload>::try_from(bytes) else { bail!(corrupted(bytes)) };
        let MessageId { publisher, number } = MessageId::claimed_by(payload);
        let row = member * self.publishers.len();
        let Some(source) = self.publishers.get_mut(publisher) else { bail!(corrupted(bytes)) };
        ensure!(publisher != member, "publisher {publisher} got its own message {number}");

        let owed = &mut self.owed[row + publisher];
        ensure!(number >= *owed, "message {number} of publisher {publisher} arrived twice");
        let message = match source.in_flight.get_mut((number - source.completed) as usize) {
            Some(message) if message.payload == *payload => message,
            _ => bail!(corrupted(bytes)),
        };
        ensure!(
            number == *owed,
            "message {owed} of publisher {publisher} was lost or reordered: {number} came first"
        );

        *owed += 1;
        message.receivers_left -= 1;
        let delivery =
            Delivery { publisher, sent_at: message.sent_at, is_last: message.receivers_left == 0 };
        if delivery.is_last {
            // Each member gets messages in order, so the oldest is the first to complete.
            source.in_flight.pop_front();
            source.completed += 1;
        }
        Ok(delivery)
    }

    /// Fails if any message has yet to reach anyone.
    pub(super) fn expect_complete(&self) -> Result<()> {
        for (index, publisher) in self.publishers.iter().enumerate() {
            if let Some(oldest) = publisher.in_flight.front() {
                bail!(
                    "message {} of publisher {index} was lost: it never reached {} of {} receivers",
                    publisher.completed,
                    oldest.receivers_left,
                    self.members - 1,
                );
            }
        }
        Ok(())
    }
}

#[cold]
fn corrupted(bytes: &[u8]) -> String {
    format!("a corrupted payload, which nobody sent: {}", excerpt(bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One publisher has sent three messages, and member 1 has them all. Judges what member 2 got.
    fn judge(history: impl FnOnce([Payload; 3]) -> Vec<Payload>) -> Result<()> {
        let mut checker = Checker::new(1, 3);
        let sent = [(); 3].map(|()| checker.publish(0, Instant::now()));
        for payload in &sent {
            assert!(!checker.receive(1, payload).unwrap().is_last);
        }
        for payload in history(sent) {
            checker.receive(2, &payload)?;
        }
        checker.expect_complete()
    }

    #[track_caller]
    fn assert_fails<T>(result: Result<T>, reason: &str) {
        let error = result.err().unwrap().to_string();
        assert!(error.contains(reason), "{error}");
    }

    #[test]
    fn a_faithful_history_passes() {
        judge(Vec::from).unwrap();
    }

    #[test]
    fn a_lost_delivery_fails() {
        assert_fails(judge(|[a, _, c]| vec![a, c]), "message 1 of publisher 0 was lost");
    }

    #[test]
    fn a_lost_last_delivery_fails() {
        assert_fails(judge(|[a, b, _]| vec![a, b]), "never reached 1 of 2 receivers");
    }

    #[test]
    fn a_doubled_delivery_fails() {
        assert_fails(judge(|[a, b, c]| vec![a, b, c, c]), "message 2 of publisher 0 arrived twice");
    }

    #[test]
    fn a_reordered_delivery_fails() {
        assert_fails(judge(|[a, b, c]| vec![b, a, c]), "reordered: 1 came first");
    }

    #[test]
    fn any_corrupted_bit_fails() {
        for bit in 0..size_of::<Payload>() * 8 {
            let history = |[mut a, b, c]: [Payload; 3]| {
                a[bit / 8] ^= 1 << (bit % 8);
                vec![a, b, c]
            };
            assert_fails(judge(history), "corrupted");
        }
    }

    #[test]
    fn a_truncated_delivery_or_an_echo_fails() {
        let mut checker = Checker::new(1, 2);
        let payload = checker.publish(0, Instant::now());
        assert_fails(checker.receive(1, &payload[1..]), "corrupted");
        assert_fails(checker.receive(0, &payload), "its own message");
    }

    #[test]
    fn publishers_may_interleave() {
        let mut checker = Checker::new(2, 3);
        let [first, second] = [0, 1].map(|publisher| checker.publish(publisher, Instant::now()));
        for (member, payload) in [(2, second), (2, first), (1, first), (0, second)] {
            checker.receive(member, &payload).unwrap();
        }
        checker.expect_complete().unwrap();
    }
}
