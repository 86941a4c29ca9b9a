//! A socket's channels: what each message from its client means.
//!
//! A [`Session`] does no I/O. It is given messages, notices and the time, and speaks to the hub. A
//! socket has at most one channel per topic, and nothing for a channel precedes its join's reply.

mod broadcast;
mod changes;
mod join;
mod muted;
mod opening;
mod presence;
mod private;
mod rate;
mod rejoins;
mod token;
mod waits;

use std::collections::HashMap;
use std::sync::Arc;
use std::task::{Context, Poll};

use belfry_accounting::{Charge, ConnectionPermit, Count};
use belfry_fanout::{Connection, JoinedChannel, Notice, Source};
use belfry_proto::DatabaseFault;
use belfry_protocol::decoder::Message;
use belfry_protocol::{
    ChannelId, Client, Close, Format, Inbound, Interruption, Push, Ref, Refusal, Reply,
};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::time::Instant;

use crate::database_client::Watch;
use crate::tenant::Tenant;
use presence::Tracking;
use private::Access;
use rate::FixedWindow;
use rejoins::Rejoins;
use waits::Waits;

pub(crate) use token::Token;

/// An error closes the socket.
type Flow = Result<(), Close>;

/// What a socket's handshake has brought.
pub(crate) struct Greeting {
    pub(crate) client: Client,
    pub(crate) format: Format,
    pub(crate) token: Token,
    pub(crate) headers: Option<Box<str>>,
}

pub(crate) struct Session {
    pub(crate) tenant: Arc<Tenant>,
    pub(crate) connection: Arc<Connection>,
    client: Client,
    format: Format,
    /// The handshake's. It stands in for joins that bring none, and the socket outlives it.
    token: Token,
    /// The handshake's `x-` headers as JSON, for private channels' policies.
    headers: Option<Box<str>>,
    permit: Option<ConnectionPermit>,
    channels: HashMap<Arc<str>, Box<Channel>>,
    waits: Waits,
    rejoins: Rejoins,
    own_events: FixedWindow,
    /// When the last channel went, or the socket opened.
    empty_since: Instant,
    /// No timeout comes before this.
    wake_at: Instant,
    /// The socket is not read until this is done.
    pause: Option<BoxFuture<'static, ()>>,
}

struct Channel {
    channel_id: Arc<ChannelId>,
    token: Token,
    hears_self: bool,
    wants_acks: bool,
    has_broadcast: bool,
    /// For its name, its token and its bindings.
    charge: Charge,
    tracking: Tracking,
    /// `None` on a public channel, and on a muted one.
    access: Option<Access>,
    /// Why a private channel's access is not known. It then gets nothing, and sends nothing.
    muted_by: Option<DatabaseFault>,
    changes: Option<Watch>,
}

impl Session {
    pub(crate) fn new(
        tenant: Arc<Tenant>,
        connection: Arc<Connection>,
        greeting: Greeting,
    ) -> Self {
        let Greeting { client, format, token, headers } = greeting;
        let now = Instant::now();
        Self {
            wake_at: now + tenant.node.settings.timings.no_channel,
            tenant,
            connection,
            client,
            format,
            token,
            headers,
            permit: None,
            channels: HashMap::new(),
            waits: Waits::default(),
            rejoins: Rejoins::default(),
            own_events: FixedWindow::default(),
            empty_since: now,
            pause: None,
        }
    }

    pub(crate) fn handle_message(&mut self, message: Message) -> Flow {
        let inbound = match message {
            Message::Text(text) => Inbound::from_text(self.format, text),
            Message::Binary(bytes) => Inbound::from_binary(self.format, bytes),
        };
        match inbound {
            None => self.tenant.usage.add(Count::MalformedMessages, 1),
            Some(inbound) if self.waits.defer(&inbound.topic, message) => {}
            Some(inbound) if self.drop_if_muted(&inbound) => {}
            Some(inbound) if self.start_key_fetch(&inbound) || self.start_write_check(&inbound) => {
                self.waits.defer(&inbound.topic, message);
            }
            Some(inbound) => self.dispatch(&inbound)?,
        }
        if self.pause.is_none() && !self.tenant.hub.has_capacity(Source::Control) {
            let hub = self.tenant.hub.clone();
            self.pause = Some(async move { hub.room(Source::Control).await }.boxed());
        }
        Ok(())
    }

