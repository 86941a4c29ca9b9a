//! What channels and HTTP routes ask of the tenant's database, wherever its worker runs.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use belfry_proto::connect_call::Call;
use belfry_proto::connect_client::ConnectClient;
use belfry_proto::{
    self as proto, ConnectCall, ConnectReply, DatabaseFault as Fault, Probe, StoredMessage,
};
use belfry_protocol::{Broadcast, Encoding, Replay, Topic};
use belfry_shared::grpc::MAX_MESSAGE_BYTES;
use belfry_shared::jwt::unix_now;
use belfry_shared::step_span;
use belfry_workers::Backoff;
use tokio::time::{Instant, timeout, timeout_at};
use tonic::Status;
use tracing::Instrument;

use super::Connect;
use crate::database_client::locator::ended;

/// For each call that waits, how much longer a retry may pause. Each retry dials the worker's node,
/// so a crowd that waits for a dead one would take a whole core.
const RETRY_SPREAD: Duration = Duration::from_millis(1);

/// Who asks for a private topic, as its policies see them.
pub(crate) struct Principal {
    pub(crate) connect: Arc<Connect>,
    /// Its socket or its request.
    pub(crate) client: u64,
    pub(crate) topic: Topic,
    /// JSON objects.
    pub(crate) claims: String,
    pub(crate) headers: String,
}

/// The newest stored broadcasts that a replay asks for.
#[derive(Default)]
pub(crate) struct Replayed {
    /// Oldest first.
    pub(crate) messages: Vec<StoredMessage>,
    pub(crate) has_earlier: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Reads {
    pub(crate) broadcast: bool,
    /// `None` while it has not been asked.
    pub(crate) presence: Option<bool>,
}

#[derive(Clone, Copy)]
pub(crate) struct Writes {
    pub(crate) broadcast: bool,
    pub(crate) presence: bool,
}

impl Reads {
    pub(crate) fn any(self) -> bool {
        self.broadcast || self.presence == Some(true)
    }
}

impl Principal {
    pub(crate) async fn reads(&self, with_presence: bool) -> Result<Reads, Fault> {
        Ok(if with_presence {
            let [broadcast, presence] = self.probe(false, ["broadcast", "presence"]).await?;
            Reads { broadcast, presence: Some(presence) }
        } else {
            let [broadcast] = self.probe(false, ["broadcast"]).await?;
            Reads { broadcast, presence: None }
        })
    }

    pub(crate) async fn reads_presence(&self) -> Result<bool, Fault> {
        self.probe(false, ["presence"]).await.map(|[granted]| granted)
    }

    pub(crate) async fn writes(&self) -> Result<Writes, Fault> {
        let [broadcast, presence] = self.probe(true, ["broadcast", "presence"]).await?;
        Ok(Writes { broadcast, presence })
    }

    pub(crate) async fn writes_broadcast(&self) -> Result<bool, Fault> {
        self.probe(true, ["broadcast"]).await.map(|[granted]| granted)
    }

    /// `None` if the message `before` is not stored.
    pub(crate) async fn replay(
        &self,
        Replay { since_ms, limit, before }: Replay,
    ) -> Result<Option<Replayed>, Fault> {
        let (topic, is_paged) = (self.topic.name().into(), before.is_some());
        let limit = limit.min(self.connect.tenant.settings.read().replay_messages() as i64);
        let replay = proto::Replay { topic, since_ms, limit: limit + 1, before };
        let reply = self.connect.call(self.client, Call::Replay(replay)).await?;
        if is_paged && !reply.is_paged {
            // A worker of the release before has given the newest instead.
            return Err(Fault::Unavailable);
        }
        let mut messages = reply.messages;
        let extra = messages.drain(..messages.len().saturating_sub(limit as usize)).count();
        Ok((!reply.lacks_before).then_some(Replayed { messages, has_earlier: extra > 0 }))
    }

    /// Keeps a framed broadcast for replay under `id`. False if the policies refuse that.
    pub(crate) async fn store(
        &self,
        id: &str,
        broadcast: Broadcast,
        ttl_seconds: i64,
    ) -> Result<bool, Fault> {
        let Broadcast::Framed { event, encoding, payload, .. } = broadcast else {
            return Ok(false);
        };
        let inserted_at_micros = unix_now().as_micros() as i64;
        if self.probe(true, ["persistence"]).await? == [false] {
            return Ok(false);
        }
        let message = Some(StoredMessage {
            id: id.into(),
            event: event.into(),
            is_json: encoding == Encoding::Json,
            payload,
            is_from_sql: false,
        });
        let store = proto::Store {
            topic: self.topic.name().into(),
            message,
            inserted_at_micros,
            ttl_seconds,
        };
        self.connect.call(self.client, Call::Store(store)).await.map(|_| true)
    }

