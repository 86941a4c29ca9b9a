//! One lane's loop of decisions: it takes in subscriptions, and has the journal checked for them
//! in batches, in commit order.
//!
//! A turn has up to four steps, each in a file of its own: a `look` at the publication, `admission`,
//! `snapshots`, and one `batch`.

use std::collections::{HashMap, HashSet, VecDeque};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use belfry_postgres::replication::Position;
use belfry_postgres::{Origin, Relation, Trouble, schema, sqlstate, with_connection};
use belfry_proto::{self as proto, GapCause};
use belfry_rls::{Court, Delivery, Start, SubscriptionId};
use tokio::time::{Instant, sleep, sleep_until};

use super::Worker;
use super::admission::has_start;
use super::lane::Lane;
use super::outgoing::Outgoing;
use super::publication::{Publication, Version};
use super::registry::Registry;
use super::snapshots::Snapshots;
use super::stream::Streamed;
use crate::lease::{Backoff, Status};

/// With this many commits that nobody has seen to be visible, the engine looks.
const MAX_UNSEEN: usize = 10_000;

/// Between two looks, while a subscription or a new table waits for a commit to become visible.
pub(super) const VISIBILITY_RETRY: Duration = Duration::from_millis(5);

pub(super) struct Engine {
    pub(super) worker: Arc<Worker>,
    pub(super) lane: Lane,
    /// The links that it has taken requests from, and has not seen close.
    links: HashSet<u64>,
    pub(super) registry: Registry,
    /// Subscriptions that are yet to be admitted, and their order.
    pub(super) waiting: HashMap<SubscriptionId, proto::Subscription>,
    pub(super) queue: VecDeque<SubscriptionId>,
    pub(super) snapshots: Snapshots,
    pub(super) outgoing: Outgoing,

    pub(super) publication: Publication,
    pub(super) is_rebind_due: bool,
    pub(super) look_at: Instant,
    /// As the stream last described each table. It does so anew after any DDL.
    pub(super) relations: HashMap<u32, Arc<Relation>>,
    /// The `synchronous_standby_names` under which the reader was taken for a standby.
    pub(super) standby_names: Option<String>,

    streamed: Option<Streamed>,
    /// The publication whose changes the journal has.
    last_streamed: Option<Version>,
    /// The journal's, when the engine last looked.
    pub(super) restarts: u64,
    origin: Option<Origin>,
    /// All before it has been checked.
    pub(super) cursor: Position,
    /// Where the targets of `round` are, while they catch up with the cursor.
    pub(super) behind: Option<Position>,
    pub(super) round: u64,
    /// Commits before the cursor that may not be visible yet.
    pub(super) unseen: Vec<(Position, u32)>,
    /// The journal has all from here on. It stays while subscriptions wait, so that they need wait
    /// only for the commits before it, and not for a moment at which none is on its way.
    pub(super) kept_from: Position,
    /// Whether the journal still keeps everything, for nodes that have yet to find this worker.
    awaits_nodes: bool,
}

impl Engine {
    pub(super) fn new(worker: Arc<Worker>, lane: Lane) -> Self {
        Self {
            worker,
            lane,
            links: HashSet::new(),
            registry: Registry::default(),
            waiting: HashMap::new(),
            queue: VecDeque::new(),
            snapshots: Snapshots::default(),
            outgoing: Outgoing::default(),
            publication: Publication::default(),
            is_rebind_due: false,
            look_at: Instant::now(),
            relations: HashMap::new(),
            standby_names: None,
            streamed: None,
            last_streamed: None,
            restarts: 0,
            origin: None,
            kept_from: Position::default(),
            cursor: Position::default(),
            behind: None,
            round: 0,
            unseen: Vec::new(),
            awaits_nodes: true,
        }
    }

    pub(super) async fn run(mut self) -> Infallible {
        let (worker, mut backoff) = (self.worker.clone(), Backoff::default());
        loop {
            let tried_at = Instant::now();
            let Err(trouble) = self.work().await else { continue };
            // Postgres does not finish shutting down while a reader has not confirmed all that it sent.
            if trouble.is(sqlstate::CANNOT_CONNECT_NOW) {
                worker.wanted.send_if_modified(|wanted| wanted.take().is_some());
            }
            Status::Failing(trouble).announce(
                &worker.engine_status,
                &worker.term.tenant.id,
                "cannot check Postgres Changes",
            );
            self.take_requests();
            self.flush(&[], self.position());
            sleep(backoff.after(tried_at)).await;
        }
    }

