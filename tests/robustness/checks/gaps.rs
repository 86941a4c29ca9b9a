//! A join gets each message that was accepted after its reply, or is ended in time.

use std::time::Duration;

use crate::cast::Channel;
use crate::history::{Ending, History, Join, Message, Origin, Span, Time};
use crate::pace::{Pace, RECOVERY};

pub(super) fn check_losses(history: &History, pace: &Pace) -> Vec<String> {
    check(history, pace, is_lost)
}

pub(super) fn check_delays(history: &History, pace: &Pace) -> Vec<String> {
    check(history, pace, |join, message, end| !is_lost(join, message, end))
}

/// No change follows a gap on the same join, so no notice makes up for one that was passed over.
pub(super) fn check_holes(history: &History, _: &Pace) -> Vec<String> {
    let joins = history.joins.values().filter(|join| join.channel == Channel::Notes);
    let holes = joins.filter_map(|join| {
        let mut missing = sent_to(history, join).filter(|it| !join.first_seen.contains_key(&it.id));
        let skipped = missing.next().filter(|first| is_overtaken(history, join, first))?;
        Some(format!("{} got later changes, but not {skipped:?}", join.describe()))
    });
    holes.collect()
}

/// The join has seen a later message from the same node, or from the database.
fn is_overtaken(history: &History, join: &Join, message: &Message) -> bool {
    let mut seen = join.seen.iter().filter_map(|(_, id, _)| history.message(*id));
    seen.any(|other| other.sent > message.sent && other.origin.node() == message.origin.node())
}

/// Neither the message nor a notice came, however late.
fn is_lost(join: &Join, message: &Message, end: Time) -> bool {
    let has_listened = join.over.as_ref().is_none_or(|(_, ending)| *ending == Ending::Left);
    // One that left sooner, or whose run ended, may have been about to get either.
    has_listened && end > message.sent + RECOVERY / 2 && !join.first_seen.contains_key(&message.id)
}

fn check(history: &History, pace: &Pace, counts: fn(&Join, &Message, Time) -> bool) -> Vec<String> {
    let mut found = Vec::new();
    for join in history.joins.values() {
        let end = join.over.as_ref().map_or(history.end(), |(over, _)| *over);
        let mut overdue = debts(history, pace, join)
            .filter(|&(message, due)| due < end && counts(join, message, end));
        if let Some((message, due)) = overdue.next() {
            found.push(format!(
                "{} had neither a notice nor {message:?} by {due:.3?}, and {} more were overdue",
                join.describe(),
                overdue.count()
            ));
        }
    }
    found
}

/// Whether an open join may yet get, or be told of, something that was sent before `time`, or that
/// has gone missing since.
pub(super) fn has_debts_to_come(history: &History, pace: &Pace, time: Time) -> bool {
    history.joins.values().filter(|join| join.over.is_none()).any(|join| {
        debts(history, pace, join).any(|(message, due)| {
            due >= history.end() && (message.sent < time || is_overtaken(history, join, message))
        })
    })
}

/// The accepted messages that the join is promised, in the order sent.
pub(super) fn sent_to<'a>(
    history: &'a History,
    join: &'a Join,
) -> impl Iterator<Item = &'a Message> {
    let later = &history.messages[history.messages.partition_point(|it| it.sent < join.at)..];
    let meanwhile = later.iter().take_while(|message| join.is_open_at(message.sent));
    meanwhile.filter(|message| message.accepted.is_some() && is_owed(join, message))
}

/// What the join is owed and did not get in time, and when that time is up.
fn debts<'a>(
    history: &'a History,
    pace: &'a Pace,
    join: &'a Join,
) -> impl Iterator<Item = (&'a Message, Time)> {
    sent_to(history, join).filter_map(|message| {
        let seen = join.first_seen.get(&message.id);
        let is_seen_by = |time| seen.is_some_and(|&seen| seen <= time);
        if is_seen_by(message.accepted? + limit(pace, message)) {
            return None;
        }
        let due = counts_from(history, pace, join, message)? + limit(pace, message);
        (!is_seen_by(due)).then_some((message, due))
    })
}

