//! The subscribers of one table-role, indexed by their filters and by whose rows they may see.

use std::collections::HashMap;
use std::sync::Arc;

use belfry_postgres::replication::Position;
use belfry_postgres::{Datum, Visibility};
use belfry_proto::Action;
use belfry_protocol::{Names, lasting_claims};
use slab::Slab;
use tokio::time::Instant;

use crate::binding::{Binding, Form};
use crate::column_path::ColumnPath;
use crate::executor::{Answer, Failure, PolicyExecutor, Query, Statement, has_timed_out, key_of};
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
    /// By which a row may name that user. Only a live query has them.
    pub names: Names,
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
    counts: Counts,
}

/// How many there are of each kind.
#[derive(Default)]
struct Counts {
    leavers: usize,
    lists: usize,
    takers_of_deletes: usize,
    /// By the hash of a form, with a binding that has it.
    forms: HashMap<u64, (usize, Arc<Binding>)>,
    /// By the column that their filters read.
    filters: HashMap<usize, usize>,
}

impl Counts {
    /// `step` is 1 or -1.
    fn add(&mut self, subscriber: &Subscriber, step: isize) {
        let add = |count: &mut usize, is_counted: bool| {
            *count = count.saturating_add_signed(step * isize::from(is_counted));
            *count
        };
        let Subscriber { binding, form, predicate, .. } = subscriber;
        add(&mut self.leavers, binding.wants_leaves);
        add(&mut self.lists, binding.keeps_list());
        add(&mut self.takers_of_deletes, binding.wants(Action::Delete));
        if add(&mut self.forms.entry(*form).or_insert_with(|| (0, binding.clone())).0, true) == 0 {
            self.forms.remove(form);
        }
        for column in predicate.iter().flat_map(|predicate| predicate.columns()) {
            if add(self.filters.entry(column).or_default(), true) == 0 {
                self.filters.remove(&column);
            }
        }
    }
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
            names: if binding.form.is_live { Names::of_claims(&claims) } else { Names::default() },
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

    pub(crate) fn is_in_round(&self, round: Option<u64>) -> bool {
        self.start.as_ref().is_some_and(|start| round.is_none_or(|round| round == start.round))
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
        self.counts.add(&subscriber, 1);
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
        self.counts.add(&subscriber, -1);
    }

    pub fn is_empty(&self) -> bool {
        self.places.is_empty()
    }

    pub(crate) fn len(&self) -> usize {
        self.places.len()
    }

    pub(crate) fn forms(&self) -> impl ExactSizeIterator<Item = &Form> {
        self.counts.forms.values().map(|(_, binding)| &binding.form)
    }

    pub(crate) fn filtered_columns(&self) -> impl Iterator<Item = usize> {
        self.counts.filters.keys().copied()
    }

    pub(crate) fn has_filters(&self) -> bool {
        !self.counts.filters.is_empty()
    }

    pub(crate) fn has_leavers(&self) -> bool {
        self.counts.leavers > 0
    }

    pub(crate) fn has_lists(&self) -> bool {
        self.counts.lists > 0
    }

    pub(crate) fn has_takers_of_deletes(&self) -> bool {
        self.counts.takers_of_deletes > 0
    }

    pub fn iter(&self) -> impl Iterator<Item = (SubscriberId, &Subscriber)> {
        self.places.iter().map(|(place, subscriber)| (place as SubscriberId, subscriber))
    }

    /// Those in which the bindings started.
    pub fn snapshots(&self) -> impl Iterator<Item = &Visibility> {
        self.places.iter().filter_map(|(_, subscriber)| Some(&*subscriber.start.as_ref()?.seen))
    }

    /// About the most that one version can concern.
    pub(crate) fn breadth(&self) -> usize {
        (self.by_filter.breadth() + self.by_range.len()).min(self.by_owner.breadth())
    }

    /// Whether some have no filter that an index knows.
    pub(crate) fn has_unfiltered(&self) -> bool {
        self.by_filter.has_unkeyed()
    }

    pub(crate) fn has(&self, place: SubscriberId) -> bool {
        self.places.contains(place as usize)
    }

    /// Every place is below this.
    pub(crate) fn end(&self) -> usize {
        self.places.iter().next_back().map_or(0, |(last, _)| last + 1)
    }

    /// Those that the image may concern, in order, from whichever index leaves fewer.
    pub fn find(&self, image: &Image, shortlist: Option<&[SubscriberId]>) -> Vec<SubscriberId> {
        let owners = self.by_owner.can_evaluate(image).then(|| self.by_owner.find(image));
        let (mut filters, in_range) = (self.by_filter.find(image), self.by_range.find(image));
        filters.extend((!in_range.is_empty()).then_some(&in_range[..]));
        let filters = self.filtered_columns().all(|column| image.has(column)).then_some(filters);
        let size = |lists: &Vec<&[SubscriberId]>| lists.iter().map(|it| it.len()).sum::<usize>();
        let listed = shortlist.map(|places| vec![places]);
        let Some(lists) = listed.into_iter().chain(filters).chain(owners).min_by_key(size) else {
            return self.iter().map(|(place, _)| place).collect();
        };
        let mut places = lists.concat();
        if lists.len() > 1 {
            places.sort();
            places.dedup();
        }
        if let Some(shortlist) = shortlist.filter(|&it| it != places) {
            places.retain(|place| shortlist.binary_search(place).is_ok());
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

    /// Runs a statement that takes no input once for each identity among `places`, and gives each
    /// answer with the places that it is for.
    pub(crate) async fn ask_each_identity(
        &self,
        executor: &mut PolicyExecutor,
        role: &str,
        statement: &Statement,
        places: impl IntoIterator<Item = &SubscriberId>,
    ) -> Result<Vec<(Vec<SubscriberId>, Answer)>, Failure> {
        let mut identities: HashMap<u64, Vec<SubscriberId>> = HashMap::new();
        for &place in places {
            identities.entry(self[place].identity).or_default().push(place);
        }
        let queries =
            Vec::from_iter(identities.values().map(|places| self[places[0]].query("null")));
        let answers = executor.ask(role, statement, &queries).await?;
        Ok(identities.into_values().zip(answers).collect())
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
        let uncomputed = self.iter().filter(|(_, it)| it.ownership == Ownership::Uncomputed);
        let uncomputed = Vec::from_iter(uncomputed.map(|(place, _)| place));
        let answers = self.ask_each_identity(executor, role, &query.statement, &uncomputed).await?;
        // Or one slow moment would have a crowd asked about every row for good.
        self.has_uncomputed = answers.iter().any(|(_, answer)| has_timed_out(answer));
        for (places, answer) in answers.into_iter().filter(|(_, answer)| !has_timed_out(answer)) {
            let values = answer.ok().filter(|values| values.len() == query.columns.len());
            let ownership = values.map_or(Ownership::Unknown, |values| ownership(query, values));
            for place in places {
                self.by_owner.remove(place, None);
                self.by_owner.insert(place, ownership.keys());
                self[place].ownership = ownership.clone();
            }
        }
        Ok(())
    }
}

pub(crate) fn ownership(query: &OwnerQuery, values: Vec<Option<String>>) -> Ownership {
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
