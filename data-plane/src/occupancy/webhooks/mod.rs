//! A tenant's webhooks: a topic became occupied or vacated, a member entered or left.
//!
//! One node is the tenant's *notifier*, by a hash of the tenant and the nodes that are up. Each
//! node's `reporter` tells it who is there. It keeps the sum in a `ledger`, and has the events wait
//! in a `queue` for their `delivery`. When another node becomes the notifier, it inherits both.

mod delivery;
mod ledger;
mod queue;
mod reporter;

use std::convert::Infallible;
use std::sync::Arc;

use belfry_accounting::Count;
use belfry_proto::{Inheritance, OccupancyReport, Webhook};
use belfry_protocol::stable_hash;
use belfry_shared::tasks::supervise;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};
use tonic::Status;

use super::Occupancy;
use ledger::{Event, Ledger};
use queue::Queue;

pub(crate) struct Webhooks {
    occupancy: Occupancy,
    webhook: Mutex<Option<Webhook>>,
    notifier: Mutex<Option<Box<Notifier>>>,
    has_events: Notify,
    /// Held while the task bequeaths. To end the task then would lose what it is giving away.
    bequeathing: tokio::sync::Mutex<()>,
    /// Runs while the tenant has a webhook.
    task: Mutex<Option<DropGuard>>,
}

/// While this node is the notifier, or is about to be.
struct Notifier {
    ledger: Ledger,
    queue: Queue,
    since: Instant,
    /// It has inherited, or has told the receiver that it has not.
    knows_announced: bool,
}

impl Notifier {
    fn new() -> Box<Self> {
        let (ledger, queue) = Default::default();
        Box::new(Self { ledger, queue, since: Instant::now(), knows_announced: false })
    }
}

impl Webhooks {
    pub(crate) fn new(occupancy: Occupancy) -> Arc<Self> {
        let (webhook, notifier, has_events, bequeathing, task) = Default::default();
        Arc::new(Self { occupancy, webhook, notifier, has_events, bequeathing, task })
    }

    /// `None` if the tenant has none, or has gone.
    pub(crate) fn configure(self: &Arc<Self>, webhook: Option<Webhook>) {
        let mut task = self.task.lock();
        let url = webhook.as_ref().map(|webhook| webhook.url.clone());
        let before = std::mem::replace(&mut *self.webhook.lock(), webhook);
        if before.map(|before| before.url) == url {
            return;
        }
        // A new receiver knows nothing.
        (*task, *self.notifier.lock()) = (None, None);
        if url.is_none() {
            return self.occupancy.hub.stop_following_rooms();
        }
        let (stop, webhooks) = (CancellationToken::new(), self.clone());
        let running = supervise(move || webhooks.clone().run());
        self.occupancy.tenant.host.tasks.spawn(stop.clone().run_until_cancelled_owned(running));
        *task = Some(stop.drop_guard());
    }

    /// Whether it has events to deliver, now or later, for which the tenant must stay loaded.
    pub(crate) fn is_busy(&self) -> bool {
        let is_busy = |it: &Notifier| !it.queue.is_empty() || it.ledger.has_announced();
        self.notifier.lock().as_deref().is_some_and(is_busy)
    }

    pub(crate) fn handle_report(&self, report: OccupancyReport) -> Result<(), Status> {
        if self.task.lock().is_none() || self.notifier_among_all() != self.own() {
            return Err(Status::failed_precondition("this node is not the tenant's notifier"));
        }
        if !self.notifier.lock().get_or_insert_with(Notifier::new).ledger.handle_report(report) {
            return Err(Status::aborted("an earlier report is missing"));
        }
        Ok(())
    }

    pub(crate) fn inherit(
        &self,
        Inheritance { announced, batch, events, dropped, .. }: Inheritance,
    ) -> Result<(), Status> {
        // Held throughout, or this could arrive just after `hand_over` has looked.
        let task = self.task.lock();
        if task.is_none() {
            return Err(Status::failed_precondition("this node is stopping"));
        }
        let (mut notifier, queue) = (self.notifier.lock(), Queue::inherit(batch, events, dropped));
        let notifier = notifier.get_or_insert_with(Notifier::new);
        notifier.since = Instant::now();
        if !notifier.knows_announced && notifier.queue.is_empty() {
            notifier.ledger.inherit(announced);
            (notifier.queue, notifier.knows_announced) = (queue, true);
        } else {
            self.start_afresh(notifier, queue);
        }
        self.has_events.notify_one();
        Ok(())
    }

