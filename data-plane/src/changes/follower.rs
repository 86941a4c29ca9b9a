//! Keeps a stream to the worker, wherever it runs, for as long as this node has subscriptions.

use std::sync::Weak;
use std::time::Duration;

use belfry_proto::changes_client::ChangesClient;
use belfry_proto::{self as proto, ChangeBatch, ChangesRequest};
use belfry_shared::grpc::MAX_MESSAGE_BYTES;
use belfry_shared::tasks::{failpoint, guard};
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};
use tokio_stream::wrappers::ReceiverStream;

use super::until_steady;
use crate::hub::Source;
use crate::protocol::Interruption;
use crate::tenant::Tenant;
use crate::worker::RETRY;

struct Follower<'a> {
    tenant: &'a Tenant,
    /// When the last watermark came.
    heard_at: Mutex<Instant>,
}

/// Holds its tenant only while that has subscriptions, so that an idle one can be forgotten.
pub(super) async fn follow(weak: Weak<Tenant>) -> Option<()> {
    let mut demand = weak.upgrade()?.changes.demand.subscribe();
    loop {
        demand.wait_for(|&demand| demand).await.ok()?;
        let tenant = weak.upgrade()?;
        let follower = Follower { tenant: &tenant, heard_at: Mutex::new(Instant::now()) };
        let cooldown = tenant.node.settings.timings.route_cooldown;
        tokio::select! {
            () = until_steady(&tenant.changes.demand, cooldown, |demand| !demand) => {}
            _ = guard(follower.run()) => follower.end_subscriptions(),
            () = follower.report_silences() => {}
        }
    }
}

impl Follower<'_> {
    async fn report_silences(&self) {
        let timings = &self.tenant.node.settings.timings;
        let due = || *self.heard_at.lock() + timings.stream_silent;
        loop {
            // The time can move back.
            sleep_until(due().min(Instant::now() + timings.heartbeat)).await;
            if due() <= Instant::now() {
                self.end_subscriptions();
                *self.heard_at.lock() = Instant::now();
            }
        }
    }

    fn end_subscriptions(&self) {
        let Tenant { changes, hub, .. } = self.tenant;
        let ended =
            changes.edit(|subscriptions| subscriptions.remove_if(|is_promised| is_promised));
        hub.report_missed(ended, Interruption::ChangesSilent);
    }

    async fn run(&self) {
        let changes = &self.tenant.changes;
        let mut placement = changes.post.placement.subscribe();
        loop {
            let placed = placement.borrow_and_update().worker;
            let epoch = placed.map(|worker| worker.epoch);
            let attempt = async {
                match placed {
                    Some(worker) => drop(self.read(worker).await),
                    None if *changes.demand.borrow() => changes.post.claim(self.tenant).await,
                    None => {}
                }
                sleep(RETRY).await;
            };
            // Nothing more is taken from a worker once a later epoch is known.
            tokio::select! {
                biased;
                _ = placement.wait_for(|now| now.worker.map(|worker| worker.epoch) != epoch) => {}
                () = attempt => {}
            }
        }
    }

    /// Until the stream breaks or falls silent.
    async fn read(&self, worker: proto::Worker) -> Option<()> {
        let Tenant { changes, hub, node, .. } = self.tenant;
        let timings = &node.settings.timings;
        let first = ChangesRequest {
            tenant: self.tenant.id.to_string(),
            epoch: worker.epoch,
            follower: node.mesh.own.incarnation,
            has_lanes: true,
            ..changes.edit(|subscriptions| {
                subscriptions.restate();
                subscriptions.next_request()
            })
        };
        let (requests, outgoing) = mpsc::channel(1);
        let mut batches =
            timeout(timings.peer_unheard, self.open(worker, first, outgoing)).await.ok()??;
        let (mut received, mut handled, mut is_owed) = (0, 0, false);
        let mut heard_at = Instant::now();
        loop {
            let has_news = is_owed || changes.subscriptions.lock().has_news();
            // Always reads, so that one tenant never blocks a connection that others share. What it
            // holds back is `handled`, and the worker's window does the rest.
            tokio::select! {
                biased;
                () = hub.room(Source::Changes), if handled < received => (handled, is_owed) = (received, true),
                permit = requests.reserve(), if has_news => {
                    permit.ok()?.send(ChangesRequest { handled, ..changes.subscriptions.lock().next_request() });
                    is_owed = false;
                }
                () = changes.has_news.notified(), if !has_news => {}
                batch = timeout_at(heard_at + timings.heartbeat + timings.peer_unheard, batches.next()) => {
                    let batch = batch.ok()??;
                    (received, is_owed, heard_at) = (received + batch.cost, true, Instant::now());
                    self.handle_batch(batch);
                }
            }
        }
    }

    async fn open(
        &self,
        worker: proto::Worker,
        first: ChangesRequest,
        later: mpsc::Receiver<ChangesRequest>,
    ) -> Option<BoxStream<'static, ChangeBatch>> {
        let later = ReceiverStream::new(later);
        if let Some(local) = self.tenant.changes.post.local_at(worker.epoch) {
            return Some(local.follow(first, later.boxed()));
        }
        let client = ChangesClient::new(self.tenant.node.mesh.calls_to(worker.node)?);
        let requests = stream::iter([first]).chain(later);
        let batches =
            client.max_decoding_message_size(MAX_MESSAGE_BYTES).follow(requests).await.ok()?;
        Some(tokio_stream::StreamExt::map_while(batches.into_inner(), Result::ok).boxed())
    }

    fn handle_batch(&self, batch: ChangeBatch) {
        if batch.to.is_some() && !batch.is_slow_lane {
            let (now, silence) = (Instant::now(), Duration::from_millis(batch.silent_ms));
            *self.heard_at.lock() = now.checked_sub(silence).unwrap_or(now);
        }
        if !batch.deliveries.is_empty() {
            failpoint("changes_follower");
        }
        if batch.others_wait {
            self.tenant.hub.note_others_wait();
        }
        self.tenant
            .changes
            .edit(|subscriptions| subscriptions.handle_batch(batch, &self.tenant.hub));
    }
}