fn limit(pace: &Pace, message: &Message) -> Duration {
    match message.origin.node() {
        Some(_) => pace.notice_within(),
        None => pace.stream_notice_within(),
    }
}

fn is_owed(join: &Join, message: &Message) -> bool {
    // Apps fetch on the reply, so a join that was answered before its changes flowed must be ended.
    let is_live = || {
        join.tokens[0]
            .live
            .is_some_and(|live| live < message.sent || join.channel == Channel::Notes)
    };
    (message.tenant, message.channel) == (join.client.tenant, join.channel)
        && match message.origin {
            Origin::Socket { .. } | Origin::Request { .. } => true,
            Origin::Database => is_live(),
            // A change that is still on its way may be judged by any later token.
            Origin::Table { owner } => {
                let is_in_force = |live| live < message.sent;
                let first =
                    join.tokens.iter().rposition(|token| token.live.is_some_and(is_in_force));
                is_live() && join.tokens[first.unwrap_or(0)..].iter().all(|it| it.user == owner)
            }
        }
}

/// When the time for a notice starts. `None` if none is promised.
pub(super) fn counts_from(
    history: &History,
    pace: &Pace,
    join: &Join,
    message: &Message,
) -> Option<Time> {
    let (mut start, sender) = (message.accepted?, message.origin.node());
    let mut was_unknown = false;
    for span in &history.faults {
        let [ended, settled] = [span.ended, span.settled].map(|at| at.unwrap_or(history.end()));
        // A join that was accepted before the stream ran gets its rows, or its notice, when that does.
        let is_trusting = message.origin == Origin::Database && !join.client.asks_if_ready();
        if is_trusting && (span.began..=settled).contains(&join.at) {
            start = start.max(settled);
        }
        if span.began > start + limit(pace, message) || ended + limit(pace, message) < start {
            continue;
        }
        // Nodes that have yet to meet need the control plane for it.
        let is_unknown = sender.filter(|&sender| sender != join.node).is_some_and(|sender| {
            let is_apart = span.fault.separates(sender, join.node)
                || [sender, join.node].iter().any(|node| span.fault.cuts_from_members(node));
            is_apart && !was_hearing(history, pace, join, message, span)
        });
        was_unknown |= is_unknown;
        if is_unknown || span.fault.freezes(join.node) {
            start = start.max(ended);
        }
    }
    let dies_first = |span: &Span| {
        sender.is_some_and(|sender| span.fault.restarts(sender))
            && span.ended.is_none_or(|ended| ended > message.sent)
            && span.began < start + limit(pace, message)
    };
    (!was_unknown || !history.faults.iter().any(dies_first)).then_some(start)
}

/// Whether the join heard the process that sent `message` shortly before the fault.
fn was_hearing(
    history: &History,
    pace: &Pace,
    join: &Join,
    message: &Message,
    span: &Span,
) -> bool {
    let sender = message.origin.node();
    let has_restarted_since = |time| {
        let mut restarts =
            history.faults.iter().filter(|it| sender.is_some_and(|node| it.fault.restarts(node)));
        restarts.any(|restart| {
            restart.ended.is_some_and(|ended| time < ended) && restart.began < message.sent
        })
    };
    let before = join.seen.iter().filter(|(time, ..)| *time < span.began);
    let mut heard = before.filter_map(|(_, id, _)| history.message(*id));
    heard.rfind(|earlier| earlier.origin.node() == sender).is_some_and(|earlier| {
        span.began - earlier.sent < pace.timings.feed_idle / 2 && !has_restarted_since(earlier.sent)
    })
}

#[cfg(test)]
mod tests {
    use super::super::story::{ANN, Story, cut, socket_on, usual_pace};
    use super::*;
    use crate::fault::Fault;
    use crate::history::{Event, Id};
    use belfry_test_support::cluster::Party;

    fn both(history: &History, pace: &Pace) -> Vec<String> {
        check(history, pace, |_, _, _| true)
    }

    fn missing(channel: Channel, origin: Origin) -> (Story, Id, Id) {
        let mut story = Story::default();
        let (join, id) = (story.join(ANN, channel), story.send(channel, origin));
        (story, join, id)
    }

