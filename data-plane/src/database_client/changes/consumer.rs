//! Keeps a stream to the worker, wherever it runs, for as long as this node has subscriptions.

use std::sync::Arc;

use belfry_fanout::Source;
use belfry_proto::changes_client::ChangesClient;
use belfry_proto::{self as proto, ChangeBatch, ChangesRequest};
use belfry_protocol::Interruption;
use belfry_shared::grpc::MAX_MESSAGE_BYTES;
use belfry_shared::tasks::{failpoint, guard};
use belfry_workers::{RETRY, until_steady};
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

use super::Changes;
use crate::database_client::locator::{ended, silent};
use crate::database_client::silence::SilenceTimer;

struct Consumer<'a> {
    changes: &'a Changes,
    silence: SilenceTimer,
}

pub(super) async fn follow(changes: Arc<Changes>) {
    let mut demand = changes.demand.subscribe();
    while demand.wait_for(|&demand| demand).await.is_ok() {
        let timings = &changes.tenant.host.timings;
        let consumer = Consumer { changes: &changes, silence: SilenceTimer::new(timings) };
        tokio::select! {
            () = until_steady(&changes.demand, timings.route_cooldown, |demand| !demand) => {}
            _ = guard(consumer.run()) => consumer.end_subscriptions(),
            () = consumer.report_silences() => {}
        }
    }
}

impl Consumer<'_> {
    async fn report_silences(&self) {
        loop {
            self.silence.start();
            self.silence.expired().await;
            self.end_subscriptions();
        }
    }

    fn end_subscriptions(&self) {
        let ended = self.changes.edit(|all| all.remove_if(|is_promised| is_promised));
        self.changes.hub.report_missed(ended, Interruption::ChangesSilent);
    }

    async fn run(&self) {
        let Changes { locator, demand, .. } = self.changes;
        let mut placement = locator.placement();
        loop {
            let placed = placement.borrow_and_update().worker;
            let epoch = placed.map(|worker| worker.epoch);
            let attempt = async {
                match placed {
                    Some(worker) => {
                        let Err(cause) = self.read(worker).await;
                        locator.log_failure(&cause);
                    }
                    None if *demand.borrow() => locator.claim().await,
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

    async fn read(&self, worker: proto::Worker) -> Result<std::convert::Infallible, Status> {
        let changes @ Changes { tenant, hub, .. } = self.changes;
        let timings = &tenant.host.timings;
        let first = ChangesRequest {
            tenant: tenant.id.to_string(),
            epoch: worker.epoch,
            consumer: tenant.host.incarnation,
            has_lanes: true,
            ..changes.edit(|subscriptions| {
                subscriptions.restate();
                subscriptions.next_request()
            })
        };
        let (requests, outgoing) = mpsc::channel(1);
        let opening = timeout(timings.peer_unheard, self.open(worker, first, outgoing));
        let mut batches = opening.await.map_err(silent)??;
        let (mut received, mut handled, mut is_owed) = (0, 0, false);
        let mut heard_at = Instant::now();
        self.silence.note_opened(changes.subscriptions.lock().has_promised());
        loop {
            let (has_news, refresh_at) = {
                let mut subscriptions = changes.subscriptions.lock();
                subscriptions.refresh(Instant::now());
                (is_owed || subscriptions.has_news(), subscriptions.next_refresh())
            };
            // Always reads, so that one tenant never blocks a connection that others share. What it
            // holds back is `handled`, and the worker's window does the rest.
            tokio::select! {
                biased;
                () = hub.capacity(Source::Changes), if handled < received => (handled, is_owed) = (received, true),
                permit = requests.reserve(), if has_news => {
                    let permit = permit.map_err(|_| ended())?;
                    permit.send(ChangesRequest { handled, ..changes.subscriptions.lock().next_request() });
                    is_owed = false;
                }
                () = changes.has_news.notified(), if !has_news => {}
                () = sleep_until(refresh_at.unwrap_or(heard_at)), if refresh_at.is_some() => {}
                batch = timeout_at(heard_at + timings.heartbeat + timings.peer_unheard, batches.next()) => {
                    let batch = batch.map_err(silent)?.ok_or_else(ended)??;
                    (received, is_owed, heard_at) = (received + batch.cost, true, Instant::now());
                    if batch.to.is_some() && !batch.is_slow_lane {
                        self.silence.note_watermark(batch.silent_ms);
                    } else if !batch.is_slow_lane {
                        self.silence.note_stopped(batch.silent_ms);
                    }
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
    ) -> Result<BoxStream<'static, Result<ChangeBatch, Status>>, Status> {
        let (later, locator) = (ReceiverStream::new(later), &self.changes.locator);
        if let Some(local) = locator.local.changes.at(worker.epoch) {
            return Ok(local.follow(first, later.boxed()).map(Ok).boxed());
        }
        let client = ChangesClient::new(locator.channel_to(worker.node)?);
        let requests = stream::iter([first]).chain(later);
        let batches = client.max_decoding_message_size(MAX_MESSAGE_BYTES).follow(requests).await?;
        Ok(batches.into_inner().boxed())
    }

    fn handle_batch(&self, batch: ChangeBatch) {
        if !batch.deliveries.is_empty() {
            failpoint("changes_consumer");
        }
        let hub = &self.changes.hub;
        if batch.others_wait {
            hub.note_others_wait_for(Source::Changes);
        }
        self.changes.edit(|subscriptions| subscriptions.handle_batch(batch, hub));
    }
}
