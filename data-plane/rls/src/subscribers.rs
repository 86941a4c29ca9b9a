//! The subscribers of one table-role, indexed by their filters and by whose rows they may see.

use std::collections::HashMap;
use std::sync::Arc;

use belfry_postgres::replication::Position;
use belfry_postgres::{Datum, Visibility};
use belfry_protocol::lasting_claims;
use slab::Slab;
use tokio::time::Instant;

use crate::binding::Binding;
use crate::column_path::ColumnPath;
use crate::executor::{Failure, PolicyExecutor, Query, key_of};
use crate::image::Image;
use crate::index::{Index, Key, SubscriberId};
use crate::policy::OwnerQuery;
use crate::predicate::Predicate;
use crate::ranges::{Range, Ranges};
use crate::{Change, Recipient};

/// One binding, on one of its tables.
pub struct Subscriber {
    pub recipient: Recipient,
    pub binding: Arc<Binding>,
    pub claims: Arc<str>,
    /// The same for equal claims, and for equal forms.
    pub identity: u64,
    pub form: u64,
    /// The same under its user's next token.
    pub user: u64,
    pub predicate: Option<Arc<Predicate>>,
    /// `None` while it waits for its snapshot.
    pub start: Option<Start>,
    pub ownership: Ownership,
    /// When it was last sent a change that only says what is wrong with the table.
    pub(crate) refused_at: Option<Instant>,
}

/// Whom a subscription is for.
#[derive(Clone)]
pub struct Principal {
    pub role: Arc<str>,
    /// A JSON object.
    pub claims: Arc<str>,
    /// The same for all subscriptions of one socket.
    pub client: u64,
}

/// Which changes a binding is to get.
#[derive(Clone)]
pub struct Start {
    pub from: Position,
    /// Commits that this sees came before the binding. All of them lie before `seen_before`.
    pub seen: Arc<Visibility>,
    pub seen_before: u64,
    /// Those that start behind the others catch up together, under one number.
    pub round: u64,
}

/// What the owner index knows of an identity.
#[derive(Clone, PartialEq)]
pub enum Ownership {
    Uncomputed,
    /// It could not be computed, so the policy is asked about every row.
    Unknown,
    AnyRow,
    Rows(Vec<Key>),
}

/// What a subscriber's filter is indexed under.
enum IndexKey {
    /// `None` if any row may match.
    Keys(Option<Vec<Key>>),
    Range(Range),
}

#[derive(Default)]
pub struct Subscribers {
    places: Slab<Subscriber>,
    by_filter: Index,
    /// In place of `by_filter`, for filters that have a range and no keys.
    by_range: Ranges,
    by_owner: Index,
    has_uncomputed: bool,
    leavers: usize,
    /// How many have each form.
    forms: HashMap<u64, usize>,
}

impl Subscriber {
    pub fn new(
        recipient: Recipient,
        binding: Arc<Binding>,
        principal: &Principal,
        predicate: Option<Predicate>,
        start: Option<Start>,
    ) -> Self {
        let claims = principal.claims.clone();
        let (identity, form, predicate) = (
            key_of(&claims),
            key_of(&binding.form),
            predicate.map(|predicate| Arc::new(predicate.asked_by(principal.client))),
        );
        Self {
            user: key_of(lasting_claims(&claims)),
            recipient,
            binding,
            claims,
            identity,
            form,
            predicate,
            start,
            ownership: Ownership::Uncomputed,
            refused_at: None,
        }
    }

    /// `round` is there while only those that lag are served.
    pub(crate) fn awaits(&self, change: &Change, round: Option<u64>) -> bool {
        self.start.as_ref().is_some_and(|start| {
            change.position >= start.from
                && round.is_none_or(|round| round == start.round)
                && (change.position.lsn >= start.seen_before || !start.seen.sees(change.commit.xid))
        })
    }

    pub(crate) fn awaits_all_from(&self, change: &Change) -> bool {
        self.start.as_ref().is_some_and(|start| {
            change.position >= start.from && change.position.lsn >= start.seen_before
        })
    }

    pub fn query<Input>(&self, input: Input) -> Query<'_, Input> {
        Query { claims: &self.claims, input, requester: self.user }
    }

    fn filing(&self) -> IndexKey {
        let Some(predicate) = &self.predicate else { return IndexKey::Keys(None) };
        match predicate.keys() {
            None => predicate.range().map_or(IndexKey::Keys(None), IndexKey::Range),
            keys => IndexKey::Keys(keys),
        }
    }
}

impl Ownership {
    /// `None` if it cannot be told from the index.
    pub fn covers(&self, image: &Image) -> Option<bool> {
        let Self::Rows(keys) = self else { return (*self == Self::AnyRow).then_some(true) };
        let mut values = keys.iter().map(|(subject, value)| (image.current(subject.column), value));
        if values.clone().any(|(found, value)| found == Datum::Text(value)) {
            return Some(true);
        }
        values.all(|(found, _)| found != Datum::Absent).then_some(false)
    }

    fn keys(&self) -> Option<&[Key]> {
        if let Self::Rows(keys) = self { Some(keys) } else { None }
    }
}

impl std::ops::Index<SubscriberId> for Subscribers {
    type Output = Subscriber;

