//! The tables of the tenant's publication, and which of them a binding covers.

use std::collections::{HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};

use belfry_postgres::DatabaseError;
use belfry_rls::answered;
use belfry_rls::binding::Binding;
use serde::Deserialize;
use sqlx::{AssertSqlSafe, PgConnection};

/// Postgres 14 cannot publish a schema.
const BEFORE_15: &str = "pg_publication_namespace (oid, pnpubid, pnnspid) as (select 0::oid, 0::oid, 0::oid where false),";

/// What `poll.sql` has seen.
#[derive(Deserialize)]
pub(super) struct PublicationPoll {
    pub(super) snapshot: String,
    pub(super) wal_inserted: u64,
    pub(super) wal_flushed: u64,
    pub(super) server: i64,
    /// The database's own, if it has one.
    pub(super) search_path: Option<String>,
    pub(super) publication: Option<Version>,
    is_via_root: bool,
    has_all_actions: bool,
    digest: String,
    tables: Option<Vec<Published>>,
    pub(super) standby_names: String,
    pub(super) is_standby: bool,
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
pub(super) struct Version {
    /// It is new whenever the publication is made anew.
    pub(super) id: u32,
    /// It is new whenever an option is set, also if that is set back.
    pub(super) revision: i64,
}

/// A table that is published, or a partitioned one above one that is.
#[derive(Deserialize)]
struct Published {
    id: u32,
    schema: String,
    name: String,
    is_partitioned: bool,
    parent: Option<u32>,
    /// The id of the catalog's row that publishes it. It is new whenever that is added again.
    entry: Option<u32>,
    /// That entry has a row filter or a column list.
    is_partial: bool,
    /// It is new whenever the table comes back to the parent or the schema that publishes it.
    membership: String,
    /// It has left the publication. Its changes are still served up to this LSN.
    #[serde(skip)]
    left_at: Option<u64>,
}

#[derive(Default)]
pub(super) struct Publication {
    pub(super) version: Option<Version>,
    /// It leaves out inserts, updates or deletes.
    pub(super) lacks_actions: bool,
    is_via_root: bool,
    digest: String,
    tables: HashMap<u32, Published>,
    /// Without those that have left.
    by_name: HashMap<(String, String), u32>,
    first_left_at: Option<u64>,
}

/// The tables for which a change of the publication is a gap.
#[derive(Default)]
pub(super) struct PublicationDiff {
    /// They were unpublished for a while.
    pub(super) renewed: Vec<u32>,
    /// Rows have come or gone with a partition, or will without a change to show for it.
    pub(super) reshaped: Vec<u32>,
}

impl Publication {
    pub(super) async fn poll(
        &self,
        connection: &mut PgConnection,
        name: &str,
        slot: &str,
    ) -> Result<PublicationPoll, DatabaseError> {
        let is_old = connection.server_version_num().is_some_and(|version| version < 150_000);
        let sql =
            format!(include_str!("poll.sql"), before_15 = if is_old { BEFORE_15 } else { "" });
        let query = sqlx::query_scalar(AssertSqlSafe(sql)).bind(name).bind(&self.digest).bind(slot);
        let json: String = answered(query.fetch_one(connection)).await?;
        Ok(serde_json::from_str(&json).map_err(|error| sqlx::Error::Decode(error.into()))?)
    }

