//! The channels of one socket, and the ways in which one comes and goes.

use std::collections::HashMap;
use std::sync::Arc;
use std::task::Context;

use belfry_accounting::Charge;
use belfry_mesh::HeldTopic;
use belfry_proto::DatabaseFault;
use belfry_protocol::{ChannelId, Inbound, Interruption, ResumeKey};
use tokio::time::Instant;

use super::access::Access;
use super::caller::Caller;
use super::rejoins::Rejoins;
use super::token::Token;
use super::tracking::Tracking;
use super::waits::Waits;
use crate::database_client::{Principal, Reads, Watch, Writes};
use crate::resume::{Resumable, Subscribed, User};

pub(super) struct Channels {
    pub(super) caller: Caller,
    pub(super) by_topic: HashMap<Arc<str>, Box<Channel>>,
    pub(super) waits: Waits<Self>,
    pub(super) rejoins: Rejoins,
    /// When the last channel went, or the socket opened.
    pub(super) empty_since: Instant,
    /// No timeout comes before this.
    pub(super) wake_at: Instant,
}

pub(super) struct Channel {
    pub(super) channel_id: Arc<ChannelId>,
    pub(super) token: Token,
    pub(super) hears_self: bool,
    pub(super) wants_acks: bool,
    /// Its broadcasts are for later subscribers too.
    pub(super) is_rewindable: bool,
    /// They name its user.
    pub(super) identifies_broadcasts: bool,
    pub(super) has_broadcast: bool,
    /// For its name, its token and its bindings.
    pub(super) charge: Charge,
    pub(super) tracking: Tracking,
    /// `None` until its join is accepted, and on a muted channel.
    pub(super) held_topic: Option<HeldTopic>,
    /// `None` on a public channel, and on a muted one.
    pub(super) access: Option<Access>,
    /// Why a private channel's access is not known. It then gets nothing, and sends nothing.
    pub(super) muted_by: Option<DatabaseFault>,
    pub(super) changes: Option<Watch>,
    pub(super) resumable: Option<Box<Resumable>>,
}

impl Channel {
    /// With the token that they are for.
    pub(super) fn reads(&self) -> Option<(Arc<str>, Reads)> {
        Some((self.token.text.clone(), self.access.as_ref()?.reads))
    }
    /// For a message that the write check has let through.
    pub(super) fn writes(&mut self) -> Result<Writes, DatabaseFault> {
        let Some(access) = &mut self.access else {
            return Ok(Writes { broadcast: true, presence: true });
        };
        access.failure.take().map_or(access.writes.ok_or(DatabaseFault::Unavailable), Err)
    }
}

impl Channels {
    pub(super) fn new(caller: Caller) -> Self {
        let now = Instant::now();
        Self {
            wake_at: now + caller.tenant.node.settings.timings.no_channel,
            caller,
            by_topic: HashMap::new(),
            waits: Waits::default(),
            rejoins: Rejoins::default(),
            empty_since: now,
        }
    }

    /// Goes on with whatever has finished waiting.
    pub(super) fn poll_waits(&mut self, cx: &mut Context<'_>) {
        while let Some(continuation) = self.waits.poll_finished(cx) {
            continuation(self);
        }
    }

    pub(super) fn principal(&self, channel: &Channel) -> Principal {
        self.caller.principal(&channel.channel_id, &channel.token)
    }

    pub(super) fn wake_by(&mut self, deadline: Instant) {
        self.wake_at = self.wake_at.min(deadline);
    }

    /// The channel at `channel_id`, unless it has gone or been replaced since.
    pub(super) fn at(&mut self, channel_id: &Arc<ChannelId>) -> Option<&mut Channel> {
        self.by_topic
            .get_mut(&channel_id.topic.path)
            .map(Box::as_mut)
            .filter(|channel| Arc::ptr_eq(&channel.channel_id, channel_id))
    }

    /// Drops a channel without a word, and for good.
    pub(super) fn leave(&mut self, topic: &str) -> Option<Arc<ChannelId>> {
        let channel_id = self.remove(topic)?.channel_id;
        self.caller.tenant.hub.leave(self.caller.joined(&channel_id));
        Some(channel_id)
    }

