//! One lane's loop: it takes in subscriptions, and has changes checked for them in commit order.
//!
//! A turn has up to five steps, each in a file of its own: the `poller`'s, `admission`,
//! `snapshots`, the `verifier`'s, and one `batch`.

use std::convert::Infallible;
use std::sync::Arc;

use belfry_postgres::replication::Position;
use belfry_postgres::{
    DatabaseError, Origin, give_up_when, schema, server_of, sqlstate, with_connection,
};
use belfry_proto::{GapCause, Outcome};
use belfry_rls::{PolicyExecutor, Start};
use tokio::time::{Instant, sleep, sleep_until};

use super::Worker;
use super::access::Verifier;
use super::admission::Admission;
use super::batch::check_batch;
use super::lane::Lane;
use super::poller::{Poller, VISIBILITY_RETRY};
use super::publication::Version;
use super::registry::Bound;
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
    verifier: Verifier,
    streamed: Option<Streamed>,
    /// The publication whose changes the replay buffer has.
    last_streamed: Option<Version>,
    /// Whether the replay buffer still keeps everything,
    /// for nodes that have yet to find this worker.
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
                tracing::warn!(tenant = %self.lease.tenant.id, %cause, "cannot check slow subscriptions apart from the others");
                *self.slow_lane_opens_at.lock() = Instant::now() + self.lease.timings().slow_lane;
                let state = &mut engine.state;
                state.take_requests();
                // It may owe a gap to one that it no longer has.
                state.flush(&[], state.cursor.position());
                let all = state.waiting.keys().chain(state.registry.subscriptions.keys());
                state.move_out(all.copied().collect());
            }
            self.lease.replay_buffer.lock().pin_lagging(None);
            self.monitor.set_live_tables(Lane::Slow, Vec::new());
        }
    }
}

impl Engine {
    pub(super) fn new(worker: Arc<Worker>, lane: Lane) -> Self {
        Self {
            verifier: Verifier::new(&worker),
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
            let Err(error) = self.work().await else { continue };
            // Postgres does not finish shutting down while a reader has not confirmed all that it
            // sent.
            if error.is(sqlstate::CANNOT_CONNECT_NOW) {
                worker.wanted.send_if_modified(|wanted| wanted.take().is_some());
            }
            Status::Failing(error).announce(
                &worker.engine_status,
                &worker.lease.tenant.id,
                "cannot check Postgres Changes",
            );
            self.state.take_requests();
            self.state.flush(&[], self.state.cursor.position());
            self.release_replay_buffer();
            sleep(backoff.after(tried_at)).await;
        }
    }

    /// Returns only when the slow lane has been empty for a while.
    pub(super) async fn work(&mut self) -> Result<(), DatabaseError> {
        let worker = self.state.worker.clone();
        let lease = &worker.lease;
        let mut executor =
            PolicyExecutor::open(&lease.database, lease.tenant.host.timings.clone()).await?;
        let opened = (server_of(executor.connection()).await?, executor.opened_at);
        give_up_when(lease.until_moved_from(|| Some(opened)), self.work_with(executor)).await
    }

    async fn work_with(&mut self, mut executor: PolicyExecutor) -> Result<(), DatabaseError> {
        let worker = self.state.worker.clone();
        let (lease, mut used_at, mut busy_since) = (&worker.lease, Instant::now(), None);
        if self.state.lane == Lane::Fast {
            with_connection(&lease.pool, schema::migrate).await?;
            worker.subscription_table.rewrite();
        }
        self.poller.due_at = Instant::now();
        let mut streamed = worker.streamed.subscribe();
        loop {
            let appended = lease.appended.notified();
            let now_streamed = streamed.borrow_and_update().clone();
            if self.streamed != now_streamed {
                (self.streamed, self.poller.due_at) = (now_streamed, Instant::now());
            }
            let reached = self.furthest_served();
            self.note_busy(Some(*busy_since.get_or_insert_with(Instant::now)));
            let turn = self.take_turn(&mut executor).await;
            // Turns that only admit, or only serve those who catch up, leave the others waiting.
            let has_left_waiting =
                turn.is_ok() && self.furthest_served() == reached && self.has_backlog();
            busy_since = busy_since.filter(|_| has_left_waiting);
            self.note_busy(busy_since);
            let again_at = turn?;
            if self.state.lane == Lane::Fast {
                self.note_checked();
                let what = "checking Postgres Changes again";
                Status::Working.announce(&worker.engine_status, &lease.tenant.id, what);
            } else if !self.state.registry.subscriptions.is_empty()
                || !self.state.waiting.is_empty()
            {
                used_at = Instant::now();
            } else if used_at.elapsed() >= lease.timings().slow_lane {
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
                () = self.verifier.finished() => {}
                _ = streamed.changed() => {}
                () = sleep_until(again_at) => {}
            }
        }
    }

