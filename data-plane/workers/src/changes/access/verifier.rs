//! Runs a lane's live queries again, and tells their nodes what they return.
//!
//! A node is told when a verification begins, and gets its digests once it has been sent every
//! commit that their snapshot sees. It can then take back what it was sent of later commits.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use belfry_accounting::RoundKind;
use belfry_postgres::{DatabaseError, Visibility, sqlstate};
use belfry_proto::GapCause;
use belfry_protocol::Names;
use belfry_rls::{Digests, Failure, PolicyExecutor, Recipient, SnapshotQuery};
use tokio::sync::broadcast::Receiver;
use tokio::sync::broadcast::error::TryRecvError;
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::queue::{Group, Queue};
use crate::changes::Worker;
use crate::changes::horizon::Horizon;
use crate::changes::lane::Lane;
use crate::changes::outgoing::Verification;
use crate::changes::registry::TableRoles;
use crate::changes::state::LaneState;
use crate::pace::pause_after;

pub(in crate::changes) struct Verifier {
    changes: Receiver<(u32, Names)>,
    /// For queries that were between two nodes, tokens or lanes when a write named them.
    lately_named: VecDeque<(Instant, u32, Names)>,
    /// These were named during their snapshots, which may have begun before the write.
    named_early: HashSet<Recipient>,
    queue: Queue,
    /// The group under way.
    group: Option<Group>,
    /// It began before a failover.
    is_group_outdated: bool,
    running: JoinSet<Outcome>,
    outcome: Option<Outcome>,
    /// These wait for the stream.
    verified: VecDeque<(Horizon, Verification)>,
}

/// With the time that it took.
type Outcome = (Result<Digests, Failure>, Duration);

impl Verifier {
    pub(in crate::changes) fn new(worker: &Worker) -> Self {
        Self {
            changes: worker.monitor.listen(),
            lately_named: VecDeque::new(),
            named_early: HashSet::new(),
            queue: Queue::new(Instant::now()),
            group: None,
            is_group_outdated: false,
            running: JoinSet::new(),
            outcome: None,
            verified: VecDeque::new(),
        }
    }

    /// Cancel-safe.
    pub(in crate::changes) async fn finished(&mut self) {
        match self.running.join_next().await {
            Some(joined) => self.outcome = Some(joined.unwrap_or_else(|_| failed())),
            None => std::future::pending().await,
        }
    }

    pub(in crate::changes) fn due_at(&self) -> Option<Instant> {
        self.queue.due_at(Instant::now()).filter(|_| self.group.is_none())
    }

    /// When to ask how far the WAL is flushed, if that was last asked at `polled_at`.
    pub(in crate::changes) fn poll_due_at(&self, polled_at: Instant) -> Option<Instant> {
        self.verified.iter().map(|(horizon, _)| horizon.flushed_by()).find(|&at| at > polled_at)
    }

    /// After a failover, which may have lost commits that the digests so far have seen.
    pub(in crate::changes) fn start_over(&mut self, state: &mut LaneState) {
        self.is_group_outdated = self.group.is_some();
        for (_, mut verification) in self.verified.drain(..) {
            for (list, digest) in &mut verification.lists {
                *digest = None;
                self.queue.add_later(*list);
            }
            // Its nodes wait for its end.
            state.outgoing.verifications.push(verification);
        }
    }

    pub(in crate::changes) async fn tend(
        &mut self,
        state: &mut LaneState,
        executor: &mut PolicyExecutor,
        wal_flushed: (u64, Instant),
    ) -> Result<(), DatabaseError> {
        self.queue_arrivals(state);
        self.hear_of_changes(state);
        if let Some(joined) = self.running.try_join_next() {
            self.outcome = Some(joined.unwrap_or_else(|_| failed()));
        }
        self.take_outcome(state);
        if self.group.is_none() {
            self.begin_round_if_due(state, executor).await?;
            self.begin_group(state, executor).await;
            self.take_outcome(state);
        }
        self.verified.iter_mut().for_each(|(horizon, _)| horizon.note_flushed(wal_flushed));
        let position = state.cursor.position();
        while let Some((_, verification)) =
            self.verified.pop_front_if(|it| it.0.is_passed_at(position))
        {
            state.outgoing.verifications.push(verification);
        }
        if state.lane == Lane::Fast && self.group.is_none() && !self.queue.is_in_round() {
            state.worker.lease.tenant.usage.round(RoundKind::LiveQueries).end();
        }
        Ok(())
    }