    async fn probe<const N: usize>(
        &self,
        is_write: bool,
        extensions: [&str; N],
    ) -> Result<[bool; N], Fault> {
        let (topic, claims, headers) =
            (self.topic.name().into(), self.claims.clone(), self.headers.clone());
        let probe = Probe {
            topic,
            claims,
            headers,
            is_write,
            extensions: extensions.map(String::from).into(),
        };
        self.connect
            .call(self.client, Call::Probe(probe))
            .await?
            .granted
            .try_into()
            .map_err(|_| Fault::Unavailable)
    }
}

/// Counts one call for as long as it lasts.
struct Counted<'a>(&'a AtomicUsize);

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Connect {
    pub(super) async fn public_topics(&self) -> Result<Vec<String>, Fault> {
        Ok(self.call(0, Call::PublicTopics(proto::PublicTopics {})).await?.topics)
    }

    pub(in crate::database_client) async fn access_version(&self) -> Result<String, Fault> {
        Ok(self.call(0, Call::AccessVersion(proto::AccessVersion {})).await?.access_version)
    }

    /// Gives the replies to the first few of `probes`.
    pub(in crate::database_client) async fn review(
        &self,
        probes: Vec<Probe>,
        is_paced: bool,
    ) -> Result<Vec<ConnectReply>, Fault> {
        Ok(self.call(0, Call::Review(proto::Review { probes, is_paced })).await?.replies)
    }

    /// Waits for the worker to be placed, and tries again if it moves. Every call can be repeated.
    async fn call(&self, client: u64, call: Call) -> Result<ConnectReply, Fault> {
        let time_limit = self.tenant.host.timings.database_call;
        let deadline = Instant::now() + time_limit;
        self.calls.fetch_add(1, Ordering::Relaxed);
        let _counted = Counted(&self.calls);
        let mut if_late = Fault::Initializing;
        let attempts = async {
            let (mut placement, mut backoff) = (self.locator.placement(), Backoff::default());
            loop {
                self.note_demand();
                let placed =
                    placement.wait_for(|now| now.worker.is_some() || now.database.is_none());
                let worker =
                    placed.await.ok().and_then(|now| now.database.as_ref().and(now.worker));
                let worker = worker.ok_or(Fault::Unavailable)?;
                if_late = if worker.is_ready { Fault::NodeTimeout } else { Fault::Initializing };
                let reply = tokio::select! {
                    biased;
                    reply = self.call_once(worker, client, call.clone()) => reply,
                    _ = placement.wait_for(|now| now.has_moved_from(worker.epoch)) => continue,
                };
                match reply {
                    Ok(reply) if reply.fault.is_some() => return Err(reply.fault()),
                    Ok(reply) => return Ok(reply),
                    Err(cause) => self.locator.log_failure(&cause),
                }
                let spread = RETRY_SPREAD * self.calls.load(Ordering::Relaxed) as u32;
                let pause = backoff.lengthen() + spread.min(time_limit / 2).mul_f64(rand::random());
                // A worker that has moved, or has become ready, is tried at once.
                let _ = timeout(pause, placement.wait_for(|now| now.worker != Some(worker))).await;
            }
        };
        let attempts = attempts.instrument(step_span!("call the worker"));
        timeout_at(deadline, attempts).await.unwrap_or(Err(if_late))
    }

    async fn call_once(
        &self,
        worker: proto::Worker,
        client: u64,
        call: Call,
    ) -> Result<ConnectReply, Status> {
        if let Some(local) = self.locator.local.connect.at(worker.epoch) {
            return local.call(call, client).await.ok_or_else(ended);
        }
        let remote = ConnectClient::new(self.locator.channel_to(worker.node)?);
        let (tenant, epoch) = (self.tenant.id.to_string(), worker.epoch);
        let request = ConnectCall { tenant, epoch, call: Some(call), client };
        Ok(remote.max_decoding_message_size(MAX_MESSAGE_BYTES).call(request).await?.into_inner())
    }
}