    /// Where those bindings stand that are furthest ahead.
    fn furthest_served(&self) -> Position {
        let LaneState { cursor, registry, .. } = &self.state;
        let are_all_behind = || registry.starts().all(|start| start.round == cursor.round);
        cursor.behind.filter(|_| are_all_behind()).unwrap_or(cursor.next)
    }

    fn has_backlog(&self) -> bool {
        let LaneState { worker, cursor, .. } = &self.state;
        let (unchecked, _) = worker.lease.replay_buffer.lock().events_from(cursor.next, 1, 1);
        !unchecked.is_empty() && self.state.has_capacity()
    }

    fn note_busy(&self, since: Option<Instant>) {
        if self.state.lane == Lane::Fast {
            *self.state.worker.busy_since.lock() = since;
        }
    }

    fn note_checked(&self) {
        let (position, awaits_nodes) = (self.furthest_served(), !self.state.has_capacity());
        let mut backlog = self.state.worker.backlog.lock();
        backlog.note_wal_end(self.poller.wal_flushed);
        backlog.note_checked(position, awaits_nodes, Instant::now());
    }

    fn needs_wal_end(&self) -> bool {
        self.state.lane == Lane::Fast
            && self.streamed.is_some()
            && self.state.worker.backlog.lock().needs_wal_end()
    }

    /// Returns when the next turn is due, if nothing comes sooner.
    async fn take_turn(&mut self, executor: &mut PolicyExecutor) -> Result<Instant, DatabaseError> {
        let began_at = Instant::now();
        self.state.take_requests();
        self.follow_restart();
        executor.has_short_timeout = self.state.has_slow_lane();
        if let Some(streamed) = &self.streamed {
            executor.set_time_zone(&streamed.time_zone).await?;
        }
        let has_newcomers = !self.state.waiting.is_empty() && self.can_admit();
        if has_newcomers && self.streamed.is_some() {
            self.state.worker.trailing.renew().await;
        }
        let is_poll_due = has_newcomers
            || self.poller.due_at <= Instant::now()
            || self.needs_wal_end()
            || self.state.cursor.unseen.len() >= MAX_UNSEEN;
        let fresh = if is_poll_due {
            Some(self.poller.poll(&mut self.state, executor).await?)
        } else {
            None
        };
        self.last_streamed =
            self.streamed.as_ref().map(|streamed| streamed.publication).or(self.last_streamed);
        // Also while the stream reconnects, since the replay buffer is still being checked.
        if self.can_admit()
            || self.state.cursor.behind.is_none()
                && self.last_streamed == self.state.publication.version
        {
            self.poller.is_rebind_due |=
                self.state.publication.forget_left(self.state.cursor.next.lsn);
            if self.poller.is_rebind_due {
                Admission { state: &mut self.state }.rebind_all(executor).await?;
                self.poller.is_rebind_due = false;
            }
        }
        if self.can_admit() {
            self.state.cursor.round += 1;
            if let Some(fresh) = fresh {
                let fresh = Start { round: self.state.cursor.round, ..fresh };
                let mut admission = Admission { state: &mut self.state };
                admission.admit_waiting(executor, &fresh, began_at.elapsed()).await?;
                self.state.registry.table_roles.forget_unwatched();
            }
            self.snapshots.tend(&mut self.state, executor);
            self.verify(executor).await?;
        }
        if is_poll_due {
            let live_tables = self.state.registry.table_roles.with_live_queries();
            self.state.worker.monitor.set_live_tables(self.state.lane, live_tables);
        }
        match self.state.lane {
            Lane::Fast => self.state.end_slow_lane_if_in_the_way(),
            Lane::Slow => self.state.retry_in_fast_lane(),
        }
        self.state.flush(&[], self.state.cursor.position());
        self.release_replay_buffer();
        let has_worked = self.state.has_capacity()
            && check_batch(&mut self.state, &mut self.poller, executor).await?;
        self.release_replay_buffer();
        Ok(match (has_worked, !self.state.waiting.is_empty() && self.can_admit()) {
            (true, _) => Instant::now(),
            (_, true) => {
                Instant::now() + VISIBILITY_RETRY * u32::from(!self.state.cursor.unseen.is_empty())
            }
            _ => {
                let verifies_at = self.verifier.due_at().filter(|_| self.can_admit());
                self.snapshots
                    .yields_at()
                    .into_iter()
                    .chain(verifies_at)
                    .fold(self.poller.due_at, Instant::min)
            }
        })
    }

