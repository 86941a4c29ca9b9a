//! One lane's loop of decisions: it takes in subscriptions, and has the journal checked for them
//! in batches, in commit order.
//!
//! A turn has up to four steps, each in a file of its own: the `poller`'s, `admission`,
//! `snapshots`, and one `batch`.

use std::convert::Infallible;
use std::sync::Arc;

use belfry_postgres::{Trouble, schema, sqlstate, with_connection};
use belfry_proto::GapCause;
use belfry_rls::{Court, Start};
use tokio::time::{Instant, sleep, sleep_until};

use super::Worker;
use super::admission::Admission;
use super::batch::check_batch;
use super::lane::Lane;
use super::poller::{Poller, VISIBILITY_RETRY};
use super::publication::Version;
use super::snapshots::Snapshots;
use super::state::LaneState;
use super::stream::Streamed;
use crate::lease::{Backoff, Status};

/// With this many commits that nobody has seen to be visible, the engine polls.
const MAX_UNSEEN: usize = 10_000;

pub(super) struct Engine {
    state: LaneState,
    poller: Poller,
    snapshots: Snapshots,
    streamed: Option<Streamed>,
    /// The publication whose changes the journal has.
    last_streamed: Option<Version>,
    /// Whether the journal still keeps everything, for nodes that have yet to find this worker.
    awaits_nodes: bool,
}

impl Worker {
    /// It takes a connection only while it has subscriptions.
    pub(super) async fn keep_slow_lane(self: Arc<Self>) -> Infallible {
        loop {
            while !self.links.lock().iter().any(|link| link.has_slow_subscriptions()) {
                self.has_news[Lane::Slow as usize].notified().await;
            }
            let mut engine = Engine::new(self.clone(), Lane::Slow);
            if let Err(cause) = engine.work().await {
                tracing::warn!(tenant = %self.term.tenant.id, %cause, "cannot check slow subscriptions apart from the others");
                *self.slow_lane_opens_at.lock() = Instant::now() + self.term.timings().slow_lane;
                let state = &mut engine.state;
                state.take_requests();
                let all = state.waiting.keys().chain(state.registry.subscribers.keys());
                state.move_out(all.copied().collect());
            }
            self.term.journal.lock().pin_lagging(None);
        }
    }
}

impl Engine {
    pub(super) fn new(worker: Arc<Worker>, lane: Lane) -> Self {
        Self {
            state: LaneState::new(worker, lane),
            poller: Poller::new(),
            snapshots: Snapshots::default(),
            streamed: None,
            last_streamed: None,
            awaits_nodes: true,
        }
    }

