//! A channel gets only what was sent to it: nothing of another tenant's or channel's, and nothing
//! that was rolled back.

use std::collections::HashSet;

use crate::history::History;
use crate::pace::Pace;

pub(super) fn check(history: &History, _: &Pace) -> Vec<String> {
    let joins = || history.joins.values();
    let tracked: HashSet<_> = joins()
        .flat_map(|join| join.tracked.iter().map(|&(_, entry)| (join.client.tenant, entry)))
        .collect();
    let mut found = Vec::new();
    for join in joins() {
        let (tenant, name) = (join.client.tenant, join.describe());
        for &(_, id, _) in &join.seen {
            match history.message(id) {
                Some(message) if (message.tenant, message.channel) == (tenant, join.channel) => {}
                Some(message) => found.push(format!("{name} saw the foreign {message:?}")),
                None => found.push(format!("{name} saw {id}, which was never sent")),
            }
        }
        let entries = join.rosters.iter().flat_map(|(_, entries)| entries);
        let foreign = entries.filter(|&&entry| !tracked.contains(&(tenant, Some(entry))));
        found.extend(foreign.map(|entry| format!("{name} saw the foreign entry {entry}")));
    }
    found
}

#[cfg(test)]
mod tests {
    use super::super::story::{ANN, Story, socket_on};
    use super::*;
    use crate::cast::{BLOG, Channel, Client};
    use crate::history::Event;

    #[test]
    fn what_was_not_sent_to_the_channel_fails() {
        let mut story = Story::default();
        let own = story.join(ANN, Channel::Lobby);
        let other = story.join(Client { tenant: BLOG, ..ANN }, Channel::Lobby);
        let id = story.send(Channel::Lobby, socket_on("a"));
        story.see(own, id).then(Event::Tracked { join: own, entry: Some(50) });
        story.then(Event::Roster { join: own, entries: vec![50] }).passes(check);
        story.see(other, id).fails(check, "the foreign Message");
        story.see(other, 99).fails(check, "never sent");
        story.then(Event::Roster { join: other, entries: vec![50] }).fails(check, "entry 50");
    }
}
