//! Reads `realtime.messages` from the slot into the journal, and serves that to followers.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use aws_lc_rs::digest;
use belfry_proto::{DatabaseFault as Fault, EventBatch, FollowRequest};
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::{Backoff, Status, Worker};
use crate::postgres::replication::{Event, Position, Replication};
use crate::postgres::slot::Slot;
use crate::postgres::{Row, Trouble, schema, sqlstate, with_connection};
use crate::protocol::wire::Message;
use crate::protocol::{Broadcast, Encoding, MAX_NAME_BYTES, Topic};
use crate::tenant::Count;

/// Creating a slot waits for every write transaction that is open.
const START_TIMEOUT: Duration = Duration::from_secs(120);

/// How often the slot is told of the followers' progress.
const CONFIRM_INTERVAL: Duration = Duration::from_millis(250);

/// Within a large transaction, followers are woken after this many rows.
const ROWS_PER_WAKE: u64 = 256;

impl Worker {
    pub(super) async fn keep_streaming(&self) -> Infallible {
        let (mut backoff, mut is_slot_spoiled) = (Backoff::default(), false);
        loop {
            self.database_working().await;
            let started_at = Instant::now();
            let Err(trouble) = self.stream(&mut is_slot_spoiled).await;
            // The slot is lost, or stands at WAL from before the publication, and will never pass it.
            is_slot_spoiled |= trouble.is(sqlstate::NOT_IN_PREREQUISITE_STATE)
                || trouble.is(sqlstate::UNDEFINED_OBJECT);
            self.set_status(
                &self.stream_status,
                Status::Failing(trouble),
                "cannot stream realtime.messages",
            );
            self.suspicion.notify_one();
            sleep(backoff.after(started_at)).await;
        }
    }

    /// Meanwhile the stream has the database's fault. Only this task says how the stream is, since
    /// one that flows can outlast such a fault.
    async fn database_working(&self) {
        let mut database = self.database_status.subscribe();
        let is_working = |status: &Status| {
            if let Status::Failing(_) = status {
                self.stream_status.send_replace(status.clone());
            }
            *status == Status::Working
        };
        let _ = database.wait_for(is_working).await;
    }

    async fn stream(&self, is_slot_spoiled: &mut bool) -> Result<Infallible, Trouble> {
        let slot = self.slot();
        let (publication, plan) = with_connection(&self.pool, async |connection| {
            let found = schema::publication_version(connection).await?;
            *is_slot_spoiled |= found.is_none();
            let publication = match found {
                Some(version) => version,
                None => schema::remake_publication(connection).await?,
            };
            if *is_slot_spoiled {
                slot.drop(connection, self.epoch).await?;
                *is_slot_spoiled = false;
            }
            Ok((
                publication,
                slot.prepare(connection, self.database.slot_mode(), self.epoch).await?,
            ))
        })
        .await?;

        let reader = Slot::reader_name(self.epoch);
        let (mut replication, system) =
            Replication::connect(&self.database, &slot.name, schema::PUBLICATION, &reader).await?;
        let starting = timeout(START_TIMEOUT, async {
            if !plan.exists {
                replication.create_slot(&slot.name, plan.is_durable).await?;
            }
            replication.start().await
        });
        let blocked = |_| {
            Trouble::new(
                Fault::Initializing,
                "the slot cannot start; look for a write transaction that stays open",
            )
        };
        starting.await.map_err(blocked)??;
        // Read only now that the slot is ours: Postgres would silently start there, whatever is asked.
        let (start, _) =
            with_connection(&self.pool, async |connection| slot.progress(connection).await).await?;

        let lineage = digest::digest(
            &digest::SHA256,
            format!("{}/{}/{publication}", system.id, system.timeline).as_bytes(),
        );
        let lineage = lineage.as_ref().first_chunk().copied().map_or(0, u64::from_be_bytes);
        self.journal.lock().begin(lineage, Position::at(start), Position::at(system.wal_end));
        self.set_status(&self.stream_status, Status::Working, "streaming realtime.messages again");
        tokio::select! {
            failure = self.pump(&mut replication) => failure,
            failure = self.watch_publication(&slot, &publication) => failure,
        }
    }

