//! A client's broadcast: checked, then handed to the hub.

use futures_util::FutureExt;

use super::Session;
use crate::hub::{Publication, Source};
use crate::protocol::{Broadcast, BroadcastFault, Inbound, Push, Reply};
use crate::tenant::Count;

impl Session {
    pub(super) fn handle_broadcast(&mut self, inbound: &Inbound) {
        let Some(channel) = self.channels.get(&*inbound.topic) else {
            return self.refuse_unmatched(inbound);
        };
        // Without `ack` a failure gets no reply either, since an error makes Kotlin rejoin.
        let ack = |reply| {
            channel.wants_acks.then(|| channel.address.reply(&inbound.reference.to_ref(), reply))
        };
        match self.validate(&inbound.push) {
            Ok(broadcast) => self.publish(Publication {
                topic: channel.address.topic.clone(),
                broadcast,
                source: Source::Socket,
                except: (!channel.hears_self).then_some(self.reader.id),
                ack: ack(Reply::Ok).map(|frame| (self.reader.clone(), frame)),
            }),
            Err(fault) => {
                self.tenant.usage.add(Count::DroppedBroadcasts, 1);
                ack(Reply::Code(fault.code())).into_iter().for_each(|frame| self.send(frame));
            }
        }
    }

    fn validate(&self, push: &Push) -> Result<Broadcast, BroadcastFault> {
        let bytes = match push {
            Push::Event { payload, .. } => payload.get().len(),
            Push::Binary { payload, .. } => payload.len(),
        };
        if self.tenant.is_oversized(bytes) {
            return Err(BroadcastFault::TooLarge);
        }
        match *push {
            Push::Event { payload, .. } => Broadcast::text(payload),
            Push::Binary { event, encoding, payload, .. } => {
                Broadcast::framed(event, encoding, payload)
            }
        }
    }

    /// A burst slows its publisher: the socket is not read while a broadcast waits for room.
    fn publish(&mut self, publication: Publication) {
        if let Some(publication) = self.tenant.try_publish(publication) {
            let tenant = self.tenant.clone();
            self.pause = Some(async move { tenant.publish(vec![publication]).await }.boxed());
        }
    }
}