    fn dispatch(&mut self, inbound: &Inbound) -> Flow {
        let Push::Event { event, payload } = &inbound.push else {
            self.handle_broadcast(inbound);
            return Ok(());
        };
        match &**event {
            "broadcast" => self.handle_broadcast(inbound),
            "heartbeat" if inbound.topic == "phoenix" => {
                self.connection.outbox.send_urgent(self.bare_reply(inbound, Reply::Ok));
            }
            "phx_join" => return self.handle_join(inbound, payload),
            "phx_leave" => self.handle_leave(inbound),
            _ if !self.channels.contains_key(&*inbound.topic) => self.refuse_unmatched(inbound),
            "presence" => self.handle_presence(inbound, payload),
            "access_token" => self.handle_new_token(&inbound.topic, payload),
            _ => {}
        }
        Ok(())
    }

    fn handle_leave(&mut self, inbound: &Inbound) {
        self.rejoins.handle_answer(&inbound.topic);
        let (join_ref, reference) = (inbound.join_ref.to_ref(), inbound.reference.to_ref());
        let Some(Channel { channel_id, .. }) = self.channels.get(&*inbound.topic).map(Box::as_ref)
        else {
            return self.send(Reply::Ok.frame(
                self.format,
                [&join_ref, &reference],
                &inbound.topic,
            ));
        };
        // A leave that names another join is a late one for a channel that was replaced.
        if join_ref.is_null() || channel_id.join_ref.is_null() || join_ref == channel_id.join_ref {
            let farewell = [channel_id.reply(&reference, Reply::Ok), channel_id.close()].concat();
            self.leave(&inbound.topic);
            self.send(farewell);
        }
    }

    pub(crate) fn handle_notice(&mut self, notice: Notice) -> Flow {
        match notice {
            Notice::Interrupted(channel_id, cause) => {
                if self.channel_at(&channel_id).is_some() {
                    self.forget_interrupted(&channel_id.topic.path, cause);
                }
                if channel_id.client.rejoins_on_error() { Ok(()) } else { Err(Close::Interrupted) }
            }
            Notice::Stalled(channel_id, cause) => {
                self.interrupt_when_database_is_back(channel_id, cause);
                Ok(())
            }
            Notice::HubFailed => Err(Close::Failed),
            Notice::DisconnectUser(sub) if !self.is_user(&sub) => Ok(()),
            Notice::Disconnect | Notice::DisconnectUser(_) => {
                self.channels
                    .values()
                    .for_each(|channel| self.send(channel.channel_id.disconnect_notice()));
                Err(Close::Disconnected)
            }
            Notice::OverRate => {
                self.interrupt_senders_over_rate();
                Ok(())
            }
            Notice::Restart => Err(Close::Restarting),
        }
    }

    /// Moves on whatever the session waits for. Ready when it can take another message.
    pub(crate) fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Flow> {
        loop {
            self.poll_waits(cx);
            if let Some(pause) = &mut self.pause {
                std::task::ready!(pause.poll_unpin(cx));
                self.pause = None;
            }
            match self.waits.next_deferred() {
                Some(deferred) => self.handle_message(deferred.as_message())?,
                None if self.waits.is_congested() => return Poll::Pending,
                None => return Poll::Ready(Ok(())),
            }
        }
    }

    /// Of messages that wait for their topic.
    pub(crate) fn deferred_bytes(&self) -> usize {
        self.waits.deferred_bytes()
    }

    pub(crate) fn is_paused(&self) -> bool {
        self.pause.is_some() || self.waits.is_congested()
    }