    /// Returns only when the slow lane has been empty for a while.
    pub(super) async fn work(&mut self) -> Result<(), Trouble> {
        let worker = self.worker.clone();
        let (term, mut used_at) = (&worker.term, Instant::now());
        let mut court = Court::open(&term.database, term.tenant.host.timings.clone()).await?;
        if self.lane == Lane::Fast {
            with_connection(&term.pool, schema::migrate).await?;
            worker.listing.rewrite();
        }
        self.look_at = Instant::now();
        let mut streamed = worker.streamed.subscribe();
        loop {
            let appended = term.appended.notified();
            let now_streamed = streamed.borrow_and_update().clone();
            if self.streamed != now_streamed {
                (self.streamed, self.look_at) = (now_streamed, Instant::now());
            }
            self.note_busy(Some(Instant::now()));
            let turn = self.take_turn(&mut court).await;
            self.note_busy(None);
            let again_at = turn?;
            if self.lane == Lane::Fast {
                let what = "checking Postgres Changes again";
                Status::Working.announce(&worker.engine_status, &term.tenant.id, what);
            } else if !self.registry.subscribers.is_empty() || !self.waiting.is_empty() {
                used_at = Instant::now();
            } else if used_at.elapsed() >= term.timings().slow_lane {
                return Ok(());
            }
            if again_at <= Instant::now() {
                tokio::task::coop::consume_budget().await;
                continue;
            }
            tokio::select! {
                () = appended => {}
                () = worker.has_news[self.lane as usize].notified() => {}
                () = self.snapshots.finished() => {}
                _ = streamed.changed() => {}
                () = sleep_until(again_at) => {}
            }
        }
    }

    fn note_busy(&self, since: Option<Instant>) {
        if self.lane == Lane::Fast {
            *self.worker.busy_since.lock() = since;
        }
    }

    /// Returns when the next turn is due, if nothing comes sooner.
    async fn take_turn(&mut self, court: &mut Court) -> Result<Instant, Trouble> {
        self.take_requests();
        self.follow_restart();
        court.is_quick = self.has_slow_lane();
        if let Some(streamed) = &self.streamed {
            court.set_time_zone(&streamed.time_zone).await?;
        }
        let has_newcomers = !self.waiting.is_empty() && self.can_admit();
        let is_look_due =
            has_newcomers || self.look_at <= Instant::now() || self.unseen.len() >= MAX_UNSEEN;
        let fresh = if is_look_due { Some(self.look(court).await?) } else { None };
        self.last_streamed =
            self.streamed.as_ref().map(|streamed| streamed.publication).or(self.last_streamed);
        // Also while the stream reconnects, since the journal is still being checked.
        if self.can_admit()
            || self.behind.is_none() && self.last_streamed == self.publication.version
        {
            self.is_rebind_due |= self.publication.forget_left(self.cursor.lsn);
            if self.is_rebind_due {
                self.rebind_all(court).await?;
                self.is_rebind_due = false;
            }
        }
        if self.can_admit() {
            self.round += 1;
            if let Some(fresh) = fresh {
                self.admit_waiting(court, &Start { round: self.round, ..fresh }).await?;
                self.registry.views.forget_unwatched();
            }
            self.tend_snapshots(court);
        }
        match self.lane {
            Lane::Fast => self.end_slow_lane_if_in_the_way(),
            Lane::Slow if is_look_due => self.retry_in_fast_lane(),
            Lane::Slow => {}
        }
        self.flush(&[], self.position());
        let has_worked = self.has_room() && self.check_batch(court).await?;
        Ok(match (has_worked, !self.waiting.is_empty() && self.can_admit()) {
            (true, _) => Instant::now(),
            (_, true) => Instant::now() + VISIBILITY_RETRY * u32::from(!self.unseen.is_empty()),
            _ => self.snapshots.yields_at().unwrap_or(self.look_at).min(self.look_at),
        })
    }

    /// No subscription is reported before its changes can flow. Without a publication all are refused.
    fn can_admit(&self) -> bool {
        let streamed = self.streamed.as_ref().map(|streamed| streamed.publication);
        self.behind.is_none()
            && streamed == self.publication.version
            && self.worker.wanted.borrow().is_some()
    }

    pub(super) fn has_room(&self) -> bool {
        !self.worker.links.lock().iter().any(|link| link.is_full())
    }

