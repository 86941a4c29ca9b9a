//! Reads `realtime.messages` from the slot into the replay buffer, and serves that to consumers.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use belfry_accounting::{Count, Timed};
use belfry_postgres::replication::{Commit, Position};
use belfry_postgres::schema::PublicationVersion;
use belfry_postgres::{
    self as postgres, DatabaseError, Entry, Row, answered, schema, with_connection,
};
use belfry_proto::{Action, DatabaseFault as Fault, EventBatch, FollowRequest};
use belfry_protocol::wire::{Message, Stamp};
use belfry_protocol::{Broadcast, Encoding, MAX_NAME_BYTES, Topic, TopicHash, meta};
use belfry_shared::jwt::unix_now;
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until};

use super::Worker;
use super::follower::Follower;
use crate::lease::Status;

/// A row of `realtime.messages`, ready to be sent.
#[derive(Clone)]
pub(crate) struct Streamed(TopicHash, Message);

impl Streamed {
    fn new(message: Message) -> Self {
        Self(TopicHash::of(&message.topic), message)
    }
}

impl Entry for Streamed {
    fn cost(&self) -> usize {
        self.1.cost()
    }
}

impl Worker {
    pub(super) async fn keep_streaming(&self) -> Infallible {
        let last_publication = Mutex::new(None);
        let attempt = || async {
            self.database_working().await;
            let Err(error) = self.stream(&last_publication).await;
            self.suspicion.notify_one();
            Err(error)
        };
        self.lease.keep_streaming(attempt).await
    }

    /// Meanwhile the stream has the database's fault. Only this task says how the stream is, since
    /// one that flows can outlast such a fault.
    async fn database_working(&self) {
        let mut database = self.database_status.subscribe();
        let is_working = |status: &Status| {
            if let Status::Failing(_) = status {
                self.lease.stream_status.send_replace(status.clone());
            }
            *status == Status::Working
        };
        let _ = database.wait_for(is_working).await;
    }

    async fn stream(
        &self,
        last_publication: &Mutex<Option<String>>,
    ) -> Result<Infallible, DatabaseError> {
        // In the worker's pool, each step would wait behind all the joins that wait for the stream.
        let mut connection = postgres::connect(&postgres::options(&self.lease.database)).await?;
        let found = answered(schema::publication_version(&mut connection)).await?;
        if found.is_none() {
            self.lease.spoil_slot();
        }
        let publication = match found {
            Some(version) => version,
            None => answered(schema::remake_publication(&mut connection)).await?,
        };
        // Postgres 18 would go on, and repeat rows that nobody could tell from new ones.
        if last_publication
            .lock()
            .replace(publication.id.clone())
            .is_some_and(|it| it != publication.id)
        {
            self.lease.spoil_slot();
        }
        self.lease.drop_slot_if_spoiled().await?;
        let stream = self.lease.open_stream(connection, schema::PUBLICATION, &publication).await?;
        tokio::select! {
            failure = self.lease.pump(stream, |position, commit, row| self.to_message(position, commit, &row).map(Streamed::new), drop) => failure,
            failure = self.watch_publication(&publication) => failure,
        }
    }

