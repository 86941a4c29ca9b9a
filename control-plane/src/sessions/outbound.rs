//! What a node is told in its session.

use std::sync::Arc;

use belfry_proto::to_node::Message;
use belfry_proto::{self as proto, ToNode};
use belfry_shared::tenant::TenantId;
use tokio::sync::mpsc;
use tonic::Status;

use crate::consensus::Consensus;
use crate::leader::Leader;
use crate::mailboxes::{Mailbox, Mailboxes, Pending};
use crate::state::WorkerKind;
use crate::tenant_store::TenantSecrets;
use crate::vault::{Unopenable, Vault};

pub(super) type Sender = mpsc::Sender<Result<ToNode, Status>>;

pub(super) struct Outbound {
    pub(super) session: u64,
    pub(super) mailbox: Arc<Mailbox>,
    pub(super) mailboxes: Arc<Mailboxes>,
    pub(super) consensus: Arc<Consensus>,
    pub(super) leader: Arc<Leader>,
    pub(super) secrets: Arc<TenantSecrets>,
    pub(super) vault: Arc<Vault>,
}

impl Outbound {
    /// Ends when the node has gone.
    pub(super) async fn run(&self, sender: &Sender) -> Option<()> {
        loop {
            self.mailbox.has_pending.notified().await;
            for message in self.messages(self.take_pending()) {
                sender.send(Ok(ToNode { message: Some(message) })).await.ok()?;
            }
        }
    }

    pub(super) fn take_pending(&self) -> Pending {
        self.mailboxes.consumers.lock().take_pending(&self.mailbox)
    }

    /// Each is made only when it is asked for, from the state as it is then.
    pub(super) fn messages(
        &self,
        pending: Pending,
    ) -> Box<dyn Iterator<Item = Message> + Send + '_> {
        let tenants = pending.tenants.into_iter().filter_map(|id| {
            let state = self.tenant_state(&id);
            state
                .inspect_err(|error| tracing::error!(%error, "cannot send a tenant to a node"))
                .ok()
        });
        let reply = pending.heartbeat_reply.into_iter().map(|stale| self.heartbeat_reply(&stale));
        let messages = (pending.cluster.then(|| Message::Cluster(self.cluster())).into_iter())
            .chain(tenants.map(|state| Message::Tenant(state.into())))
            .chain(pending.assigned.into_iter().map(|id| Message::Assigned(id.to_string())))
            .chain(pending.jobs.into_iter().map(|job| Message::Job(job.into())))
            .chain(pending.disconnects.into_iter().map(Message::DisconnectUser))
            .chain(reply.map(Message::HeartbeatReply))
            .chain(pending.receipt.map(Message::Receipt));
        Box::new(messages)
    }

    fn cluster(&self) -> proto::Cluster {
        let members = self.consensus.replica.membership();
        let is_metrics_secret_unshared =
            self.mailbox.metrics_secret.is_some_and(|secret| self.secrets.is_unshared(secret));
        proto::Cluster {
            is_metrics_secret_unshared,
            id: self.consensus.identity.read().cluster_id.unwrap_or_default(),
            nodes: self.consensus.replica.state().nodes.values().map(Into::into).collect(),
            member_addresses: members.nodes().map(|(_, info)| info.address.clone()).collect(),
        }
    }

    fn tenant_state(&self, id: &TenantId) -> Result<proto::TenantState, Unopenable> {
        let usage_elsewhere =
            Some(self.leader.health.lock().usage_totals.usage_elsewhere(id, self.session));
        let state = self.consensus.replica.state();
        let (record, routes) = (state.tenants.get(id).cloned(), state.routes(id.as_str()).to_vec());
        let worker = |kind| Some(state.worker(id.as_str(), kind)?.to_proto(kind));
        let workers = WorkerKind::ALL.into_iter().filter_map(worker).collect();
        let is_deleted = state.deleted.contains(id);
        drop(state);
        let tenant = record.map(|record| record.to_proto(&self.vault)).transpose()?;
        Ok(proto::TenantState {
            id: id.to_string(),
            tenant,
            routes,
            usage_elsewhere,
            workers,
            is_deleted,
        })
    }

    fn heartbeat_reply(&self, stale: &[TenantId]) -> proto::HeartbeatReply {
        let health = self.leader.health.lock();
        let usages: Vec<_> =
            stale.iter().map(|id| health.usage_totals.usage_elsewhere(id, self.session)).collect();
        drop(health);
        let usage_elsewhere = stale.iter().map(TenantId::to_string).zip(usages).collect();
        proto::HeartbeatReply { usage_elsewhere }
    }
}