    /// `None` if nothing has changed.
    pub(super) fn update(&mut self, poll: &mut PublicationPoll) -> Option<PublicationDiff> {
        (self.is_via_root, self.lacks_actions) = (poll.is_via_root, !poll.has_all_actions);
        let known = std::mem::replace(&mut self.version, poll.publication);
        if known.map(|version| version.id) != self.version.map(|version| version.id) {
            self.tables.clear();
        }
        let Some(tables) = poll.tables.take() else {
            return (known != self.version).then(PublicationDiff::default);
        };
        let before: HashSet<_> = self
            .tables
            .values()
            .filter(|table| table.left_at.is_none())
            .map(|table| (table.id, table.parent))
            .collect();
        let after = tables.iter().map(|table| (table.id, table.parent)).collect();
        let parents = before.symmetric_difference(&after).filter_map(|&(_, parent)| parent);
        let reshaped = parents.flat_map(|parent| self.with_ancestors(parent)).collect();
        let is_renewed = |now: &&Published| {
            self.tables.get(&now.id).is_some_and(|old| {
                let has_returned = old.parent == now.parent && old.membership != now.membership;
                old.left_at.is_some()
                    || old.entry.is_some() && (old.entry != now.entry || has_returned)
            })
        };
        let renewed = tables
            .iter()
            .filter(is_renewed)
            .flat_map(|table| self.with_ancestors(table.id))
            .collect();
        self.digest.clone_from(&poll.digest);
        self.by_name = tables
            .iter()
            .map(|table| ((table.schema.clone(), table.name.clone()), table.id))
            .collect();
        self.tables
            .values_mut()
            .for_each(|old| old.left_at = old.left_at.or(Some(poll.wal_flushed)));
        self.tables.extend(tables.into_iter().map(|table| (table.id, table)));
        self.first_left_at = self.tables.values().filter_map(|table| table.left_at).min();
        Some(PublicationDiff { renewed, reshaped })
    }

    /// Forgets the tables that left before `lsn`, and says whether there were any.
    pub(super) fn forget_left(&mut self, lsn: u64) -> bool {
        let has_any = self.first_left_at.is_some_and(|left_at| left_at <= lsn);
        if has_any {
            self.tables.retain(|_, table| table.left_at.is_none_or(|left_at| left_at > lsn));
            self.first_left_at = self.tables.values().filter_map(|table| table.left_at).min();
        }
        has_any
    }

    /// The table, and the partitioned tables above it.
    pub(super) fn with_ancestors(&self, table: u32) -> impl Iterator<Item = u32> {
        let above = |table: &u32| self.tables.get(table)?.parent;
        // A table that has left keeps its old parent, which could close a circle.
        std::iter::successors(Some(table), above).take(self.tables.len().max(1))
    }

    pub(super) fn streams_every_action(&self, table: u32) -> bool {
        let is_streamed = |it: &Published| it.entry.is_some() && it.left_at.is_none();
        !self.lacks_actions && self.tables.get(&table).is_some_and(is_streamed)
    }

    pub(super) fn name_of(&self, table: u32) -> String {
        let published = self.tables.get(&table);
        published.map(|it| format!("{}.{}", it.schema, it.name)).unwrap_or_default()
    }

    /// Whether it has a row filter or a column list.
    pub(super) fn is_partial(&self, table: u32) -> bool {
        self.tables.get(&table).is_some_and(|it| it.is_partial)
    }

    /// In order. Of those that have left, only the ones in `bound` count.
    pub(super) fn covered_by(
        &self,
        binding: &Binding,
        bound: impl Iterator<Item = u32>,
    ) -> Vec<u32> {
        let is_below_root = |table: u32| {
            self.is_via_root
                && self
                    .with_ancestors(table)
                    .skip(1)
                    .any(|above| self.tables.get(&above).is_some_and(|above| above.entry.is_some()))
        };
        let mut covered: Vec<_> = if binding.is_wildcard() {
            // Only under the names that the stream has, or each change would come twice.
            let is_streamed = |table: &&Published| {
                table.left_at.is_none()
                    && table.entry.is_some()
                    && (self.is_via_root || !table.is_partitioned)
            };
            self.tables
                .values()
                .filter(is_streamed)
                .filter(|table| binding.covers(&table.schema, &table.name))
                .map(|table| table.id)
                .collect()
        } else {
            self.by_name
                .get(&(binding.schema.clone(), binding.table.clone()))
                .copied()
                .into_iter()
                .collect()
        };
        covered.retain(|&table| !is_below_root(table));
        covered.extend(
            bound.filter(|table| {
                self.tables.get(table).is_some_and(|table| table.left_at.is_some())
            }),
        );
        covered.sort_unstable();
        covered
    }

    /// The same on any worker of this release, while these tables stay published.
    pub(super) fn fingerprint(&self, tables: impl Iterator<Item = u32>) -> u64 {
        let mut hasher = DefaultHasher::new();
        tables.for_each(|id| (id, self.tables.get(&id).map(|table| table.entry)).hash(&mut hasher));
        hasher.finish()
    }
}
