//! Narrows down whom a policy is asked about, where no filter and no owner column does.
//!
//! A *shortlist* has everybody who may pass for a version, and Postgres judges each of them. It comes
//! from the member lookup, or else has those who are not remembered to have been refused.

mod claim_index;
mod lists;
mod lookup_cost;
mod methods;
mod refusals;

use std::time::Duration;

use belfry_postgres::Visibility;
use tokio::time::Instant;

use crate::definitions::Version;
use crate::executor::{Failure, PolicyExecutor};
use crate::index::SubscriberId;
use crate::subscribers::Subscribers;
use claim_index::ClaimIndex;
use lookup_cost::LookupCost;

pub(crate) use lists::{MAX_CANDIDATES, Shortlist, Sources, Wanted};
pub use methods::{Methods, Obstacle, Subject};
pub(crate) use refusals::{Basis, Refusals};

/// After the catalog could not be read, as when a table was locked.
const RETRY: Duration = Duration::from_secs(5);

/// What one table-role keeps to make them.
#[derive(Default)]
pub(crate) struct Shortlists {
    known: Option<Known>,
    /// Until then, the catalog is not read again.
    retry_at: Option<Instant>,
    lookup_cost: LookupCost,
    claims: Option<ClaimIndex>,
    pub refusals: Refusals,
    /// How many there were on each of the last batch's lists, if it had any.
    pub breadth: Option<usize>,
}

struct Known {
    methods: Methods,
    /// Of the definitions.
    version: String,
    search_path: String,
    /// The snapshot in which they were read.
    seen: Visibility,
}

impl Shortlists {
    pub(crate) fn insert(&mut self, place: SubscriberId) {
        self.claims.iter_mut().for_each(|claims| claims.insert(place));
    }

    pub(crate) fn remove(&mut self, place: SubscriberId) {
        self.claims.iter_mut().for_each(|claims| claims.remove(place));
        self.refusals.remove(place);
    }

    /// For policies that have changed. The next batch has been sized already.
    pub(crate) fn forget(&mut self) {
        *self = Self { breadth: self.breadth, ..Self::default() };
    }

    /// Within the catalog check's transaction, whose snapshot is `now`. Forgets what rests on
    /// definitions that have changed, and tells the executor whether to plan for each identity.
    pub(crate) async fn prepare(
        &mut self,
        executor: &mut PolicyExecutor,
        subject: Subject<'_>,
        subscribers: &Subscribers,
        now: &Visibility,
    ) -> Result<(), Failure> {
        // The catalog check vouches for all that a pure rule calls.
        let mut version = String::new();
        if !subject.rule.is_pure {
            let read = Version::read(executor, subject.table.id).await?;
            (version, executor.replans) = (read.text, read.may_fold_claims);
        }
        let search_path = executor.search_path().to_owned();
        if !self
            .known
            .as_ref()
            .is_some_and(|it| it.version == version && it.search_path == search_path)
        {
            // Postgres keeps a function's plans when a new table comes to hide one that it names.
            if self.known.take().is_some() {
                executor.run("discard plans").await?;
            }
            self.refusals = Refusals::default();
            let methods = self.read_methods(executor, subject).await?;
            self.known =
                methods.map(|methods| Known { methods, version, search_path, seen: now.clone() });
        }
        let Some(Known { methods, seen, .. }) = &self.known else { return Ok(()) };

        // The stream may lack the writes of a transaction that began before its table was published.
        let is_settled = methods.streamed.is_empty() || now.oldest_running() >= seen.end();
        self.refusals.streamed =
            (methods.obstacle.is_none() && is_settled).then(|| methods.streamed.clone());
        let Ok(lookup) = &methods.lookup else {
            self.claims = None;
            return Ok(());
        };
        self.claims.take_if(|claims| claims.statement != lookup.claims.key);
        let claims =
            self.claims.get_or_insert_with(|| ClaimIndex::new(&lookup.claims, subscribers));
        claims.compute(executor, (subject.role, &lookup.claims), subscribers).await
    }

    async fn read_methods(
        &mut self,
        executor: &mut PolicyExecutor,
        subject: Subject<'_>,
    ) -> Result<Option<Methods>, Failure> {
        if self.retry_at.is_some_and(|at| at > Instant::now()) {
            return Ok(None);
        }
        executor.run("savepoint methods").await?;
        let methods = match Methods::read(executor, subject).await {
            Err(Failure::Rejected { .. }) => None,
            methods => Some(methods?),
        };
        executor.run("rollback to methods").await?;
        self.retry_at = methods.is_none().then(|| Instant::now() + RETRY);
        Ok(methods)
    }
}
