//! Takes bindings' snapshots in turn, on a connection beside the stream.
//!
//! The replay buffer is held from before a snapshot begins. Its binding then starts there, and
//! skips the commits that the snapshot has seen, which leaves no gap and no overlap.

use std::sync::Arc;
use std::time::Duration;

use belfry_accounting::Count;
use belfry_postgres::replication::Position;
use belfry_postgres::sqlstate::{FEATURE_NOT_SUPPORTED, INTERNAL_ERROR, PROGRAM_LIMIT_EXCEEDED};
use belfry_postgres::{sqlstate, with_connection};
use belfry_proto::{GapCause, Outcome};
use belfry_rls::{
    Failure, PolicyExecutor, Recipient, Snapshot, SnapshotOptions, SnapshotQuery, Start,
};
use belfry_shared::tasks::{failpoint, guard};
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::Worker;
use super::outgoing::failed;
use super::state::LaneState;

/// Snapshots are taken in groups, each of which ends with the one that passes any of these.
const MAX_GROUP: usize = 64;
const MAX_GROUP_ROWS: usize = 10_000;
const MAX_GROUP_TIME: Duration = Duration::from_millis(100);

/// A group keeps a full replay buffer waiting for this long from its start.
const TIME_LIMIT: Duration = Duration::from_millis(250);

/// In the fast lane, a snapshot may take this many times `quick_check`.
const CHECKS_PER_SNAPSHOT: u32 = 5;

/// `None` for one that the group did not get to.
type Taken = Vec<(Recipient, Option<Result<Snapshot, Failure>>)>;

#[derive(Default)]
pub(super) struct Snapshots {
    /// Where the stream stood when the group under way began, and when that was.
    began: Option<(Position, Instant)>,
    /// The replay buffer has moved on from there, so the group is to be taken again.
    has_yielded: bool,
    /// That was for nothing once, and the stream now waits for it.
    insists: bool,
    running: JoinSet<Taken>,
    taken: Option<Taken>,
}

impl Snapshots {
    /// From where the replay buffer is to keep everything.
    pub(super) fn hold(&mut self, is_replay_buffer_full: bool) -> Option<Position> {
        let (from, at) = self.began?;
        self.has_yielded |= is_replay_buffer_full && !self.insists && at.elapsed() >= TIME_LIMIT;
        (!self.has_yielded).then_some(from)
    }

    pub(super) fn yields_at(&self) -> Option<Instant> {
        self.began.map(|(_, at)| at + TIME_LIMIT).filter(|&at| at > Instant::now())
    }

    /// Cancel-safe.
    pub(super) async fn finished(&mut self) {
        match self.running.join_next().await {
            Some(joined) => self.taken = Some(joined.unwrap_or_default()),
            None => std::future::pending().await,
        }
    }

    pub(super) fn tend(&mut self, state: &mut LaneState, executor: &mut PolicyExecutor) {
        let joined = self.running.try_join_next().map(Result::unwrap_or_default);
        if let Some(taken) = self.taken.take().or(joined)
            && let Some((from, _)) = self.began.take()
        {
            let has_yielded = std::mem::take(&mut self.has_yielded);
            self.insists = false;
            let mut too_slow = Vec::new();
            for (recipient, snapshot) in taken.into_iter().rev() {
                match snapshot {
                    Some(Ok(_)) if has_yielded => {
                        self.insists = true;
                        state.snapshot_queue.push_front(recipient);
                    }
                    Some(Err(Failure::Rejected { sqlstate, .. }))
                        if executor.has_short_timeout && sqlstate::is_timeout(&sqlstate) =>
                    {
                        too_slow.push(recipient.subscription);
                    }
                    Some(snapshot) => finish_snapshot(state, recipient, snapshot, from),
                    None => state.snapshot_queue.push_front(recipient),
                }
            }
            for id in &too_slow {
                if let Some(served) = state.registry.subscriptions.get(id) {
                    executor.note_slow_client(served.principal.client);
                }
            }
            if !too_slow.is_empty() {
                // Their sockets' other snapshots would keep everyone waiting in turn.
                let queued = state.snapshot_queue.iter().map(|recipient| recipient.subscription);
                too_slow.extend(queued.filter(|id| {
                    let served = state.registry.subscriptions.get(id);
                    served.is_some_and(|it| executor.is_slow_client(it.principal.client))
                }));
            }
            state.move_out(too_slow);
        }
        if self.began.is_some() || !state.has_capacity() {
            return;
        }
        let due = std::iter::from_fn(|| state.snapshot_queue.pop_front()).filter_map(|recipient| {
            let (_, table_role, place) =
                state.registry.subscriber(recipient).filter(|(bound, ..)| bound.start.is_none())?;
            Some((recipient, table_role.snapshot_query(place)?))
        });
        let group: Vec<_> = due.take(MAX_GROUP).collect();
        if !group.is_empty() {
            self.began = Some((state.cursor.next, Instant::now()));
            let lease = &state.worker.lease;
            let options = SnapshotOptions {
                database: lease.database.clone(),
                budget: lease.tenant.budget.clone(),
                time_zone: executor.time_zone().into(),
                timeout: executor
                    .has_short_timeout
                    .then(|| executor.timeout() * CHECKS_PER_SNAPSHOT),
                search_path: executor.search_path().into(),
                passed: state.cursor.unseen.iter().map(|&(_, xid)| xid).collect(),
            };
            self.running.spawn(take_group(state.worker.clone(), group, options));
        }
    }
}

