//! Once clients stop changing, each sees exactly what the tenant's clients have tracked.

use super::settled_rounds;
use crate::cast::Channel;
use crate::history::{History, Time};
use crate::pace::Pace;

pub(super) fn check(history: &History, _: &Pace) -> Vec<String> {
    settled_rounds(history).flat_map(|(_, settled)| differences(history, settled)).collect()
}

pub(super) fn differences(history: &History, time: Time) -> Vec<String> {
    let joins = history.joins.values();
    let open: Vec<_> =
        joins.filter(|it| it.channel == Channel::Lobby && it.is_open_at(time)).collect();
    let wrong = open.iter().filter_map(|join| {
        let fellows = open.iter().filter(|other| other.client.tenant == join.client.tenant);
        let mut tracked: Vec<_> = fellows.filter_map(|it| *latest(&it.tracked, time)?).collect();
        tracked.sort();
        let roster = latest(&join.rosters, time);
        (roster != Some(&tracked))
            .then(|| format!("{} had {roster:?} at {time:.3?}, not {tracked:?}", join.describe()))
    });
    wrong.collect()
}

fn latest<T>(changes: &[(Time, T)], time: Time) -> Option<&T> {
    changes.iter().rfind(|(at, _)| *at <= time).map(|(_, value)| value)
}

#[cfg(test)]
mod tests {
    use super::super::story::{ANN, Story};
    use super::*;
    use crate::history::{Ending, Event};

    #[test]
    fn a_ghost_or_a_missing_entry_fails() {
        for (entries, is_right) in [(vec![10], true), (vec![10, 11], false), (vec![], false)] {
            let mut story = Story::default();
            let [join, gone] = [(); 2].map(|()| story.join(ANN, Channel::Lobby));
            story.then(Event::Tracked { join, entry: Some(10) });
            story.then(Event::Tracked { join: gone, entry: Some(11) });
            story.then(Event::Over { join: gone, how: Ending::Left }).then(Event::Healed);
            story.then(Event::Roster { join, entries }).then(Event::Settled);
            match is_right {
                true => story.passes(check),
                false => story.fails(check, "not [10]"),
            };
        }
    }
}
