//! Decides who may see which change: no more than a `SELECT` by that role and those claims.
//!
//! A [`TableRole`] is one table under one role. For each batch, its *catalog check* makes sure that
//! the commits are visible and that nothing it knows of the table has changed. Then `batch_check`
//! finds the candidates in the indexes, applies their filters, has Postgres evaluate the policies
//! over the row versions, and writes what each may have. What the WAL lacks of a version comes from
//! the [`Past`]. When in doubt, it delivers nothing and reports a gap.

mod batch_check;
pub mod binding;
mod column_path;
mod condition;
mod decisions;
mod definitions;
mod dependencies;
mod derived;
mod digests;
mod exclusion;
pub mod executor;
mod extent;
pub mod filter;
pub mod image;
mod index;
mod layout;
mod list_entry;
pub mod lookup;
mod named;
pub mod node_tree;
mod old_rows;
mod order;
mod past;
pub mod policy;
pub mod predicate;
mod query_batch;
mod ranges;
pub mod record;
mod row_query;
mod shortcuts;
pub mod shortlist;
mod snapshot;
pub mod subscribers;
pub mod table;
pub mod table_role;
mod versions;

use std::collections::BTreeMap;
use std::sync::Arc;

use belfry_postgres::replication::{Commit, Position};
use belfry_postgres::{Row, sqlstate};
use belfry_proto::{self as proto, GapCause};

pub use dependencies::{Commands, Dependencies};
pub use digests::Digests;
pub use exclusion::Exclusion;
pub use executor::{Failure, PolicyExecutor, answered, connection_options, key_of};
pub use extent::Extent;
pub use index::SubscriberId;
pub use named::names_in;
pub use past::{Past, TrailingSnapshot};
pub use snapshot::{Snapshot, SnapshotOptions, SnapshotQuery};
pub use subscribers::{Principal, Start};
pub use table_role::{Accepted, Batch, TableRole, check_role};

/// A row's change, as the stream brought it.
pub struct Change {
    pub position: Position,
    pub commit: Commit,
    pub row: Row,
}

impl belfry_postgres::Entry for Change {
    fn cost(&self) -> usize {
        size_of::<Self>() + self.row.size()
    }
}

/// A subscription: the link of its node, and its key there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SubscriptionId {
    pub link: u64,
    pub key: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Recipient {
    pub subscription: SubscriptionId,
    pub binding: u32,
}

pub struct Delivery {
    pub position: Position,
    pub change: proto::Change,
    pub audiences: Audiences,
}

/// By link.
type Audiences = Arc<[(u64, proto::Audience)]>;

/// The subscriptions that have missed a change, each with the first cause.
#[derive(Default)]
pub struct Gaps(pub BTreeMap<SubscriptionId, proto::Gap>);

impl Gaps {
    pub fn add(&mut self, recipient: Recipient, cause: GapCause, sqlstate: &str) {
        self.end(recipient.subscription, cause, sqlstate);
    }

    /// Takes out the subscriptions whose check only ran out of time.
    pub fn take_timed_out(&mut self) -> Vec<SubscriptionId> {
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

    pub fn end(&mut self, id: SubscriptionId, cause: GapCause, sqlstate: &str) {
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
