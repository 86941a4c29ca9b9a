//! The Connect worker: the one owner of a tenant's database in the whole cluster.
//!
//! It migrates, keeps partitions, answers calls from one small pool, and streams `realtime.messages`.
//! It never gives up on a database, and runs until the control plane names another, its tenant has
//! been idle, or its node drains.

mod journal;
mod queries;
mod stream;

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use belfry_proto::connect_call::Call;
use belfry_proto::{
    ConnectReply, Database, DatabaseFault as Fault, JobResult, Probe, WorkerEpoch, WorkerKind,
};
use belfry_shared::timings::Timings;
use parking_lot::Mutex;
use sqlx::{Connection, PgPool};
use tokio::sync::{Notify, Semaphore, watch};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::RETRY;
use crate::postgres::slot::Slot;
use crate::postgres::{self, Trouble, schema, with_connection};
use crate::tenant::Tenant;
use journal::Journal;

/// Calls that may wait for the pool at once.
const MAX_WAITING_CALLS: usize = 20_000;

/// For each of the things that a stopping worker tidies up.
const FAREWELL_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) struct Worker {
    pub(super) epoch: u64,
    pub(super) database: Arc<Database>,
    tenant: Arc<Tenant>,
    pool: PgPool,
    database_status: watch::Sender<Status>,
    stream_status: watch::Sender<Status>,
    /// Something has failed, so the database is to be looked at now.
    suspicion: Notify,
    /// The probes under way, each with the answer that all its askers await.
    probes: Mutex<HashMap<Probe, watch::Receiver<Option<ConnectReply>>>>,
    waiting_calls: Arc<Semaphore>,
    used_at: Mutex<Instant>,
    journal: Mutex<Journal>,
    appended: Notify,
    acknowledged: Notify,
    retained_wal: AtomicU64,
    stopped: CancellationToken,
}

#[derive(Clone, PartialEq)]
enum Status {
    Starting,
    Working,
    Failing(Trouble),
}

enum Ending {
    Replaced,
    Idle,
    Draining,
}

/// Doubles from 100 ms to 3 s, and starts over after a try that lasted.
#[derive(Default)]
struct Backoff(Duration);

impl Backoff {
    fn after(&mut self, tried_at: Instant) -> Duration {
        const MAX: Duration = Duration::from_secs(3);
        self.0 = if tried_at.elapsed() > 2 * MAX { RETRY } else { (2 * self.0).clamp(RETRY, MAX) };
        self.0
    }
}

impl Worker {
    pub(super) fn start(tenant: Arc<Tenant>, epoch: u64, database: Arc<Database>) -> Arc<Self> {
        let journal = Journal::new(&tenant.connect.placement.borrow().routes, Instant::now());
        let worker = Arc::new(Self {
            epoch,
            pool: postgres::pool(&database),
            database,
            tenant,
            database_status: watch::Sender::new(Status::Starting),
            stream_status: watch::Sender::new(Status::Starting),
            suspicion: Notify::new(),
            probes: Mutex::default(),
            waiting_calls: Arc::new(Semaphore::new(MAX_WAITING_CALLS)),
            used_at: Mutex::new(Instant::now()),
            journal: Mutex::new(journal),
            appended: Notify::new(),
            acknowledged: Notify::new(),
            retained_wal: AtomicU64::new(0),
            stopped: CancellationToken::new(),
        });
        worker.tenant.node.workers.spawn(worker.clone().run());
        worker
    }

    pub(super) fn retained_wal(&self) -> u64 {
        self.retained_wal.load(Ordering::Relaxed)
    }

    pub(super) async fn health(&self) -> JobResult {
        let (database, stream) = (self.settled_status().await, self.stream_status.borrow().clone());
        let error = [&database, &stream].into_iter().find_map(|status| match status {
            Status::Failing(trouble) => Some(trouble.to_string()),
            _ => None,
        });
        JobResult {
            id: 0,
            error,
            is_connected: database == Status::Working,
            is_streaming: stream == Status::Working,
        }
    }

