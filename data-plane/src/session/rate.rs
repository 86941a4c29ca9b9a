//! A socket's part in its tenant's rates, and its own limit on events.

use std::time::Duration;

use belfry_accounting::{Rate, Sender};
use belfry_protocol::Interruption;
use tokio::time::Instant;

use super::{Session, Token};

/// Counts events in a fixed window that starts with the first.
#[derive(Default)]
pub(super) struct FixedWindow(Option<(Instant, u64)>);

impl FixedWindow {
    /// Returns how many there have been, with this one.
    pub(super) fn count(&mut self, length: Duration) -> u64 {
        self.0.take_if(|(start, _)| start.elapsed() >= length);
        let (_, events) = self.0.get_or_insert_with(|| (Instant::now(), 0));
        *events += 1;
        *events
    }
}

impl Session {
    /// Whose share of the tenant's rates a channel with this token uses.
    pub(super) fn sender(&self, token: Option<&Token>) -> Sender {
        match token.and_then(|token| token.sub.as_deref()) {
            Some(sub) => Sender::named(sub),
            None => Sender::Anonymous(self.connection.id.number()),
        }
    }

    /// Counts a broadcast or a presence event of this socket's.
    pub(super) fn is_over_own_rate(&mut self) -> bool {
        let Some(limit) = self.tenant.max_client_events_per_second() else { return false };
        let is_over = self.own_events.count(Duration::from_secs(1)) > limit;
        self.tenant.usage.note_limit_if(is_over, "max_client_events_per_second")
    }

    /// Tells the channels that have used up the event rate, also if they have since fallen silent.
    pub(super) fn interrupt_senders_over_rate(&mut self) {
        let over = self.channels.iter().filter(|(_, channel)| {
            channel.has_broadcast
                && self.tenant.usage.is_over(Rate::Events, self.sender(Some(&channel.token)))
        });
        for topic in Vec::from_iter(over.map(|(topic, _)| topic.clone())) {
            self.interrupt(&topic, Interruption::EventRate);
        }
    }
}