    pub(crate) fn wake_at(&self) -> Instant {
        self.wake_at
    }

    pub(crate) fn handle_timeout(&mut self, now: Instant) -> Flow {
        self.recheck_tokens(now);
        let no_channel = self.tenant.node.settings.timings.no_channel;
        let is_empty = self.channels.is_empty() && self.waits.joins().next().is_none();
        let swept_at = if is_empty { self.empty_since } else { now } + no_channel;
        let rejoin_by = self.rejoins.deadline();
        if rejoin_by.is_some_and(|deadline| deadline <= now) {
            return Err(Close::NoRejoin);
        } else if swept_at <= now {
            return Err(Close::NoChannel);
        }
        let token_checks = self.channels.values().map(|channel| channel.token.recheck_at);
        self.wake_at = token_checks.chain(rejoin_by).fold(swept_at, Instant::min);
        Ok(())
    }

    fn wake_by(&mut self, deadline: Instant) {
        self.wake_at = self.wake_at.min(deadline);
    }

    fn send(&self, frames: Vec<u8>) {
        self.tenant.hub.send(&self.connection, frames);
    }

    fn bare_reply(&self, to: &Inbound, reply: Reply) -> Vec<u8> {
        reply.frame(self.format, [Ref::NULL, &to.reference.to_ref()], &to.topic)
    }

    fn refuse_unmatched(&self, inbound: &Inbound) {
        self.send(self.bare_reply(inbound, Reply::Reason(&Refusal::UnmatchedTopic.to_string())));
    }

    /// The channel at `channel_id`, unless it has gone or been replaced since.
    fn channel_at(&mut self, channel_id: &Arc<ChannelId>) -> Option<&mut Channel> {
        self.channels
            .get_mut(&channel_id.topic.path)
            .map(Box::as_mut)
            .filter(|channel| Arc::ptr_eq(&channel.channel_id, channel_id))
    }

    fn subscription(&self, channel_id: &Arc<ChannelId>) -> JoinedChannel {
        JoinedChannel { connection: self.connection.clone(), channel_id: channel_id.clone() }
    }

    fn forget(&mut self, topic: &str) -> Option<Arc<ChannelId>> {
        let channel = self.channels.remove(topic)?;
        self.waits.cancel_notices(topic);
        self.empty_since = Instant::now();
        Some(channel.channel_id)
    }

    /// Drops a channel without a word.
    fn leave(&mut self, topic: &str) -> Option<Arc<ChannelId>> {
        let channel_id = self.forget(topic)?;
        self.tenant.hub.leave(self.subscription(&channel_id));
        Some(channel_id)
    }

    /// Drops a channel for a cause that will not pass. Its client gives it up.
    fn end(&mut self, topic: &str, code: &'static str, message: &str) {
        if let Some(channel_id) = self.leave(topic) {
            self.tenant.usage.add_error(code);
            self.send(channel_id.end(message));
        }
    }

    /// Drops a channel for a cause that can pass. Its client rejoins.
    fn interrupt(&mut self, topic: &str, cause: Interruption) {
        if let Some(channel_id) = self.forget_interrupted(topic, cause) {
            self.tenant.hub.interrupt(self.subscription(&channel_id), cause);
        }
    }

    fn forget_interrupted(&mut self, topic: &str, cause: Interruption) -> Option<Arc<ChannelId>> {
        let channel_id = self.forget(topic)?;
        let deadline = Instant::now() + self.tenant.node.settings.timings.rejoin;
        self.tenant.usage.add_error(cause.code());
        if cause.is_lateness() && !self.client.rejoins_on_error() {
            *self.tenant.joined_late_at.lock() = Some(Instant::now());
        }
        self.rejoins.expect(channel_id.topic.path.clone(), cause, deadline);
        self.wake_by(deadline);
        Some(channel_id)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        for channel in self.channels.values() {
            self.tenant.hub.leave(self.subscription(&channel.channel_id));
        }
        self.tenant.remove_socket(self.connection.id);
    }
}
