//! A reset is no free pass: it needs a fault, or a change of the user's own access.
//!
//! So none is after a client's own reconnect, a drain, several drains, a worker's move on a durable
//! slot, or an outage of the control plane.

use crate::board::list_at;
use crate::cast::{Channel, NODES};
use crate::checks::access::endings::has_access_changed;
use crate::checks::notices::Notice;
use crate::checks::suspects_between;
use crate::fault::Fault;
use crate::history::{Event, History, Join, Time};
use crate::pace::Pace;

const UNKNOWN: &str = "No server keeps this channel";
const DROPPED: &str = "Some of what the channel missed is no longer kept";
const GAP: &str = "The server has missed messages itself";
const UNREACHABLE: &str = "Another server, or the database, did not answer in time";
const ACCESS: &str = "The user, or the user's access, has changed";

pub(in crate::checks) fn check(history: &History, pace: &Pace) -> Vec<String> {
    let needless = history.events.iter().filter_map(|(time, event)| {
        let Event::Rejoined { join, earlier, reset: Some(reason) } = event else { return None };
        let (join, earlier) = (&history.joins[join], &history.joins[earlier]);
        let left_at = earlier.over.as_ref().map_or(*time, |(over, _)| *over);
        let faults = suspects_between(history, pace, left_at, *time);
        (!is_explained(history, earlier, *time, reason, &faults)).then(|| {
            let mut names: Vec<_> = faults.iter().map(|fault| fault.name()).collect();
            names.sort();
            names.dedup();
            let (join, earlier) = (join.describe(), earlier.describe());
            format!("{join} was reset after {earlier} at {time:.3?}, under {names:?}: {reason}")
        })
    });
    needless.collect()
}

fn is_explained(
    history: &History,
    earlier: &Join,
    time: Time,
    reason: &str,
    faults: &[&Fault],
) -> bool {
    let has_trouble = may_cost_messages(history, earlier, faults);
    let has_other_access = has_access_changed(history, earlier, time);
    let lacks_snapshot =
        earlier.channel == Channel::Tasks && list_at(history, earlier.id, time).is_none();
    match reason {
        // Any other reset reads like this once its reply is lost, since the channel is gone then.
        UNKNOWN => has_trouble || has_other_access || lacks_snapshot || was_told_of_gap(earlier),
        GAP => has_trouble || has_other_access && earlier.channel == Channel::Tasks,
        UNREACHABLE => has_trouble,
        ACCESS => has_other_access,
        // A run stays far within the limits.
        DROPPED => lacks_snapshot,
        _ => false,
    }
}

/// `notices` judges whether there was cause for that.
fn was_told_of_gap(join: &Join) -> bool {
    let notice = join.over.as_ref().and_then(|(_, ending)| Notice::of(ending));
    notice.is_some_and(|notice| !matches!(notice, Notice::SocketClosed | Notice::TakenOver))
}

/// Whether these faults may leave a gap in a channel, or keep it from changing nodes. A move
/// involves every node, and the database's stream.
pub(super) fn may_cost_messages(history: &History, join: &Join, faults: &[&Fault]) -> bool {
    let tenant = join.client.tenant;
    let has_changes = matches!(join.channel, Channel::Notes | Channel::Tasks);
    // A worker that has to move needs the members for its next place.
    let is_move_costly =
        history.variant.is_temporary(tenant) || faults.iter().any(|it| it.is_among_members());
    faults.iter().any(|&fault| {
        let loses =
            |node| fault.kills(node) || fault.isolates(node) || fault.cuts_from_members(node);
        NODES.into_iter().any(loses)
            || fault.troubles_database(tenant)
            || has_changes && *fault == Fault::Migrate(tenant)
            || is_move_costly && fault.may_move_workers(tenant)
    })
}

#[cfg(test)]
mod tests {
    use belfry_test_support::cluster::Party::{Database, Member, Node};

    use super::*;
    use crate::board::{BLUE, RED};
    use crate::cast::SHOP;
    use crate::checks::access::story::{CAT, DAN, board_with_dan_in};
    use crate::checks::story::{ANN, Story, cut};
    use crate::history::Ending;

    fn reset_under(faults: &[Fault], reason: &str) -> Story {
        let mut story = Story::default();
        let join = story.join(ANN, Channel::Room);
        faults.iter().for_each(|fault| _ = story.then(Event::Began(fault.clone())));
        story.then(Event::Over { join, how: Ending::Closed("1012".into()) }).reset(join, reason);
        story
    }

    #[test]
    fn a_reset_that_no_fault_explains_fails() {
        let rolling_restart = ["a", "b", "c"].map(|node| Fault::Stop(Node(node)));
        let outage = [1, 2, 3].map(|seat| Fault::Kill(Member(seat)));
        let (drain, moved) = ([Fault::Drain("a")], [Fault::MoveWorkers(SHOP)]);
        for faults in [&[][..], &drain, &rolling_restart, &moved, &outage] {
            for reason in [UNKNOWN, DROPPED, GAP, UNREACHABLE, ACCESS] {
                reset_under(faults, reason).fails(check, reason);
            }
        }
    }

    #[test]
    fn a_fault_explains_only_the_resets_that_it_can_cause() {
        for fault in [Fault::Kill(Node("a")), Fault::Kill(Database), cut(Node("a"), Node("b"))] {
            let faults = [fault];
            for reason in [UNKNOWN, GAP, UNREACHABLE] {
                reset_under(&faults, reason).passes(check);
            }
            for reason in [DROPPED, ACCESS, "no reason"] {
                reset_under(&faults, reason).fails(check, reason);
            }
        }
    }

    #[test]
    fn a_fault_that_has_passed_explains_a_reset_only_for_a_client_that_was_away_during_it() {
        let (mut story, fault) = (Story::default(), Fault::Kill(Database));
        let [away, present] = [(); 2].map(|()| story.join(ANN, Channel::Room));
        story.hang_up(away).wait(1).then(Event::Began(fault.clone())).then(Event::Ended(fault));
        story.then(Event::Healed).then(Event::Settled).wait(60).hang_up(present);
        story.reset(away, GAP).passes(check).reset(present, GAP).fails(check, GAP);
    }

    #[test]
    fn a_move_explains_a_reset_only_for_the_user_who_moved() {
        let mut story = Story::with_dan_in(RED);
        let [dans, cats] = [DAN, CAT].map(|client| story.query(client, &[]));
        story.hang_up(dans).hang_up(cats).write(board_with_dan_in(BLUE));
        story.reset(dans, GAP).passes(check).reset(cats, GAP).fails(check, GAP);
    }

    #[test]
    fn a_cut_explains_a_live_querys_reset_only_before_its_snapshot_is_complete() {
        let mut story = Story::with_dan_in(RED);
        let (early, late) = (story.join(CAT, Channel::Tasks), story.query(CAT, &[]));
        story.hang_up(early).reset(early, DROPPED).passes(check);
        story.hang_up(late).reset(late, DROPPED).fails(check, DROPPED);
    }
}
