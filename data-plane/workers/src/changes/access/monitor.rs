//! Watches what policies rest on: the catalog, Postgres's counts of writes, and the stream.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use belfry_postgres::replication::Position;
use belfry_postgres::{DatabaseError, Visibility, answered, ping};
use belfry_proto::Named;
use belfry_protocol::Names;
use belfry_rls::table::Table;
use belfry_rls::{Change, Commands, Dependencies, Failure, PolicyExecutor, names_in};
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use indexmap::IndexMap;
use parking_lot::Mutex;
use tokio::sync::{MappedMutexGuard, MutexGuard, broadcast};
use tokio::time::{Instant, sleep};

use crate::changes::Worker;
use crate::changes::lane::Lane;
use crate::changes::publication::Publication;
use crate::changes::trailing::WorkerPast;

/// Writes are taken together for this long, so that a busy table costs few queries.
const NAMING_INTERVAL: Duration = Duration::from_millis(200);

/// Of one such interval. The users of further writes wait for their turn in a round.
const MAX_NAMING_CHANGES: usize = 2000;

/// A listener that falls this far behind asks everybody again.
const MAX_UNHEARD: usize = 64;

pub(in crate::changes) struct Monitor {
    /// By lane, the tables that have live queries.
    live_tables: Mutex<[Vec<u32>; 2]>,
    of_live_queries: broadcast::Sender<(u32, Names)>,
    of_private_channels: broadcast::Sender<Names>,
    /// Shared with the fast lane's verifier, and open only while either has work.
    executor: tokio::sync::Mutex<Option<PolicyExecutor>>,
}

/// Whose policies are watched.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Subject {
    Table(u32),
    PrivateChannels,
}

struct Watched {
    version: String,
    tables: Vec<u32>,
    read_at: Instant,
}

#[derive(Default)]
struct Watch {
    subjects: HashMap<Subject, Watched>,
    /// Those that have been written to lately.
    tables: HashMap<u32, Table>,
}

impl Monitor {
    pub(in crate::changes) fn new() -> Self {
        Self {
            live_tables: Mutex::default(),
            of_live_queries: broadcast::Sender::new(MAX_UNHEARD),
            of_private_channels: broadcast::Sender::new(MAX_UNHEARD),
            executor: tokio::sync::Mutex::default(),
        }
    }

    /// Gives a table whose live queries may be out of date, and the users to begin with.
    pub(super) fn listen(&self) -> broadcast::Receiver<(u32, Names)> {
        self.of_live_queries.subscribe()
    }

    pub(in crate::changes) fn set_live_tables(&self, lane: Lane, tables: Vec<u32>) {
        self.live_tables.lock()[lane as usize] = tables;
    }

    pub(in crate::changes) fn has_private_channels(&self) -> bool {
        self.of_private_channels.receiver_count() > 0
    }

    /// How many of the two lanes and the private channels have rounds.
    pub(super) fn parties(&self) -> u32 {
        let lanes = self.live_tables.lock().iter().filter(|tables| !tables.is_empty()).count();
        (lanes as u32).max(1) + u32::from(self.has_private_channels())
    }

    fn subjects(&self) -> Vec<Subject> {
        let tables = self.live_tables.lock().concat().into_iter().map(Subject::Table);
        tables.chain(self.has_private_channels().then_some(Subject::PrivateChannels)).collect()
    }
}

