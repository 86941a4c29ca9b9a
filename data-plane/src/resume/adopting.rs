//! Takes channels over from another node.
//!
//! This node first gets their topics itself. The other then catches up with every source, and gives
//! their histories. Those overlap with what has come here, and leave nothing out.

use std::sync::Arc;
use std::time::Duration;

use belfry_fanout::journal::Bodies;
use belfry_mesh::HeldTopic;
use belfry_proto::take_reply::Outcome;
use belfry_proto::{DetachedChannel, Position, ResetCause, TakeReply, TakeRequest, WantedChannel};
use belfry_protocol::{Cursor, ResumeKey, Topic};
use belfry_shared::jwt::claims_json;
use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use tokio::time::timeout;
use tonic::{Status, Streaming};

use super::detached::{self, Journaling, User};
use super::slots::Claim;
use super::{Resumable, Resumables, Subscribed};
use crate::database_client::{Progress, Reads};

/// A channel that moves on while all nodes are asked can be missed once.
const SEARCHES: usize = 2;

/// A channel whose topic this node gets already.
struct Expected {
    resumable: Resumable,
    topic: Topic,
    held_topic: HeldTopic,
}

struct Transfer {
    /// One for each channel that was asked for.
    channels: Vec<Result<Box<DetachedChannel>, ResetCause>>,
    /// While it is open, the worker keeps their changes.
    _stream: Streaming<TakeReply>,
}

impl Resumables {
    /// For a client that has come back. `last_node` is where it had its channel.
    pub(super) async fn fetch(
        &self,
        claim: Claim,
        topic: Topic,
        cursor: Cursor,
        last_node: u64,
    ) -> Result<(), ResetCause> {
        if self.heard_peers().is_empty() {
            return Err(ResetCause::Unknown);
        }
        let (expected, mut request) = self.expect(vec![(claim, topic)]).await;
        request.channels[0].cursor = Some(cursor.0);
        let searching = timeout(2 * self.step(), self.search(&request, last_node));
        let transfer = searching.await.unwrap_or(Err(ResetCause::Unreachable))?;
        self.receive(expected, transfer).await.pop().unwrap_or(Err(ResetCause::Unknown))
    }

    /// For a node that is stopping.
    pub(crate) async fn adopt(
        &self,
        node: u64,
        channels: Vec<WantedChannel>,
    ) -> Result<(), Status> {
        let claim = |WantedChannel { key, topic, .. }| {
            Some((self.slots.claim(ResumeKey::new(key)?)?, topic?.into()))
        };
        let claims: Vec<_> = channels.into_iter().filter_map(claim).collect();
        if !claims.is_empty() {
            let (expected, request) = self.expect(claims).await;
            let outcomes = self.receive(expected, self.ask(node, request).await?).await;
            // One that is unknown has been resumed meanwhile.
            let cause =
                outcomes.into_iter().filter_map(Result::err).find(|&it| it != ResetCause::Unknown);
            if let Some(cause) = cause.filter(|_| self.tenant.usage.is_due_to_log("adopt")) {
                tracing::warn!(tenant = %self.tenant.id, ?cause, "cannot adopt a stopping node's resumable channel");
            }
        }
        Ok(())
    }

    /// Gets the channels' topics from every source, as a join does.
    async fn expect(&self, claims: Vec<(Claim, Topic)>) -> (Vec<Expected>, TakeRequest) {
        let expect = |(claim, topic): (Claim, Topic)| {
            let journaling =
                Journaling::start(&self.hub, claim.key, topic.clone(), (Cursor::random(), true));
            let held_topic = self.tenant_mesh.hold(&topic);
            Expected { resumable: Resumable { journaling, claim }, topic, held_topic }
        };
        let (expected, connect): (Vec<_>, _) =
            (claims.into_iter().map(expect).collect(), &self.clients.connect);
        let streaming = async {
            connect.stream_started(self.step()).await;
            join_all(expected.iter().map(|it| connect.topic_streamed(&it.held_topic))).await;
        };
        let reaching = join_all(expected.iter().map(|it| it.held_topic.reachable()));
        tokio::join!(reaching, timeout(self.step(), streaming)).1.ok();
        expected.iter().for_each(|it| connect.note_join(&it.held_topic));

        let wanted = |it: &Expected| WantedChannel {
            key: it.resumable.claim.key.0.get(),
            topic: Some((&it.topic).into()),
            cursor: None,
        };
        let (tenant, channels) =
            (self.tenant.id.to_string(), expected.iter().map(wanted).collect());
        (expected, TakeRequest { tenant, channels, position: connect.position() })
    }

