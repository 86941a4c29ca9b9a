//! Holds each subscriber to the promise: its group's rows, once and in order, and no others.

use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use memchr::memmem::Finder;
use serde_json::Value;

use super::shape::{FIRST_ROW, Shape};
use crate::database::{STEP_LIMIT, rows};
use crate::swarm::{Received, Swarm};
use crate::wire::{excerpt, phoenix};

pub(crate) struct Audience {
    shape: Shape,
    /// The row that each subscriber gets next.
    owed: Vec<usize>,
    zeros: Finder<'static>,
    padding: Finder<'static>,
    pub(crate) deliveries: usize,
    pub(crate) last_at: Instant,
    pub(crate) last_bytes: usize,
}

impl Audience {
    pub(crate) fn new(shape: Shape) -> Self {
        let Shape { subscribers, groups, .. } = shape;
        let first = |client: usize| FIRST_ROW + (client + groups - FIRST_ROW % groups) % groups;
        Self {
            shape,
            owed: (0..subscribers).map(first).collect(),
            zeros: Finder::new(&rows::ZEROS),
            padding: Finder::new(&shape.padding()).into_owned(),
            deliveries: 0,
            last_at: Instant::now(),
            last_bytes: 0,
        }
    }

    /// The first row that is still on its way, if all groups keep step.
    pub(crate) fn reached(&self) -> usize {
        FIRST_ROW + self.deliveries / self.shape.group_size()
    }

    /// Reads until everyone has their rows before `end`.
    pub(crate) fn receive_until(&mut self, swarm: &mut Swarm, end: usize) -> Result<()> {
        let deadline = Instant::now() + STEP_LIMIT;
        while self.reached() < end {
            ensure!(Instant::now() < deadline, "{} rows were lost", end - self.reached());
            swarm.turn(|received| self.receive(received))?;
        }
        Ok(())
    }

    /// Parsing every change would take the servers' CPU, so only a subscriber's first is compared
    /// whole. Of the others, the body and the padding are.
    pub(crate) fn receive(&mut self, Received { client, message, at }: Received) -> Result<()> {
        let Some(change) = phoenix::change(message) else {
            bail!("expected a change, got {}", excerpt(message));
        };
        let owed = self.owed.get_mut(client).context("the stranger got a change")?;
        let digits = self.zeros.find(change).and_then(|at| change.get(at..at + rows::DIGITS));
        let number = digits.and_then(rows::number_of);
        ensure!(number == Some(*owed), "expected row {owed}, got {number:?}: {}", excerpt(change));
        ensure!(self.padding.find(change).is_some(), "row {owed} came without all its padding");
        if *owed < FIRST_ROW + self.shape.groups {
            let record = &serde_json::from_slice::<Value>(change)?["data"]["record"];
            ensure!(*record == self.shape.record(*owed), "row {owed} came as {record}");
        }
        *owed += self.shape.groups;
        self.deliveries += 1;
        (self.last_at, self.last_bytes) = (at, message.len());
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_the_next_row_of_a_subscribers_own_group_is_accepted() {
        let shape = Shape { padding_bytes: 9, ..Shape::owners(2) };
        let mut audience = Audience::new(shape);
        let mut accepts = |client, record| {
            let payload = json!({"data": {"record": record}});
            let message = json!([null, null, "realtime:items", "postgres_changes", payload]);
            let message = message.to_string().into_bytes();
            audience.receive(Received { client, message: &message, at: Instant::now() }).is_ok()
        };
        let row = |offset| shape.record(FIRST_ROW + offset);
        let mut altered = row(0);
        altered["team"] = json!(1);

        assert!(!accepts(0, altered), "an altered row");
        assert!(!accepts(0, row(1)), "another's row");
        assert!(!accepts(0, row(2)), "a row after a lost one");
        assert!(!accepts(2, row(0)), "a row to the stranger");
        assert!(accepts(0, row(0)));
        assert!(
            !accepts(0, Shape { padding_bytes: 8, ..shape }.record(FIRST_ROW + 2)),
            "a cut row"
        );
        assert!(!accepts(0, row(0)), "a repeat");
        assert!(accepts(0, row(2)) && accepts(1, row(1)));
    }
}