    #[test]
    fn a_message_that_neither_comes_nor_is_told_of_in_time_fails() {
        let anns_row = (Channel::Notes, Origin::Table { owner: "ann" });
        for (channel, origin) in
            [(Channel::Lobby, socket_on("b")), (Channel::Room, Origin::Database), anns_row]
        {
            let (mut story, join, id) = missing(channel, origin);
            story.wait(19).see(join, id).wait(60).passes(both);
            let (mut story, join, _) = missing(channel, origin);
            story.wait(19).interrupt(join, "").wait(60).passes(both);
            let (mut story, join, id) = missing(channel, origin);
            story.wait(21).fails(check_losses, "neither").passes(check_delays);
            story.see(join, id).fails(check_delays, "neither").passes(check_losses);
            let (mut story, join, _) = missing(channel, origin);
            story.wait(21).interrupt(join, "").fails(check_delays, "neither");
        }
    }

    #[test]
    fn a_delete_is_owed_to_the_rows_owner_alone() {
        let deleted = |owner| {
            let (mut story, channel, id) = (Story::default(), Channel::Notes, -7);
            story.join(ANN, channel);
            story.then(Event::Sent {
                id,
                tenant: ANN.tenant,
                channel,
                origin: Origin::Table { owner },
            });
            story.then(Event::Accepted { id }).wait(21);
            story
        };
        deleted("ann").fails(check_losses, "id: -7");
        deleted("bob").passes(both);
    }

    #[test]
    fn a_change_that_follows_a_gap_fails_whatever_notice_comes() {
        let anns = Origin::Table { owner: "ann" };
        let (mut story, join, _) = missing(Channel::Notes, anns);
        let later = story.send(Channel::Notes, anns);
        story.passes(check_holes).see(join, later).interrupt(join, "").wait(60);
        story.passes(both).fails(check_holes, "later changes");

        let (mut story, join, _) = missing(Channel::Notes, Origin::Table { owner: "bob" });
        let later = story.send(Channel::Notes, anns);
        story.see(join, later).passes(check_holes);
    }

    #[test]
    fn a_change_between_the_reply_and_the_subscription_is_owed() {
        let (mut story, join, channel) = (Story::default(), 100, Channel::Notes);
        story.then(Event::Joined { join, client: ANN, node: ANN.home, channel, user: ANN.user });
        story.send(channel, Origin::Table { owner: ANN.user });
        story.wait(1).then(Event::Live { join }).wait(20).fails(check_losses, "neither");
    }

    #[test]
    fn a_round_waits_for_a_message_that_went_missing_after_its_heal() {
        let waits = |story: &Story| has_debts_to_come(&story.history, &usual_pace(), Time::ZERO);
        let (mut story, join, _) = missing(Channel::Room, Origin::Database);
        let later = story.send(Channel::Room, Origin::Database);
        assert!(!waits(&story));
        assert!(waits(story.see(join, later)));
        assert!(!waits(story.wait(21).fails(check_losses, "neither")));
    }

    #[test]
    fn what_is_not_promised_passes() {
        missing(Channel::Notes, Origin::Table { owner: "bob" }).0.wait(60).passes(both);
        let mut story = Story::default();
        story.send(Channel::Lobby, socket_on("b"));
        story.join(ANN, Channel::Lobby);
        story.wait(60).passes(both);
    }

    #[test]
    fn only_nodes_that_were_already_apart_have_until_after_the_heal() {
        let partition = cut(Party::Node("a"), Party::Node("b"));
        let (mut story, join, id) = missing(Channel::Lobby, socket_on("b"));
        story
            .see(join, id)
            .then(Event::Began(partition.clone()))
            .send(Channel::Lobby, socket_on("b"));
        story.wait(21).fails(both, "neither");

        let mut story = Story::default();
        story.then(Event::Began(partition.clone())).join(ANN, Channel::Lobby);
        story.send(Channel::Lobby, socket_on("b"));
        story.wait(60).then(Event::Ended(partition)).wait(19).passes(both);
        story.wait(2).fails(both, "neither");
        story.then(Event::Began(Fault::Kill(Party::Node("b")))).fails(both, "neither");
    }
}
