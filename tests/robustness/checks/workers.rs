//! The registry names one node for each epoch and never goes back, and once things have settled its
//! worker alone reads the slot.

use std::collections::BTreeMap;

use super::settled_rounds;
use crate::cast::{Node, TENANTS, WORKERS};
use crate::history::{Event, History, Time};
use crate::pace::Pace;

pub(super) fn check_epochs(history: &History, _: &Pace) -> Vec<String> {
    let (mut latest, mut found) = (BTreeMap::new(), Vec::new());
    for (time, event) in &history.events {
        if let Event::Placed { tenant, worker, node, epoch } = *event
            && let Some(before) = latest.insert((tenant, worker), (epoch, node))
            && before != (epoch, node)
            && before.0 >= epoch
        {
            let now = (epoch, node);
            found.push(format!("{tenant}'s {worker} was {now:?} at {time:.3?}, after {before:?}"));
        }
    }
    found
}

pub(super) fn check_readers(history: &History, _: &Pace) -> Vec<String> {
    settled_rounds(history).flat_map(|(from, to)| usurpers(history, from, to)).collect()
}

/// By the last looks between these times.
pub(super) fn usurpers(history: &History, from: Time, to: Time) -> Vec<String> {
    let (mut placed, mut reading) = (BTreeMap::new(), BTreeMap::new());
    for (_, event) in history.between(from, to) {
        match *event {
            Event::Placed { tenant, worker, epoch, .. } => {
                placed.insert((tenant, worker), vec![epoch])
            }
            Event::Reading { tenant, worker, ref epochs } => {
                reading.insert((tenant, worker), epochs.clone())
            }
            _ => None,
        };
    }
    let all =
        TENANTS.iter().flat_map(|&tenant| WORKERS.iter().map(move |&worker| (tenant, worker)));
    let wrong = all.filter_map(|key @ (tenant, worker)| {
        let (placed, reading) = (placed.get(&key), reading.get(&key));
        (placed.is_none() || placed != reading).then(|| {
            format!(
                "{tenant}'s {worker} was placed at {placed:?} and read by {reading:?} at {to:.3?}"
            )
        })
    });
    wrong.collect()
}

/// One for each worker, as it was last seen.
pub(crate) fn worker_nodes(history: &History) -> Vec<Node> {
    let placed = history.events.iter().filter_map(|(_, event)| match *event {
        Event::Placed { tenant, worker, node, .. } => Some(((tenant, worker), node)),
        _ => None,
    });
    placed.collect::<BTreeMap<_, _>>().into_values().collect()
}

#[cfg(test)]
mod tests {
    use super::super::story::Story;
    use super::*;

    fn placed(node: Node, epoch: u64) -> Event {
        Event::Placed { tenant: "shop", worker: "connect", node, epoch }
    }

    #[test]
    fn two_nodes_in_one_epoch_or_an_epoch_that_falls_fails() {
        let mut story = Story::default();
        story.then(placed("c", 1)).then(placed("c", 1)).then(placed("d", 2)).passes(check_epochs);
        story.then(placed("c", 2)).fails(check_epochs, r#"was (2, "c")"#);
        story.then(placed("c", 1)).fails(check_epochs, r#"was (1, "c")"#);
    }

    #[test]
    fn a_replaced_worker_that_keeps_the_slot_fails() {
        let read_by = |epoch| {
            let mut story = Story::default();
            story.then(Event::Healed);
            for (tenant, &worker) in
                TENANTS.into_iter().flat_map(|it| WORKERS.iter().map(move |w| (it, w)))
            {
                story.then(Event::Placed { tenant, worker, node: "c", epoch: 2 });
                story.then(Event::Reading { tenant, worker, epochs: vec![epoch] });
            }
            story.then(Event::Settled);
            story
        };
        read_by(2).passes(check_readers);
        read_by(1).fails(check_readers, "read by Some([1])");
    }
}