    /// For one channel. Asks `first`, and then every node.
    async fn search(&self, request: &TakeRequest, first: u64) -> Result<Transfer, ResetCause> {
        for round in 0..=SEARCHES {
            let nodes = self.heard_peers().into_iter().filter(|&node| round > 0 || node == first);
            let mut answers: FuturesUnordered<_> =
                nodes.map(|it| self.ask(it, request.clone())).collect();
            while let Some(answer) = answers.next().await {
                let is_known = |it: &Transfer| !matches!(it.channels[0], Err(ResetCause::Unknown));
                if let Some(transfer) = answer.ok().filter(is_known) {
                    return Ok(transfer);
                }
            }
        }
        Err(ResetCause::Unknown)
    }

    async fn ask(&self, node: u64, request: TakeRequest) -> Result<Transfer, Status> {
        let (count, mut channels) = (request.channels.len(), Vec::new());
        let mut stream = self.client_for(node)?.take(request).await?.into_inner();
        while channels.len() < count {
            channels.push(match stream.message().await?.and_then(|reply| reply.outcome) {
                Some(Outcome::Channel(channel)) => Ok(channel),
                Some(Outcome::Reset(cause)) => Err(cause.try_into().unwrap_or_default()),
                None => return Err(Status::aborted("the transfer has ended early")),
            });
        }
        Ok(Transfer { channels, _stream: stream })
    }

    /// Detaches the channels here, and says for each whether it could.
    async fn receive(
        &self,
        expected: Vec<Expected>,
        mut transfer: Transfer,
    ) -> Vec<Result<(), ResetCause>> {
        let (mut channels, mut bodies) =
            (std::mem::take(&mut transfer.channels), Bodies::default());
        let histories = channels.iter_mut().flatten().filter_map(|it| it.history.as_mut());
        histories.for_each(|history| bodies.take_from(history));
        let has_caught_up = match channels.iter().flatten().next() {
            Some(first) => {
                self.is_on_its_stream(first) && self.has_caught_up(self.database_end(first)).await
            }
            None => true,
        };
        let (bodies, mut reports, mut outcomes) = (Arc::new(bodies), Vec::new(), Vec::new());
        for (expected, channel) in expected.into_iter().zip(channels) {
            outcomes.push(match channel {
                Ok(_) if !has_caught_up => Err(ResetCause::Unreachable),
                Ok(channel) => {
                    reports.extend(self.detach_here(expected, *channel, bodies.clone()));
                    Ok(())
                }
                Err(cause) => Err(cause),
            });
        }
        let time_limit = self.step();
        self.tenant.host.tasks.spawn(async move {
            let is_reported = |progress: &Progress| matches!(progress, Progress::Reported { .. });
            let reporting =
                reports.iter_mut().map(async |it| it.wait_for(is_reported).await.is_ok());
            let _ = timeout(time_limit, join_all(reporting)).await;
            drop(transfer);
        });
        outcomes
    }

    /// After a failover, one node comes to the new timeline's stream before another.
    fn is_on_its_stream(&self, channel: &DetachedChannel) -> bool {
        let both = self.clients.connect.position().zip(channel.stream_id);
        both.is_none_or(|(own, stream_id)| own.stream_id == stream_id)
    }

    /// Just past the last of the database's broadcasts that the history covers.
    fn database_end(&self, channel: &DetachedChannel) -> Option<Position> {
        let own = self.clients.connect.position()?;
        let head = channel.history.as_ref()?.heads.iter().find(|it| it.origin == own.stream_id)?;
        Some(Position { lsn: head.number, index: head.index + 1, ..own })
    }

    /// Returns the progress of its subscription, if it has one.
    fn detach_here(
        &self,
        Expected { resumable, topic, held_topic }: Expected,
        channel: DetachedChannel,
        bodies: Arc<Bodies>,
    ) -> Option<tokio::sync::watch::Receiver<Progress>> {
        let DetachedChannel { token, headers, reads, remaining_ms, history, bindings, .. } =
            channel;
        let (key, history) = (resumable.claim.key, history.unwrap_or_default());
        self.hub.edit_journal(move |journal| journal.import(key, history, &bodies));
        let address = detached::address(key, topic.clone(), &self.tenant.budget);
        let watch = (!bindings.is_empty()).then(|| {
            self.clients.changes.adopt(
                address.clone(),
                bindings,
                claims_json(&token).unwrap_or_default(),
            )
        });
        let progress = watch.as_ref().map(|watch| watch.progress.clone());
        let reads =
            reads.first().map(|&broadcast| Reads { broadcast, presence: reads.get(1).copied() });
        let user = User { token: token.into(), headers: headers.map(Into::into), reads };
        // The join that has asked for it is to find it.
        let time = Duration::from_millis(remaining_ms).max(self.step());
        self.detach_to(address, resumable, Subscribed { topic, user, held_topic, watch }, time);
        progress
    }
}
