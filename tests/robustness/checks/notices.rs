//! A notice is no free pass: a channel is ended only where some fault could have cost it a message.
//!
//! So none is after a drain, a worker's move on a durable slot, or an outage of the control plane.

use super::access::endings::{LIST_CHANGED, PERMISSION_LOST};
use super::{past, suspects};
use crate::board::list_at;
use crate::cast::{Channel, NODES, nodes_of};
use crate::fault::Fault;
use crate::history::{Ending, Event, History, Join, Time};
use crate::pace::{PATIENCE, Pace};
use crate::sdk::Sdk;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Notice {
    /// Another node's broadcasts were, or may have been, missed.
    Peer,
    /// The database or its worker does not answer.
    StreamStopped,
    /// The stream could not go on from where the channel stood.
    StreamLost,
    /// A row's earlier state was gone before it could be judged.
    Unjudged,
    /// The user may no longer select or read the same. `access::endings` judges it.
    AccessChanged,
    /// A table or its publication has changed.
    Migrated,
    /// A join was answered before it could be served.
    Early,
    /// To make its client rejoin. The interruption is judged on its own channel.
    ClosedForRejoin,
    /// Another join has resumed the channel. Nothing was missed.
    TakenOver,
    SocketClosed,
    Other,
}

impl Notice {
    pub(super) fn of(ending: &Ending) -> Option<Self> {
        let words = match ending {
            Ending::Left => return None,
            Ending::Closed(how) if how.contains("A channel was interrupted") => {
                return Some(Self::ClosedForRejoin);
            }
            Ending::Closed(_) => return Some(Self::SocketClosed),
            Ending::Interrupted(words) => words,
        };
        let kinds = [
            ("resumed on another socket", Self::TakenOver),
            ("muted", Self::Early),
            ("only after", Self::Early),
            ("and trying again", Self::Early),
            ("the publication has changed", Self::Migrated),
            ("a column, a grant or the role", Self::Migrated),
            ("another server", Self::Peer),
            (past::GONE, Self::Unjudged),
            (LIST_CHANGED, Self::AccessChanged),
            (PERMISSION_LOST, Self::AccessChanged),
            ("were missed: the database's stream", Self::StreamLost),
            ("may have been missed", Self::StreamStopped),
            // A new token could not be checked.
            ("Realtime was unable to connect", Self::StreamStopped),
            ("Node request timeout", Self::StreamStopped),
            ("Query was cancelled", Self::StreamStopped),
        ];
        Some(
            kinds.into_iter().find(|(part, _)| words.contains(part)).map_or(Self::Other, |it| it.1),
        )
    }
}

pub(super) fn check(history: &History, pace: &Pace) -> Vec<String> {
    let needless = history.joins.values().filter_map(|join| {
        let (time, ending) = join.over.as_ref()?;
        let faults = suspects(history, pace, *time);
        (!is_explained(history, join, Notice::of(ending)?, &faults)).then(|| {
            let names: Vec<_> = faults.iter().map(|fault| fault.name()).collect();
            format!("{} was {ending:?} at {time:.3?}, under {names:?}", join.describe())
        })
    });
    needless.collect()
}

