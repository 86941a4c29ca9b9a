//! The one join path: admit, authorize, listen, announce to peers, reply, under one deadline.
//!
//! A join runs beside the socket's other traffic. Only its own topic's later messages wait for it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use serde_json::value::RawValue;
use tokio::time::Instant;

use super::presence::Tracking;
use super::{Channel, Flow, Message, Session, Token};
use crate::hub::Subscription;
use crate::protocol::{
    Address, Close, Inbound, Interruption, JoinRequest, PresenceWish, Refusal, Reply, Topic,
};
use crate::tenant::{Count, Rate, Tenant};

/// The socket is not read while this much waits for joins.
const MAX_DEFERRED_BYTES: usize = 1024 * 1024;

/// What a deferred message costs beside its bytes.
const DEFERRED_OVERHEAD: usize = 64;

/// The joins under way on one socket, and the messages that wait for them.
#[derive(Default)]
pub(super) struct Joins {
    pending: Vec<PendingJoin>,
    /// Messages whose join is over, to be handled before any new one.
    released: VecDeque<Deferred>,
    deferred_bytes: usize,
}

struct PendingJoin {
    channel: Box<Channel>,
    presence: PresenceWish,
    opening: BoxFuture<'static, Result<Listening, Refusal>>,
    deferred: Vec<Deferred>,
}

pub(super) enum Deferred {
    Text(Box<str>),
    Binary(Box<[u8]>),
}

/// A subscription whose messages the hub is holding. Dropped unanswered, it leaves.
struct Listening {
    tenant: Arc<Tenant>,
    subscription: Option<Subscription>,
}

impl Session {
    pub(super) fn handle_join(&mut self, inbound: &Inbound, payload: &RawValue) -> Flow {
        // No `phx_close` for a replaced channel: Python and Kotlin would drop the new one.
        self.leave(&inbound.topic);
        let interrupted_by = self.rejoins.handle_answer(&inbound.topic);
        let (join_ref, reference) = (inbound.join_ref.to_ref(), inbound.reference.to_ref());
        let admitted = JoinRequest::parse(&inbound.topic, payload)
            .and_then(|request| Ok((self.admit(&request, interrupted_by)?, request)));
        let (token, request) = match admitted {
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
            tracking: Tracking::new(request.presence_key.as_deref()),
        });
        let is_forced_on = self.tenant.config().settings.presence_enabled;
        let presence = if is_forced_on { PresenceWish::Enabled } else { request.presence };
        let opening =
            open(self.tenant.clone(), self.subscription(&channel.address), request).boxed();
        self.joins.pending.push(PendingJoin { channel, presence, opening, deferred: Vec::new() });
        Ok(())
    }

    /// The checks that need no waiting, in the order that clients know from Supabase Realtime.
    fn admit(
        &mut self,
        request: &JoinRequest,
        interrupted_by: Option<Interruption>,
    ) -> Result<Token, Refusal> {
        let (config, usage) = (self.tenant.config(), &self.tenant.usage);
        usage.add(Count::Joins, 1);
        if self.tenant.node.draining.is_cancelled() {
            return Err(Refusal::Restarting);
        } else if config.settings.private_only && !request.is_private {
            return Err(Refusal::PrivateOnly);
        }
        if self.seat.is_none() {
            self.seat = Some(usage.take_seat(&config.settings).ok_or(Refusal::TooManyUsers)?);
        }
        if usage.is_tripped(Rate::Joins) {
            return Err(Refusal::TooManyJoins);
        }
        let channels = (self.channels.len() + self.joins.pending.len()) as u64;
        let is_at_limit = channels >= config.settings.max_channels_per_client;
        if usage.note_limit_if(is_at_limit, "max_channels_per_client") {
            return Err(Refusal::TooManyChannels);
        }
        let token = self.verify(request.token.as_deref()).map_err(Refusal::Token)?;
        // A refused client backs off. An accepted one would be interrupted again at once.
        let is_still_limited = |cause: &Interruption| match cause {
            Interruption::EventRate => usage.is_tripped(Rate::Events),
            Interruption::PresenceRate => usage.is_tripped(Rate::PresenceEvents),
            _ => false,
        };
        interrupted_by
            .filter(is_still_limited)
            .map_or(Ok(token), |cause| Err(Refusal::StillLimited(cause)))
    }

    pub(super) fn poll_joins(&mut self, cx: &mut Context<'_>) {
        let mut index = 0;
        while let Some(join) = self.joins.pending.get_mut(index) {
            let Poll::Ready(opened) = join.opening.poll_unpin(cx) else {
                index += 1;
                continue;
            };
            let PendingJoin { channel, presence, deferred, .. } = self.joins.pending.remove(index);
            self.joins.pending.shrink_to(2 * self.joins.pending.len());
            // They came before any released message that has not been handled yet.
            deferred.into_iter().rev().for_each(|message| self.joins.released.push_front(message));
            match opened {
                Ok(listening) => self.accept(channel, listening, presence),
                Err(refusal) => self.refuse(&refusal, |reply| channel.address.join_reply(reply)),
            }
        }
    }

    fn accept(&mut self, channel: Box<Channel>, listening: Listening, presence: PresenceWish) {
        let (topic, reply) =
            (channel.address.topic.path.clone(), channel.address.join_reply(Reply::Joined));
        self.rejoins.handle_joined(&topic);
        self.wake_by(channel.token.recheck_at);
        self.channels.insert(topic.clone(), channel);
        if presence == PresenceWish::Enabled && self.tenant.usage.is_tripped(Rate::PresenceEvents) {
            listening.answer(reply, PresenceWish::Declined);
            self.interrupt(&topic, Interruption::PresenceRate);
        } else {
            listening.answer(reply, presence);
        }
    }

    fn refuse(&self, refusal: &Refusal, frame: impl FnOnce(Reply) -> Vec<u8>) {
        self.tenant.usage.add_error(refusal.code());
        self.send(frame(Reply::Reason(&refusal.to_string())));
    }
}

