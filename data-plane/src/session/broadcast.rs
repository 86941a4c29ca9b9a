//! A client's broadcast: checked, handed to the hub, and stored if it asks for that.

use std::sync::Arc;

use belfry_accounting::{Count, Rate};
use belfry_fanout::{Publication, Source};
use belfry_protocol::{
    Broadcast, BroadcastFault, ChannelId, Inbound, Interruption, Push, Ref, Reply,
};
use futures_util::FutureExt;
use serde_json::Value;

use super::Session;
use super::waits::Purpose;
use crate::database_client::Principal;

impl Session {
    pub(super) fn handle_broadcast(&mut self, inbound: &Inbound) {
        let Some(channel) = self.channels.get(&*inbound.topic) else {
            return self.refuse_unmatched(inbound);
        };
        let sender = self.sender(Some(&channel.token));
        if self.is_over_own_rate() {
            return self.drop_broadcast(&inbound.topic, Interruption::ClientEventRate);
        } else if self.tenant.usage.is_over(Rate::Events, sender) {
            return self.drop_broadcast(&inbound.topic, Interruption::EventRate);
        }
        let Some(channel) = self.channels.get_mut(&*inbound.topic) else { return };
        channel.has_broadcast = true;
        let (writes, channel_id) = (channel.writes(), &channel.channel_id);
        // Without `ack` a failure gets no reply either, since an error makes Kotlin rejoin.
        let reference = channel.wants_acks.then(|| inbound.reference.to_ref());
        let checked = match writes {
            Ok(writes) if writes.broadcast => {
                validate(&inbound.push, channel_id.topic.is_private, |bytes| {
                    self.tenant.is_oversized(bytes)
                })
            }
            Ok(_) => Err(BroadcastFault::Unauthorized),
            Err(fault) => Err(BroadcastFault::Database(fault)),
        };
        let (broadcast, ttl) = match checked {
            Ok(checked) => checked,
            Err(fault) => {
                self.tenant.usage.add(Count::DroppedBroadcasts, 1);
                let would_freeze =
                    matches!(fault, BroadcastFault::Database(_)) && self.client.freezes_on_error();
                let reply = reference
                    .filter(|_| !would_freeze)
                    .map(|to| channel_id.reply(&to, Reply::Code(fault.code())));
                return reply.into_iter().for_each(|frame| self.send(frame));
            }
        };
        let ack = reference.as_ref().filter(|_| ttl.is_none());
        let publication = Publication {
            topic: channel_id.topic.clone(),
            broadcast,
            source: Source::Socket,
            sender: Some(sender),
            except: (!channel.hears_self).then_some(self.connection.id),
            ack: ack.map(|to| (self.connection.clone(), channel_id.reply(to, Reply::Ok))),
        };
        match ttl.and_then(|ttl| Some((ttl, self.channels.get(&*inbound.topic)?))) {
            Some((ttl, channel)) => self.publish_and_store(
                publication,
                ttl,
                self.principal(channel),
                channel.channel_id.clone(),
                reference,
            ),
            None => self.publish(publication),
        }
    }

    fn drop_broadcast(&mut self, topic: &str, cause: Interruption) {
        self.tenant.usage.add(Count::DroppedBroadcasts, 1);
        self.interrupt(topic, cause);
    }

    /// A burst slows its publisher: the socket is not read while a broadcast waits for room.
    fn publish(&mut self, publication: Publication) {
        if let Some(publication) = self.tenant.try_publish(publication, None) {
            let tenant = self.tenant.clone();
            let charge = self.connection.budget().reserve(publication.broadcast.size());
            let publishing = async move {
                tenant.publish(vec![publication]).await;
                drop(charge);
            };
            self.pause = Some(publishing.boxed());
        }
    }

    /// The ack waits for the store. The live copy has the row's id, so that a replay cannot double it.
    fn publish_and_store(
        &mut self,
        mut publication: Publication,
        ttl: i64,
        principal: Principal,
        channel_id: Arc<ChannelId>,
        ack_to: Option<Ref>,
    ) {
        let Some(charge) = self.connection.budget().try_reserve(publication.broadcast.size())
        else {
            return self.drop_broadcast(&channel_id.topic.path, Interruption::ShortOfMemory);
        };
        let id = uuid::Uuid::new_v4().to_string();
        publication.broadcast = publication.broadcast.with_id(&id);
        let tenant = self.tenant.clone();
        // In a task, so that a client that closes at once still has its message stored.
        let storing = self.tenant.node.tasks.spawn(async move {
            let (broadcast, _charge) = (publication.broadcast.clone(), charge);
            tenant.publish(vec![publication]).await;
            principal.store(&id, broadcast, ttl).await.map(|is_stored| is_stored.then_some(id))
        });
        self.wait(
            &channel_id.topic.path.clone(),
            Purpose::Answer,
            storing,
            move |session, stored| {
                let reply = match &stored {
                    Ok(Ok(Some(id))) => Reply::Stored(id),
                    Ok(Ok(None)) => Reply::Code("persistence_unauthorized"),
                    _ => Reply::Code("persistence_failed"),
                };
                if let Some(to) = ack_to {
                    session.send(channel_id.reply(&to, reply));
                }
            },
        );
    }
}

/// Also gives the seconds for which the broadcast is to be stored, if it is.
fn validate(
    push: &Push,
    is_private: bool,
    is_oversized: impl Fn(usize) -> bool,
) -> Result<(Broadcast, Option<i64>), BroadcastFault> {
    match *push {
        Push::Event { payload, .. } if !is_oversized(payload.get().len()) => {
            Ok((Broadcast::text(payload)?, None))
        }
        Push::Binary { event, encoding, payload, metadata } if !is_oversized(payload.len()) => {
            let metadata = metadata
                .filter(|_| is_private)
                .and_then(|json| serde_json::from_str::<Value>(json.get()).ok());
            let ttl = metadata.map_or(Ok(None), |metadata| ttl(&metadata["persist"]))?;
            Ok((Broadcast::framed(event, encoding, payload)?, ttl))
        }
        _ => Err(BroadcastFault::TooLarge),
    }
}

fn ttl(persist: &Value) -> Result<Option<i64>, BroadcastFault> {
    let seconds = match persist {
        Value::Null | Value::Bool(false) => return Ok(None),
        Value::Bool(true) | Value::Object(_) if persist["ttl"].is_null() => {
            Some(Broadcast::MAX_TTL)
        }
        _ => persist["ttl"].as_i64().filter(|seconds| (1..=Broadcast::MAX_TTL).contains(seconds)),
    };
    seconds.map(Some).ok_or(BroadcastFault::InvalidTtl)
}