    fn index(&self, place: SubscriberId) -> &Subscriber {
        &self.places[place as usize]
    }
}

impl std::ops::IndexMut<SubscriberId> for Subscribers {
    fn index_mut(&mut self, place: SubscriberId) -> &mut Subscriber {
        &mut self.places[place as usize]
    }
}

impl Subscribers {
    pub fn insert(&mut self, subscriber: Subscriber) -> SubscriberId {
        let place = self.places.vacant_key() as SubscriberId;
        match subscriber.filing() {
            IndexKey::Keys(keys) => self.by_filter.insert(place, keys.as_deref()),
            IndexKey::Range(range) => self.by_range.insert(place, range),
        }
        self.by_owner.insert(place, None);
        self.has_uncomputed = true;
        self.leavers += usize::from(subscriber.binding.wants_leaves);
        *self.forms.entry(subscriber.form).or_default() += 1;
        self.places.insert(subscriber);
        place
    }

    pub fn remove(&mut self, place: SubscriberId) {
        let subscriber = self.places.remove(place as usize);
        match subscriber.filing() {
            IndexKey::Keys(keys) => self.by_filter.remove(place, keys.as_deref()),
            IndexKey::Range(range) => self.by_range.remove(place, range),
        }
        self.by_owner.remove(place, subscriber.ownership.keys());
        self.leavers -= usize::from(subscriber.binding.wants_leaves);
        if let Some(others @ 1..) = self.forms.remove(&subscriber.form).map(|count| count - 1) {
            self.forms.insert(subscriber.form, others);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.places.is_empty()
    }

    pub(crate) fn forms(&self) -> usize {
        self.forms.len()
    }

    pub(crate) fn has_leavers(&self) -> bool {
        self.leavers > 0
    }

    pub fn iter(&self) -> impl Iterator<Item = (SubscriberId, &Subscriber)> {
        self.places.iter().map(|(place, subscriber)| (place as SubscriberId, subscriber))
    }

    /// Those in which the bindings started.
    pub fn snapshots(&self) -> impl Iterator<Item = &Visibility> {
        self.places.iter().filter_map(|(_, subscriber)| Some(&*subscriber.start.as_ref()?.seen))
    }

    /// About the most that one change can concern. A delete is not held to its owners.
    pub(crate) fn breadth(&self, by_owner: bool) -> usize {
        let by_filter = self.by_filter.breadth() + self.by_range.len();
        by_filter.min(if by_owner { self.by_owner.breadth() } else { usize::MAX })
    }

    /// Those that the image may concern, in order, from whichever index leaves fewer.
    pub fn find(&self, image: &Image, by_owner: bool) -> Vec<SubscriberId> {
        let owners =
            (by_owner && self.by_owner.can_evaluate(image)).then(|| self.by_owner.find(image));
        let (mut filters, in_range) = (self.by_filter.find(image), self.by_range.find(image));
        filters.extend((!in_range.is_empty()).then_some(&in_range[..]));
        let choices = [filters].into_iter().chain(owners);
        let lists = choices
            .min_by_key(|lists| lists.iter().map(|places| places.len()).sum::<usize>())
            .unwrap_or_default();
        let mut places = lists.concat();
        if lists.len() > 1 {
            places.sort();
            places.dedup();
        }
        places
    }

    /// For policies that have changed.
    pub(crate) fn forget_owners(&mut self) {
        (self.by_owner, self.has_uncomputed) = (Index::default(), true);
        for (place, subscriber) in &mut self.places {
            subscriber.ownership = Ownership::Uncomputed;
            self.by_owner.insert(place as SubscriberId, None);
        }
    }

    pub async fn compute_owners(
        &mut self,
        executor: &mut PolicyExecutor,
        role: &str,
        query: &OwnerQuery,
    ) -> Result<(), Failure> {
        if !self.has_uncomputed {
            return Ok(());
        }
        let mut identities: HashMap<u64, Vec<SubscriberId>> = HashMap::new();
        for (place, subscriber) in
            self.iter().filter(|(_, subscriber)| subscriber.ownership == Ownership::Uncomputed)
        {
            identities.entry(subscriber.identity).or_default().push(place);
        }
        let queries = identities.values().map(|places| self[places[0]].query("null"));
        let queries: Vec<_> = queries.collect();
        let answers = executor.ask(role, &query.statement, &queries).await?;
        for (places, answer) in identities.into_values().zip(answers) {
            let values = answer.ok().filter(|values| values.len() == query.columns.len());
            let ownership = values.map_or(Ownership::Unknown, |values| ownership(query, values));
            for place in places {
                self.by_owner.remove(place, None);
                self.by_owner.insert(place, ownership.keys());
                self[place].ownership = ownership.clone();
            }
        }
        self.has_uncomputed = false;
        Ok(())
    }
}

fn ownership(query: &OwnerQuery, values: Vec<Option<String>>) -> Ownership {
    let mut keys = Vec::new();
    for (column, value) in query.columns.iter().zip(values) {
        match (column, value) {
            (None, Some(truth)) if truth == "t" => return Ownership::AnyRow,
            (&Some(column), Some(value)) => {
                keys.push((ColumnPath::of_column(column), value.into()))
            }
            _ => {}
        }
    }
    Ownership::Rows(keys)
}
