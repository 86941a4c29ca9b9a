//! Gives channels up to another node: one that asks for them, or any when this node stops.

use std::collections::HashSet;

use belfry_proto::take_reply::Outcome;
use belfry_proto::{
    AdoptRequest, DetachedChannel, ResetCause, TakeReply, TakeRequest, WantedChannel,
};
use belfry_protocol::{Cursor, ResumeKey};
use futures_util::future::join_all;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt, TryStreamExt};
use rand::seq::SliceRandom;
use tokio::time::{Instant, sleep, timeout};

use super::{Detached, Resumable, Resumables, Taken, rewind};

/// Of one request to adopt, and how many of those run at once.
const MAX_CHANNELS_PER_REQUEST: usize = 1000;
const CONCURRENT_REQUESTS: usize = 4;

/// Between two looks at whether a stopping node still has channels.
const POLL: std::time::Duration = std::time::Duration::from_millis(20);

/// A channel that is no longer subscribed here.
struct Leaving {
    key: ResumeKey,
    cursor: Option<Cursor>,
    channel: DetachedChannel,
}

impl Resumables {
    /// One reply for each channel. The stream then stays open, for as long as the caller needs it.
    pub(crate) async fn give(&self, request: TakeRequest) -> BoxStream<'static, TakeReply> {
        let under_way = self.giving.token();
        let mut taken = join_all(request.channels.iter().map(|it| self.take_wanted(it))).await;
        if taken.iter().any(Result::is_ok) {
            // Without the database's stream, the caller would start it later than this node's ends.
            let has_stream =
                request.position.is_some() || self.clients.connect.position().is_none();
            if !has_stream || !self.has_caught_up(request.position).await {
                taken = taken.into_iter().map(|it| it.and(Err(ResetCause::Unreachable))).collect();
            }
        }
        let (mut leaving, mut resumables, mut watches) = (Vec::new(), Vec::new(), Vec::new());
        for (taken, wanted) in taken.into_iter().zip(&request.channels) {
            leaving.push(taken.and_then(|taken| {
                let (claim, detached) = taken.into_parts();
                let (key, cursor, channel) =
                    (claim.key, wanted.cursor.map(Cursor), unsubscribe(&detached));
                let Detached { journaling, watch, held_topic, .. } = *detached;
                resumables.push((Resumable { journaling, claim }, held_topic));
                watches.extend(watch);
                Ok(Leaving { key, cursor, channel: channel? })
            }));
        }
        let replies = self.with_histories(leaving).await.into_iter().map(|outcome| {
            let outcome = outcome.map_or_else(
                |cause| Outcome::Reset(cause.into()),
                |it| Outcome::Channel(it.into()),
            );
            TakeReply { outcome: Some(outcome) }
        });
        let lingering = sleep(3 * self.step()).map(move |()| {
            drop((watches, under_way));
            stream::empty()
        });
        stream::iter(replies).chain(lingering.flatten_stream()).boxed()
    }

    /// For a node that is stopping, and has no sockets left. What no other node takes is lost.
    pub(crate) async fn hand_over(&self) {
        let rewindable = self.hub.with_journal(|journal| journal.all_rewindable()).await;
        for rewindable in rewind::in_parts(rewindable.unwrap_or_default()) {
            self.offer(AdoptRequest { rewindable, ..AdoptRequest::default() }).await;
        }
        while self.slots.len() > 0 {
            let mut channels = self.slots.settled();
            // A topic's messages then travel once for all its channels.
            channels.sort_by(|(_, one), (_, other)| one.cmp(other));
            let wanted = |(key, topic): &(ResumeKey, _)| WantedChannel {
                key: key.0.get(),
                topic: Some(belfry_proto::Topic::from(topic)),
                cursor: None,
            };
            let parts = channels.chunks(MAX_CHANNELS_PER_REQUEST);
            let parts: Vec<Vec<_>> = parts.map(|part| part.iter().map(wanted).collect()).collect();
            let offering = stream::iter(parts).map(Ok).try_for_each_concurrent(
                CONCURRENT_REQUESTS,
                |channels| {
                    self.offer(AdoptRequest { channels, ..AdoptRequest::default() })
                        .map(|it| it.ok_or(()))
                },
            );
            if offering.await.is_err() {
                break;
            }
            sleep(POLL).await;
        }
        self.giving.close();
        self.giving.wait().await;
    }

    async fn take_wanted(&self, wanted: &WantedChannel) -> Result<Taken, ResetCause> {
        let (key, topic) =
            ResumeKey::new(wanted.key).zip(wanted.topic.clone()).ok_or(ResetCause::Unknown)?;
        self.take_here(key, &topic.into()).await
    }

    async fn with_histories(
        &self,
        leaving: Vec<Result<Leaving, ResetCause>>,
    ) -> Vec<Result<DetachedChannel, ResetCause>> {
        // Their last changes may still wait in the hub.
        let is_delivered = !leaving.iter().any(Result::is_ok)
            || timeout(self.step(), self.hub.delivered()).await.is_ok();
        let count = leaving.len();
        let exporting = self.hub.with_journal(move |journal| {
            let mut sent = HashSet::new();
            let export = |leaving: Result<Leaving, ResetCause>| {
                let Leaving { key, cursor, channel } = leaving?;
                if !is_delivered {
                    return Err(ResetCause::Unreachable);
                }
                Ok(DetachedChannel {
                    history: Some(journal.export(key, cursor, &mut sent)?),
                    ..channel
                })
            };
            leaving.into_iter().map(export).collect()
        });
        let mut channels: Vec<_> =
            exporting.await.unwrap_or_else(|| vec![Err(ResetCause::Gap); count]);
        let stream_id = self.clients.connect.position().map(|position| position.stream_id);
        channels.iter_mut().flatten().for_each(|channel| channel.stream_id = stream_id);
        channels
    }

    /// Tries the nodes that have the tenant's clients, and then the others. `None` if all refuse.
    async fn offer(&self, request: AdoptRequest) -> Option<()> {
        let (mut nodes, routes) = (self.heard_peers(), self.tenant.routes());
        nodes.shuffle(&mut rand::rng());
        nodes.sort_by_key(|node| !routes.contains(node));
        let (tenant, own) = (self.tenant.id.to_string(), self.mesh.own.incarnation);
        let request = AdoptRequest { tenant, node: own, ..request };
        for mut client in nodes.into_iter().filter_map(|node| self.client_for(node).ok()) {
            if client.adopt(request.clone()).await.is_ok() {
                return Some(());
            }
        }
        None
    }
}

/// Ends its Postgres Changes, and gives all of it but its history.
fn unsubscribe(detached: &Detached) -> Result<DetachedChannel, ResetCause> {
    let (user, now) = (&detached.user, Instant::now());
    let bindings = detached.watch.as_ref().map(|watch| watch.detach().ok_or(ResetCause::Gap));
    Ok(DetachedChannel {
        token: user.token.to_string(),
        headers: user.headers.as_deref().map(Into::into),
        reads: user
            .reads
            .iter()
            .flat_map(|it| [it.broadcast].into_iter().chain(it.presence))
            .collect(),
        remaining_ms: detached.expires_at.saturating_duration_since(now).as_millis() as u64,
        history: None,
        stream_id: None,
        bindings: bindings.transpose()?.unwrap_or_default(),
    })
}