fn is_explained(history: &History, join: &Join, notice: Notice, faults: &[&Fault]) -> bool {
    let (tenant, node) = (join.client.tenant, join.node);
    let any = |is_cause: &dyn Fn(&Fault) -> bool| faults.iter().any(|fault| is_cause(fault));
    let is_isolated = any(&|fault| fault.isolates(node));
    // It does not hear where the worker has gone, and its place in the stream is given up.
    let has_lost_touch = |node| any(&|fault| fault.isolates(node) || fault.cuts_from_members(node));
    let is_out_of_touch = has_lost_touch(node);
    let has_moved = any(&|fault| fault.may_move_workers(tenant));
    let has_database_trouble = any(&|fault| fault.troubles_database(tenant));
    let has_lost_slot = any(&|fault| fault.drops_slot_of(tenant))
        || any(&|fault| *fault == Fault::Migrate(tenant))
        // A new worker cannot tell a restarted server from a restored copy of it.
        || has_moved && any(&|fault| fault.restarts_database())
        || history.variant.is_temporary(tenant) && (has_moved || has_database_trouble);
    match notice {
        Notice::SocketClosed => any(&|fault| fault.restarts(node)),
        Notice::Peer => {
            let senders = nodes_of(tenant).iter().filter(|&&sender| sender != node);
            let is_lost = |&sender| any(&|fault| fault.kills(sender) || fault.freezes(sender));
            // A node that starts while another is cut off from the members does not meet it.
            let may_be_strangers = NODES.iter().any(|it| any(&|fault| fault.cuts_from_members(it)))
                && NODES.iter().any(|it| any(&|fault| fault.restarts(it)));
            if let Channel::Nook { writer, .. } = join.channel {
                let is_apart = any(&|fault| fault.kills(writer) || fault.separates(writer, node));
                return writer != node && (is_apart || may_be_strangers);
            }
            is_isolated || senders.into_iter().any(is_lost) || may_be_strangers
        }
        Notice::ClosedForRejoin => join.client.sdk.rejoins_after().is_none(),
        Notice::Migrated => any(&|fault| *fault == Fault::Migrate(tenant)),
        Notice::Early if join.client.sdk != Sdk::JavaScript => true,
        Notice::StreamStopped | Notice::Early => {
            // Another fault can keep a worker that has to move from finding its next place.
            let is_move_held_up = has_moved && faults.len() > 1;
            is_out_of_touch || has_database_trouble || is_move_held_up
        }
        Notice::StreamLost => {
            // A snapshot ends with its connection, and only a rejoin brings another.
            let has_lost_snapshot = has_database_trouble
                && join.channel == Channel::Tasks
                && list_at(history, join.id, Time::MAX).is_none();
            // A subscription that resumes goes on from the place that its earlier node had.
            let has_lost_place = matches!(join.channel, Channel::Notes | Channel::Tasks)
                && join.resumed.is_some_and(|earlier| has_lost_touch(history.joins[&earlier].node));
            is_out_of_touch || has_lost_slot || has_lost_snapshot || has_lost_place
        }
        Notice::Unjudged => past::may_be_gone(history, join, faults),
        Notice::AccessChanged => true,
        Notice::TakenOver => has_rival(history, join),
        Notice::Other => false,
    }
}

/// Whether a join that its client had given up may have been served after this one.
fn has_rival(history: &History, join: &Join) -> bool {
    let before = history.between(join.at.saturating_sub(PATIENCE), join.at);
    before.iter().any(|(_, event)| {
        matches!(*event, Event::Abandoned { client, channel }
            if (client, channel) == (join.client, join.channel))
    })
}

#[cfg(test)]
mod tests {
    use super::super::story::{ANN, Story, cut};
    use super::*;
    use crate::board::BoardEvent;
    use crate::cast::{Client, SHOP};
    use belfry_test_support::cluster::Party::{Database, Member, Node};
    use belfry_test_support::cluster::{Cut, Manner};

    const PEER: &str = "Messages were missed: another server could not deliver them";
    const STOPPED: &str = "Messages may have been missed: the database's stream has stopped";
    const UNCHECKED: &str = "Query was cancelled, please try again";
    const LOST: &str = belfry_test_support::connect::MISSED;

    fn told(faults: &[Fault], words: &str) -> Story {
        let mut story = Story::default();
        let join = story.join(ANN, Channel::Room);
        faults.iter().for_each(|fault| _ = story.then(Event::Began(fault.clone())));
        story.interrupt(join, words);
        story
    }

    #[test]
    fn a_notice_where_none_is_promised_fails() {
        let outage = [1, 2, 3].map(|seat| Fault::Kill(Member(seat)));
        let elsewhere = cut(Node("b"), Node("c"));
        for faults in
            [&[][..], &[Fault::Drain("c")], &[Fault::MoveWorkers(SHOP)], &outage, &[elsewhere]]
        {
            for words in [PEER, STOPPED, UNCHECKED, LOST] {
                told(faults, words).fails(check, words);
            }
        }
        told(&[Fault::Kill(Node("c"))], LOST).fails(check, LOST);
        told(&[Fault::Kill(Database)], LOST).fails(check, LOST);
        told(&[Fault::Kill(Database)], "Too many messages per second").fails(check, "Too many");
    }

