//! Compares what a channel got in a round with what it was due.

use std::collections::BTreeSet;

use serde_json::Value;

use super::due::Due;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Wrong {
    /// An event that was not due, or not in that form or order.
    TooMuch,
    /// The channel went on without an event, or without being told.
    TooLittle,
    /// The channel was told, though all that was left could be judged.
    NeedlessTelling,
}

#[derive(Debug)]
pub(super) struct Mismatch<'a> {
    pub(super) wrong: Wrong,
    pub(super) binding: usize,
    /// The place among the dues at which it shows.
    pub(super) place: usize,
    pub(super) event: Option<&'a Value>,
}

/// One binding's round. All bindings of a channel have two dues for each change, in commit order.
pub(super) struct Account {
    pub(super) dues: Vec<Due>,
    pub(super) events: Vec<Value>,
}

/// Returns how many of the dues the channel got past.
pub(super) fn compare(accounts: &[Account], is_told: bool) -> Result<usize, Mismatch<'_>> {
    let mut ends = Vec::new();
    for (binding, account) in accounts.iter().enumerate() {
        ends.push(account.follow(binding)?);
    }
    // No change follows a gap, so all bindings have come as far as the furthest.
    let reached = match is_told {
        true => ends.iter().map(|places| *places.first().unwrap()).max().unwrap(),
        false => accounts[0].dues.len(),
    };
    // Bindings may get one change in separate frames, and the gap may part them.
    let needed = if is_told { reached.saturating_sub(1) / 2 * 2 } else { reached };
    for (binding, places) in ends.iter().enumerate() {
        let place = *places.last().unwrap();
        if place < needed {
            return Err(Mismatch { wrong: Wrong::TooLittle, binding, place, event: None });
        }
    }
    let mut left = accounts.iter().flat_map(|account| &account.dues[needed..]);
    if is_told && !left.any(|due| due.is_doubtful) {
        return Err(Mismatch {
            wrong: Wrong::NeedlessTelling,
            binding: 0,
            place: reached,
            event: None,
        });
    }
    Ok(reached)
}

impl Account {
    /// The places at which the events may have left the binding. There can be several, since a due
    /// that is not owed may be passed over.
    fn follow(&self, binding: usize) -> Result<BTreeSet<usize>, Mismatch<'_>> {
        let mut places = self.onward_from([0]);
        for event in &self.events {
            let fits =
                |place: &usize| self.dues.get(*place).is_some_and(|it| it.forms.contains(event));
            let next = self.onward_from(places.iter().copied().filter(fits).map(|place| place + 1));
            if next.is_empty() {
                let place = *places.last().unwrap();
                let is_due_later = (place..self.dues.len()).any(|later| fits(&later));
                let wrong = if is_due_later { Wrong::TooLittle } else { Wrong::TooMuch };
                return Err(Mismatch { wrong, binding, place, event: Some(event) });
            }
            places = next;
        }
        Ok(places)
    }

    fn onward_from(&self, starts: impl IntoIterator<Item = usize>) -> BTreeSet<usize> {
        let stop =
            |start| (start..).find(|it| self.dues.get(*it).is_none_or(|due: &Due| due.is_owed));
        starts.into_iter().flat_map(|start: usize| start..=stop(start).unwrap()).collect()
    }
}