    async fn verify(&mut self, executor: &mut PolicyExecutor) -> Result<(), DatabaseError> {
        let Self { state, poller, verifier, .. } = self;
        verifier.tend(state, executor, poller.wal_flushed).await?;
        if let Some(at) = verifier.poll_due_at(poller.wal_flushed.1) {
            poller.due_at = poller.due_at.min(at);
        }
        Ok(())
    }

    /// No subscription is reported before its changes can flow.
    /// Without a publication all are refused.
    fn can_admit(&self) -> bool {
        let streamed = self.streamed.as_ref().map(|streamed| streamed.publication);
        self.state.cursor.behind.is_none()
            && streamed == self.state.publication.version
            && self.state.worker.wanted.borrow().is_some()
    }

    /// If the stream has begun somewhere else than it stopped, everyone has a gap.
    fn follow_restart(&mut self) {
        let replay_buffer = self.state.worker.lease.replay_buffer.lock();
        let now = replay_buffer.origin();
        let before = std::mem::replace(&mut self.state.cursor.origin, now);
        if self.state.cursor.restarts != replay_buffer.restarts() {
            self.state.cursor.restart(replay_buffer.floor(), replay_buffer.restarts());
            self.state.snapshot_queue.clear();
            self.snapshots = Snapshots::default();
            self.state
                .registry
                .served()
                .for_each(|id| self.state.outgoing.gaps.end(id, GapCause::Stream, ""));
            self.state.registry.restart_unserved(self.state.cursor.next);
        } else if let Some((before, now)) = before.zip(now)
            && before.timeline != now.timeline
        {
            drop(replay_buffer);
            self.follow_failover(before);
        }
    }

    /// The stream has gone on from `before` on a promoted standby. A binding has a gap if its
    /// snapshot may have seen commits that are lost.
    fn follow_failover(&mut self, before: Origin) {
        self.state.snapshot_queue.clear();
        self.snapshots = Snapshots::default();
        self.verifier.start_over(&mut self.state);

        let LaneState { worker, cursor, registry, publication, outgoing, .. } = &mut self.state;
        let replay_buffer = worker.lease.replay_buffer.lock();
        let has_gap = |bound: &Bound| match &bound.start {
            Some(start) => {
                let position = before.name(cursor.reached_by(start).from);
                replay_buffer.own(&position).is_none()
                    || !replay_buffer.still_has(&position, start.seen_before)
            }
            None => !bound.subscribers.is_empty(),
        };
        // A node moves a start along only within one stream id, so it needs each under the new one.
        let renamed = |bound: &Bound| {
            let start = bound.start.as_ref().filter(|_| !bound.subscribers.is_empty())?;
            let tables = publication.fingerprint(bound.subscribers.keys().copied());
            let start = Some(cursor.stated(&cursor.reached_by(start), tables));
            Some(Outcome { binding: bound.id, start, ..Outcome::default() })
        };
        for (&id, served) in &registry.subscriptions {
            let outcomes: Vec<_> = served.bindings.iter().filter_map(renamed).collect();
            if served.bindings.iter().any(has_gap) {
                outgoing.gaps.end(id, GapCause::Stream, "");
            } else if !outcomes.is_empty() {
                outgoing.reports.push((id, outcomes));
            }
        }
    }

    /// Lets go of what the engine has done with.
    fn release_replay_buffer(&mut self) {
        let (lease, timings) = (&self.state.worker.lease, self.state.worker.lease.timings());
        let mut replay_buffer = lease.replay_buffer.lock();
        if let Some(streamed) = &self.streamed {
            let time_limit =
                if replay_buffer.is_full() { timings.peer_wait } else { timings.stream_silent };
            self.awaits_nodes &= streamed.resumed_at.is_some_and(|at| at.elapsed() < time_limit);
        }
        if replay_buffer.restarts() == self.state.cursor.restarts {
            let held = self.snapshots.hold(replay_buffer.is_full());
            self.state.cursor.keep(!self.state.waiting.is_empty() && !replay_buffer.is_full());
            let needed = held
                .unwrap_or(self.state.cursor.next)
                .min(self.state.cursor.position())
                .min(self.state.cursor.kept_from);
            match self.state.lane {
                Lane::Fast if self.awaits_nodes => {}
                Lane::Fast => replay_buffer.pin(needed),
                Lane::Slow => replay_buffer.pin_lagging(Some(needed)),
            }
            lease.trimmed.notify_one();
        }
    }
}
