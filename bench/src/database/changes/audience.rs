//! Holds each subscriber to the promise: its group's rows, once and in order, and no others.

use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use memchr::memmem::Finder;
use serde_json::{Value, json};

use super::shape::{FIRST_ROW, Shape, Write};
use crate::database::{STEP_LIMIT, rows};
use crate::swarm::{Received, Swarm};
use crate::wire::{excerpt, phoenix};

pub(crate) struct Audience {
    shape: Shape,
    /// What is done to the rows from `first` on.
    pub(super) write: Write,
    first: usize,
    /// The row that each subscriber gets next.
    owed: Vec<usize>,
    kind: Finder<'static>,
    old_record: Finder<'static>,
    zeros: Finder<'static>,
    padding: Finder<'static>,
    pub(crate) deliveries: usize,
    pub(crate) last_at: Instant,
    pub(crate) last_bytes: usize,
}

impl Audience {
    pub(crate) fn new(shape: Shape) -> Self {
        Self::awaiting(shape, Write::Insert, FIRST_ROW)
    }

    pub(super) fn awaiting(shape: Shape, write: Write, first: usize) -> Self {
        let Shape { subscribers, groups, .. } = shape;
        let first_of = |client: usize| first + (client + groups - first % groups) % groups;
        Self {
            shape,
            write,
            first,
            owed: (0..subscribers).map(first_of).collect(),
            kind: Finder::new(match write {
                Write::Insert => r#""INSERT""#,
                Write::Update => r#""UPDATE""#,
                Write::Delete => r#""DELETE""#,
            }),
            old_record: Finder::new(r#""old_record":{"id":"#),
            zeros: Finder::new(&rows::ZEROS),
            padding: Finder::new(&shape.padding()).into_owned(),
            deliveries: 0,
            last_at: Instant::now(),
            last_bytes: 0,
        }
    }

    /// The first row that is still on its way, if all groups keep step.
    pub(crate) fn reached(&self) -> usize {
        self.first + self.deliveries / self.shape.group_size()
    }

    pub(crate) fn next_row(&self, subscriber: usize) -> usize {
        self.owed[subscriber]
    }

    /// Reads until everyone has their rows before `end`.
    pub(crate) fn receive_until(&mut self, swarm: &mut Swarm, end: usize) -> Result<()> {
        let deadline = Instant::now() + STEP_LIMIT;
        while self.reached() < end {
            let (owed, silence) = (end - self.reached(), self.last_at.elapsed());
            ensure!(
                Instant::now() < deadline,
                "{owed} rows had not come in {STEP_LIMIT:?}; the last delivery was {silence:.1?} ago"
            );
            swarm.turn(|received| self.receive(received))?;
        }
        Ok(())
    }

    /// Parsing every change would take the servers' CPU, so only a subscriber's first is compared
    /// whole. Of the others, the type, the body and the padding are, or a delete's key.
    pub(crate) fn receive(&mut self, Received { client, message, at }: Received) -> Result<()> {
        let Some(change) = phoenix::change(message).filter(|it| self.kind.find(it).is_some())
        else {
            bail!(
                "expected a change of type {}, got {}",
                excerpt(self.kind.needle()),
                excerpt(message)
            );
        };
        let owed = *self.owed.get(client).context("the stranger got a change")?;
        let number = self.number_in(change);
        ensure!(number == Some(owed), "expected row {owed}, got {number:?}: {}", excerpt(change));
        let is_whole = self.write == Write::Delete || self.padding.find(change).is_some();
        ensure!(is_whole, "row {owed} came without all its padding");
        if owed < self.first + self.shape.groups {
            self.compare(owed, change)?;
        }
        self.owed[client] += self.shape.groups;
        self.deliveries += 1;
        (self.last_at, self.last_bytes) = (at, message.len());
        Ok(())
    }

    fn number_in(&self, change: &[u8]) -> Option<usize> {
        if self.write != Write::Delete {
            let at = self.zeros.find(change)?;
            return rows::number_of(change.get(at..at + rows::DIGITS)?);
        }
        let key = &change[self.old_record.find(change)? + self.old_record.needle().len()..];
        str::from_utf8(key.split(|&byte| byte == b'}').next()?).ok()?.parse().ok()
    }

    fn compare(&self, number: usize, change: &[u8]) -> Result<()> {
        let (mut field, mut expected) = ("record", self.shape.record(number));
        match self.write {
            Write::Insert => {}
            Write::Update => expected["data"]["edited"] = json!(true),
            Write::Delete => (field, expected) = ("old_record", json!({"id": number})),
        }
        let record = &serde_json::from_slice::<Value>(change)?["data"][field];
        ensure!(*record == expected, "row {number} came as {record}");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn accepts(audience: &mut Audience, client: usize, data: Value) -> bool {
        let message = json!([null, null, "realtime:items", "postgres_changes", {"data": data}]);
        let message = message.to_string().into_bytes();
        audience.receive(Received { client, message: &message, at: Instant::now() }).is_ok()
    }

    #[test]
    fn only_the_next_delete_of_a_subscribers_own_group_is_accepted() {
        let mut audience = Audience::awaiting(Shape::owners(2), Write::Delete, 7);
        let mut accepts = |client, kind: &str, old: Value| {
            accepts(&mut audience, client, json!({"type": kind, "old_record": old}))
        };
        assert!(!accepts(0, "DELETE", json!({"id": 7})), "another's key");
        assert!(!accepts(2, "DELETE", json!({"id": 8})), "a key to the stranger");
        assert!(!accepts(0, "DELETE", json!({"id": 8, "team": 0})), "more than the key");
        assert!(!accepts(0, "UPDATE", json!({"id": 8})), "an update");
        assert!(accepts(0, "DELETE", json!({"id": 8})) && accepts(1, "DELETE", json!({"id": 7})));
        assert!(!accepts(0, "DELETE", json!({"id": 8})), "a repeat");
    }

    #[test]
    fn an_update_must_carry_the_new_version() {
        let shape = Shape::owners(2);
        let mut audience = Audience::awaiting(shape, Write::Update, 0);
        let mut update = json!({"type": "UPDATE", "record": shape.record(0)});
        assert!(!accepts(&mut audience, 0, update.clone()));
        update["record"]["data"]["edited"] = json!(true);
        assert!(accepts(&mut audience, 0, update));
    }

    #[test]
    fn only_the_next_row_of_a_subscribers_own_group_is_accepted() {
        let shape = Shape { padding_bytes: 9, ..Shape::owners(2) };
        let mut audience = Audience::new(shape);
        let mut accepts = |client, record: Value| {
            accepts(&mut audience, client, json!({"type": "INSERT", "record": record}))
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
