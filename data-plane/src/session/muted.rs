//! Channels that wait for the database, because their client would not survive a refusal.
//!
//! A private join that cannot be checked is answered, but muted. Once the policies can be asked, the
//! channel is interrupted, and its rejoin is checked like any other.

use std::sync::Arc;
use std::time::Duration;

use belfry_accounting::Count;
use belfry_fanout::{Answer, Grant};
use belfry_proto::DatabaseFault;
use belfry_protocol::{
    Bindings, BroadcastFault, ChannelId, Inbound, Interruption, Push, Reply, mute_words,
};
use tokio::time::{Instant, sleep, timeout};

use super::rejoins::Kept;
use super::waits::Purpose;
use super::{Channel, Session};
use crate::database_client::{Principal, Reads};

/// Between two checks, on average. One that ran out of time is followed by as long a pause.
const PAUSE: Duration = Duration::from_millis(500);

/// Each of these checks reaches the database, and a policy may stay broken for long.
const PAUSE_WHILE_BROKEN: Duration = Duration::from_secs(3);

impl Session {
    pub(super) fn accept_muted(
        &mut self,
        mut channel: Box<Channel>,
        bindings: &Bindings,
        with_presence: bool,
        fault: DatabaseFault,
    ) {
        let channel_id = channel.channel_id.clone();
        let frames = [
            channel_id.join_reply(Reply::Joined(bindings)),
            channel_id.warning(&mute_words(fault)),
        ];
        let grant = Grant { broadcasts: false, presence: None };
        self.tenant.hub.listen(self.subscription(&channel_id), false);
        self.tenant.hub.release(
            self.subscription(&channel_id),
            Answer { frames: frames.concat(), grant, replayed: Vec::new() },
        );
        self.tenant.usage.add(Count::MutedJoins, 1);
        channel.muted_by = Some(fault);
        self.insert(channel);
        self.check_muted(channel_id, with_presence);
    }

    fn check_muted(&mut self, channel_id: Arc<ChannelId>, with_presence: bool) {
        let Some(channel) = self.channels.get(&channel_id.topic.path) else { return };
        let (principal, token) = (self.principal(channel), channel.token.text.clone());
        let (topic, checking) = (
            channel_id.topic.path.clone(),
            until_checked(
                principal,
                with_presence,
                self.tenant.node.settings.timings.public_stream_wait,
            ),
        );
        self.wait(&topic.clone(), Purpose::Notice, checking, move |session, reads| {
            let Some(channel) = session.channel_at(&channel_id) else { return };
            match reads.filter(|reads| reads.any()) {
                _ if channel.token.text != token => session.check_muted(channel_id, with_presence),
                Some(reads) => {
                    session.interrupt(&topic, Interruption::Unmuted);
                    session.rejoins.keep(&topic, Kept { watch: None, reads: Some((token, reads)) });
                }
                None => session.end_unauthorized(&channel_id, "You do not have permissions"),
            }
        });
    }

    /// True for a broadcast or a presence event on a muted channel, which goes nowhere.
    pub(super) fn drop_if_muted(&mut self, inbound: &Inbound) -> bool {
        let Some(channel) = self.channels.get(&*inbound.topic) else { return false };
        let Some(fault) = channel.muted_by else { return false };
        let reply = match &inbound.push {
            Push::Event { event, .. } if event == "presence" => Some(Reply::Error),
            Push::Event { event, .. } if event != "broadcast" => return false,
            _ => {
                self.tenant.usage.add(Count::DroppedBroadcasts, 1);
                channel.wants_acks.then(|| Reply::Code(BroadcastFault::Database(fault).code()))
            }
        };
        if let Some(reply) = reply.filter(|_| !self.client.freezes_on_error()) {
            self.send(channel.channel_id.reply(&inbound.reference.to_ref(), reply));
        }
        true
    }

    pub(super) fn interrupt_when_database_is_back(
        &mut self,
        channel_id: Arc<ChannelId>,
        cause: Interruption,
    ) {
        if self.channel_at(&channel_id).is_none() {
            return;
        }
        let topic = channel_id.topic.path.clone();
        let principal = self.principal(&self.channels[&topic]);
        let answering = async move {
            while let Err(fault) = Box::pin(principal.reads(false)).await
                && !matches!(
                    fault,
                    DatabaseFault::Policy | DatabaseFault::BrokenPolicy | DatabaseFault::Canceled
                )
                && principal.connect.has_database()
            {
                pause().await;
            }
        };
        self.wait(&topic.clone(), Purpose::Notice, answering, move |session, ()| {
            session.interrupt(&topic, cause);
        });
    }
}

/// `None` if the policies refuse by raising an error.
async fn until_checked(
    principal: Principal,
    with_presence: bool,
    stream_wait: Duration,
) -> Option<Reads> {
    let connect = &principal.connect;
    loop {
        let asked_at = Instant::now();
        match Box::pin(principal.reads(with_presence)).await {
            Ok(reads) => {
                // Or the rejoin would be interrupted once more.
                let _ = timeout(stream_wait, connect.stream_live()).await;
                return Some(reads);
            }
            Err(DatabaseFault::Policy) => return None,
            Err(_) if !connect.has_database() => return None,
            Err(DatabaseFault::Canceled) => sleep(asked_at.elapsed().max(PAUSE)).await,
            Err(DatabaseFault::BrokenPolicy) => sleep(PAUSE_WHILE_BROKEN).await,
            Err(_) => pause().await,
        }
    }
}

async fn pause() {
    sleep(PAUSE.mul_f64(0.5 + rand::random::<f64>())).await;
}