    fn to_message(&self, position: Position, commit: Commit, row: &Row) -> Option<Message> {
        if row.action != Action::Insert || row.get("skip_broadcast") == Some("t") {
            return None;
        }
        let committed_at = Duration::from_micros(commit.at_micros.max(0).unsigned_abs());
        self.lease
            .tenant
            .usage
            .counters
            .observe_time(Timed::SinceCommit, unix_now().saturating_sub(committed_at));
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
            } else if self.lease.tenant.is_oversized(payload.len()) {
                return Err("its payload is over max_payload_size_in_kb");
            }
            let broadcast = Broadcast::framed(event, encoding, payload)
                .map_err(|_| "its payload is nested too deeply")?;
            // Each node names the origin itself.
            let stamp = Stamp { number: position.lsn, index: position.index, origin: 0 };
            Ok(Message {
                stamp,
                ..Message::new(
                    topic,
                    broadcast.with_id(required("id")?).with_meta(meta::FROM_DATABASE),
                )
            })
        };
        convert()
            .inspect_err(|&cause| {
                self.lease.tenant.usage.add(Count::SkippedRows, 1);
                if self.lease.tenant.usage.is_due_to_log(cause) {
                    tracing::warn!(tenant = %self.lease.tenant.id, id = row.get("id"), cause, "a row of realtime.messages is not broadcast");
                }
            })
            .ok()
    }

    /// Postgres says nothing when a table leaves its publication, and from 18 on not even when the
    /// publication is dropped.
    async fn watch_publication(
        &self,
        publication: &PublicationVersion,
    ) -> Result<Infallible, DatabaseError> {
        loop {
            let looked = with_connection(&self.lease.pool, schema::is_maintained_and_version).await;
            if !looked.as_ref().is_ok_and(|(is_maintained, _)| *is_maintained) {
                self.suspicion.notify_one();
            }
            // A busy or broken pool is no reason to give up a stream that flows.
            if looked.is_ok_and(|(_, version)| version.as_ref() != Some(publication)) {
                let cause = format!("{} has changed", schema::PUBLICATION);
                return Err(DatabaseError::new(Fault::Unavailable, cause));
            }
            sleep(self.timings().database_check).await;
        }
    }

    /// The batches for one consumer. They end with the worker, or with `acks`.
    pub fn follow(
        self: Arc<Self>,
        first: &FollowRequest,
        acks: BoxStream<'static, FollowRequest>,
    ) -> BoxStream<'static, EventBatch> {
        let node = first.consumer;
        let next = move |(worker, mut acks, mut follower, mut due): (
            Arc<Self>,
            BoxStream<'static, FollowRequest>,
            Follower,
            Instant,
        )| async move {
            let mut status = worker.lease.stream_status.subscribe();
            let batch = loop {
                let appended = worker.lease.appended.notified();
                let (now, is_flowing) =
                    (Instant::now(), *status.borrow_and_update() == Status::Working);
                let has_news = follower
                    .cursor
                    .as_ref()
                    .is_none_or(|cursor| worker.lease.replay_buffer.lock().has_events_from(cursor));
                if is_flowing && (has_news || follower.owes_answer() || now >= due) {
                    match worker.read(node, &mut follower, now, now >= due)? {
                        Some(batch) => break batch,
                        None => continue,
                    }
                } else if now >= due {
                    // Joins wait for a stream that is starting, and would not for one that is down.
                    if *status.borrow() != Status::Starting {
                        break EventBatch::default();
                    }
                    due = now + worker.timings().heartbeat;
                }
                tokio::select! {
                    biased;
                    ack = acks.next() => worker.handle_request(node, &mut follower, &ack?)?,
                    () = appended => {}
                    _ = status.changed() => due = Instant::now(),
                    () = sleep_until(due) => {}
                    () = worker.lease.stopped.cancelled() => return None,
                }
            };
            // A consumer that is behind is always sent something,
            // and its acknowledgements count too.
            while let Some(ack) = futures_util::FutureExt::now_or_never(acks.next()) {
                worker.handle_request(node, &mut follower, &ack?)?;
            }
            due = Instant::now() + worker.timings().heartbeat;
            Some((batch, (worker, acks, follower, due)))
        };
        self.lease.handle_open(node, first.position.as_ref());
        stream::unfold((self, acks, Follower::new(first.position), Instant::now()), next).boxed()
    }

    /// `None` if the stream cannot go on.
    fn handle_request(
        &self,
        node: u64,
        follower: &mut Follower,
        request: &FollowRequest,
    ) -> Option<()> {
        self.lease.handle_ack(node, request.position.as_ref());
        request.topics.as_ref().is_none_or(|delta| follower.handle_topics(delta)).then_some(())
    }

    /// `None` until the slot has been read, and `Some(None)` if there is nothing to send yet.
    fn read(
        &self,
        node: u64,
        follower: &mut Follower,
        now: Instant,
        is_due: bool,
    ) -> Option<Option<EventBatch>> {
        let mut replay_buffer = self.lease.replay_buffer.lock();
        let range = replay_buffer.read(node, follower.cursor.as_ref(), now)?;
        // What a consumer is not sent also stays in the buffer until it has acknowledged it.
        let is_due = is_due || replay_buffer.is_filling();
        let others_wait = replay_buffer.do_others_wait();
        drop(replay_buffer);
        let events = range.events.iter().map(|Streamed(topic, message)| (*topic, message));
        let batch = follower.handle_events((range.from, range.to), events, is_due);
        Some(batch.map(|batch| EventBatch {
            others_wait,
            silent_ms: self.lease.silent_ms(),
            ..batch
        }))
    }
}