    /// Two nodes have been the notifier at once, as in a partition.
    fn start_afresh(&self, notifier: &mut Notifier, other: Queue) {
        (notifier.ledger, notifier.knows_announced) = (Ledger::default(), false);
        let dropped = notifier.queue.drop_all_of(other);
        self.occupancy.tenant.usage.add(Count::DroppedWebhookEvents, dropped);
    }

    /// For a node that is stopping. Others may be stopping too.
    pub(crate) async fn hand_over(&self) {
        let _bequeathing = self.bequeathing.lock().await;
        *self.task.lock() = None;
        let mut others = self.occupancy.mesh.peers();
        others.retain(|&(_, is_heard)| is_heard);
        while let Some(next) = self.notifier_among(others.iter().map(|&(node, _)| node)) {
            self.bequeath(next).await;
            others.retain(|&(node, _)| node != next);
        }
    }

    async fn run(self: Arc<Self>) -> Infallible {
        tokio::select! {
            never = self.report() => never,
            never = self.notify() => never,
            never = self.deliver() => never,
        }
    }

    /// Turns the ledger's changes into events, for as long as this node is the notifier.
    async fn notify(&self) -> Infallible {
        let timings = &self.occupancy.tenant.host.timings;
        loop {
            sleep(timings.occupancy_report).await;
            // A stopping node hands over before the others see it go.
            let has_started = |it: &Notifier| it.since.elapsed() >= timings.notifier_start;
            let (has_started, notifier) = (
                self.notifier.lock().as_deref().is_some_and(has_started),
                self.notifier_among_all(),
            );
            if notifier == self.own() && has_started {
                self.queue_events();
            } else if notifier != self.own() && (has_started || self.has_reports()) {
                let _bequeathing = self.bequeathing.lock().await;
                self.bequeath(notifier).await;
            }
        }
    }

    fn has_reports(&self) -> bool {
        self.notifier.lock().as_ref().is_some_and(|notifier| notifier.ledger.has_reports())
    }

    fn queue_events(&self) {
        let (tenant, peers) = (&self.occupancy.tenant, self.occupancy.mesh.peers());
        let grace = tenant.settings.read().webhook_grace();
        let mut notifier = self.notifier.lock();
        let Some(Notifier { ledger, queue, knows_announced, .. }) = notifier.as_deref_mut() else {
            return;
        };
        ledger
            .retain_nodes(|node| node == self.own() || peers.iter().any(|&(peer, _)| peer == node));
        let mut events =
            Vec::from_iter((!std::mem::replace(knows_announced, true)).then_some(Event::Reset));
        events.extend(ledger.take_events(Instant::now(), grace));
        if !events.is_empty() {
            tenant.usage.add(Count::DroppedWebhookEvents, queue.add(&events));
            self.has_events.notify_one();
        }
    }

    /// It stays here unless the other node takes it.
    async fn bequeath(&self, to: u64) {
        let notifier = self.notifier.lock().take().filter(|notifier| notifier.knows_announced);
        let Some(mut notifier) = notifier else { return };
        let (tenant, announced) = (&self.occupancy.tenant, notifier.ledger.announced());
        let inheritance = Inheritance {
            tenant: tenant.id.to_string(),
            announced,
            ..notifier.queue.to_inheritance()
        };
        let giving = async { self.occupancy.client_for(to)?.inherit(inheritance).await.ok() };
        if !matches!(timeout(tenant.host.timings.notifier_start, giving).await, Ok(Some(_))) {
            // The nodes report afresh if this one is the notifier again.
            notifier.ledger.retain_nodes(|_| false);
            notifier.since = Instant::now();
            match &mut *self.notifier.lock() {
                Some(inherited) if inherited.knows_announced => {
                    self.start_afresh(inherited, notifier.queue);
                }
                place => *place = Some(notifier),
            }
            self.has_events.notify_one();
        }
    }

    fn with_queue<T>(&self, work: impl FnOnce(&mut Queue) -> T) -> Option<T> {
        self.notifier.lock().as_mut().map(|notifier| work(&mut notifier.queue))
    }

    fn own(&self) -> u64 {
        self.occupancy.mesh.own.incarnation
    }

    fn notifier_among_all(&self) -> u64 {
        let peers = self.occupancy.mesh.peers().into_iter().map(|(node, _)| node);
        self.notifier_among(peers.chain([self.own()])).unwrap_or(self.own())
    }

    /// Rendezvous hashing: a node that comes or goes moves only its own tenants.
    fn notifier_among(&self, nodes: impl Iterator<Item = u64>) -> Option<u64> {
        let tenant = self.occupancy.tenant.id.as_str().as_bytes();
        nodes.max_by_key(|node| stable_hash(&[tenant, &node.to_be_bytes()]))
    }
}