    /// `None` if the worker has stopped. Identical probes that overlap share one query.
    pub(super) async fn call(self: Arc<Self>, call: Call) -> Option<ConnectReply> {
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
                // In a task of its own, since a query that is dropped halfway spoils its connection.
                let worker = self.clone();
                self.tenant.node.tasks.spawn(self.stopped.clone().run_until_cancelled_owned(
                    async move {
                        let reply = worker
                            .answer(&call)
                            .await
                            .unwrap_or_else(|trouble| refusal(trouble.fault));
                        probe.inspect(|probe| drop(worker.probes.lock().remove(probe)));
                        answer.send_replace(Some(reply));
                        drop(place);
                    },
                ));
            }
        }
        answered.wait_for(Option::is_some).await.ok()?.clone()
    }

    async fn answer(&self, call: &Call) -> Result<ConnectReply, Trouble> {
        if let Status::Failing(trouble) = self.settled_status().await {
            let is_full = trouble.fault == Fault::TooManyConnections;
            return Err(Trouble {
                fault: if is_full { trouble.fault } else { Fault::Unavailable },
                ..trouble
            });
        }
        let max_payload_kb = self.tenant.config().settings.max_payload_size_in_kb;
        let max_payload_bytes =
            max_payload_kb.saturating_mul(1000).saturating_add(500).try_into().unwrap_or(i64::MAX);
        let answered = with_connection(&self.pool, async |connection| {
            match queries::answer(connection, call, max_payload_bytes).await {
                Err(trouble)
                    if trouble.fault == Fault::MissingPartition
                        || trouble.is("42P01") && !schema::is_maintained(connection).await? =>
                {
                    schema::maintain(connection, false).await.map_err(|_| trouble)?;
                    queries::answer(connection, call, max_payload_bytes).await
                }
                answered => answered,
            }
        });
        answered.await.inspect_err(|trouble| {
            if matches!(trouble.fault, Fault::Unavailable | Fault::TooManyConnections) {
                self.suspicion.notify_one();
            }
            if self.tenant.usage.is_due_to_log(trouble.fault.as_str_name()) {
                // A policy's own message can quote claims or data.
                let is_own_words = trouble.fault == Fault::Policy && trouble.sqlstate.is_some() && !trouble.message.starts_with("permission denied");
                let cause = if is_own_words { "a statement on realtime.messages, or a policy or trigger behind it, raised an error".into() } else { trouble.to_string() };
                tracing::warn!(tenant = %self.tenant.id, sqlstate = trouble.sqlstate, cause, "a call to the database failed");
            }
        })
    }

    async fn settled_status(&self) -> Status {
        let mut status = self.database_status.subscribe();
        status
            .wait_for(|status| *status != Status::Starting)
            .await
            .map_or(Status::Starting, |status| status.clone())
    }

    async fn run(self: Arc<Self>) {
        let (tenant, epoch) = (&self.tenant, self.epoch);
        tracing::debug!(tenant = %tenant.id, epoch, "Connect starts");
        let mut placement = tenant.connect.placement.subscribe();
        let is_replaced = placement.wait_for(|now| {
            now.database.is_none() || now.worker.is_none_or(|worker| worker.epoch != epoch)
        });
        let ending = tokio::select! {
            biased;
            _ = is_replaced => Ending::Replaced,
            () = tenant.node.draining.cancelled() => Ending::Draining,
            () = self.until_idle() => Ending::Idle,
            never = self.keep_database() => match never {},
            never = self.keep_streaming() => match never {},
        };
        self.stopped.cancel();

        // The slot is kept for a successor, unless there can be none.
        let is_slot_done = match ending {
            Ending::Replaced => false,
            Ending::Idle => true,
            Ending::Draining => tenant.node.mesh.own.address.is_empty(),
        };
        if is_slot_done {
            let dropping = with_connection(&self.pool, async |connection| {
                self.slot().drop(connection, epoch).await
            });
            let _ = timeout(FAREWELL_TIMEOUT, dropping).await;
        }
        let _ = timeout(FAREWELL_TIMEOUT, self.pool.close()).await;
        // Until the release is through, the worker stays listed here, or it would be started again.
        while tenant.connect.placement.borrow().worker.is_some_and(|worker| worker.epoch == epoch)
            && !tenant.node.leaving.is_cancelled()
        {
            let releasing =
                tenant.node.ask_leader(async |mut leader| leader.release_worker(self.name()).await);
            tenant.node.leaving.run_until_cancelled(releasing).await;
            sleep(RETRY).await;
        }
        tenant
            .connect
            .local
            .send_if_modified(|local| local.take_if(|local| local.epoch == epoch).is_some());
    }

    /// Also keeps the journal's time. While the control plane is away, nobody can tell idleness.
    async fn until_idle(&self) {
        loop {
            sleep(self.timings().heartbeat).await;
            let (now, routes) =
                (Instant::now(), self.tenant.connect.placement.borrow().routes.clone());
            self.journal.lock().handle_tick(now, &routes, self.timings());
            let mut used_at = self.used_at.lock();
            if !routes.is_empty() || self.tenant.node.leader.borrow().is_none() {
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
            let outcome = timeout(self.timings().migration, self.maintain())
                .await
                .unwrap_or_else(|_| Err(Trouble::no_answer()));
            let status = outcome.clone().map_or_else(Status::Failing, |()| Status::Working);
            self.set_status(
                &self.database_status,
                status,
                if outcome.is_ok() {
                    "the database works again"
                } else {
                    "cannot use the database"
                },
            );
            if outcome.is_ok() {
                self.while_maintained().await;
            }
            sleep(backoff.after(tried_at)).await;
        }
    }

    async fn maintain(&self) -> Result<(), Trouble> {
        let mut connection = postgres::connect(&self.database).await?;
        schema::maintain(&mut connection, self.tenant.node.settings.drops_old_partitions).await?;
        Ok(connection.close().await?)
    }

    async fn while_maintained(&self) {
        loop {
            if self.tenant.connect.placement.borrow().worker.is_some_and(|worker| !worker.is_ready)
            {
                self.tenant
                    .node
                    .ask_leader(async |mut leader| leader.mark_worker_ready(self.name()).await)
                    .await;
            }
            let _ = timeout(self.timings().database_check, self.suspicion.notified()).await;
            // The pool would hide a refused connection behind its own retries.
            let looking = with_connection(&self.pool, async |connection| {
                schema::is_maintained(connection).await
            });
            match timeout(self.timings().heartbeat, looking).await {
                Ok(Ok(true)) => {}
                // It is busy.
                Err(_)
                    if self.pool.size() > 0 && *self.stream_status.borrow() == Status::Working => {}
                _ => return,
            }
        }
    }

    /// Logs each change between working and failing, and each new cause.
    fn set_status(&self, of: &watch::Sender<Status>, status: Status, what: &str) {
        let mut before = status.clone();
        of.send_if_modified(|known| {
            std::mem::swap(known, &mut before);
            *known != before
        });
        match (&before, &status) {
            (Status::Failing(_), Status::Working) => {
                tracing::info!(tenant = %self.tenant.id, "{what}")
            }
            (_, Status::Failing(cause)) if before != status => {
                tracing::warn!(tenant = %self.tenant.id, %cause, "{what}")
            }
            _ => {}
        }
    }

    fn name(&self) -> WorkerEpoch {
        WorkerEpoch {
            tenant: self.tenant.id.to_string(),
            kind: WorkerKind::Connect.into(),
            epoch: self.epoch,
        }
    }

    fn slot(&self) -> Slot {
        Slot::for_connect(self.tenant.id.as_str(), &self.database)
    }

    fn timings(&self) -> &Timings {
        &self.tenant.node.settings.timings
    }
}

fn refusal(fault: Fault) -> ConnectReply {
    ConnectReply { fault: Some(fault.into()), ..ConnectReply::default() }
}
