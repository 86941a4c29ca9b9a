//! The Connect worker: the one owner of a tenant's database in the whole cluster.
//!
//! It migrates, keeps partitions, answers calls from one small pool, and streams
//! `realtime.messages`. It never gives up on a database, and runs until the control plane names
//! another, its tenant has been idle, or its node drains.

mod batcher;
mod follower;
mod queries;
mod reviews;
mod stream;

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use belfry_accounting::Timed;
use belfry_postgres::slot::Slot;
use belfry_postgres::{
    self as postgres, DatabaseError, PooledConnection, ReplayBuffer, answered, schema, sqlstate,
    with_connection,
};
use belfry_proto::connect_call::Call;
use belfry_proto::{ConnectReply, Database, DatabaseFault as Fault, JobResult, Probe, WorkerKind};
use belfry_shared::tasks::{failpoint, guard};
use belfry_shared::timings::Timings;
use belfry_shared::{step_span, trace};
use parking_lot::Mutex;
use sqlx::{Connection, PgConnection};
use tokio::sync::{Notify, Semaphore, watch};
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tracing::Instrument;

use crate::context::{Context, until_steady};
use crate::lease::{Backoff, Lease, PoolOptions, Status};
use batcher::{Batcher, Waited};
use reviews::Reviews;

pub use queries::answer;

/// Calls that may wait for the pool at once.
const MAX_WAITING_CALLS: usize = 20_000;

/// Logged in the place of a policy's own message, which can quote claims or data.
const RAISED: &str =
    "a statement on realtime.messages, or a policy or trigger behind it, raised an error";

pub struct Worker {
    pub(crate) lease: Lease<stream::Streamed>,
    database_status: watch::Sender<Status>,
    /// Something has failed, so the database is to be looked at now.
    suspicion: Notify,
    /// The probes under way, each with the answer that all its principals await.
    probes: Mutex<HashMap<Probe, watch::Receiver<Option<ConnectReply>>>>,
    waiting_calls: Arc<Semaphore>,
    batcher: Batcher,
    reviews: Reviews,
    used_at: Mutex<Instant>,
}

impl Worker {
    pub fn new(tenant: Arc<Context>, epoch: u64, database: Arc<Database>) -> Self {
        let mut replay_buffer = ReplayBuffer::new(&tenant.routes(), Instant::now());
        replay_buffer.await_unknown_consumers(Instant::now());
        let wait = Duration::from_millis(database.pool_wait_ms);
        let pool =
            PoolOptions { options: postgres::options(&database), size: database.pool_size, wait };
        Self {
            batcher: Batcher::new(database.pool_size),
            reviews: Reviews::new(),
            lease: Lease::new(WorkerKind::Connect, tenant, epoch, database, pool, replay_buffer),
            database_status: watch::Sender::new(Status::Starting),
            suspicion: Notify::new(),
            probes: Mutex::default(),
            waiting_calls: Arc::new(Semaphore::new(MAX_WAITING_CALLS)),
            used_at: Mutex::new(Instant::now()),
        }
    }

    pub fn database(&self) -> &Database {
        &self.lease.database
    }

    pub async fn health(&self) -> JobResult {
        let (database, stream) =
            (self.settled_status().await, self.lease.stream_status.borrow().clone());
        let error = database.error().or(stream.error()).map(DatabaseError::to_string);
        JobResult {
            error,
            is_connected: database == Status::Working,
            is_streaming: stream == Status::Working,
            ..JobResult::default()
        }
    }

    pub fn is_failing(&self) -> bool {
        [&self.database_status, &self.lease.stream_status]
            .iter()
            .any(|status| status.borrow().error().is_some())
    }

    /// `None` if the worker has stopped. Identical probes that overlap share one query.
    pub async fn call(self: Arc<Self>, call: Call, client: u64) -> Option<ConnectReply> {
        *self.used_at.lock() = Instant::now();
        let Ok(place) = self.waiting_calls.clone().try_acquire_owned() else {
            return Some(refusal(Fault::PoolExhausted));
        };
        let (answer, mut answered) = watch::channel(None);
        let probe = if let Call::Probe(probe) = &call { Some(probe.clone()) } else { None };
        let shared = probe.clone().map(|probe| {
            self.probes.lock().entry(probe).or_insert_with(|| answered.clone()).clone()
        });
        match shared.filter(|shared| !shared.same_channel(&answered)) {
            Some(shared) => answered = shared,
            None => {
                // In a task of its own, since a query that is dropped halfway spoils its
                // connection.
                let worker = self.clone();
                let span = step_span!(
                    "query",
                    otel.name = purpose(&call).0,
                    otel.kind = "client",
                    db.system.name = "postgresql"
                );
                self.lease.tenant.host.tasks.spawn(
                    self.lease.stopped.clone().run_until_cancelled_owned(async move {
                        let reply = match guard(worker.answer(&call, client).instrument(span)).await
                        {
                            Some(Ok(reply)) => reply,
                            Some(Err(error)) => refusal_for(&error),
                            None => refusal(Fault::Canceled),
                        };
                        probe.inspect(|probe| drop(worker.probes.lock().remove(probe)));
                        answer.send_replace(Some(reply));
                        drop(place);
                    }),
                );
            }
        }
        let reply = answered.wait_for(Option::is_some).await.ok()?.clone();
        // It may have failed only because the pool was closed under it.
        reply.filter(|reply| reply.fault.is_none() || !self.lease.stopped.is_cancelled())
    }

