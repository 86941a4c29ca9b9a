//! Decides who may see which change: no more than a `SELECT` by that role and those claims.
//!
//! A [`View`] is one table under one role. For each batch its *guard* makes sure that the commits are
//! visible and that nothing it knows of the table has changed. Then a `pass` finds the candidates in
//! its indexes, applies their filters, has Postgres evaluate the policies over the row versions in
//! the WAL, and writes what each may have. When in doubt, it delivers nothing and reports a gap.

mod condition;
mod court;
mod derived;
mod explain;
mod extent;
#[cfg(any(test, feature = "fuzzing"))]
pub(super) mod fuzz;
mod image;
mod index;
mod layout;
mod node_tree;
mod pass;
mod policy;
mod predicate;
mod ranges;
mod record;
mod shortcuts;
mod snapshot;
mod subject;
mod table;
mod targets;
mod tellings;
mod verdicts;
mod view;

use std::collections::BTreeMap;
use std::sync::Arc;

use belfry_proto::{self as proto, GapCause};

use crate::postgres::replication::{Commit, Position};
use crate::postgres::{Row, sqlstate};

pub(super) use court::{Court, Failure, answered, connection_options, key_of};
pub(crate) use explain::{Checking, explain, how_checked};
pub(super) use index::Place;
pub(super) use snapshot::{Snapshot, SnapshotQuery, SnapshotTerms};
pub(super) use targets::{Principal, Start};
pub(super) use view::{Accepted, Batch, View, check_role};

/// A row's change, as the stream brought it.
pub(super) struct Change {
    pub(super) position: Position,
    pub(super) commit: Commit,
    pub(super) row: Row,
}

/// A subscription: the link of its node, and its key there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct SubscriptionId {
    pub(super) link: u64,
    pub(super) key: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Recipient {
    pub(super) subscription: SubscriptionId,
    pub(super) binding: u32,
}

pub(super) struct Delivery {
    pub(super) position: Position,
    pub(super) change: proto::Change,
    pub(super) audiences: Audiences,
}

/// By link.
type Audiences = Arc<[(u64, proto::Audience)]>;

/// The subscriptions that have missed a change, each with the first cause.
#[derive(Default)]
pub(super) struct Gaps(pub(super) BTreeMap<SubscriptionId, proto::Gap>);

impl Gaps {
    pub(super) fn add(&mut self, recipient: Recipient, cause: GapCause, sqlstate: &str) {
        self.end(recipient.subscription, cause, sqlstate);
    }

    /// Takes out the subscriptions whose check only ran out of time.
    pub(super) fn take_timed_out(&mut self) -> Vec<SubscriptionId> {
        let timed_out = self.0.extract_if(.., |_, gap| sqlstate::is_timeout(&gap.sqlstate));
        timed_out.map(|(id, _)| id).collect()
    }

    fn end_audiences(&mut self, audiences: &Audiences, cause: GapCause, sqlstate: &str) {
        for (link, audience) in audiences.iter() {
            audience
                .subscriptions
                .iter()
                .for_each(|&key| self.end(SubscriptionId { link: *link, key }, cause, sqlstate));
        }
    }

    pub(super) fn end(&mut self, id: SubscriptionId, cause: GapCause, sqlstate: &str) {
        self.0.entry(id).or_insert_with(|| proto::Gap {
            subscription: id.key,
            cause: cause.into(),
            sqlstate: sqlstate.into(),
        });
    }
}

/// `recipients` are in order.
fn audiences(recipients: impl Iterator<Item = Recipient>) -> Audiences {
    let mut audiences: Vec<(u64, proto::Audience)> = Vec::new();
    for Recipient { subscription, binding } in recipients {
        let own = audiences.pop_if(|(link, _)| *link == subscription.link);
        let (link, mut audience) =
            own.unwrap_or_else(|| (subscription.link, proto::Audience::default()));
        audience.subscriptions.push(subscription.key);
        audience.bindings.push(binding);
        audiences.push((link, audience));
    }
    audiences.into()
}
