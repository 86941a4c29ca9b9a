//! A channel's history on its way from one node's journal to another's.
//!
//! The new node gets the channel's topic before the old one lets go, so the two overlap. Each has
//! an origin's broadcasts in order, and the old node's last one shows where the overlap ends.

use std::cell::Cell;
use std::collections::{HashMap, HashSet};

use belfry_proto::{self as proto, History, ResetCause, record};
use belfry_protocol::wire::{self, Message, Stamp};
use belfry_protocol::{Cursor, ResumeKey};
use tokio::time::Instant;

use super::marks::{MARK_BYTES, Mark};
use super::{Body, Journal, Missed};

/// The records of the histories that came in one transfer.
#[derive(Default)]
pub struct Bodies(HashMap<Cursor, Body>);

impl Bodies {
    /// Takes them out of `history`.
    pub fn take_from(&mut self, history: &mut History) {
        for proto::Record { cursor, body } in history.records.drain(..) {
            let body = match body {
                Some(record::Body::Change(data)) => Some(Body::Change(data)),
                Some(record::Body::Broadcast(broadcast)) => wire::decode(vec![broadcast], 0)
                    .next()
                    .map(|message| Body::Broadcast(message.broadcast, message.stamp)),
                None => None,
            };
            self.0.extend(body.map(|body| (Cursor(cursor), body)));
        }
    }
}

impl Journal {
    /// What follows `cursor`, or else all that can be had: a cursor that is too old may be that of a
    /// join which its client has given up. It leaves out what was `sent` earlier in the transfer.
    pub fn export(
        &self,
        key: ResumeKey,
        cursor: Option<Cursor>,
        sent: &mut HashSet<Cursor>,
    ) -> Result<History, ResetCause> {
        let (start, missed) = self.newest(key, cursor)?;
        let member = &self.members[&key];
        let record = |Missed { body, cursor, .. }: &Missed| {
            let body = match body {
                Body::Change(data) => Some(record::Body::Change(data.clone())),
                Body::Broadcast(broadcast, _) => {
                    let message = Message::new(member.topic.clone(), broadcast.clone());
                    wire::encode([&message].into_iter()).pop().map(record::Body::Broadcast)
                }
                Body::Unkept => None,
            };
            proto::Record { cursor: cursor.0, body }
        };
        let mark = |Missed { cursor, ids, .. }: &Missed| proto::Mark {
            cursor: cursor.0,
            bindings: ids.as_deref().unwrap_or_default().into(),
        };
        let head = |&(Stamp { origin, number, index }, _)| proto::Stamp { origin, number, index };
        Ok(History {
            cursor: start.0,
            marks: missed.iter().map(mark).collect(),
            records: missed.iter().filter(|it| sent.insert(it.cursor)).map(record).collect(),
            heads: self.heads.values().map(head).collect(),
            reads_broadcasts: member.broadcasts_from.is_some(),
        })
    }

    /// For a channel that joined here before its history was exported. This node must have had
    /// everything up to the history's `heads` since.
    pub fn import(&mut self, key: ResumeKey, history: History, bodies: &Bodies) {
        let (now, mut earlier) = (Instant::now(), vec![Mark::start(Cursor(history.cursor))]);
        for proto::Mark { cursor, bindings } in history.marks {
            let cursor = Cursor(cursor);
            let body = bodies.0.get(&cursor).unwrap_or(&Body::Unkept);
            let offset = self.records.import(body, cursor, MARK_BYTES, now);
            earlier.push(Mark {
                offset,
                cursor,
                ids: (!bindings.is_empty()).then(|| bindings.into()),
            });
        }
        let stamp =
            |proto::Stamp { origin, number, index }| (origin, Stamp { origin, number, index });
        let heads: HashMap<_, _> = history.heads.into_iter().map(stamp).collect();
        let has_unstamped = Cell::new(false);
        let is_new = |body: &Body| {
            let Body::Broadcast(_, stamp) = body else { return true };
            has_unstamped.set(has_unstamped.get() || stamp.number == 0);
            heads.get(&stamp.origin).is_none_or(|head| stamp > head)
        };
        if let Some(member) = self.members.get_mut(&key).filter(|_| !history.reads_broadcasts) {
            member.broadcasts_from = None;
        }
        self.splice(key, earlier, is_new);
        if has_unstamped.get() {
            self.note_gap(key);
        }
        for (origin, head) in heads {
            let known = self.heads.entry(origin).or_insert((head, now));
            known.0 = known.0.max(head);
        }
        self.records.enforce_limits(now);
    }
}