    async fn answer(&self, call: &Call, client: u64) -> Result<ConnectReply, DatabaseError> {
        if let Status::Failing(error) = self.settled_status().await {
            let is_full = error.fault == Fault::TooManyConnections;
            return Err(DatabaseError {
                fault: if is_full { error.fault } else { Fault::Unavailable },
                ..error
            });
        }
        if matches!(call, Call::Probe(_)) {
            failpoint("probe");
        }
        let asked_at = Instant::now();
        let answered = match call {
            Call::AccessVersion(_) => self.access_version().await,
            Call::Review(review) => self.review(review).await,
            _ => self.wait_and_ask(call, client).await,
        };
        if let (_, Some(timed)) = purpose(call) {
            self.lease.tenant.usage.counters.observe_time(timed, asked_at.elapsed());
        }
        answered.inspect_err(|error| {
            trace::fail(error.fault.as_str_name());
            if matches!(error.fault, Fault::Unavailable | Fault::TooManyConnections) {
                self.suspicion.notify_one();
            }
            if !self.lease.stopped.is_cancelled() && self.lease.tenant.usage.is_due_to_log(error.fault.as_str_name()) {
                let is_own_words = error.sqlstate.as_deref().is_some_and(|code| {
                    error.fault == Fault::Policy || sqlstate::is_passing(code)
                }) && !error.is_missing_grant();
                let cause = if is_own_words { RAISED } else { &error.message };
                tracing::warn!(tenant = %self.lease.tenant.id, sqlstate = error.sqlstate, cause, "a call to the database failed");
            }
        })
    }

    async fn wait_and_ask(&self, call: &Call, client: u64) -> Result<ConnectReply, DatabaseError> {
        let Lease { pool, database, .. } = &self.lease;
        let deadline = Instant::now() + Duration::from_millis(database.pool_wait_ms);
        let too_late = |_| postgres::none_came_free(pool);
        let _turn =
            match timeout_at(deadline, self.batcher.wait(call, client)).await.map_err(too_late)? {
                Waited::Answered(answer) => return answer,
                Waited::Turn(turn) => turn,
            };
        let pooled =
            timeout_at(deadline, PooledConnection::take(pool)).await.map_err(too_late)??;
        pooled
            .run(async |connection| match self.batcher.ask_as_group(connection, call).await {
                Some(answer) => answer,
                None => self.ask_alone(connection, call).await,
            })
            .await
    }

    /// Takes its place in the queue for the pool, as a call does.
    async fn in_turn<T>(
        &self,
        work: impl AsyncFnOnce(&mut PgConnection) -> Result<T, DatabaseError>,
    ) -> Result<T, DatabaseError> {
        let Lease { pool, database, .. } = &self.lease;
        let turn = timeout(Duration::from_millis(database.pool_wait_ms), self.batcher.turn());
        let _turn = turn.await.map_err(|_| postgres::none_came_free(pool))?;
        with_connection(pool, work).await
    }

    /// Makes the table or its partition anew if that is what the call lacks.
    async fn ask_alone(
        &self,
        connection: &mut PgConnection,
        call: &Call,
    ) -> Result<ConnectReply, DatabaseError> {
        let max_payload_bytes = self.lease.tenant.settings.read().max_payload_bytes();
        match queries::answer(connection, call, max_payload_bytes).await {
            Err(error)
                if error.fault == Fault::MissingPartition
                    || error.is(sqlstate::UNDEFINED_TABLE)
                        && !schema::is_maintained(connection).await? =>
            {
                schema::maintain(connection, false).await.map_err(|_| error)?;
                queries::answer(connection, call, max_payload_bytes).await
            }
            answered => answered,
        }
    }

    async fn settled_status(&self) -> Status {
        let mut status = self.database_status.subscribe();
        status
            .wait_for(|status| *status != Status::Starting)
            .await
            .map_or(Status::Starting, |status| status.clone())
    }

