//! A channel's Postgres Changes: the join's wait for them, and what a new token means for them.
//!
//! Apps refetch when a join is answered. If the answer came before the changes flowed, the channel
//! is interrupted once they do,
//! and its subscription is kept so that the rejoin need not wait again.

use std::sync::Arc;
use std::time::Duration;

use belfry_fanout::JoinedChannel;
use belfry_proto::DatabaseFault;
use belfry_protocol::{
    Bindings, ChannelId, Client, Interruption, Refusal, lasting_claims, retry_words,
};
use belfry_shared::jwt::claims_json;
use belfry_shared::timings::Timings;
use tokio::sync::watch;
use tokio::time::{Instant, timeout, timeout_at};

use crate::database_client::{Progress, Watch};
use crate::session::channels::Channels;
use crate::session::rejoins::RejoinState;
use crate::session::waits::Purpose;
use crate::tenant::Tenant;

/// What a join asks of Postgres Changes.
pub(super) struct ChangesOptions {
    pub(super) bindings: Arc<Bindings>,
    pub(super) claims: String,
    /// `postgres_changes_options`: the join fails rather than be answered early.
    pub(super) wait: Option<Duration>,
    /// When the join came, and when its answer is due.
    pub(super) asked_at: Instant,
    pub(super) answer_by: Instant,
    /// From the channel that was interrupted.
    pub(super) kept: Option<Watch>,
}

pub(super) struct Subscribed {
    pub(super) watch: Watch,
    pub(super) is_late: bool,
}

impl ChangesOptions {
    pub(super) async fn subscribe(
        self,
        tenant: &Arc<Tenant>,
        subscription: JoinedChannel,
    ) -> Result<Subscribed, Refusal> {
        let deadline = self.deadline(&tenant.node.settings.timings);
        let Self { bindings, claims, wait, kept, .. } = self;
        let kept = kept.and_then(|kept| kept.move_to(&subscription, &bindings, &claims));
        let watch = kept.unwrap_or_else(|| tenant.changes.watch(subscription, bindings, claims));
        match (timeout_at(deadline, until(watch.progress.clone(), is_reported)).await, wait) {
            (Ok(Some(Progress::Reported { first_error: Some(error), .. })), Some(_)) => {
                Err(Refusal::BadBinding(error))
            }
            (Err(_), Some(wait)) => Err(Refusal::SubscribeTimeout(wait)),
            (reported, _) => {
                Ok(Subscribed { is_late: reported.is_err() && watch.hold_for_rejoin(), watch })
            }
        }
    }

    /// For the report, if the wait begins now. The join is then answered without it, or refused.
    fn deadline(&self, timings: &Timings) -> Instant {
        if let Some(wait) = self.wait {
            return self.answer_by.min(self.asked_at + wait);
        }
        // A replay or a rewind comes after it.
        let latest = self.answer_by.min(self.asked_at + timings.join * 7 / 8);
        // From now, or a join whose policy check had to queue would be late without waiting.
        latest.min(Instant::now() + timings.subscribe_wait)
    }
}

/// For a join that was answered early: says so if there is a fault, and then awaits the report.
pub(super) fn await_late_changes(
    channels: &mut Channels,
    channel_id: Arc<ChannelId>,
    progress: watch::Receiver<Progress>,
) {
    let topic = channel_id.topic.path.clone();
    let has_news = until(progress.clone(), |progress| *progress != Progress::Waiting);
    let news = timeout(channels.caller.tenant.node.settings.timings.stream_silent, has_news);
    channels.waits.add(&topic.clone(), Purpose::Notice, news, move |channels, news| {
        if let Some(Progress::Failing(fault)) =
            news.unwrap_or(Some(Progress::Failing(DatabaseFault::Initializing)))
        {
            channels.caller.send(match channel_id.client {
                Client::Kotlin | Client::CSharp => channel_id.warning(&retry_words(fault)),
                _ => channel_id.changes_notice(Err(&retry_words(fault))),
            });
        }
        channels.waits.add(
            &topic.clone(),
            Purpose::Notice,
            until(progress, is_reported),
            move |channels, report| {
                if let Some(Progress::Reported { serves_any: true, .. }) = report {
                    let Some(channel) = channels.at(&channel_id) else { return };
                    let kept =
                        RejoinState { watch: channel.changes.take(), reads: channel.reads() };
                    channels.interrupt(&topic, Interruption::ChangesLate);
                    channels.rejoins.keep(&topic, kept);
                }
            },
        );
    });
}

/// After the channel's token has replaced `old`.
pub(super) fn renew_changes(channels: &mut Channels, topic: &str, old: &str) {
    let Some(channel) = channels.by_topic.get_mut(topic) else { return };
    let Some(watch) = &channel.changes else { return };
    let [old, new] = [old, &channel.token.text].map(|token| claims_json(token).unwrap_or_default());
    if watch.bindings.has_snapshot() && lasting_claims(&old) != lasting_claims(&new) {
        channels.interrupt(topic, Interruption::SnapshotOutdated);
    } else {
        watch.renew(new);
    }
}

fn is_reported(progress: &Progress) -> bool {
    matches!(progress, Progress::Reported { .. })
}

/// `None` if the subscription has ended, which the hub tells its channel.
async fn until(
    mut progress: watch::Receiver<Progress>,
    holds: fn(&Progress) -> bool,
) -> Option<Progress> {
    progress.wait_for(holds).await.ok().map(|progress| progress.clone())
}
