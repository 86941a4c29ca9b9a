//! Reads a worker's slot into its replay buffer, and makes the slot follow the tenant's database.

use std::convert::Infallible;
use std::sync::atomic::Ordering;
use std::time::Duration;

use aws_lc_rs::digest;
use belfry_postgres::history::Origin;
use belfry_postgres::replication::{Commit, Event, Position, Replication, System};
use belfry_postgres::schema::PublicationVersion;
use belfry_postgres::slot::Slot;
use belfry_postgres::{
    DatabaseError, Entry, Move, Row, Survey, Timelines, answered, connect, options,
};
use belfry_proto::{DatabaseFault as Fault, WorkerKind};
use belfry_shared::tasks::failpoint;
use parking_lot::Mutex;
use sqlx::{Connection, PgConnection};
use tokio::time::{Instant, MissedTickBehavior, sleep, timeout};

use super::progress::{Progress, Stall, overdue_ms};
use super::status::Backoff;
use super::{Lease, Status};

/// Creating a slot waits for every write transaction that is open.
const START_TIMEOUT: Duration = Duration::from_secs(120);

/// How often the slot is told of the consumers' progress.
const CONFIRM_INTERVAL: Duration = Duration::from_millis(250);

/// Within a large transaction, the replay buffer's readers are woken after this many rows.
const ROWS_PER_WAKE: u64 = 256;

/// A slot that is being read.
pub(crate) struct Stream<'a> {
    replication: Replication,
    opened_at: Instant,
    pub(crate) system: System,
    /// The slot was there before, so others may have positions in it.
    pub(crate) is_resumed: bool,
    _attempt: Attempt<'a>,
}

/// While it lasts, a lack of progress is a stall.
struct Attempt<'a>(&'a Mutex<Progress>);

impl Drop for Attempt<'_> {
    fn drop(&mut self) {
        self.0.lock().stall = None;
    }
}

impl<T: Entry + Clone> Lease<T> {
    /// The reconnect loop of both workers.
    /// An attempt that is no longer wanted ends without an error.
    pub(crate) async fn keep_streaming<F: Future<Output = Result<(), DatabaseError>>>(
        &self,
        attempt: impl Fn() -> F,
    ) -> Infallible {
        let mut backoff = Backoff::default();
        loop {
            let started_at = Instant::now();
            let Err(error) = attempt().await else { continue };
            if Slot::is_spoiled_by(&error) {
                self.spoil_slot();
            }
            self.announce(Status::Failing(error));
            sleep(backoff.after(started_at)).await;
        }
    }

    fn announce(&self, status: Status) {
        let what = match (self.kind, status == Status::Working) {
            (WorkerKind::Connect, true) => "streaming realtime.messages again",
            (WorkerKind::Connect, false) => "cannot stream realtime.messages",
            (WorkerKind::Changes, true) => "streaming Postgres Changes again",
            (WorkerKind::Changes, false) => "cannot stream Postgres Changes",
        };
        status.announce(&self.stream_status, &self.tenant.id, what);
    }

    pub(crate) fn spoil_slot(&self) {
        self.is_slot_spoiled.store(true, Ordering::Relaxed);
    }

    pub(crate) async fn drop_slot_if_spoiled(&self) -> Result<(), DatabaseError> {
        if self.is_slot_spoiled.load(Ordering::Relaxed) {
            let mut connection = connect(&options(&self.database)).await?;
            answered(self.slot.drop(&mut connection, self.epoch)).await?;
            self.is_slot_spoiled.store(false, Ordering::Relaxed);
        }
        Ok(())
    }

    /// Acquires the slot, and begins a stream in the replay buffer. `connection` must be new.
    pub(crate) async fn open_stream(
        &self,
        mut connection: PgConnection,
        publication: &str,
        version: &PublicationVersion,
    ) -> Result<Stream<'_>, DatabaseError> {
        let (slot, opened_at, attempt) = (&self.slot, Instant::now(), Attempt(&self.progress));
        let mode = self.database.slot_mode();
        let plan = answered(slot.prepare(&mut connection, mode, self.epoch)).await?;
        let reader = Slot::reader_name(self.epoch);
        let (mut replication, system) =
            Replication::connect(&self.database, &slot.name, publication, &reader).await?;
        let survey = Survey::read(&mut connection, &slot.name).await?;
        if survey.server != system.server {
            return Err(moved());
        }
        self.note_survey(survey, opened_at);
        let timelines = if plan.wants_failover {
            replication.timelines(system.timeline).await?
        } else {
            Timelines::read(system.timeline, "")
        };
        self.progress.lock().stall = Some(Stall::Starting);
        let starting = timeout(START_TIMEOUT, async {
            if !plan.exists {
                replication.create_slot(&slot.name, plan.is_durable).await?;
            }
            if plan.wants_failover && !plan.has_failover {
                match replication.enable_failover(&slot.name).await {
                    Err(cause) if cause.sqlstate.is_some() => {
                        tracing::warn!(tenant = %self.tenant.id, %cause, "cannot make the slot a failover slot, so a failover will be a gap");
                    }
                    outcome => outcome?,
                }
            }
            replication.start().await
        });
        starting.await.map_err(|_| Stall::Starting)??;
        // Read only now that the slot is ours: Postgres would silently start there,
        // whatever is asked.
        let start = answered(slot.confirmed(&mut connection)).await?;
        let _ = timeout(self.timings().heartbeat, connection.close()).await;