    pub async fn run(self: Arc<Self>) {
        let work = async {
            tokio::select! {
                biased;
                () = self.until_idle() => {}
                never = self.keep_database() => match never {},
                never = self.keep_streaming() => match never {},
                never = self.keep_changes_slot_tidy() => match never {},
            }
        };
        self.lease.serve(work).await;
    }

    /// A Changes worker that dies without subscribers gets no successor, and its slot would hold
    /// WAL for as long as the tenant has other clients.
    async fn keep_changes_slot_tidy(&self) -> Infallible {
        let Lease { tenant, database, .. } = &self.lease;
        let slot = Slot::of(WorkerKind::Changes, tenant.id.as_str(), database);
        loop {
            let (placement, span) =
                (tenant.placement(WorkerKind::Changes), self.timings().worker_idle);
            until_steady(placement, span, |placement| placement.worker.is_none()).await;
            let _ = self.lease.drop_slot(&slot).await;
        }
    }

    /// Also keeps the replay buffer's time.
    /// While the control plane is away, nobody can tell idleness.
    async fn until_idle(&self) {
        loop {
            sleep(self.timings().heartbeat).await;
            let (now, routes) = (Instant::now(), self.lease.tenant.routes());
            self.lease.replay_buffer.lock().handle_tick(now, &routes, self.timings());
            let mut used_at = self.used_at.lock();
            let has_calls = self.waiting_calls.available_permits() < MAX_WAITING_CALLS;
            if has_calls || !routes.is_empty() || self.lease.tenant.host.leader.borrow().is_none() {
                *used_at = now;
            } else if now - *used_at >= self.timings().worker_idle {
                return;
            }
        }
    }

    /// Sets the database up, and again whenever it was lost or reset, and as each day begins.
    async fn keep_database(&self) -> Infallible {
        let mut backoff = Backoff::default();
        loop {
            let tried_at = Instant::now();
            let outcome = self.maintain().await;
            let status = outcome.clone().map_or_else(Status::Failing, |()| Status::Working);
            let what = if outcome.is_ok() {
                "the database works again"
            } else {
                "cannot use the database"
            };
            status.announce(&self.database_status, &self.lease.tenant.id, what);
            if outcome.is_ok() {
                self.while_maintained().await;
            }
            sleep(backoff.after(tried_at)).await;
        }
    }

    async fn maintain(&self) -> Result<(), DatabaseError> {
        let mut connection = postgres::connect(&postgres::options(&self.lease.database)).await?;
        let node = &self.lease.tenant.host;
        answered(schema::maintain(&mut connection, node.drops_old_partitions))
            .await
            .inspect_err(|error| node.counters.add_failed_migration(error.sqlstate.as_deref()))?;
        let _ = timeout(self.timings().heartbeat, connection.close()).await;
        Ok(())
    }

    async fn while_maintained(&self) {
        loop {
            self.lease.mark_ready().await;
            let suspicion = timeout(self.timings().database_check, self.suspicion.notified()).await;
            // A stream that flows looks for itself.
            if suspicion.is_err() && *self.lease.stream_status.borrow() == Status::Working {
                continue;
            }
            // The pool would hide a refused connection behind its own retries.
            let looking = with_connection(&self.lease.pool, async |connection| {
                schema::is_maintained(connection).await
            });
            match timeout(self.timings().heartbeat, looking).await {
                Ok(Ok(true)) => {}
                // It is busy.
                Err(_)
                    if self.lease.pool.size() > 0
                        && *self.lease.stream_status.borrow() == Status::Working => {}
                _ => return,
            }
        }
    }

    fn timings(&self) -> &Timings {
        self.lease.timings()
    }
}

/// The name of a call's span, and its histogram.
fn purpose(call: &Call) -> (&'static str, Option<Timed>) {
    match call {
        Call::Probe(probe) if probe.is_write => ("check policies", Some(Timed::WriteCheck)),
        Call::Probe(_) => ("check policies", Some(Timed::ReadCheck)),
        Call::Replay(_) => ("replay", Some(Timed::Replay)),
        Call::Store(_) => ("store", None),
        Call::PublicTopics(_) => ("list public topics", None),
        Call::AccessVersion(_) => ("read the access version", None),
        Call::Review(_) => ("check policies again", None),
    }
}

fn refusal_for(error: &DatabaseError) -> ConnectReply {
    refusal(if error.is_broken_sql() { Fault::BrokenPolicy } else { error.fault })
}

fn refusal(fault: Fault) -> ConnectReply {
    ConnectReply { fault: Some(fault.into()), ..ConnectReply::default() }
}
