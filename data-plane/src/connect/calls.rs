//! What channels and HTTP routes ask of the tenant's database, wherever its worker runs.

use std::sync::Arc;
use std::time::Duration;

use belfry_proto::connect_call::Call;
use belfry_proto::connect_client::ConnectClient;
use belfry_proto::{
    self as proto, ConnectCall, ConnectReply, DatabaseFault as Fault, Probe, StoredMessage,
};
use belfry_shared::grpc::MAX_MESSAGE_BYTES;
use belfry_shared::jwt::unix_now;
use belfry_shared::step_span;
use tokio::time::{Instant, sleep, timeout_at};
use tracing::Instrument;

use crate::protocol::{Broadcast, Encoding, Replay, Topic};
use crate::tenant::Tenant;
use crate::worker::Backoff;

/// Between two tries at a worker that cannot be reached. A crowd may be trying, and a move ends it.
const MAX_PAUSE: Duration = Duration::from_secs(1);

/// Who asks for a private topic, as its policies see them.
pub(crate) struct Asker {
    pub(crate) tenant: Arc<Tenant>,
    /// Its socket or its request.
    pub(crate) client: u64,
    pub(crate) topic: Topic,
    /// JSON objects.
    pub(crate) claims: String,
    pub(crate) headers: String,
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

impl Asker {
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

    /// The newest stored broadcasts, oldest first.
    pub(crate) async fn replay(
        &self,
        Replay { since_ms, limit }: Replay,
    ) -> Result<Vec<StoredMessage>, Fault> {
        let replay = proto::Replay { topic: self.topic.name().into(), since_ms, limit };
        Ok(call(&self.tenant, self.client, Call::Replay(replay)).await?.messages)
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
        });
        let store = proto::Store {
            topic: self.topic.name().into(),
            message,
            inserted_at_micros,
            ttl_seconds,
        };
        call(&self.tenant, self.client, Call::Store(store)).await.map(|_| true)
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
        call(&self.tenant, self.client, Call::Probe(probe))
            .await?
            .granted
            .try_into()
            .map_err(|_| Fault::Unavailable)
    }
}

pub(super) async fn public_topics(tenant: &Tenant) -> Result<Vec<String>, Fault> {
    Ok(call(tenant, 0, Call::PublicTopics(proto::PublicTopics {})).await?.topics)
}

/// Waits for the worker to be placed, and tries again if it moves. Every call can be repeated.
async fn call(tenant: &Tenant, client: u64, call: Call) -> Result<ConnectReply, Fault> {
    let (connect, node) = (&tenant.connect, &tenant.node);
    let deadline = Instant::now() + node.settings.timings.database_call;
    let _calling = connect.callers.clone();
    let mut if_late = Fault::Initializing;
    let attempts = async {
        let mut placement = connect.post.placement.subscribe();
        let mut backoff = Backoff::up_to(MAX_PAUSE);
        loop {
            connect.note_demand();
            let placed = placement
                .wait_for(|placement| placement.worker.is_some() || placement.database.is_none());
            let Some(worker) = placed
                .await
                .ok()
                .and_then(|placed| placed.worker.filter(|_| placed.database.is_some()))
            else {
                return Err(Fault::Unavailable);
            };
            if_late = if worker.is_ready { Fault::NodeTimeout } else { Fault::Initializing };
            let attempt = async {
                if let Some(local) = connect.post.local_at(worker.epoch) {
                    return local.call(call.clone(), client).await;
                }
                let remote = ConnectClient::new(node.mesh.calls_to(worker.node)?);
                let request = ConnectCall {
                    tenant: tenant.id.to_string(),
                    epoch: worker.epoch,
                    call: Some(call.clone()),
                    client,
                };
                Some(
                    remote
                        .max_decoding_message_size(MAX_MESSAGE_BYTES)
                        .call(request)
                        .await
                        .ok()?
                        .into_inner(),
                )
            };
            let attempt = async {
                let reply = attempt.await;
                if reply.is_none() {
                    sleep(backoff.lengthen()).await;
                }
                reply
            };
            let has_moved = placement.wait_for(|now| now.has_moved_from(worker.epoch));
            tokio::select! {
                biased;
                reply = attempt => match reply {
                    Some(reply) if reply.fault.is_some() => return Err(reply.fault()),
                    Some(reply) => return Ok(reply),
                    None => {}
                },
                _ = has_moved => {}
            }
        }
    };
    let answered = timeout_at(deadline, attempts.instrument(step_span!("call the worker"))).await;
    answered.unwrap_or(Err(if_late))
}
