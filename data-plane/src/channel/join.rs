//! The one join path: admit, authorize, listen, backfill, reply, under one deadline.

use std::sync::Arc;

use belfry_proto::{DatabaseFault, StoredMessage};
use belfry_shared::jwt::claims_json;
use belfry_shared::{step_span, trace};
use futures_util::future::OptionFuture;
use serde_json::value::RawValue;
use tokio::time::{Instant, timeout};
use tracing::Instrument;

use super::changes::{Subscribed, Wish};
use super::presence::Tracking;
use super::private::Access;
use super::waits::Purpose;
use super::{Channel, Flow, Session, Token};
use crate::budget::Charge;
use crate::changes::{Progress, Watch};
use crate::connect::{Asker, Reads};
use crate::hub::{Answer, Grant, Subscription};
use crate::protocol::{
    Address, Bindings, Broadcast, Close, Inbound, Interruption, JoinRequest, PresenceWish, Refusal,
    Reply, Topic,
};
use crate::tenant::{Count, Rate, Sender, Tenant};

/// A join that is to be accepted.
struct Opened {
    listening: Listening,
    /// `None` on a public channel.
    reads: Option<Reads>,
    replayed: Vec<StoredMessage>,
    changes: Option<Subscribed>,
}

/// A subscription whose messages the hub is holding. Dropped unanswered, it leaves.
struct Listening {
    tenant: Arc<Tenant>,
    subscription: Option<Subscription>,
}

impl Session {
    pub(super) fn handle_join(&mut self, inbound: &Inbound, payload: &RawValue) -> Flow {
        let span = tracing::info_span!("join", otel.kind = "server", tenant = %self.tenant.id);
        let _joining = span.clone().entered();
        // No `phx_close` for a replaced channel, since Python and Kotlin would drop the new one. After
        // a binding's error that is wanted: Python would rejoin on each repeat of it.
        let has_error = |watch: &Watch| {
            matches!(*watch.progress.borrow(), Progress::Reported { first_error: Some(_), .. })
        };
        let had_error = self
            .channels
            .get(&*inbound.topic)
            .is_some_and(|old| old.changes.as_ref().is_some_and(has_error));
        let to_close = self.leave(&inbound.topic).filter(|_| had_error);
        let (interrupted_by, kept) = self.rejoins.handle_answer(&inbound.topic);
        let (join_ref, reference) = (inbound.join_ref.to_ref(), inbound.reference.to_ref());
        let admitted = JoinRequest::parse(&inbound.topic, payload).and_then(|request| {
            Ok((self.admit(&inbound.topic, &request, interrupted_by)?, request))
        });
        let ((token, charge), mut request) = match admitted {
            Ok(admitted) => admitted,
            Err(Refusal::UnmatchedTopic) => {
                self.refuse_unmatched(inbound);
                return Ok(());
            }
            Err(refusal) => {
                self.refuse(&refusal, |reply| {
                    reply.frame(self.format, [&join_ref, &reference], &inbound.topic)
                });
                return if refusal == Refusal::TooManyJoins {
                    Err(Close::TooManyJoins)
                } else {
                    Ok(())
                };
            }
        };

        let topic = Topic { path: Arc::from(&*inbound.topic), is_private: request.is_private };
        let channel = Box::new(Channel {
            address: Arc::new(Address { format: self.format, topic, join_ref, reference }),
            token,
            hears_self: request.hears_self,
            wants_acks: request.wants_acks,
            has_broadcast: false,
            charge,
            tracking: Tracking::new(request.presence_key.as_deref()),
            access: None,
            changes: None,
        });
        if self.tenant.config().settings.presence_enabled {
            request.presence = PresenceWish::Enabled;
        }
        let (presence, wants_ready) = (request.presence, request.wants_replication_ready);
        let asker = request.is_private.then(|| self.asker(&channel));
        let wish = (!request.bindings.is_empty()).then(|| {
            Box::new(Wish {
                bindings: Arc::new(std::mem::take(&mut request.bindings)),
                claims: claims_json(&channel.token.text).unwrap_or_default(),
                wait: request.wait,
                joined_at: Instant::now(),
                kept,
            })
        });
        let patience = self.tenant.node.settings.timings.join + request.wait.unwrap_or_default();
        let opening =
            open(self.tenant.clone(), self.subscription(&channel.address), request, asker, wish);
        let opening = timeout(patience, opening).instrument(span.clone());
        let (topic, purpose) =
            (channel.address.topic.path.clone(), Purpose::Join(channel.token.sub.clone()));
        self.wait(&topic, purpose, opening, move |session, opened| {
            let _joining = span.entered();
            match opened.unwrap_or(Err(Refusal::TimedOut)) {
                Ok(opened) => session.accept(channel, opened, presence, wants_ready),
                Err(refusal) => session.refuse(&refusal, |reply| channel.address.join_reply(reply)),
            }
            to_close.inspect(|old| session.send(old.close()));
        });
        Ok(())
    }