    #[test]
    fn a_notice_for_a_topic_that_the_fault_could_not_have_touched_fails() {
        for fault in [Fault::Kill(Node("c")), Fault::Freeze(Node("c")), cut(Node("a"), Node("c"))] {
            let told_of = |writer| {
                let mut story = Story::default();
                let join = story.join(ANN, Channel::Nook { reader: ANN.home, writer });
                story.then(Event::Began(fault.clone())).interrupt(join, PEER);
                story
            };
            told_of("c").passes(check);
            told_of("b").fails(check, PEER);
            told_of(ANN.home).fails(check, PEER);
        }
    }

    #[test]
    fn a_frozen_node_explains_a_lost_place_only_for_a_subscription_that_came_from_it() {
        let told_after = |channel, earlier_node| {
            let mut story = Story::default();
            let earlier = story.join(Client { home: earlier_node, ..ANN }, channel);
            story.then(Event::Began(Fault::Freeze(Node("c"))));
            let join =
                story.then(Event::Over { join: earlier, how: Ending::Left }).join(ANN, channel);
            story.then(Event::Rejoined { join, earlier, reset: None }).interrupt(join, LOST);
            story
        };
        told_after(Channel::Notes, "c").passes(check);
        told_after(Channel::Notes, "b").fails(check, LOST);
        told_after(Channel::Room, "c").fails(check, LOST);
    }

    #[test]
    fn a_notice_that_a_fault_explains_passes() {
        told(&[Fault::Kill(Node("c"))], PEER).passes(check);
        told(&[Fault::Kill(Database)], STOPPED).passes(check);
        told(&[cut(Node("c"), Database)], UNCHECKED).passes(check);
        told(&[Fault::DropSlot { tenant: SHOP, worker: "connect" }], LOST).passes(check);
        let mut story = told(&[Fault::Drain("c")], LOST);
        story.history.variant.has_temporary_slots = true;
        story.passes(check);
    }

    #[test]
    fn a_channel_is_taken_over_only_by_a_join_that_its_client_gave_up() {
        let taken_over_after = |channel| {
            let mut story = Story::default();
            let join = story
                .wait(1)
                .then(Event::Abandoned { client: ANN, channel })
                .join(ANN, Channel::Room);
            story.interrupt(join, "The channel was resumed on another socket");
            story
        };
        taken_over_after(Channel::Room).passes(check);
        taken_over_after(Channel::Lobby).fails(check, "another socket");
    }

    #[test]
    fn a_crash_of_the_database_ends_a_live_query_only_before_its_snapshot_is_complete() {
        let told = |is_complete| {
            let mut story = Story::default();
            let join = story.join(ANN, Channel::Tasks);
            if is_complete {
                story.then(Event::Board(BoardEvent::SnapshotComplete { join }));
            }
            story.then(Event::Began(Fault::Kill(Database))).interrupt(join, LOST);
            story
        };
        told(false).passes(check);
        told(true).fails(check, LOST);
    }

    #[test]
    fn a_fault_explains_nothing_once_its_round_has_settled_and_it_has_been_found_out() {
        let told_after = |fault: &Fault, seconds, words| {
            let mut story = Story::default();
            let join = story.join(ANN, Channel::Room);
            story.then(Event::Began(fault.clone())).then(Event::Ended(fault.clone()));
            story.then(Event::Healed).then(Event::Settled).wait(seconds).interrupt(join, words);
            story
        };
        let (from, to) = (vec![Node("c")], vec![Database]);
        let mute = Fault::Cut(Cut { from, to, is_one_way: false, manner: Manner::Forget });
        for (fault, seconds, words) in [
            (Fault::Freeze(Node("c")), 3, PEER),
            (Fault::Kill(Node("c")), 13, PEER),
            (mute, 10, UNCHECKED),
        ] {
            told_after(&fault, seconds - 1, words).passes(check);
            told_after(&fault, seconds + 1, words).fails(check, words);
        }
    }
}