fn finish_snapshot(
    state: &mut LaneState,
    recipient: Recipient,
    snapshot: Result<Snapshot, Failure>,
    from: Position,
) {
    let (id, round) = (recipient.subscription, state.cursor.round);
    let Some((bound, table_role, place)) = state.registry.subscriber(recipient) else { return };
    let outcome = match snapshot {
        Ok(Snapshot { rows, key, seen, seen_before }) => {
            state.worker.lease.tenant.usage.add(Count::Snapshots, 1);
            let start = Start { from, seen: seen.into(), seen_before, round };
            table_role.set_start(place, start.clone());
            bound.start = Some(start.clone());
            let tables = state.publication.fingerprint(bound.subscribers.keys().copied());
            state.cursor.catch_up_from(Some(from));
            state.outgoing.snapshots.push((recipient, rows));
            Outcome {
                binding: recipient.binding,
                error: None,
                warning: None,
                start: Some(state.cursor.stated(&start, tables)),
                completes_snapshot: true,
                is_live: bound.binding.form.is_live,
                key,
                window_limit: bound.binding.window_limit(),
            }
        }
        Err(Failure::Rejected { sqlstate, message })
            if sqlstate == PROGRAM_LIMIT_EXCEEDED || sqlstate == FEATURE_NOT_SUPPORTED =>
        {
            let error = bound.binding.exception(&sqlstate, &message);
            state.registry.remove_binding(recipient, &state.worker.subscription_table);
            failed(recipient.binding, error)
        }
        Err(Failure::Rejected { sqlstate, .. }) => {
            return state.outgoing.gaps.end(id, GapCause::Check, &sqlstate);
        }
        Err(Failure::Database(_)) => {
            return state.outgoing.gaps.end(id, GapCause::Stream, "");
        }
    };
    state.outgoing.reports.push((id, vec![outcome]));
}

async fn take_group(
    worker: Arc<Worker>,
    group: Vec<(Recipient, SnapshotQuery)>,
    options: SnapshotOptions,
) -> Taken {
    let (lease, ends_at) = (&worker.lease, Instant::now() + MAX_GROUP_TIME);
    let (mut taken, mut rows) = (Taken::new(), 0);
    for (recipient, query) in group {
        if !taken.is_empty() && (rows >= MAX_GROUP_ROWS || Instant::now() >= ends_at) {
            taken.push((recipient, None));
            continue;
        }
        let taking = with_connection(&lease.pool, async |connection| {
            failpoint("snapshot");
            Ok(query.take(connection, &options).await)
        });
        let snapshot = match guard(taking).await {
            Some(taken) => taken.unwrap_or_else(|error| Err(error.into())),
            None => Err(Failure::rejected(INTERNAL_ERROR, "")),
        };
        rows += snapshot.as_ref().map_or(0, |snapshot| snapshot.rows.len());
        taken.push((recipient, Some(snapshot)));
    }
    taken
}
