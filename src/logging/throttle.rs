//! Limits how often each message is logged, so that no client can fill a disk.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tracing::callsite::Identifier;
use tracing::field::Field;
use tracing::{Event, Metadata};
use tracing_subscriber::layer::{Context, Filter};

const WINDOW: Duration = Duration::from_secs(60);

/// Of one message in a window, about one tenant and with one code.
const MAX_LINES_ALIKE: u64 = 10;

/// Of one message in a window, over all tenants. It also bounds what is remembered.
const MAX_LINES: u64 = 600;

#[derive(Clone, Default)]
pub(super) struct Throttle(Arc<Mutex<HashMap<Identifier, Tally>>>);

/// One message, in this window.
#[derive(Default)]
struct Tally {
    logged: u64,
    by_subject: HashMap<Subject, u64>,
    left_out: u64,
    message: String,
}

/// A tenant and a code.
type Subject = (String, String);

impl Tally {
    fn admit(&mut self, subject: Option<Subject>) -> bool {
        let has_room_for = |subject| {
            let alike = self.by_subject.entry(subject).or_default();
            *alike += 1;
            *alike <= MAX_LINES_ALIKE
        };
        let is_admitted = self.logged < MAX_LINES && subject.is_none_or(has_room_for);
        *(if is_admitted { &mut self.logged } else { &mut self.left_out }) += 1;
        is_admitted
    }
}

impl Throttle {
    pub(super) async fn keep_time(self) {
        loop {
            tokio::time::sleep(WINDOW).await;
            self.end_window();
        }
    }

    fn end_window(&self) {
        let tallies = std::mem::take(&mut *self.0.lock());
        for tally in tallies.into_values().filter(|tally| tally.left_out > 0) {
            tracing::warn!(lines = tally.left_out, of = tally.message, "lines were left out");
        }
    }
}

impl<S> Filter<S> for Throttle {
    /// A line says all that it needs to itself, with or without the spans of a trace around it.
    fn enabled(&self, what: &Metadata<'_>, _: &Context<'_, S>) -> bool {
        what.is_event()
    }

    fn event_enabled(&self, event: &Event<'_>, _: &Context<'_, S>) -> bool {
        let code = || text_of(event, "code").unwrap_or_default();
        let subject = text_of(event, "tenant").map(|tenant| (tenant, code()));
        let mut tallies = self.0.lock();
        let tally = tallies.entry(event.metadata().callsite()).or_default();
        let is_admitted = tally.admit(subject);
        if !is_admitted && tally.message.is_empty() {
            tally.message = text_of(event, "message").unwrap_or_default();
        }
        is_admitted
    }
}

fn text_of(event: &Event<'_>, name: &str) -> Option<String> {
    let mut text = None;
    event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
        if field.name() == name {
            text = Some(format!("{value:?}"));
        }
    });
    text
}

#[cfg(test)]
mod tests {
    use std::fs::File;

    use tracing_subscriber::prelude::*;

    use super::*;

    #[test]
    fn a_flood_is_cut_short_and_counted_and_the_next_window_starts_afresh() {
        let (file, throttle) = (tempfile::NamedTempFile::new().unwrap(), Throttle::default());
        let lines = tracing_subscriber::fmt::layer()
            .with_ansi(false)
            .with_writer(File::create(&file).unwrap())
            .with_filter(throttle.clone());
        let _logging = tracing_subscriber::registry().with(lines).set_default();
        let count = |words| std::fs::read_to_string(&file).unwrap().matches(words).count();
        let refuse = |tenant: &str, code: &str| tracing::info!(%tenant, code, "refused");

        (0..1000).for_each(|_| refuse("noisy", "Unauthorized"));
        refuse("noisy", "InvalidJWTToken");
        refuse("quiet", "Unauthorized");
        assert_eq!([count("noisy"), count("quiet")], [11, 1]);

        (0..1000).for_each(|number| refuse(&format!("tenant-{number}"), "Unauthorized"));
        (0..20).for_each(|_| tracing::info!("a node is up"));
        assert_eq!([count("refused"), count("a node is up")], [600, 20]);

        throttle.end_window();
        assert_eq!([count("left out"), count(r#"lines=1402 of="refused""#)], [1, 1]);
        refuse("noisy", "Unauthorized");
        assert_eq!(count("noisy"), 12);
    }
}