    /// The checks that need no waiting, in the order that clients know from Supabase Realtime.
    fn admit(
        &mut self,
        path: &str,
        request: &JoinRequest,
        interrupted_by: Option<Interruption>,
    ) -> Result<(Token, Charge), Refusal> {
        let (config, usage) = (self.tenant.config(), &self.tenant.usage);
        let token = self.verify(request.token.as_deref());
        let sender = self.sender(token.as_ref().ok());
        let is_over_join_rate = usage.is_over(Rate::Joins, sender);
        usage.add(Count::Joins, 1);
        usage.attribute(Rate::Joins, sender, 1);
        if self.tenant.node.draining.is_cancelled() {
            return Err(Refusal::Restarting);
        } else if config.settings.private_only && !request.is_private {
            return Err(Refusal::PrivateOnly);
        }
        if self.seat.is_none() {
            self.seat = Some(usage.take_seat(&config.settings).ok_or(Refusal::TooManyUsers)?);
        }
        if is_over_join_rate {
            return Err(Refusal::TooManyJoins);
        }
        let channels = (self.channels.len() + self.waits.joins().count()) as u64;
        let is_at_limit = channels >= config.settings.max_channels_per_client;
        if usage.note_limit_if(is_at_limit, "max_channels_per_client") {
            return Err(Refusal::TooManyChannels);
        }
        let token = token.map_err(Refusal::Token)?;
        // A refused client backs off. An accepted one would be interrupted again at once.
        let is_still_limited = |cause: &Interruption| match cause {
            Interruption::EventRate => {
                let topic = Topic { path: path.into(), is_private: request.is_private };
                usage.is_over(Rate::Events, sender)
                    || usage.stays_over(Rate::Events, Sender::named(topic))
            }
            Interruption::PresenceRate => usage.is_over(Rate::PresenceEvents, sender),
            _ => false,
        };
        if let Some(cause) = interrupted_by.filter(is_still_limited) {
            return Err(Refusal::StillLimited(cause));
        }
        let key = request.presence_key.as_ref().map_or(0, String::len);
        let bytes = path.len() + key + token.text.len() + request.bindings.weight();
        let charge = self.reader.budget().try_reserve(bytes).ok_or(Refusal::ShortOfMemory)?;
        Ok((token, charge))
    }

    fn accept(
        &mut self,
        mut channel: Box<Channel>,
        opened: Opened,
        presence: PresenceWish,
        wants_ready: bool,
    ) {
        let (Opened { listening, reads, replayed, changes }, address) =
            (opened, channel.address.clone());
        channel.access = reads.map(|reads| Access::new(reads, presence));
        let mut grant = channel
            .access
            .as_ref()
            .map_or(Grant { broadcasts: true, presence: Some(presence) }, Access::grant);
        let mut is_interrupted = false;
        if grant.presence == Some(PresenceWish::Enabled) {
            let (usage, sender) = (&self.tenant.usage, self.sender(Some(&channel.token)));
            if usage.is_over(Rate::PresenceEvents, sender) {
                (is_interrupted, grant.presence) = (true, None);
            } else {
                usage.attribute(Rate::PresenceEvents, sender, 1);
            }
        }
        let late = changes
            .as_ref()
            .filter(|changes| changes.is_late)
            .map(|late| late.watch.progress.clone());
        channel.changes = changes.map(|changes| changes.watch);
        let bindings = channel.changes.as_ref().map(|watch| &*watch.bindings);
        let mut frames =
            address.join_reply(Reply::Joined(bindings.unwrap_or(&Bindings::default())));
        let metas = replayed.iter().map(|stored| Broadcast::live_meta(&stored.id)).collect();
        replayed
            .into_iter()
            .for_each(|stored| Broadcast::append_replayed(stored, &mut frames, &address));
        listening.answer(Answer { frames, grant, replayed: metas });

        self.rejoins.handle_joined(&address.topic.path);
        self.wake_by(channel.token.recheck_at);
        self.channels.insert(address.topic.path.clone(), channel);
        if is_interrupted {
            return self.interrupt(&address.topic.path, Interruption::PresenceRate);
        }
        if let Some(progress) = late {
            self.await_late_changes(address.clone(), progress);
        }
        if wants_ready {
            self.report_replication_ready(address);
        }
    }