    async fn pump(&self, replication: &mut Replication) -> Result<Infallible, Trouble> {
        let (mut ticks, mut quiet_ticks) = (tokio::time::interval(CONFIRM_INTERVAL), 0);
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            let has_room = !self.journal.lock().is_full();
            tokio::select! {
                biased;
                _ = ticks.tick() => {
                    replication.confirm(self.journal.lock().floor());
                    quiet_ticks += u32::from(has_room);
                    if CONFIRM_INTERVAL * quiet_ticks > self.timings().replication_silent {
                        return Err(Trouble::new(Fault::Unavailable, "the replication connection has fallen silent"));
                    }
                }
                event = replication.next(), if has_room => {
                    quiet_ticks = 0;
                    self.handle_event(event?);
                }
                () = self.acknowledged.notified(), if !has_room => {}
            }
        }
    }

    fn handle_event(&self, event: Event) {
        let mut journal = self.journal.lock();
        let should_wake = match event {
            Event::Insert(position, row) => {
                journal.append(position, || self.to_message(&row));
                journal.is_full() || position.next().index.is_multiple_of(ROWS_PER_WAKE)
            }
            Event::Reached(position) => {
                journal.advance(position);
                true
            }
            Event::Alive => false,
        };
        drop(journal);
        if should_wake {
            self.appended.notify_waiters();
        }
    }

    fn to_message(&self, row: &Row) -> Option<Message> {
        if row.get("skip_broadcast") == Some("t") {
            return None;
        }
        let convert = || {
            let required = |column| row.get(column).ok_or("its topic, event or private is null");
            let (topic, event) =
                (Topic::named(required("topic")?, required("private")? == "t"), required("event")?);
            let bytes = row
                .get("binary_payload")
                .and_then(|text| hex::decode(text.strip_prefix("\\x")?).ok());
            let (encoding, payload) = match (&bytes, row.get("payload")) {
                (Some(bytes), _) => (Encoding::Bytes, bytes.as_slice()),
                (None, json) => (Encoding::Json, json.ok_or("it has no payload")?.as_bytes()),
            };
            if topic.name().len().max(event.len()) > MAX_NAME_BYTES {
                return Err("its topic or event is over 4096 bytes");
            } else if self.tenant.is_oversized(payload.len()) {
                return Err("its payload is over max_payload_size_in_kb");
            }
            let broadcast = Broadcast::framed(event, encoding, payload)
                .map_err(|_| "its payload is nested too deeply")?;
            Ok(Message { topic, broadcast: broadcast.with_id(required("id")?) })
        };
        convert()
            .inspect_err(|&cause| {
                self.tenant.usage.add(Count::SkippedRows, 1);
                if self.tenant.usage.is_due_to_log(cause) {
                    tracing::warn!(tenant = %self.tenant.id, id = row.get("id"), cause, "a row of realtime.messages is not broadcast");
                }
            })
            .ok()
    }

    /// Postgres says nothing when a table leaves its publication, and from 18 on not even when the
    /// publication is dropped.
    async fn watch_publication(
        &self,
        slot: &Slot,
        publication: &str,
    ) -> Result<Infallible, Trouble> {
        loop {
            let looked = with_connection(&self.pool, async |connection| {
                Ok((
                    schema::publication_version(connection).await?,
                    slot.progress(connection).await?,
                ))
            });
            // A busy or broken pool is no reason to give up a stream that flows.
            if let Ok((version, (_, retained))) = looked.await {
                self.retained_wal.store(retained, Ordering::Relaxed);
                if version.as_deref() != Some(publication) {
                    return Err(Trouble::new(
                        Fault::Unavailable,
                        format!("{} has changed", schema::PUBLICATION),
                    ));
                }
            }
            sleep(self.timings().database_check).await;
        }
    }

    /// The batches for one follower. They end with the worker, or with `acks`.
    pub(in crate::connect) fn follow(
        self: Arc<Self>,
        first: &FollowRequest,
        acks: BoxStream<'static, FollowRequest>,
    ) -> BoxStream<'static, EventBatch> {
        let node = first.follower;
        let next = move |(worker, mut acks, mut cursor, mut due): (
            Arc<Self>,
            BoxStream<'static, FollowRequest>,
            Option<_>,
            Instant,
        )| async move {
            let mut status = worker.stream_status.subscribe();
            let batch = loop {
                let appended = worker.appended.notified();
                let (now, is_flowing) =
                    (Instant::now(), *status.borrow_and_update() == Status::Working);
                let has_news = cursor
                    .as_ref()
                    .is_none_or(|cursor| worker.journal.lock().has_events_from(cursor));
                if is_flowing && (has_news || now >= due) {
                    break worker.journal.lock().read(node, cursor.as_ref(), now)?;
                } else if now >= due {
                    break EventBatch::default();
                }
                tokio::select! {
                    biased;
                    ack = acks.next() => worker.handle_ack(node, &ack?),
                    () = appended => {}
                    _ = status.changed() => due = Instant::now(),
                    () = sleep_until(due) => {}
                    () = worker.stopped.cancelled() => return None,
                }
            };
            // A follower that is behind is always sent something, and its acknowledgements count too.
            while let Some(ack) = futures_util::FutureExt::now_or_never(acks.next()) {
                worker.handle_ack(node, &ack?);
            }
            (cursor, due) = (batch.to.or(cursor), Instant::now() + worker.timings().heartbeat);
            Some((batch, (worker, acks, cursor, due)))
        };
        // A stream that is still starting is not reported as down at once: joins wait for it.
        let is_starting = *self.stream_status.borrow() == Status::Starting;
        let due = Instant::now() + self.timings().peer_unheard * u32::from(is_starting);
        self.handle_ack(node, first);
        stream::unfold((self, acks, first.position, due), next).boxed()
    }

    fn handle_ack(&self, node: u64, ack: &FollowRequest) {
        self.journal.lock().handle_ack(node, ack.position.as_ref(), Instant::now());
        self.acknowledged.notify_one();
    }
}