        let origin = Origin {
            lineage: hash(&format!("{}/{}", system.id, version.id)),
            stream_id: hash(&format!("{}/{}/{}", system.id, system.timeline, version.id)),
            timeline: system.timeline,
            revision: version.revision,
            server: system.server,
        };
        self.begin(origin, &timelines, Position::at(start), Position::at(system.wal_end));
        Ok(Stream { replication, opened_at, system, is_resumed: plan.exists, _attempt: attempt })
    }

    fn begin(&self, origin: Origin, timelines: &Timelines, start: Position, present: Position) {
        let (mut replay_buffer, mut progress) = (self.replay_buffer.lock(), self.progress.lock());
        let restarts = replay_buffer.restarts();
        replay_buffer.begin(origin, timelines, start, present);
        if replay_buffer.restarts() != restarts || start >= present {
            progress.note();
        }
    }

    /// Reads the stream into the replay buffer while that has room. `convert` gives `None` for a
    /// row to skip, and `report` hears at once, and then at each change,
    /// whether the stream advances.
    pub(crate) async fn pump(
        &self,
        stream: Stream<'_>,
        convert: impl Fn(Position, Commit, Row) -> Option<T>,
        report: impl Fn(bool),
    ) -> Result<Infallible, DatabaseError> {
        let Err(error) = self.read(stream, convert, report).await;
        if !error.is_about_content() || Slot::is_spoiled_by(&error) {
            return Err(error);
        }
        // Postgres's own words can quote the row.
        let code = error.sqlstate.as_deref().unwrap_or_default();
        let message = format!(
            "Postgres cannot send a change (SQLSTATE {code}), so the stream skips ahead; look at the publication's row filters, and at Postgres's log"
        );
        let head = self.replay_buffer.lock().head();
        if self.failed_at.lock().replace(head) == Some(head) {
            self.spoil_slot();
        }
        Err(DatabaseError::new(Fault::Unavailable, message))
    }

    async fn read(
        &self,
        mut stream: Stream<'_>,
        convert: impl Fn(Position, Commit, Row) -> Option<T>,
        report: impl Fn(bool),
    ) -> Result<Infallible, DatabaseError> {
        let mut ticks = tokio::time::interval(CONFIRM_INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut quiet, mut reported) = (Duration::ZERO, Status::Starting);
        loop {
            let has_capacity = !self.replay_buffer.lock().is_full();
            tokio::select! {
                biased;
                _ = ticks.tick() => {
                    quiet = if has_capacity { quiet + CONFIRM_INTERVAL } else { Duration::ZERO };
                    let status = self.review(&stream, has_capacity, quiet)?;
                    if status != reported {
                        reported = status.clone();
                        report(status == Status::Working);
                        self.announce(status);
                    }
                }
                event = stream.replication.next(), if has_capacity => {
                    quiet = Duration::ZERO;
                    self.handle_event(event?, &convert);
                }
                () = self.trimmed.notified(), if !has_capacity => {}
            }
        }
    }

    /// `quiet` is for how long the stream has been read without a word.
    fn review(
        &self,
        stream: &Stream,
        has_capacity: bool,
        quiet: Duration,
    ) -> Result<Status, DatabaseError> {
        if self.has_moved_from(stream.system.server, stream.opened_at) {
            return Err(moved());
        }
        if let Some(position) = self.replay_buffer.lock().confirmable() {
            stream.replication.confirm(position);
        }
        // Postgres 15 is mute while it skips a rewrite,
        // and another connection would begin that again.
        let is_doubted = self.progress.lock().doubted_since.is_some();
        let survey = self.survey.lock().map(|(survey, _)| survey);
        let is_busy = !is_doubted && survey.is_some_and(|it| it.is_reader_busy);
        if quiet > self.timings().replication_silent && !is_busy {
            let cause = "the replication connection has fallen silent";
            return Err(DatabaseError::new(Fault::Unavailable, cause));
        }
        let mut progress = self.progress.lock();
        progress.stall = Some(match (is_doubted, is_busy) {
            (true, _) => Stall::Unconfirmed,
            (_, true) => Stall::Busy,
            _ if survey.is_some_and(|it| it.awaits_standby) => Stall::Standby,
            _ => Stall::Stuck,
        });
        if !has_capacity {
            progress.note();
        }
        drop(progress);
        Ok(self.stall().map_or(Status::Working, |stall| Status::Failing(stall.into())))
    }

    fn handle_event(&self, event: Event, convert: impl Fn(Position, Commit, Row) -> Option<T>) {
        let mut replay_buffer = self.replay_buffer.lock();
        let head = replay_buffer.head();
        let should_wake = match event {
            Event::Row(position, commit, row) => {
                failpoint("stream");
                replay_buffer.append(position, commit, || convert(position, commit, row));
                replay_buffer.is_full() || position.next().index.is_multiple_of(ROWS_PER_WAKE)
            }
            Event::Reached(position) => {
                replay_buffer.advance(position);
                self.progress.lock().note_standing(position.lsn);
                true
            }
            Event::Alive => false,
        };
        if replay_buffer.head() > head {
            self.progress.lock().note();
        }
        drop(replay_buffer);
        if should_wake {
            self.appended.notify_waiters();
        }
    }

    pub(crate) fn stall(&self) -> Option<Stall> {
        let progress = self.progress.lock();
        progress.stall.filter(|_| progress.silence() > self.timings().replication_silent)
    }

    /// How long the stream has made no progress, once Postgres's pings can no longer explain that,
    /// and else zero. Consumers count it toward `stream_silent`, or the two waits would add up.
    pub(crate) fn silent_ms(&self) -> u64 {
        let silence = self.progress.lock().silence();
        overdue_ms(silence, self.timings().replication_silent * 3 / 5)
    }

    /// A connection that is open says nothing of where the tenant's address leads now.
    pub(super) async fn keep_surveying(&self) -> Infallible {
        let mut pause = self.timings().database_check;
        loop {
            sleep(pause).await;
            let asked_at = Instant::now();
            pause = self.timings().database_check;
            match Survey::take(&self.database, &self.slot.name).await {
                Ok(survey) => self.note_survey(survey, asked_at),
                // A server that is full has most likely been so with this worker's connections.
                Err(error) if error.fault == Fault::TooManyConnections => {}
                Err(_) => {
                    self.progress.lock().doubted_since.get_or_insert(asked_at);
                    pause = pause.min(self.timings().heartbeat);
                }
            }
        }
    }

    fn note_survey(&self, survey: Survey, asked_at: Instant) {
        let before = self.survey.lock().replace((survey, asked_at));
        // There is no telling where connections lead that were opened before the first.
        let has_moved = before.is_none_or(|(before, _)| before.server != survey.server);
        if has_moved {
            *self.last_move.lock() = Some(Move { at: Instant::now(), to: survey.server });
        }
        let mut progress = self.progress.lock();
        if let Some(wal_end) = survey.wal_end {
            progress.wal_end = wal_end;
        } else if has_moved {
            progress.wal_end = 0;
        }
        progress.doubted_since = None;
        self.surveyed.notify_waiters();
    }

    /// The one that the address was last found to name. A worker that starts is given time to look.
    pub(crate) async fn server(&self) -> Option<i64> {
        let surveyed = self.surveyed.notified();
        if self.survey.lock().is_none() {
            let _ = timeout(self.timings().heartbeat, surveyed).await;
        }
        self.survey.lock().map(|(survey, _)| survey.server)
    }

    /// Whether the address may have come to lead to another server since then.
    pub(crate) fn has_moved_since(&self, opened_at: Instant) -> bool {
        self.last_move.lock().is_some_and(|it| it.at > opened_at)
    }

    /// Resolves once the address leads to another server than that of a connection, which may
    /// never answer again. `opened` gives that server, and when the connection was opened.
    pub(crate) async fn until_moved_from(&self, opened: impl Fn() -> Option<(i64, Instant)>) {
        loop {
            let surveyed = self.surveyed.notified();
            if opened().is_some_and(|(server, at)| self.has_moved_from(server, at)) {
                return;
            }
            surveyed.await;
        }
    }

    /// Whether the address has led to another server since a connection to `server` was opened.
    pub(crate) fn has_moved_from(&self, server: i64, opened_at: Instant) -> bool {
        self.survey.lock().is_some_and(|(survey, at)| survey.server != server && at > opened_at)
    }
}

/// The same in every release.
fn hash(text: &str) -> u64 {
    let digest = digest::digest(&digest::SHA256, text.as_bytes());
    digest.as_ref().first_chunk().copied().map_or(0, u64::from_be_bytes)
}

pub(crate) fn moved() -> DatabaseError {
    let cause = "db_host has come to name another server; it must name the primary alone";
    DatabaseError::new(Fault::Unavailable, cause)
}
