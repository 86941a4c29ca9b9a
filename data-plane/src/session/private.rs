//! A private channel's four permissions, which come from the policies on `realtime.messages`.
//!
//! Each is asked when it is first needed, and holds until the channel's token changes.

use std::sync::Arc;

use belfry_fanout::Grant;
use belfry_proto::DatabaseFault;
use belfry_protocol::{ChannelId, Inbound, Interruption, PresenceOption, Push};
use belfry_shared::jwt::claims_json;

use super::waits::Purpose;
use super::{Channel, Session, presence};
use crate::database_client::{Principal, Reads, Writes};

pub(super) struct Access {
    reads: Reads,
    presence: PresenceOption,
    writes: Option<Writes>,
    /// Why the last check could not run. It answers the one message that asked, and is not kept.
    failure: Option<DatabaseFault>,
}

impl Access {
    pub(super) fn new(reads: Reads, presence: PresenceOption) -> Self {
        Self { reads, presence, writes: None, failure: None }
    }

    pub(super) fn grant(&self) -> Grant {
        Grant {
            broadcasts: self.reads.broadcast,
            presence: (self.reads.presence == Some(true)).then_some(self.presence),
        }
    }
}

impl Channel {
    /// With the token that they are for.
    pub(super) fn reads(&self) -> Option<(Arc<str>, Reads)> {
        Some((self.token.text.clone(), self.access.as_ref()?.reads))
    }
    /// For a message that [`Session::start_write_check`] has let through.
    pub(super) fn writes(&mut self) -> Result<Writes, DatabaseFault> {
        let Some(access) = &mut self.access else {
            return Ok(Writes { broadcast: true, presence: true });
        };
        access.failure.take().map_or(access.writes.ok_or(DatabaseFault::Unavailable), Err)
    }
}

impl Session {
    pub(super) fn principal(&self, channel: &Channel) -> Principal {
        Principal {
            connect: self.tenant.connect.clone(),
            client: self.connection.id.number() ^ self.tenant.node.mesh.own.incarnation,
            topic: channel.channel_id.topic.clone(),
            claims: claims_json(&channel.token.text).unwrap_or_default(),
            headers: self.headers.as_deref().unwrap_or("{}").into(),
        }
    }

    /// Asks the policies if `inbound` needs an answer that is not known. It must then wait for that.
    pub(super) fn start_write_check(&mut self, inbound: &Inbound) -> bool {
        let Some(channel) = self.channels.get(&*inbound.topic) else { return false };
        let Some(access) = channel.access.as_ref().filter(|access| access.failure.is_none()) else {
            return false;
        };
        let needs_presence_read = match &inbound.push {
            Push::Event { event, payload }
                if event == "presence" && presence::is_track(payload) =>
            {
                access.reads.presence.is_none()
            }
            Push::Event { event, .. } if event != "broadcast" => return false,
            _ => false,
        };
        let known = access.writes;
        if known.is_some() && !needs_presence_read {
            return false;
        }
        let (principal, channel_id) = (self.principal(channel), channel.channel_id.clone());
        let asking = async move {
            let writes = match known {
                Some(writes) => writes,
                None => principal.writes().await?,
            };
            Ok((
                writes,
                if needs_presence_read { Some(principal.reads_presence().await?) } else { None },
            ))
        };
        self.wait(
            &channel_id.topic.path.clone(),
            Purpose::Answer,
            asking,
            move |session, answer| {
                let Some(access) = session.access_at(&channel_id) else { return };
                match answer {
                    Ok((writes, reads_presence)) => {
                        access.writes = Some(writes);
                        let reads = Reads {
                            presence: reads_presence.or(access.reads.presence),
                            ..access.reads
                        };
                        session.widen(&channel_id, reads);
                    }
                    Err(fault) => access.failure = Some(fault),
                }
            },
        );
        true
    }

    /// After a new token: asks again for what was known, and forgets the rest.
    pub(super) fn reauthorize(&mut self, topic: &str) {
        let Some(channel) = self.channels.get(topic) else { return };
        let Some(before) = channel.access.as_ref().map(|access| access.reads) else { return };
        let (principal, channel_id) = (self.principal(channel), channel.channel_id.clone());
        let asking = async move { principal.reads(before.presence.is_some()).await };
        self.wait(
            &channel_id.topic.path.clone(),
            Purpose::Answer,
            asking,
            move |session, answer| {
                let Some(access) = session.access_at(&channel_id) else { return };
                access.writes = None;
                let has_lost = |now: Reads| {
                    before.broadcast && !now.broadcast
                        || before.presence == Some(true) && now.presence != Some(true)
                };
                let words = match answer {
                    Ok(reads) if reads.any() && !has_lost(reads) => {
                        return session.widen(&channel_id, reads);
                    }
                    Ok(reads) if reads.any() => "You no longer have permission",
                    Ok(_) | Err(DatabaseFault::Policy) => "You do not have permissions",
                    Err(fault) => {
                        return session
                            .interrupt(&channel_id.topic.path, Interruption::Database(fault));
                    }
                };
                session.end_unauthorized(&channel_id, words);
            },
        );
    }

    pub(super) fn end_unauthorized(&mut self, channel_id: &ChannelId, words: &str) {
        let message =
            format!("{words} to read from this Channel topic: {}", channel_id.topic.name());
        self.end(&channel_id.topic.path, "Unauthorized", &message);
    }

    fn widen(&mut self, channel_id: &Arc<ChannelId>, reads: Reads) {
        if let Some(access) = self.access_at(channel_id).filter(|access| access.reads != reads) {
            access.reads = reads;
            let grant = access.grant();
            self.tenant.hub.permit(self.subscription(channel_id), grant);
        }
    }

    fn access_at(&mut self, channel_id: &Arc<ChannelId>) -> Option<&mut Access> {
        self.channel_at(channel_id)?.access.as_mut()
    }
}