    fn report_replication_ready(&mut self, address: Arc<Address>) {
        let tenant = self.tenant.clone();
        let live = async move {
            timeout(tenant.node.settings.timings.replication_ready, tenant.connect.stream_live())
                .await
        };
        self.wait(&address.topic.path.clone(), Purpose::Notice, live, move |session, live| {
            match live {
                Ok(()) => session.send(address.notice("Replication connection established")),
                Err(_) => session.interrupt(&address.topic.path, Interruption::ReplicationLate),
            }
        });
    }

    fn refuse(&self, refusal: &Refusal, frame: impl FnOnce(Reply) -> Vec<u8>) {
        self.tenant.usage.add_error(refusal.code());
        trace::fail(refusal.code());
        self.send(frame(Reply::Reason(&refusal.to_string())));
    }
}

/// The steps of a join that may wait. `asker` is there for a private one.
async fn open(
    tenant: Arc<Tenant>,
    subscription: Subscription,
    request: JoinRequest,
    asker: Option<Asker>,
    wish: Option<Box<Wish>>,
) -> Result<Opened, Refusal> {
    let replay = request.replay?;
    // What cannot be served is refused, rather than accepted and ignored.
    if (wish.is_some() || request.wants_replication_ready) && !tenant.connect.has_database() {
        return Err(Refusal::Database(DatabaseFault::Unavailable));
    }
    let timings = &tenant.node.settings.timings;
    let (mut reads, mut stream_wait) = (None, timings.public_stream_wait);
    if let Some(asker) = &asker {
        // Boxed, like the replay, so that a public join's future stays small.
        reads = Some(Box::pin(authorize(asker, request.presence, replay.is_some())).await?);
        stream_wait = timings.private_stream_wait;
    }

    // Listens first: what is committed from here on is held, or replayed, or both.
    let listening = Listening::start(
        tenant.clone(),
        subscription.clone(),
        asker.is_some() || request.wants_replication_ready,
    );
    let subscribing = OptionFuture::from(wish.map(|wish| {
        Box::pin(
            wish.subscribe(&tenant, subscription).instrument(step_span!("subscribe to changes")),
        )
    }));
    let (subscribed, ..) = tokio::join!(
        subscribing,
        tenant.port.reachable().instrument(step_span!("announce to peers")),
        tenant.connect.stream_started(stream_wait).instrument(step_span!("wait for the stream"))
    );
    let changes = subscribed.transpose()?;
    if asker.is_some() && !request.wants_replication_ready {
        tenant.connect.note_trusting_join();
    }
    let replayed = match asker.zip(replay) {
        Some((asker, replay)) => Box::pin(asker.replay(replay))
            .await
            .map_err(|_| Refusal::Replay("Realtime was unable to replay messages"))?,
        None => Vec::new(),
    };
    Ok(Opened { listening, reads, replayed, changes })
}

/// A join needs either read permission, and a replay that of broadcasts.
async fn authorize(asker: &Asker, presence: PresenceWish, replays: bool) -> Result<Reads, Refusal> {
    match asker.reads(presence == PresenceWish::Enabled).await {
        Ok(reads) if reads.broadcast || reads.any() && !replays => Ok(reads),
        Ok(_) | Err(DatabaseFault::Policy) => Err(Refusal::Unauthorized(asker.topic.name().into())),
        Err(fault) => Err(Refusal::Database(fault)),
    }
}

impl Listening {
    fn start(tenant: Arc<Tenant>, subscription: Subscription, counts_on_database: bool) -> Self {
        tenant.hub.listen(subscription.clone(), counts_on_database);
        Self { tenant, subscription: Some(subscription) }
    }

    fn answer(mut self, answer: Answer) {
        if let Some(subscription) = self.subscription.take() {
            self.tenant.hub.release(subscription, answer);
        }
    }
}

impl Drop for Listening {
    fn drop(&mut self) {
        if let Some(subscription) = self.subscription.take() {
            self.tenant.hub.leave(subscription);
        }
    }
}
