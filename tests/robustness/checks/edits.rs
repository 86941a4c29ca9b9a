//! A read of a tenant, through any member, shows its last answered write, or one that had no answer.

use std::collections::HashMap;

use crate::history::{Event, History, Id};
use crate::pace::Pace;

#[derive(Default)]
struct Register {
    /// `None` until a write has been answered.
    known: Option<Option<Id>>,
    unanswered: Vec<Option<Id>>,
}

pub(super) fn check(history: &History, _: &Pace) -> Vec<String> {
    let (mut registers, mut found) = (HashMap::<_, Register>::new(), Vec::new());
    for (time, event) in &history.events {
        match *event {
            Event::Edited { tenant, value, is_answered: true } => {
                registers.entry(tenant).or_default().known = Some(value)
            }
            Event::Edited { tenant, value, .. } => {
                registers.entry(tenant).or_default().unanswered.push(value)
            }
            Event::Read { tenant, value } => {
                let Register { known, unanswered } = registers.entry(tenant).or_default();
                let Some(expected) = known.replace(value).filter(|&known| known != value) else {
                    continue;
                };
                match unanswered.iter().position(|&written| written == value) {
                    Some(place) => _ = unanswered.remove(place),
                    None => found
                        .push(format!("{tenant} had {value:?} at {time:.3?}, not {expected:?}")),
                }
            }
            _ => {}
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::super::story::Story;
    use super::*;

    fn edit(value: Option<Id>, is_answered: bool) -> Event {
        Event::Edited { tenant: "spare", value, is_answered }
    }

    fn read(value: Option<Id>) -> Event {
        Event::Read { tenant: "spare", value }
    }

    #[test]
    fn a_lost_write_or_delete_fails() {
        for lost in [Some(2), None] {
            let mut story = Story::default();
            story.then(edit(Some(1), true)).then(edit(lost, true));
            story.then(read(Some(1))).fails(check, "had Some(1)");
        }
    }

    #[test]
    fn an_unanswered_write_may_apply_late_but_not_come_undone() {
        let mut story = Story::default();
        story.then(edit(Some(1), true)).then(edit(Some(2), false));
        story.then(read(Some(1))).then(read(Some(2))).passes(check);
        story.then(read(Some(1))).fails(check, "not Some(2)");
    }
}
