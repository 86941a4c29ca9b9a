//! Follows the worker's stream for as long as this node holds the tenant's clients.
//!
//! The node's position outlives any one worker. A successor is asked to go on from it, so a move
//! costs no message and repeats none. Where the stream can only start later, that is a gap.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::time::Duration;

use belfry_proto::connect_client::ConnectClient;
use belfry_proto::{self as proto, EventBatch, FollowRequest, Position};
use belfry_shared::grpc::MAX_MESSAGE_BYTES;
use belfry_shared::tasks::{failpoint, guard};
use futures_util::stream::BoxStream;
use futures_util::{Stream, StreamExt};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout_at};

use super::{StreamState, calls};
use crate::hub::Source;
use crate::protocol::{Interruption, Topic, wire};
use crate::tenant::{Count, Tenant};
use crate::worker::RETRY;

struct Follower {
    tenant: Arc<Tenant>,
    /// All before it has gone to the hub. `None` until the first batch.
    position: Option<Position>,
    /// When the stream last showed that it flows, unless its silence has been reported since.
    heard_at: watch::Sender<Option<Instant>>,
}

pub(super) async fn follow(weak: &Weak<Tenant>) -> Option<()> {
    let mut demand = weak.upgrade()?.connect.demand.subscribe();
    loop {
        demand.wait_for(|&demand| demand).await.ok()?;
        let tenant = weak.upgrade()?;
        let mut follower =
            Follower { tenant: tenant.clone(), position: None, heard_at: watch::Sender::default() };
        let heard_at = follower.heard_at.clone();
        tokio::select! {
            _ = demand.wait_for(|&demand| !demand) => {}
            _ = guard(follower.run()) => {
                tenant.hub.report_gap(Interruption::MissedFromDatabase);
            }
            () = report_silences(&tenant, heard_at) => {}
        }
        tenant.connect.stream.send_replace(StreamState::Starting(None));
    }
}

/// A stream that has stopped may yet bring everything, so only channels that count on it are told.
async fn report_silences(tenant: &Tenant, heard_at: watch::Sender<Option<Instant>>) {
    let (silence, mut changes) = (tenant.node.settings.timings.stream_silent, heard_at.subscribe());
    while let Some(at) = changes.wait_for(Option::is_some).await.ok().and_then(|at| *at) {
        // A change is announced only when the time moves back.
        if timeout_at(at + silence, changes.changed()).await.is_ok() {
            continue;
        }
        if heard_at.send_if_modified(|latest| latest.take_if(|latest| *latest == at).is_some()) {
            tenant.connect.stream.send_replace(StreamState::Down);
            tenant.hub.report_gap(Interruption::StreamSilent);
        }
    }
}

/// Most public channels get nothing from the database, and need not hear that its stream was late.
async fn report_late_start(tenant: Arc<Tenant>) {
    match calls::public_topics(&tenant).await {
        Ok(names) => {
            let topics = names.iter().map(|name| Topic::named(name, false)).collect();
            tenant.hub.report_gap_on(topics, Interruption::MissedFromDatabase);
        }
        Err(_) => tenant.hub.report_gap(Interruption::MissedFromDatabase),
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

impl Follower {
    async fn run(&mut self) {
        let mut placement = self.tenant.connect.post.placement.subscribe();
        while let Some(worker) =
            placement.wait_for(|now| now.worker.is_some()).await.ok().and_then(|now| now.worker)
        {
            // Nothing more is taken from a worker once a later epoch is known.
            let has_moved = placement.wait_for(|now| now.has_moved_from(worker.epoch));
            tokio::select! {
                biased;
                _ = has_moved => {}
                () = async {
                    self.read(worker).await;
                    sleep(RETRY).await;
                } => {}
            }
        }
    }

    /// Until the stream breaks or falls silent.
    async fn read(&mut self, worker: proto::Worker) -> Option<()> {
        let (tenant, timings) = (self.tenant.clone(), self.tenant.node.settings.timings.clone());
        let follower = tenant.node.mesh.own.incarnation;
        let request = FollowRequest {
            tenant: tenant.id.to_string(),
            epoch: worker.epoch,
            follower,
            position: self.position,
        };
        let (acks, requests) = watch::channel(request);
        let mut batches = tokio::time::timeout(timings.peer_unheard, self.open(worker, requests))
            .await
            .ok()??;
        let mut is_owed = false;
        loop {
            // Always reads, so that one tenant never blocks a connection that others share. What it
            // holds back is the acknowledgement, and the worker's window does the rest.
            tokio::select! {
                biased;
                () = tenant.hub.room(Source::Database), if is_owed => {
                    acks.send_modify(|ack| ack.position = self.position);
                    is_owed = false;
                }
                batch = tokio::time::timeout(timings.heartbeat + timings.peer_unheard, batches.next()) => {
                    self.handle_batch(batch.ok()??);
                    if std::mem::replace(&mut is_owed, true) {
                        // The same position again, which says that this node is slow and not gone.
                        acks.send_modify(|_| {});
                    }
                }
            }
        }
    }

    fn open(
        &self,
        worker: proto::Worker,
        mut requests: watch::Receiver<FollowRequest>,
    ) -> impl Future<Output = Option<BoxStream<'static, EventBatch>>> + use<> {
        let (local, remote) = (
            self.tenant.connect.post.local_at(worker.epoch),
            self.tenant.node.mesh.calls_to(worker.node),
        );
        async move {
            if let Some(local) = local {
                let first = requests.borrow().clone();
                return Some(local.follow(&first, each_change(requests).boxed()));
            }
            let mut client =
                ConnectClient::new(remote?).max_decoding_message_size(MAX_MESSAGE_BYTES);
            requests.mark_changed();
            let batches = client.follow(each_change(requests)).await.ok()?.into_inner();
            Some(tokio_stream::StreamExt::map_while(batches, Result::ok).boxed())
        }
    }

    fn handle_batch(&mut self, batch: EventBatch) {
        let tenant = &self.tenant;
        let state = if batch.to.is_some() { StreamState::Live } else { StreamState::Down };
        if batch.to.is_some() {
            if self.position.is_some_and(|position| Some(position) != batch.from) {
                tenant.hub.report_gap(Interruption::MissedFromDatabase);
            }
            let [public, private] = (tenant.connect.early_joins.each_ref())
                .map(|flag| flag.swap(false, Ordering::Relaxed) && self.position.is_none());
            if private {
                tenant.hub.report_gap(Interruption::StreamLate);
            }
            if public {
                tenant.node.tasks.spawn(report_late_start(tenant.clone()));
            }
            if batch.others_wait {
                tenant.hub.note_others_wait();
            }
            if !batch.broadcasts.is_empty() {
                failpoint("connect_follower");
                tenant.usage.add(Count::Events, batch.broadcasts.len());
                tenant.hub.publish_all(
                    wire::decode(batch.broadcasts)
                        .map(|message| message.coming_from(Source::Database)),
                );
            }
            self.position = batch.to;
            let (now, silence) = (Instant::now(), Duration::from_millis(batch.silent_ms));
            let at = now.checked_sub(silence).unwrap_or(now);
            self.heard_at
                .send_if_modified(|known| known.replace(at).is_none_or(|known| at < known));
        }
        tenant.connect.stream.send_if_modified(|known| std::mem::replace(known, state) != state);
    }
}
