//! Makes the shortlists of one batch.

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::Arc;

use indexmap::IndexSet;
use tokio::time::Instant;

use super::Shortlists;
use super::claim_index::ClaimIndex;
use crate::Change;
use crate::executor::{Failure, PolicyExecutor};
use crate::image::Image;
use crate::index::SubscriberId;
use crate::lookup::{MemberLookup, Members};
use crate::past::{Past, TrailingSnapshot};
use crate::policy::Rule;
use crate::subscribers::Subscribers;

/// Over all versions of a batch. It is about twice what a batch is sized for.
pub(crate) const MAX_CANDIDATES: usize = 400_000;

/// If a lookup's lists are longer on average, remembered refusals may give shorter ones.
const LONG_LIST: usize = 200;

/// In order. `None` if anybody may pass.
pub(crate) type Shortlist = Option<Arc<[SubscriberId]>>;

/// A version that needs one.
pub(crate) struct Wanted<'a> {
    pub change: &'a Change,
    pub image: &'a Image<'a>,
    /// It is the one that the change replaced or deleted.
    pub is_old: bool,
    /// The trailing snapshot is from before the change, and the version was traced to it.
    pub has_past: bool,
    /// The users who were admitted to an old version when it was new.
    pub audience: &'a [u64],
}

pub(crate) struct Sources<'a> {
    pub rule: &'a Rule,
    pub subscribers: &'a Subscribers,
    pub past: &'a dyn Past,
    pub snapshot: Option<&'a TrailingSnapshot>,
}

/// How many candidates a batch's lists have so far.
#[derive(Default)]
struct Budget(Cell<usize>);

impl Budget {
    /// A batch with too many gets no more lists.
    fn spend(&self, make: impl FnOnce() -> Option<Vec<SubscriberId>>) -> Shortlist {
        let places = (self.0.get() <= MAX_CANDIDATES).then(make)??;
        self.0.update(|spent| spent + places.len());
        Some(places.into())
    }
}

impl Shortlists {
    /// One for each of `wanted`. It leaves the executor in the present.
    pub(crate) async fn make(
        &mut self,
        executor: &mut PolicyExecutor,
        wanted: &[Wanted<'_>],
        sources: &Sources<'_>,
    ) -> Result<Vec<Shortlist>, Failure> {
        let lookup = self.known.as_ref().and_then(|known| known.methods.lookup.as_ref().ok());
        let (began_at, mut looked_up) = (Instant::now(), None);
        if let Some((lookup, claims)) = lookup.zip(self.claims.as_ref())
            && self.lookup_cost.pays(sources.subscribers.breadth(), wanted.len())
        {
            looked_up = look_up(executor, (lookup, claims), wanted, sources.snapshot).await?;
            self.lookup_cost.note(began_at.elapsed());
        }
        let length =
            |list: &Shortlist| list.as_ref().map_or(sources.subscribers.len(), |it| it.len());
        let is_short =
            |lists: &Vec<_>| lists.iter().map(length).sum::<usize>() <= LONG_LIST * lists.len();
        if let Some(lists) = looked_up.take_if(|lists| is_short(lists)) {
            return Ok(lists);
        }
        let mut lists = self.without_refused(wanted, sources).await;
        for (list, other) in lists.iter_mut().zip(looked_up.unwrap_or_default()) {
            if length(&other) < length(list) {
                *list = other;
            }
        }
        Ok(lists)
    }

    async fn without_refused(
        &mut self,
        wanted: &[Wanted<'_>],
        sources: &Sources<'_>,
    ) -> Vec<Shortlist> {
        let Sources { rule, subscribers, past, snapshot } = *sources;
        let refusals = &mut self.refusals;
        // Access may be given after the row, in the same transaction.
        let end = wanted.last().map_or(0, |last| last.change.position.lsn + 1);
        if refusals.rest_on_tables() && !past.reach(end).await {
            return vec![None; wanted.len()];
        }
        refusals.revise(past);
        let hold_in_past = wanted.iter().any(|it| it.is_old) && refusals.hold_in(past, snapshot);
        let (mut lists, budget): (HashMap<String, Shortlist>, _) =
            (HashMap::new(), Budget::default());
        let list = |version: &Wanted| {
            let tuple = version.image.tuple(&rule.columns)?;
            if version.is_old && refusals.rest_on_tables() {
                let precede = refusals.precede(&tuple, version.change.commit.xid);
                (version.has_past && hold_in_past && precede).then_some(())?;
            }
            let others = |tuple: &String| budget.spend(|| refusals.others(tuple, subscribers));
            lists.entry(tuple).or_insert_with_key(others).clone()
        };
        wanted.iter().map(list).collect()
    }
}

/// An old version may go to those who pass in the trailing snapshot, or now, or who were admitted
/// to it in between. `None` if the present cannot tell.
async fn look_up(
    executor: &mut PolicyExecutor,
    (lookup, claims): (&MemberLookup, &ClaimIndex),
    wanted: &[Wanted<'_>],
    snapshot: Option<&TrailingSnapshot>,
) -> Result<Option<Vec<Shortlist>>, Failure> {
    let needs_past = |version: &Wanted| version.is_old && lookup.reads_tables;
    let mut tuples = IndexSet::new();
    let number = |version: &Wanted| {
        let tuple = version.image.tuple(&lookup.columns);
        let tuple = tuple.filter(|_| version.has_past || !needs_past(version))?;
        Some(tuples.insert_full(tuple).0 + 1)
    };
    let numbers: Vec<_> = wanted.iter().map(number).collect();
    let tuples = Vec::from_iter(tuples.iter().map(String::as_str));
    if tuples.is_empty() {
        return Ok(Some(vec![None; wanted.len()]));
    }
    let mut then = None;
    if let Some(snapshot) = snapshot
        && wanted.iter().any(|version| needs_past(version) && version.has_past)
        && executor.restart_in(snapshot).await?
    {
        then = lookup.ask(executor, &tuples).await?;
        executor.restart().await?;
    }
    let Some(now) = lookup.ask(executor, &tuples).await? else { return Ok(None) };

    let budget = Budget::default();
    let list_of = |members: &[&Members], audience: &[u64]| {
        let keys = members.iter().flat_map(|it| &it.keys).chain(audience);
        budget.spend(|| (!members.iter().any(|it| it.is_anybody)).then(|| claims.find(keys)))
    };
    let mut lists: HashMap<(usize, bool), Shortlist> = HashMap::new();
    let list = |(version, number): (&Wanted, Option<usize>)| {
        let number = number?;
        let mut members = vec![&now[0], &now[number]];
        if needs_past(version) {
            members.extend([&then.as_ref()?[0], &then.as_ref()?[number]]);
        }
        if !version.audience.is_empty() && needs_past(version) {
            return list_of(&members, version.audience);
        }
        lists.entry((number, needs_past(version))).or_insert_with(|| list_of(&members, &[])).clone()
    };
    Ok(Some(wanted.iter().zip(numbers).map(list).collect()))
}