    /// Queries that have resumed, or whose snapshots have ended, may have missed their turn.
    fn queue_arrivals(&mut self, state: &mut LaneState) {
        let memory = state.worker.lease.timings().access_check * 2;
        self.lately_named.retain(|(at, ..)| at.elapsed() < memory);
        state.resumed_lists.iter().for_each(|&list| self.queue.add_later(list));
        if !state.resumed_lists.is_empty() {
            let resumed = HashSet::<_>::from_iter(state.resumed_lists.drain(..));
            for table in HashSet::<_>::from_iter(self.lately_named.iter().map(|it| it.1)) {
                let of_table = self.lately_named.iter().filter(|it| it.1 == table);
                let names = of_table.flat_map(|(.., names)| names.hashes()).copied().collect();
                let named = named_lists(&mut state.registry.table_roles, table, &names);
                self.queue.add_named(named.into_iter().filter(|list| resumed.contains(list)));
            }
        }

        for list in std::mem::take(&mut self.named_early) {
            match state.registry.subscriber(list) {
                Some((bound, ..)) if bound.start.is_none() => _ = self.named_early.insert(list),
                Some(_) => self.queue.add_named([list]),
                None => {}
            }
        }
    }

    fn hear_of_changes(&mut self, state: &mut LaneState) {
        let table_roles = &mut state.registry.table_roles;
        loop {
            match self.changes.try_recv() {
                Ok((table, names)) => {
                    self.queue.add_named(named_lists(table_roles, table, &names));
                    self.queue.add_table(table);
                    self.lately_named.push_back((Instant::now(), table, names));
                }
                Err(TryRecvError::Lagged(_)) => {
                    table_roles
                        .with_live_queries()
                        .into_iter()
                        .for_each(|it| self.queue.add_table(it));
                }
                Err(TryRecvError::Empty | TryRecvError::Closed) => return,
            }
        }
    }

    async fn begin_round_if_due(
        &mut self,
        state: &mut LaneState,
        executor: &mut PolicyExecutor,
    ) -> Result<(), DatabaseError> {
        let Some(tables) = self.queue.due_tables(Instant::now()) else { return Ok(()) };
        let mut lists = Vec::new();
        for table in tables {
            for table_role in
                state.registry.table_roles.of_table(table).filter(|it| it.has_live_queries())
            {
                // The queries show whatever keeps the table from being read.
                if let Err(Failure::Database(error)) =
                    table_role.refresh(executor, &mut state.outgoing.gaps).await
                {
                    return Err(error);
                }
                lists.extend(table_role.live_queries().map(|list| list.recipient));
            }
        }
        let lease = &state.worker.lease;
        self.queue.begin_round(lists, Instant::now() + lease.timings().access_check);
        if state.lane == Lane::Fast {
            lease.tenant.usage.round(RoundKind::LiveQueries).begin();
        }
        Ok(())
    }

    /// The fast lane goes on meanwhile. The slow one has no second connection.
    async fn begin_group(&mut self, state: &mut LaneState, executor: &mut PolicyExecutor) {
        let Some(mut group) = self.queue.next_group(Instant::now()) else { return };
        let mut queries = Vec::new();
        group.lists.retain(|&list| {
            let Some((bound, table_role, place)) = state.registry.subscriber(list) else {
                return false;
            };
            let query = table_role.snapshot_query(place).filter(|_| bound.start.is_some());
            if query.is_none() {
                // Its snapshot may have begun before the change.
                self.queue.add_later(list);
                if !group.is_paced && bound.start.is_none() {
                    self.named_early.insert(list);
                }
            }
            query.map(|query| queries.push(query)).is_some()
        });
        if queries.is_empty() {
            return;
        }
        state.outgoing.verifying.extend(&group.lists);
        self.group = Some(group);
        let worker = state.worker.clone();
        if state.lane == Lane::Slow {
            self.outcome = Some(read_digests(&worker, executor, &queries).await);
        } else {
            let settings = Settings::of(executor);
            self.running.spawn(read_digests_aside(worker, settings, queries));
        }
    }

