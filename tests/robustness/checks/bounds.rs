//! A node keeps no more than its queues hold for a client that does not read.

use crate::history::{Event, History};
use crate::pace::Pace;

/// An outbox and an inbox, each with one message beyond its size.
const MOST_BYTES: usize = (16 + 2) * 1024 * 1024 + 2 * 2_000_000;

pub(super) fn check(history: &History, _: &Pace) -> Vec<String> {
    let excesses = history.events.iter().filter_map(|(time, event)| match *event {
        Event::Resumed { kept_bytes } if kept_bytes > MOST_BYTES => {
            Some(format!("a stalled reader found {kept_bytes} bytes kept for it at {time:.3?}"))
        }
        _ => None,
    });
    excesses.collect()
}

#[cfg(test)]
mod tests {
    use super::super::story::Story;
    use super::*;

    #[test]
    fn a_queue_beyond_its_size_fails() {
        let mut story = Story::default();
        story.then(Event::Resumed { kept_bytes: 16_000_000 }).passes(check);
        story.then(Event::Resumed { kept_bytes: 26_000_000 }).fails(check, "26000000 bytes");
    }
}