/// The steps of a join that may wait.
async fn open(
    tenant: Arc<Tenant>,
    subscription: Subscription,
    request: JoinRequest,
) -> Result<Listening, Refusal> {
    let deadline = Instant::now() + tenant.node.settings.timings.join;
    let steps = async {
        authorize(request)?;
        let listening = Listening::start(tenant, subscription);
        listening.tenant.port.reachable().await;
        Ok(listening)
    };
    tokio::time::timeout_at(deadline, steps).await.unwrap_or(Err(Refusal::TimedOut))
}

/// Whatever needs the tenant's database is refused, rather than accepted and never served.
fn authorize(request: JoinRequest) -> Result<(), Refusal> {
    request.replay?;
    if request.is_private {
        Err(Refusal::NeedsDatabase("private channels"))
    } else if !request.bindings.is_empty() {
        Err(Refusal::NeedsDatabase("Postgres Changes"))
    } else if request.wants_replication_ready {
        Err(Refusal::NeedsDatabase("broadcasts from the database"))
    } else {
        Ok(())
    }
}

impl Listening {
    fn start(tenant: Arc<Tenant>, subscription: Subscription) -> Self {
        tenant.hub.listen(subscription.clone());
        Self { tenant, subscription: Some(subscription) }
    }

    fn answer(mut self, reply: Vec<u8>, presence: PresenceWish) {
        if let Some(subscription) = self.subscription.take() {
            self.tenant.hub.release(subscription, reply, presence);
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

impl Joins {
    pub(super) fn is_empty(&self) -> bool {
        self.pending.is_empty()
    }

    pub(super) fn is_congested(&self) -> bool {
        self.deferred_bytes >= MAX_DEFERRED_BYTES
    }

    pub(super) fn tokens(&self) -> impl Iterator<Item = &Token> {
        self.pending.iter().map(|join| &join.channel.token)
    }

    /// Keeps the message for later if its topic is joining, and says whether it did.
    pub(super) fn defer(&mut self, topic: &str, message: Message) -> bool {
        let is_for_topic = |join: &&mut PendingJoin| *join.channel.address.topic.path == *topic;
        let Some(join) = self.pending.iter_mut().find(is_for_topic) else { return false };
        let deferred = match message {
            Message::Text(text) => Deferred::Text(text.into()),
            Message::Binary(bytes) => Deferred::Binary(bytes.into()),
        };
        self.deferred_bytes += deferred.cost();
        join.deferred.push(deferred);
        true
    }

    pub(super) fn next_deferred(&mut self) -> Option<Deferred> {
        let deferred = self.released.pop_front()?;
        self.deferred_bytes -= deferred.cost();
        Some(deferred)
    }
}

impl Deferred {
    pub(super) fn as_message(&self) -> Message<'_> {
        match self {
            Self::Text(text) => Message::Text(text),
            Self::Binary(bytes) => Message::Binary(bytes),
        }
    }

    fn cost(&self) -> usize {
        DEFERRED_OVERHEAD
            + match self {
                Self::Text(text) => text.len(),
                Self::Binary(bytes) => bytes.len(),
            }
    }
}