    pub(super) fn take_requests(&mut self) {
        let worker = self.worker.clone();
        let mut links = worker.links.lock();
        let is_fast = self.lane == Lane::Fast;
        let closed: Vec<_> =
            links.extract_if(.., |it| is_fast && it.closed.is_cancelled()).collect();
        for link in links.iter().chain(&closed) {
            self.links.insert(link.id);
            let requests = link.take_requests(self.lane);
            for subscription in requests.subscribe {
                let id = SubscriptionId { link: link.id, key: subscription.key };
                // Those that have a position hold the journal back until they are admitted.
                if has_start(&subscription) {
                    self.queue.push_front(id)
                } else {
                    self.queue.push_back(id)
                }
                self.waiting.insert(id, subscription);
            }
            requests
                .unsubscribe
                .into_iter()
                .for_each(|key| self.remove(SubscriptionId { link: link.id, key }));
        }
        let gone = self.links.extract_if(|&id| links.iter().all(|link| link.id != id));
        for gone in Vec::from_iter(gone) {
            let waiting = self.waiting.keys().copied().filter(|id| id.link == gone);
            let ended: Vec<_> = waiting.chain(self.registry.of_link(gone)).collect();
            // Otherwise the journal keeps the node's place for a while.
            if let Some(link) = closed.iter().find(|link| link.id == gone)
                && ended.is_empty()
                && !link.has_slow_subscriptions()
                && links.iter().all(|other| other.node != link.node)
            {
                worker.term.journal.lock().forget(link.node);
            }
            ended.into_iter().for_each(|id| self.remove(id));
        }
        if self.queue.len() > 2 * self.waiting.len() {
            self.queue.retain(|id| self.waiting.contains_key(id));
        }
    }

    pub(super) fn remove(&mut self, id: SubscriptionId) {
        self.waiting.remove(&id);
        self.registry.remove(id, &self.worker.listing);
    }

    /// If the stream has begun somewhere else than it stopped, everyone has a gap.
    fn follow_restart(&mut self) {
        let journal = self.worker.term.journal.lock();
        self.origin = journal.origin();
        if std::mem::replace(&mut self.restarts, journal.restarts()) != journal.restarts() {
            (self.cursor, self.kept_from, self.behind) = (journal.floor(), journal.floor(), None);
            self.unseen.clear();
            self.snapshots = Snapshots::default();
            self.registry.served().for_each(|id| self.outgoing.gaps.end(id, GapCause::Stream, ""));
            self.registry.restart_unserved(self.cursor);
        }
    }

    /// All who are served have had everything before this.
    pub(super) fn position(&self) -> Position {
        self.behind.unwrap_or(self.cursor)
    }

    pub(super) fn name(&self, position: Position) -> Option<proto::Position> {
        Some(self.origin?.name(position))
    }

    /// Sends what there is to tell, with `deliveries`, which are all those since `from`.
    pub(super) fn flush(&mut self, deliveries: &[Delivery], from: Position) {
        let (outgoing, to) = (std::mem::take(&mut self.outgoing), self.position());
        outgoing.gaps.0.keys().for_each(|&id| self.remove(id));
        let mut batches =
            outgoing.into_batches(deliveries, [from, to], |position| self.name(position));
        let is_filling = self.release_journal();
        for link in self.worker.links.lock().iter() {
            let batches = batches.remove(&link.id).unwrap_or_default();
            match self.lane {
                Lane::Fast => link.send(batches, self.name(to), is_filling),
                Lane::Slow => link.send_slow(batches, self.name(to)),
            }
        }
    }

    /// Lets go of what the engine has done with. True if the journal needs acknowledgements soon.
    fn release_journal(&mut self) -> bool {
        let (term, timings) = (&self.worker.term, self.worker.term.timings());
        let mut journal = term.journal.lock();
        if let Some(streamed) = &self.streamed {
            let patience =
                if journal.is_full() { timings.peer_wait } else { timings.stream_silent };
            self.awaits_nodes &= streamed.resumed_at.is_some_and(|at| at.elapsed() < patience);
        }
        if journal.restarts() == self.restarts {
            let held = self.snapshots.hold(journal.is_full());
            if self.waiting.is_empty() || journal.is_full() {
                self.kept_from = self.cursor;
            } else {
                let first_unseen = self.unseen.first().map_or(self.cursor, |&(first, _)| first);
                self.kept_from = self.kept_from.max(first_unseen);
            }
            let needed = held.unwrap_or(self.cursor).min(self.position()).min(self.kept_from);
            match self.lane {
                Lane::Fast if self.awaits_nodes => {}
                Lane::Fast => journal.pin(needed),
                Lane::Slow => journal.pin_lagging(Some(needed)),
            }
            term.trimmed.notify_one();
        }
        journal.is_filling()
    }
}