    pub(super) async fn run(mut self) -> Infallible {
        let (worker, mut backoff) = (self.state.worker.clone(), Backoff::default());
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
            self.state.take_requests();
            self.state.flush(&[], self.state.cursor.position());
            self.release_journal();
            sleep(backoff.after(tried_at)).await;
        }
    }

    /// Returns only when the slow lane has been empty for a while.
    pub(super) async fn work(&mut self) -> Result<(), Trouble> {
        let worker = self.state.worker.clone();
        let (term, mut used_at) = (&worker.term, Instant::now());
        let mut court = Court::open(&term.database, term.tenant.host.timings.clone()).await?;
        if self.state.lane == Lane::Fast {
            with_connection(&term.pool, schema::migrate).await?;
            worker.listing.rewrite();
        }
        self.poller.due_at = Instant::now();
        let mut streamed = worker.streamed.subscribe();
        loop {
            let appended = term.appended.notified();
            let now_streamed = streamed.borrow_and_update().clone();
            if self.streamed != now_streamed {
                (self.streamed, self.poller.due_at) = (now_streamed, Instant::now());
            }
            self.note_busy(Some(Instant::now()));
            let turn = self.take_turn(&mut court).await;
            self.note_busy(None);
            let again_at = turn?;
            if self.state.lane == Lane::Fast {
                let what = "checking Postgres Changes again";
                Status::Working.announce(&worker.engine_status, &term.tenant.id, what);
            } else if !self.state.registry.subscribers.is_empty() || !self.state.waiting.is_empty()
            {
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
                () = worker.has_news[self.state.lane as usize].notified() => {}
                () = self.snapshots.finished() => {}
                _ = streamed.changed() => {}
                () = sleep_until(again_at) => {}
            }
        }
    }

    fn note_busy(&self, since: Option<Instant>) {
        if self.state.lane == Lane::Fast {
            *self.state.worker.busy_since.lock() = since;
        }
    }

    /// Returns when the next turn is due, if nothing comes sooner.
    async fn take_turn(&mut self, court: &mut Court) -> Result<Instant, Trouble> {
        self.state.take_requests();
        self.follow_restart();
        court.is_quick = self.state.has_slow_lane();
        if let Some(streamed) = &self.streamed {
            court.set_time_zone(&streamed.time_zone).await?;
        }
        let has_newcomers = !self.state.waiting.is_empty() && self.can_admit();
        let is_look_due = has_newcomers
            || self.poller.due_at <= Instant::now()
            || self.state.cursor.unseen.len() >= MAX_UNSEEN;
        let fresh =
            if is_look_due { Some(self.poller.look(&mut self.state, court).await?) } else { None };
        self.last_streamed =
            self.streamed.as_ref().map(|streamed| streamed.publication).or(self.last_streamed);
        // Also while the stream reconnects, since the journal is still being checked.
        if self.can_admit()
            || self.state.cursor.behind.is_none()
                && self.last_streamed == self.state.publication.version
        {
            self.poller.is_rebind_due |=
                self.state.publication.forget_left(self.state.cursor.next.lsn);
            if self.poller.is_rebind_due {
                Admission { state: &mut self.state }.rebind_all(court).await?;
                self.poller.is_rebind_due = false;
            }
        }
        if self.can_admit() {
            self.state.cursor.round += 1;
            if let Some(fresh) = fresh {
                let fresh = Start { round: self.state.cursor.round, ..fresh };
                Admission { state: &mut self.state }.admit_waiting(court, &fresh).await?;
                self.state.registry.views.forget_unwatched();
            }
            self.snapshots.tend(&mut self.state, court);
        }
        match self.state.lane {
            Lane::Fast => self.state.end_slow_lane_if_in_the_way(),
            Lane::Slow if is_look_due => self.state.retry_in_fast_lane(),
            Lane::Slow => {}
        }
        self.state.flush(&[], self.state.cursor.position());
        self.release_journal();
        let has_worked =
            self.state.has_room() && check_batch(&mut self.state, &mut self.poller, court).await?;
        self.release_journal();
        Ok(match (has_worked, !self.state.waiting.is_empty() && self.can_admit()) {
            (true, _) => Instant::now(),
            (_, true) => {
                Instant::now() + VISIBILITY_RETRY * u32::from(!self.state.cursor.unseen.is_empty())
            }
            _ => self.snapshots.yields_at().unwrap_or(self.poller.due_at).min(self.poller.due_at),
        })
    }

    /// No subscription is reported before its changes can flow. Without a publication all are refused.
    fn can_admit(&self) -> bool {
        let streamed = self.streamed.as_ref().map(|streamed| streamed.publication);
        self.state.cursor.behind.is_none()
            && streamed == self.state.publication.version
            && self.state.worker.wanted.borrow().is_some()
    }

    /// If the stream has begun somewhere else than it stopped, everyone has a gap.
    fn follow_restart(&mut self) {
        let journal = self.state.worker.term.journal.lock();
        self.state.cursor.origin = journal.origin();
        if self.state.cursor.restarts != journal.restarts() {
            self.state.cursor.restart(journal.floor(), journal.restarts());
            self.state.snapshot_queue.clear();
            self.snapshots = Snapshots::default();
            self.state
                .registry
                .served()
                .for_each(|id| self.state.outgoing.gaps.end(id, GapCause::Stream, ""));
            self.state.registry.restart_unserved(self.state.cursor.next);
        }
    }

    /// Lets go of what the engine has done with.
    fn release_journal(&mut self) {
        let (term, timings) = (&self.state.worker.term, self.state.worker.term.timings());
        let mut journal = term.journal.lock();
        if let Some(streamed) = &self.streamed {
            let patience =
                if journal.is_full() { timings.peer_wait } else { timings.stream_silent };
            self.awaits_nodes &= streamed.resumed_at.is_some_and(|at| at.elapsed() < patience);
        }
        if journal.restarts() == self.state.cursor.restarts {
            let held = self.snapshots.hold(journal.is_full());
            self.state.cursor.keep(!self.state.waiting.is_empty() && !journal.is_full());
            let needed = held
                .unwrap_or(self.state.cursor.next)
                .min(self.state.cursor.position())
                .min(self.state.cursor.kept_from);
            match self.state.lane {
                Lane::Fast if self.awaits_nodes => {}
                Lane::Fast => journal.pin(needed),
                Lane::Slow => journal.pin_lagging(Some(needed)),
            }
            term.trimmed.notify_one();
        }
    }
}
