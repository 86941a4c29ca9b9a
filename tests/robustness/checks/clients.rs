//! No official client is sent what it would not get over. A node that dies or freezes in the middle
//! of a join cannot help that.

use super::suspects;
use crate::history::{Event, History};
use crate::pace::Pace;

pub(super) fn check(history: &History, pace: &Pace) -> Vec<String> {
    let lost = history.events.iter().filter_map(|(time, event)| {
        let Event::GaveUp { client, node, cause } = event else { return None };
        let faults = suspects(history, pace, *time);
        let is_excused = faults.iter().any(|fault| fault.kills(node) || fault.freezes(node));
        (!is_excused).then(|| format!("{:?} on {node} gave up at {time:.3?}: {cause}", client.sdk))
    });
    lost.collect()
}

#[cfg(test)]
mod tests {
    use super::super::story::{ANN, Story};
    use super::*;
    use crate::fault::Fault;
    use belfry_test_support::cluster::Party;

    #[test]
    fn only_the_death_of_its_own_node_excuses_a_client_that_gives_up() {
        let gave_up = Event::GaveUp { client: ANN, node: "a", cause: "a refusal".into() };
        let under = |party| {
            let mut story = Story::default();
            story.then(Event::Began(Fault::Kill(party))).wait(1).then(gave_up.clone());
            story
        };
        under(Party::Node("a")).passes(check);
        under(Party::Database).fails(check, "a refusal");
    }
}