    /// Drops a channel without a word, for a new join of its topic. It stays if that `resumes` it.
    pub(super) fn replace(
        &mut self,
        topic: &str,
        resumes: Option<ResumeKey>,
    ) -> Option<Arc<ChannelId>> {
        let mut channel = self.remove(topic)?;
        channel.resumable.take_if(|it| Some(it.claim.key) != resumes);
        self.caller.tenant.hub.leave(self.caller.joined(&channel.channel_id));
        Some(self.detach(*channel))
    }

    fn remove(&mut self, topic: &str) -> Option<Box<Channel>> {
        let channel = self.by_topic.remove(topic)?;
        self.waits.handle_channel_end(topic);
        self.empty_since = Instant::now();
        Some(channel)
    }

    /// Lets a resumable channel go on without this socket. Any other ends.
    fn detach(&self, channel: Channel) -> Arc<ChannelId> {
        let Channel { channel_id, token, held_topic, access, changes, resumable, .. } = channel;
        if let Some((resumable, held_topic)) = resumable.zip(held_topic) {
            let (headers, reads) = (self.caller.headers.clone(), access.map(|access| access.reads));
            let (topic, user) =
                (channel_id.topic.clone(), User { token: token.text, headers, reads });
            let subscribed = Subscribed { topic, user, held_topic, watch: changes };
            self.caller.tenant.resumables.detach(*resumable, subscribed);
        }
        channel_id
    }

    /// Drops a channel for a cause that will not pass. Its client gives it up.
    pub(super) fn end(&mut self, topic: &str, code: &'static str, message: &str) {
        if let Some(channel_id) = self.leave(topic) {
            self.caller.tenant.usage.add_error(code);
            self.caller.send(channel_id.end(message));
        }
    }

    /// Drops a channel for a cause that can pass. Its client rejoins.
    pub(super) fn interrupt(&mut self, topic: &str, cause: Interruption) {
        if let Some(channel_id) = self.forget_interrupted(topic, cause) {
            self.caller.tenant.hub.interrupt(self.caller.joined(&channel_id), cause);
        }
    }

    pub(super) fn forget_interrupted(
        &mut self,
        topic: &str,
        cause: Interruption,
    ) -> Option<Arc<ChannelId>> {
        let channel = self.remove(topic)?;
        let channel_id =
            if cause.allows_resuming() { self.detach(*channel) } else { channel.channel_id };
        let deadline = Instant::now() + self.caller.tenant.node.settings.timings.rejoin;
        self.caller.tenant.usage.add_error(cause.code());
        if cause.is_lateness() && !self.caller.client.rejoins_on_error() {
            *self.caller.tenant.joined_late_at.lock() = Some(Instant::now());
        }
        self.rejoins.expect(channel_id.topic.path.clone(), cause, deadline);
        self.wake_by(deadline);
        Some(channel_id)
    }

    /// For a push to a topic that has no channel.
    pub(super) fn refuse_unmatched(&self, inbound: &Inbound) {
        // It could not know of the interruption, and an error would keep it from seeing the close.
        if self.caller.client.freezes_on_error() && self.rejoins.awaits(&inbound.topic) {
            return;
        }
        self.caller.refuse_unmatched(inbound);
    }

    pub(super) fn insert(&mut self, channel: Box<Channel>) {
        self.rejoins.handle_joined(&channel.channel_id.topic.path);
        self.wake_by(channel.token.recheck_at);
        self.by_topic.insert(channel.channel_id.topic.path.clone(), channel);
    }

    pub(super) fn is_user(&self, sub: &str) -> bool {
        self.users().any(|(found, _)| found == Some(sub))
    }

    pub(super) fn has_revoked_token(&self) -> bool {
        let config = self.caller.tenant.config();
        self.users().any(|(sub, issued_at)| config.is_revoked(sub, issued_at))
    }

    /// The `sub` of each token in use, and when it was issued.
    fn users(&self) -> impl Iterator<Item = (Option<&str>, Option<i64>)> {
        let tokens =
            self.by_topic.values().map(|channel| &channel.token).chain([&self.caller.token]);
        let joining = self.waits.joins().map(|join| (join.sub.as_deref(), join.issued_at));
        tokens.map(|token| (token.sub.as_deref(), token.issued_at)).chain(joining)
    }
}

impl Drop for Channels {
    fn drop(&mut self) {
        for channel in std::mem::take(&mut self.by_topic).into_values() {
            self.caller.tenant.hub.leave(self.caller.joined(&channel.channel_id));
            self.detach(*channel);
        }
        self.caller.tenant.remove_socket(self.caller.connection.id);
    }
}
