//! Follows the worker's stream for as long as this node holds the tenant's clients.
//!
//! The node's position outlives any one worker. A successor is asked to go on from it, so a move
//! costs no message and repeats none. Where the stream can only start later, that is a gap.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use belfry_accounting::Count;
use belfry_fanout::{OutgoingBroadcast, Source};
use belfry_mesh::TopicCursor;
use belfry_proto::connect_client::ConnectClient;
use belfry_proto::{self as proto, EventBatch, FollowRequest, Position};
use belfry_protocol::{Interruption, wire};
use belfry_shared::grpc::MAX_MESSAGE_BYTES;
use belfry_shared::tasks::{failpoint, guard};
use belfry_workers::RETRY;
use futures_util::stream::BoxStream;
use futures_util::{Stream, StreamExt};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout_at};
use tonic::Status;

use super::early_joins::tell_early_public_joins;
use super::{Connect, StreamState};
use crate::database_client::locator::{ended, silent};
use crate::database_client::silence::SilenceTimer;

/// For how long a consumer that had to read events again takes all topics, so that it gets ahead.
const ALL_TOPICS_AFTER_REWIND: Duration = Duration::from_secs(10);

struct Consumer<'a> {
    connect: Arc<Connect>,
    /// All before it has gone to the hub. `None` until the first batch.
    position: Option<Position>,
    silence: &'a SilenceTimer,
    /// When it last had to read events again, since a topic's had been left out.
    rewound_at: Option<Instant>,
}

pub(super) async fn follow(connect: &Arc<Connect>) {
    let mut demand = connect.demand.subscribe();
    while demand.wait_for(|&demand| demand).await.is_ok() {
        let silence = &SilenceTimer::new(&connect.tenant.host.timings);
        let mut consumer =
            Consumer { connect: connect.clone(), position: None, silence, rewound_at: None };
        tokio::select! {
            _ = demand.wait_for(|&demand| !demand) => {}
            _ = guard(consumer.run()) => connect.hub.report_gap(Interruption::MissedFromDatabase),
            () = report_silences(connect, silence) => {}
            () = tell_early_public_joins(connect) => {}
        }
        connect.stream.send_replace(StreamState::Starting(None));
        connect.position.send_replace(None);
        connect.topics.set_followed(None);
    }
}

/// A stream that has stopped may yet bring everything, so only channels that count on it are told.
async fn report_silences(connect: &Connect, silence: &SilenceTimer) {
    loop {
        silence.expired().await;
        connect.stream.send_replace(StreamState::Down);
        connect.hub.report_gap(Interruption::StreamSilent);
    }
}

/// Acknowledgements that wait collapse into the latest.
fn each_change(requests: watch::Receiver<FollowRequest>) -> impl Stream<Item = FollowRequest> {
    let next = |mut requests: watch::Receiver<FollowRequest>| async move {
        requests.changed().await.ok()?;
        let request = requests.borrow_and_update().clone();
        Some((request, requests))
    };
    futures_util::stream::unfold(requests, next)
}

/// Once `names_topics` is set, requests to another node bring the changes to this node's topics.
async fn open(
    connect: &Connect,
    worker: proto::Worker,
    mut requests: watch::Receiver<FollowRequest>,
    names_topics: Arc<AtomicBool>,
) -> Result<BoxStream<'static, Result<EventBatch, Status>>, Status> {
    if let Some(local) = connect.locator.local.connect.at(worker.epoch) {
        let first = requests.borrow().clone();
        return Ok(local.follow(&first, each_change(requests).boxed()).map(Ok).boxed());
    }
    let client = ConnectClient::new(connect.locator.channel_to(worker.node)?);
    requests.mark_changed();
    let mut client = client.max_decoding_message_size(MAX_MESSAGE_BYTES);
    let (tenant_mesh, mut cursor) = (connect.tenant_mesh.clone(), TopicCursor::default());
    let requests = each_change(requests).map(move |mut request| {
        if names_topics.load(Ordering::Relaxed) {
            request.topics = tenant_mesh.poll_topics(&mut cursor);
        }
        request
    });
    Ok(client.follow(requests).await?.into_inner().boxed())
}