    fn take_outcome(&mut self, state: &mut LaneState) {
        let Some(((digests, took), group)) =
            self.outcome.take().and_then(|it| Some((it, self.group.take()?)))
        else {
            return;
        };
        self.queue.note_time(group.lists.len(), took);
        if group.is_paced {
            self.queue
                .rest_until(Instant::now() + pause_after(took, state.worker.monitor.parties()));
        }
        let is_outdated = std::mem::take(&mut self.is_group_outdated);
        let digests = digests.ok().filter(|_| !is_outdated);
        let Digests { seen, seen_before, digests } = digests.unwrap_or_else(|| Digests {
            seen: Visibility::default(),
            seen_before: 0,
            digests: vec![Err(sqlstate::SERIALIZATION_FAILURE.into()); group.lists.len()],
        });
        let mut timed_out = Vec::new();
        for (&list, digest) in group.lists.iter().zip(&digests) {
            match digest {
                Ok(_) => {}
                Err(code) if code == sqlstate::QUERY_CANCELED && group.lists.len() > 1 => {
                    timed_out.push(list)
                }
                Err(code) => self.handle_failure(state, list, code),
            }
        }
        self.queue.add_timed_out(timed_out);
        let lists = group.lists.into_iter().zip(digests.into_iter().map(Result::ok)).collect();
        self.verified.push_back((Horizon::new(seen_before), Verification { seen, lists }));
    }

    fn handle_failure(&mut self, state: &mut LaneState, list: Recipient, code: &str) {
        if code == sqlstate::QUERY_CANCELED && state.has_slow_lane() {
            state.move_out(vec![list.subscription]);
        } else if code == sqlstate::LOCK_NOT_AVAILABLE || sqlstate::is_passing(code) {
            self.queue.add_later(list);
        } else {
            state.outgoing.gaps.add(list, GapCause::Check, code);
        }
    }
}

/// Those of an engine's executor that bear on what a query returns.
struct Settings {
    time_zone: String,
    search_path: String,
    has_short_timeout: bool,
}

impl Settings {
    fn of(executor: &PolicyExecutor) -> Self {
        let (time_zone, search_path) = (executor.time_zone().into(), executor.search_path().into());
        Self { time_zone, search_path, has_short_timeout: executor.has_short_timeout }
    }
}

async fn read_digests_aside(
    worker: Arc<Worker>,
    settings: Settings,
    queries: Vec<SnapshotQuery>,
) -> Outcome {
    let reading = async {
        let mut executor = worker.side_executor().await?;
        executor.set_time_zone(&settings.time_zone).await?;
        executor.adopt_search_path(&settings.search_path).await?;
        executor.has_short_timeout = settings.has_short_timeout;
        Ok(read_digests(&worker, &mut executor, &queries).await)
    };
    let outcome = reading.await.unwrap_or_else(|failure| (Err(failure), crate::RETRY));
    if let (Err(Failure::Database(_)), _) = outcome {
        worker.close_side_executor().await;
    }
    outcome
}

async fn read_digests(
    worker: &Worker,
    executor: &mut PolicyExecutor,
    queries: &[SnapshotQuery],
) -> Outcome {
    let began_at = Instant::now();
    (Digests::read(executor, &worker.lease.database, queries).await, began_at.elapsed())
}

/// For a task that has panicked.
fn failed() -> Outcome {
    (Err(Failure::rejected(sqlstate::INTERNAL_ERROR, "")), crate::RETRY)
}

fn named_lists(table_roles: &mut TableRoles, table: u32, names: &Names) -> Vec<Recipient> {
    let lists = table_roles.of_table(table).flat_map(|it| it.live_queries());
    names.pick(lists.map(|it| (it.recipient, &it.names)))
}