impl Worker {
    /// For a node with private channels. It ends with the worker.
    pub fn follow_names(&self) -> BoxStream<'static, Named> {
        let next = |mut names: broadcast::Receiver<Names>| async move {
            let named = match names.recv().await {
                Ok(named) => Named { names: named.hashes().into() },
                Err(broadcast::error::RecvError::Lagged(_)) => Named::default(),
                Err(broadcast::error::RecvError::Closed) => return None,
            };
            Some((named, names))
        };
        let names = stream::unfold(self.monitor.of_private_channels.subscribe(), next);
        names.take_until(self.lease.stopped.clone().cancelled_owned()).boxed()
    }

    /// The connection on which access is watched and verified.
    pub(super) async fn side_executor(
        &self,
    ) -> Result<MappedMutexGuard<'_, PolicyExecutor>, DatabaseError> {
        let mut slot = self.monitor.executor.lock().await;
        let mut kept = slot.take().filter(|it| !self.lease.has_moved_since(it.opened_at));
        if let Some(executor) = &mut kept
            && ping(executor.connection()).await.is_err()
        {
            kept = None;
        }
        let executor = match kept {
            Some(executor) => executor,
            None => {
                PolicyExecutor::open(&self.lease.database, self.lease.tenant.host.timings.clone())
                    .await?
            }
        };
        Ok(MutexGuard::map(slot, |slot| slot.insert(executor)))
    }

    /// After it has failed, or when nothing is watched.
    pub(super) async fn close_side_executor(&self) {
        *self.monitor.executor.lock().await = None;
    }

    pub(in crate::changes) async fn keep_monitoring(&self) -> Infallible {
        let (mut watch, timings) = (Watch::default(), self.lease.timings());
        loop {
            sleep(NAMING_INTERVAL.min(timings.access_check)).await;
            let subjects = self.monitor.subjects();
            watch.subjects.retain(|subject, _| subjects.contains(subject));
            let outcome = async {
                self.read_dependencies(&mut watch, &subjects).await?;
                self.name_users(&mut watch).await
            };
            let outcome = outcome.await;
            if subjects.is_empty() || outcome.is_err() {
                self.trailing.trail.lock().unmonitored = None;
                self.close_side_executor().await;
            }
            if let Err(cause) = outcome {
                if self.is_flowing() && self.lease.tenant.usage.is_due_to_log("access monitor") {
                    tracing::warn!(tenant = %self.lease.tenant.id, %cause, "cannot watch for changes of access");
                }
                // The first look after this counts as a change.
                watch = Watch::default();
                sleep(timings.heartbeat).await;
            }
        }
    }

    async fn read_dependencies(
        &self,
        watch: &mut Watch,
        subjects: &[Subject],
    ) -> Result<(), DatabaseError> {
        let interval = self.lease.timings().access_check;
        for &subject in subjects {
            if watch.subjects.get(&subject).is_some_and(|it| it.read_at.elapsed() < interval) {
                continue;
            }
            let (read_at, mut executor) = (Instant::now(), self.side_executor().await?);
            let connection = executor.connection();
            let read = match subject {
                Subject::Table(id) => {
                    Some(Dependencies::read(connection, id, Commands::Select).await?)
                }
                Subject::PrivateChannels => Dependencies::of_private_channels(connection).await?,
            };
            let (version, tables) =
                read.map(|it| (it.access_version(interval), it.tables)).unwrap_or_default();
            // Nodes read the version of private channels from the Connect worker.
            if subject != Subject::PrivateChannels
                && watch.subjects.get(&subject).is_none_or(|it| it.version != version)
            {
                self.announce(subject, Names::default());
            }
            watch.subjects.insert(subject, Watched { version, tables, read_at });
            watch.tables.clear();
        }
        Ok(())
    }

    /// Announces the streamed writes to the tables that policies read, once they are visible.
    async fn name_users(&self, watch: &mut Watch) -> Result<(), DatabaseError> {
        let (mut writes, mut next) = self.unmonitored_writes(watch);
        if !writes.is_empty() {
            let mut executor = self.side_executor().await?;
            let query = sqlx::query_scalar("select pg_current_snapshot()::text");
            let seen: String = answered(query.fetch_one(executor.connection())).await?;
            let seen = Visibility::read(&seen)?;
            if let Some(at) = writes.iter().position(|write| !seen.sees(write.commit.xid)) {
                next = writes[at].position;
                writes.truncate(at);
            }
            let mut by_table: IndexMap<u32, Vec<&Change>> = IndexMap::new();
            for (at, write) in writes.iter().enumerate() {
                let named = by_table.entry(write.row.relation.id).or_default();
                named.extend((at < MAX_NAMING_CHANGES).then_some(&**write));
            }
            for (table, writes) in by_table {
                let names = self.names_in(&mut executor, &mut watch.tables, table, &writes).await?;
                for (&subject, _) in
                    watch.subjects.iter().filter(|(_, it)| it.tables.contains(&table))
                {
                    self.announce(subject, names.clone());
                }
            }
        }
        self.trailing.trail.lock().unmonitored = Some(next);
        Ok(())
    }

    /// With the position that follows them.
    fn unmonitored_writes(&self, watch: &Watch) -> (Vec<Arc<Change>>, Position) {
        let head = self.lease.replay_buffer.lock().head();
        let mut tables: Vec<_> = watch.subjects.values().flat_map(|it| &it.tables).collect();
        tables.sort_unstable();
        let trail = self.trailing.trail.lock();
        let from = trail.unmonitored.filter(|_| !tables.is_empty()).unwrap_or(head);
        let changes = trail.changes_from(from).take_while(|change| change.position < head);
        let writes =
            changes.filter(|change| tables.binary_search(&&change.row.relation.id).is_ok());
        (writes.cloned().collect(), head)
    }

    async fn names_in(
        &self,
        executor: &mut PolicyExecutor,
        tables: &mut HashMap<u32, Table>,
        id: u32,
        writes: &[&Change],
    ) -> Result<Names, DatabaseError> {
        let past = WorkerPast { worker: self, publication: &Publication::default() };
        executor.has_short_timeout = true;
        executor.begin().await?;
        let naming = async {
            let table = match tables.entry(id) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(unread) => {
                    unread.insert(Table::read(executor, id, &self.lease.database.user).await?)
                }
            };
            names_in(executor, table, &past, writes).await
        };
        let names = naming.await;
        match executor.end(names).await {
            Err(Failure::Rejected { .. }) => {
                Ok(Names::of_values(writes.iter().flat_map(|it| it.row.texts())))
            }
            names => Ok(names?),
        }
    }

    fn announce(&self, subject: Subject, names: Names) {
        // It may have no listener by now.
        match subject {
            Subject::Table(table) => {
                let _ = self.monitor.of_live_queries.send((table, names));
                self.wake_engines();
            }
            Subject::PrivateChannels => drop(self.monitor.of_private_channels.send(names)),
        }
    }
}
