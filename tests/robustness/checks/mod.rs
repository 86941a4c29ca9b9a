//! One checker for each promise. Each reads a history and nothing else, and returns what breaks it.

mod access;
mod bounds;
mod clients;
mod edits;
mod gaps;
mod notices;
mod order;
mod past;
mod presence;
mod recovery;
mod resume;
mod rows;
mod service;
mod story;
mod tally;
mod tenants;
mod workers;

use std::fmt;

use crate::fault::Fault;
use crate::history::{History, Round, Span, Time};
use crate::pace::Pace;

pub(crate) use tally::Tally;
pub(crate) use workers::worker_nodes;

type Checker = fn(&History, &Pace) -> Vec<String>;

/// No load on the machine excuses what these find.
const TIMELESS: [(&str, Checker); 16] = [
    ("no more than a select", rows::check),
    ("no more than a member's select", access::leaks::check),
    ("access follows once calm", access::calm::check),
    ("tenants are apart", tenants::check),
    ("in order, and once", order::check),
    ("no silent gap", gaps::check_losses),
    ("no change follows a gap", gaps::check_holes),
    ("a resume brings everything once", resume::messages::check),
    ("a live query resumes where it was", resume::lists::check),
    ("some channel resumes", resume::exercise::check),
    ("presence converges", presence::check),
    ("admin writes are kept", edits::check),
    ("epochs only rise", workers::check_epochs),
    ("one worker reads the slot", workers::check_readers),
    ("a reader's queue is bounded", bounds::check),
    ("everything works again", recovery::check),
];

/// These count on the servers getting a processor well within their shortened waits.
const TIMED: [(&str, Checker); 7] = [
    ("every client comes back", clients::check),
    ("no late message or notice", gaps::check_delays),
    ("no needless notice", notices::check),
    ("no needless reset", resume::resets::check),
    ("access follows in time", access::deadlines::check),
    ("only a change of access is told as one", access::endings::check),
    ("serving goes on", service::check),
];

pub(crate) struct Violation {
    pub(crate) checker: &'static str,
    pub(crate) what: String,
}

impl Violation {
    pub(crate) fn is_timed(&self) -> bool {
        TIMED.iter().any(|&(checker, _)| checker == self.checker)
    }
}

impl fmt::Display for Violation {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}: {}", self.checker, self.what)
    }
}

pub(crate) fn judge(history: &History, pace: &Pace) -> Vec<Violation> {
    let ask = |(checker, check): (_, Checker)| {
        check(history, pace).into_iter().map(move |what| Violation { checker, what })
    };
    TIMELESS.into_iter().chain(TIMED).flat_map(ask).collect()
}

/// Whether the last round could be judged now, with nothing more to come that might mend it.
pub(crate) fn is_settled(history: &History, pace: &Pace) -> bool {
    let (healed, now) = (history.rounds.last().unwrap().healed, history.end());
    recovery::lacking(history, healed, now).is_empty()
        && presence::differences(history, now).is_empty()
        && workers::usurpers(history, healed, now).is_empty()
        && !gaps::has_debts_to_come(history, pace, healed)
        && resume::messages::losses(history, pace, (healed, now)).is_empty()
}

pub(crate) fn is_followed(history: &History) -> bool {
    access::calm::differences(history, history.end()).is_empty()
}

/// When each round healed and settled.
fn settled_rounds(history: &History) -> impl Iterator<Item = (Time, Time)> {
    history.rounds.iter().filter_map(|&Round { healed, settled }| Some((healed, settled?)))
}

/// The faults that may be to blame at `time`: those of a round that had not settled, or only just,
/// and those that had yet to be found out.
fn suspects<'a>(history: &'a History, pace: &Pace, time: Time) -> Vec<&'a Fault> {
    suspects_between(history, pace, time, time)
}

fn suspects_between<'a>(history: &'a History, pace: &Pace, from: Time, to: Time) -> Vec<&'a Fault> {
    let is_over = |span: &Span| {
        let found_out = span.ended.unwrap_or(span.began) + span.fault.goes_unnoticed(&pace.timings);
        span.settled.is_some_and(|settled| from > settled.max(found_out) + pace.timings.gap_spread)
    };
    let recent = history.faults.iter().filter(|span| span.began < to && !is_over(span));
    recent.map(|span| &span.fault).collect()
}