impl Consumer<'_> {
    async fn run(&mut self) {
        let mut placement = self.connect.locator.placement();
        while let Some(worker) =
            placement.wait_for(|now| now.worker.is_some()).await.ok().and_then(|now| now.worker)
        {
            // Nothing more is taken from a worker once a later epoch is known.
            let has_moved = placement.wait_for(|now| now.has_moved_from(worker.epoch));
            tokio::select! {
                biased;
                _ = has_moved => {}
                () = async {
                    if let Err(cause) = self.read(worker).await {
                        self.connect.topics.set_followed(None);
                        self.connect.locator.log_failure(&cause);
                        sleep(RETRY).await;
                    }
                } => {}
            }
            self.connect.topics.set_followed(None);
        }
    }

    /// Returns if the stream has left out what a new channel is owed, and must be opened again.
    async fn read(&mut self, worker: proto::Worker) -> Result<(), Status> {
        let connect = self.connect.clone();
        let (tenant, timings) = (&connect.tenant, &connect.tenant.host.timings);
        let consumer = tenant.host.incarnation;
        let request = FollowRequest {
            tenant: tenant.id.to_string(),
            epoch: worker.epoch,
            consumer,
            position: self.position,
            topics: None,
        };
        let (names_topics, is_remote) = (Arc::new(AtomicBool::new(false)), worker.node != consumer);
        let (acks, requests) = watch::channel(request);
        let mut batches = tokio::time::timeout(
            timings.peer_unheard,
            open(&connect, worker, requests, names_topics.clone()),
        )
        .await
        .map_err(silent)??;
        let longest_wait = timings.heartbeat + timings.peer_unheard;
        let (mut is_owed, mut silent_at) = (false, Instant::now() + longest_wait);
        self.silence.note_opened(true);
        loop {
            // Always reads, so that one tenant never blocks a connection that others share. What it
            // holds back is the acknowledgement, and the worker's window does the rest.
            tokio::select! {
                biased;
                () = connect.hub.capacity(Source::Database), if is_owed => {
                    acks.send_modify(|ack| ack.position = self.position);
                    is_owed = false;
                }
                () = connect.topics.has_new_topic.notified() => acks.send_modify(|_| {}),
                batch = timeout_at(silent_at, batches.next()) => {
                    let batch = batch.map_err(silent)?.ok_or_else(ended)??;
                    silent_at = Instant::now() + longest_wait;
                    if !connect.topics.is_whole(&batch) {
                        self.rewound_at = Some(Instant::now());
                        return Ok(());
                    }
                    let followed = batch.topics_version.filter(|_| is_remote && !self.needs_all_topics());
                    names_topics.fetch_or(followed.is_some(), Ordering::Relaxed);
                    if batch.to.is_some() {
                        self.silence.note_watermark(batch.silent_ms);
                    }
                    self.handle_batch(batch);
                    connect.topics.set_followed(followed);
                    if std::mem::replace(&mut is_owed, true) {
                        // The same position again, which says that this node is slow and not gone.
                        acks.send_modify(|_| {});
                    }
                }
            }
        }
    }

    fn needs_all_topics(&self) -> bool {
        self.rewound_at.is_some_and(|at| at.elapsed() < ALL_TOPICS_AFTER_REWIND)
    }

    fn handle_batch(&mut self, batch: EventBatch) {
        let (connect, tenant) = (&self.connect, &self.connect.tenant);
        let state = if batch.to.is_some() { StreamState::Live } else { StreamState::Down };
        if let Some(to) = batch.to {
            if self.position.is_some_and(|position| Some(position) != batch.from) {
                connect.hub.report_gap(Interruption::MissedFromDatabase);
            }
            let [public, private] = (connect.early_joins.each_ref())
                .map(|flag| flag.swap(false, Ordering::Relaxed) && self.position.is_none());
            if private {
                connect.hub.report_gap(Interruption::StreamLate);
            }
            if public {
                connect.has_started_late.notify_one();
            }
            if batch.others_wait {
                connect.hub.note_others_wait_for(Source::Database);
            }
            if !batch.broadcasts.is_empty() {
                failpoint("connect_consumer");
                tenant.usage.add(Count::Events, batch.broadcasts.len());
                connect.hub.publish_all(
                    wire::decode(batch.broadcasts, to.stream_id)
                        .map(|message| OutgoingBroadcast::of(message, Source::Database)),
                );
            }
            self.position = batch.to;
            connect.position.send_replace(batch.to);
        }
        connect.stream.send_if_modified(|known| std::mem::replace(known, state) != state);
    }
}
